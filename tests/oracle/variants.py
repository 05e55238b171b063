"""The settings of each tiny checkpoint. Few sizes are multiples of a vector's width."""

import json

COMMON = {
    "vocab_size": 53,
    "hidden_size": 20,
    "intermediate_size": 13,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = ["sliding_attention", "full_attention", "sliding_attention"]
KOLIBRI = EXPERTS | {
    "head_dim": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 7,
}
LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 6, "sliding_window": 11, "swiglu_limit": 1.5}
GROUPS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
# Published configs older than transformers 5 spell YaRN in this way.
OLD_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32, "beta_fast": 32, "beta_slow": 1}
DEEPSEEK = LATENT | {
    "attention_bias": False,
    "hidden_act": "silu",
    "moe_layer_freq": 1,
    "n_shared_experts": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100,
    "tie_word_embeddings": False,
}
DEEPSEEK_V2 = DEEPSEEK | {
    # transformers wants the heads to divide it, though nothing depends on that.
    "hidden_size": 21,
    # Its rotation views pairs as complex numbers, which must start at even offsets.
    "qk_nope_head_dim": 4,
    "kv_lora_rank": 10,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "scoring_func": "softmax",
    "rope_scaling": OLD_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
DEEPSEEK_V3 = DEEPSEEK | {
    "q_lora_rank": 9,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.827,
    "rope_scaling": OLD_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# A recurrent layer follows the layers in which the tests ablate, and a text can cross several snapshots of its state.
RECURRENT = {"num_hidden_layers": 4, "max_position_embeddings": 400}
DELTA_NET = (
    EXPERTS
    | RECURRENT
    | {
        "full_attention_interval": 3,
        "head_dim": 24,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "shared_expert_intermediate_size": 7,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 13,
        "linear_value_head_dim": 5,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    }
)
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 11,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    # A quarter of it is not a whole number of pairs.
    "global_head_dim": 18,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 9,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 1.5,
}
NEMOTRON = {
    "max_position_embeddings": 400,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 7,
    "mamba_num_heads": 6,
    "mamba_head_dim": 5,
    "ssm_state_size": 11,
    "n_groups": 3,
    "conv_kernel": 4,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 9,
    "moe_shared_expert_intermediate_size": 11,
    "routed_scaling_factor": 2.5,
}
GRANITE_HYBRID = RECURRENT | {
    "layer_types": ["mamba", "mamba", "attention", "mamba"],
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 7,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.3,
    "logits_scaling": 1.5,
    "mamba_expand": 2,
    "mamba_n_heads": 4,
    "mamba_d_head": 10,
    "mamba_d_state": 9,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 32,
}
TOWER = {"hidden_size": 8, "intermediate_size": 5, "patch_size": 2}

# The first part of a name is the model_type. These keep the config.json that transformers saves.
AS_SAVED = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_parameters": LLAMA3},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 70},
    "olmoe": EXPERTS
    | {"clip_qkv": 1.5, "attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen2_moe": EXPERTS
    | {"shared_expert_intermediate_size": 11, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 17},
    "qwen3_moe": EXPERTS | {"head_dim": 14, "norm_topk_prob": True, "rope_parameters": YARN},
    # Its down projections are square.
    "qwen3_moe-fused-fp8": EXPERTS
    | {
        "moe_intermediate_size": 20,
        "use_sliding_window": True,
        "sliding_window": 9,
        "rope_parameters": YARN | {"truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 3.0},
    },
    "glm4_moe": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 5,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
        "head_dim": 12,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "deepseek_v3-fp8": LATENT | {"q_lora_rank": 9, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v3": LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    # With few heads the ReLU leaves ties at 0, whose order transformers does not define.
    "glm_moe_dsa": LATENT
    | {"q_lora_rank": 9, "index_topk": 12, "index_head_dim": 10, "index_n_heads": 24, "index_topk_pattern": "FFS"},
    # Its down projections are square.
    "gpt_oss": GPT_OSS | {"intermediate_size": 20},
    "gpt_oss-mxfp4": GPT_OSS | {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4},
    "kolibri1-fp8": KOLIBRI | {"layer_types": SLIDING, "sliding_window": 13},
    "kolibri1-fused": KOLIBRI | {"sliding_window": 65, "norm_topk_prob": True},
    "glm4_moe_lite": LATENT | {"q_lora_rank": 9},
    # Its value heads are wider than 64.
    "qwen3_5_moe_text": DELTA_NET
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 70},
    "gemma4_text": GEMMA | {"attention_k_eq_v": False},
    "nemotron_h-latent": NEMOTRON
    | {
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "MEEM*-",
        "moe_latent_size": 14,
        "conv_kernel": 3,
        "use_bias": True,
        "mlp_bias": True,
        "use_conv_bias": False,
        "time_step_limit": [0.1, 0.9],
    },
    "granitemoehybrid-rope": GRANITE_HYBRID
    | {
        "position_embedding_type": "rope",
        "rope_theta": 100.0,
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
    },
}
# These settings are themselves the config.json, with the keys and spellings of the published checkpoints.
AS_PUBLISHED = {
    "deepseek_v2": DEEPSEEK_V2 | {"q_lora_rank": None, "topk_method": "greedy", "routed_scaling_factor": 1.0},
    "deepseek_v2-groups": DEEPSEEK_V2
    | GROUPS
    | {"q_lora_rank": 9, "topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    "deepseek_v32": DEEPSEEK_V3 | GROUPS | {"index_topk": 12, "index_head_dim": 10, "index_n_heads": 24},
    "minimax_m2": {
        "attn_type_list": [1, 1, 1],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "rotary_dim": 6,
        "rope_theta": 100,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": None,
        "qk_norm_type": "per_layer",
        "use_qk_norm": True,
        "use_routing_bias": True,
        "tie_word_embeddings": False,
    },
    "kimi_k2": DEEPSEEK_V3,
    "kimi_k25": {
        # The experts' rows are whole groups of 32 codes.
        "text_config": DEEPSEEK_V3
        | {"model_type": "kimi_k2", "hidden_size": 64, "moe_intermediate_size": 32, "rms_norm_eps": 1e-5},
        # transformers ignores the published spellings of the tower's sizes, and would build it at full size.
        "vision_config": TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 1, "pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 8,
        "tie_word_embeddings": False,
    },
    "qwen3_next": DELTA_NET
    | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 100,
        "use_sliding_window": False,
        "tie_word_embeddings": False,
    },
    "qwen3_5_moe": {
        "text_config": DELTA_NET
        | {
            "model_type": "qwen3_5_moe_text",
            "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
            "attention_bias": False,
            "attn_output_gate": True,
            "mamba_ssm_dtype": "float32",
            "mlp_only_layers": [],
            "mtp_num_hidden_layers": 1,
            "mtp_use_dedicated_embeddings": False,
            "rope_parameters": {
                "mrope_interleaved": True,
                "mrope_section": [1, 1, 1],
                "rope_type": "default",
                "rope_theta": 100,
                "partial_rotary_factor": 0.25,
            },
        },
        "vision_config": TOWER
        | {
            "model_type": "qwen3_5_moe",
            "depth": 1,
            "num_heads": 1,
            "num_position_embeddings": 4,
            "out_hidden_size": 20,
        },
        "tie_word_embeddings": False,
    },
    "gemma4": {
        "text_config": GEMMA
        | {
            "model_type": "gemma4_text",
            "attention_bias": False,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "pad_token_id": 0,
            "tie_word_embeddings": True,
            "use_bidirectional_attention": "vision",
            "use_double_wide_mlp": False,
        },
        "vision_config": TOWER
        | {
            "model_type": "gemma4_vision",
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "position_embedding_size": 4,
            "standardize": True,
        },
        "audio_config": None,
        "tie_word_embeddings": True,
    },
    "nemotron_h": NEMOTRON
    | {
        "num_hidden_layers": 8,
        "hybrid_override_pattern": "MEE*-MEM",
        "attention_bias": False,
        "layer_norm_epsilon": 1e-5,
        "norm_eps": 1e-5,
        "mamba_hidden_act": "silu",
        "mamba_proj_bias": False,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "use_bias": False,
        "use_conv_bias": True,
        # The published config has these too, but the forward pass uses none of them.
        "expand": 2,
        "partial_rotary_factor": 1.0,
        "rope_theta": 10000,
        "time_step_floor": 0.0001,
        "time_step_min": 0.001,
        "time_step_max": 0.1,
    },
    "granitemoehybrid": GRANITE_HYBRID
    | {
        "attention_bias": False,
        "hidden_act": "silu",
        "mamba_conv_bias": True,
        "mamba_n_groups": 1,
        "mamba_proj_bias": False,
        "normalization_function": "rmsnorm",
        "position_embedding_type": "nope",
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 10000,
        "tie_word_embeddings": True,
    },
}
VARIANTS = AS_SAVED | AS_PUBLISHED
QWEN3 = EXPERTS | {"head_dim": 14, "norm_topk_prob": True}
# Every row is a whole number of NVFP4's groups of 16.
QWEN3_NVFP4 = QWEN3 | {"hidden_size": 48, "moe_intermediate_size": 16, "head_dim": 16}
# These differ from the variants above only in how they store weights. Each has its format's name and its settings.
FORMATS = {
    "glm4_moe-fp8-channel": ("FP8", AS_SAVED["glm4_moe"]),
    "qwen3_moe-fp8-tensor": ("FP8", QWEN3),
    "qwen3_moe-fp8-block": ("FP8", QWEN3),
    "qwen3_moe-int4": ("INT4", QWEN3 | {"hidden_size": 96, "moe_intermediate_size": 32, "head_dim": 16}),
    # A word holds eight codes or zero points, and eight divides no side of a matrix, nor the groups of ten.
    "qwen3_moe-int4-asymmetric": ("INT4", QWEN3 | {"moe_intermediate_size": 30, "head_dim": 10}),
    "qwen3_moe-nvfp4": ("NVFP4", QWEN3_NVFP4),
    "qwen3_moe-modelopt-nvfp4": ("NVFP4", QWEN3_NVFP4),
    "qwen3_moe-modelopt-fp8": ("FP8", QWEN3),
}
# These are saved with the names that transformers' modules have, so all of a layer's experts share a tensor.
FUSED = ["qwen3_moe-fused-fp8", "kolibri1-fused", "qwen3_5_moe", "nemotron_h-latent"]


def settings_of(name):
    """A fresh copy, since transformers changes the dictionaries that it is given."""
    own = FORMATS[name][1] if name in FORMATS else VARIANTS[name]
    whole = own | {"text_config": COMMON | own["text_config"]} if "text_config" in own else COMMON | own
    return json.loads(json.dumps({"model_type": name.split("-")[0]} | whole))
