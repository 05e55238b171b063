"""The configs of published checkpoints, with their own keys and sizes."""


def architecture(model_type, name):
    return {"model_type": model_type, "architectures": [name]}


def yarn(factor, beta_fast, mscale):
    shape = {"factor": factor, "original_max_position_embeddings": 4096, "beta_fast": beta_fast, "beta_slow": 1}
    return {"type": "yarn", **shape, "mscale": mscale, "mscale_all_dim": mscale}


def compressed_tensors(form, weights, activations, ignore):
    weights = weights | {"symmetric": True, "dynamic": False, "actorder": None, "block_structure": None}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "output_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def with_text(config, changes):
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes}
    return config | changes


# Each config has the published keys and values, except that it has only the layers that show every kind.
COMMON = {"num_hidden_layers": 2, "hidden_act": "silu", "rms_norm_eps": 1e-6}
UNTIED = COMMON | {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DEEPSEEK_MOE = UNTIED | {
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}
LATENT = DEEPSEEK_MOE | {
    "attention_bias": False,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "topk_method": "noaux_tc",
}
GLM_FLASH = LATENT | {
    **architecture("glm4_moe_lite", "Glm4MoeLiteForCausalLM"),
    "vocab_size": 154880,
    "eos_token_id": [154820, 154827, 154829],
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202752,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "partial_rotary_factor": 1.0,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
}
DEEPSEEK_V2_LITE = LATENT | {
    **architecture("deepseek_v2", "DeepseekV2ForCausalLM"),
    "vocab_size": 102400,
    "eos_token_id": 100001,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": yarn(40, 32, 0.707),
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "moe_layer_freq": 1,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
DEEPSEEK_V2 = DEEPSEEK_V2_LITE | {
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "topk_method": "group_limited_greedy",
    "n_group": 8,
    "topk_group": 3,
    "routed_scaling_factor": 16.0,
}
MOONLIGHT = {key: value for key, value in DEEPSEEK_V2_LITE.items() if key != "rope_scaling"} | {
    **architecture("deepseek_v3", "DeepseekV3ForCausalLM"),
    "vocab_size": 163840,
    "eos_token_id": 163586,
    "intermediate_size": 11264,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "rope_theta": 50000.0,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.446,
    "num_nextn_predict_layers": 0,
}
DEEPSEEK_V3_WIDTHS = LATENT | {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "q_lora_rank": 1536,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
}
DEEPSEEK_V32 = DEEPSEEK_V3_WIDTHS | {
    **architecture("deepseek_v32", "DeepseekV32ForCausalLM"),
    "vocab_size": 129280,
    "eos_token_id": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": yarn(40, 32, 1.0),
    "n_routed_experts": 256,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "quantization_config": BLOCK_FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"},
}
KIMI_K2 = DEEPSEEK_V3_WIDTHS | {
    **architecture("kimi_k2", "DeepseekV3ForCausalLM"),
    "vocab_size": 163840,
    "eos_token_id": 163585,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": yarn(32.0, 1.0, 1.0),
    "n_routed_experts": 384,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "quantization_config": BLOCK_FP8 | {"fmt": "e4m3"},
}
KIMI_K25 = {
    **architecture("kimi_k25", "KimiK25ForConditionalGeneration"),
    "eos_token_id": 163585,
    "tie_word_embeddings": False,
    "vision_config": {"vt_hidden_size": 1152, "text_hidden_size": 7168, "patch_size": 14},
    "text_config": {
        **KIMI_K2,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
        "rope_scaling": yarn(64.0, 32.0, 1.0),
        "quantization_config": compressed_tensors(
            "pack-quantized",
            {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
            None,
            ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
        ),
    },
}
GLM_AIR_FP8 = DEEPSEEK_MOE | {
    **architecture("glm4_moe", "Glm4MoeForCausalLM"),
    "vocab_size": 151552,
    "eos_token_id": [151329, 151336, 151338],
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": False,
    "max_position_embeddings": 131072,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
    "quantization_config": compressed_tensors(
        "float-quantized",
        {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None},
        {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True},
        ["lm_head", "model.layers.1.mlp.gate", "model.layers.1.self_attn.q_proj.bias"],
    ),
}
MINIMAX_M2 = UNTIED | {
    **architecture("minimax_m2", "MiniMaxM2ForCausalLM"),
    "vocab_size": 200064,
    "hidden_size": 3072,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attn_type_list": [1, 1],
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "max_position_embeddings": 196608,
    "rope_theta": 5000000,
    "rotary_dim": 64,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 1536,
    "shared_intermediate_size": 0,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    # The checkpoint has no such modules.
    "use_mtp": True,
    "num_mtp_modules": 3,
    "quantization_config": BLOCK_FP8
    | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]},
}
QWEN3_MOE = UNTIED | {
    "vocab_size": 151936,
    "eos_token_id": 151645,
    "rope_scaling": None,
    "use_sliding_window": False,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
QWEN3_235B = QWEN3_MOE | {
    **architecture("qwen3_moe", "Qwen3MoeForCausalLM"),
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}
DELTA_NET = {
    "hidden_size": 2048,
    "full_attention_interval": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3_NEXT = QWEN3_MOE | {
    **architecture("qwen3_next", "Qwen3NextForCausalLM"),
    **DELTA_NET,
    "intermediate_size": 5120,
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
QWEN35 = {
    **architecture("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    "tie_word_embeddings": False,
    "vision_config": {"model_type": "qwen3_5_moe", "hidden_size": 1152, "out_hidden_size": 2048},
    "text_config": {
        **COMMON,
        **DELTA_NET,
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "layer_types": ["linear_attention", "full_attention"],
        "attention_bias": False,
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
    },
}
GEMMA4 = {
    **architecture("gemma4", "Gemma4ForConditionalGeneration"),
    "tie_word_embeddings": True,
    "audio_config": None,
    "vision_config": {"model_type": "gemma4_vision", "hidden_size": 1152, "standardize": True},
    "text_config": {
        "model_type": "gemma4_text",
        "dtype": "bfloat16",
        "vocab_size": 262144,
        "eos_token_id": 1,
        "tie_word_embeddings": True,
        "final_logit_softcapping": 30.0,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_bias": False,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1000000.0, "partial_rotary_factor": 0.25},
        },
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 262144,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    },
}
NEMOTRON_NANO = {
    **architecture("nemotron_h", "NemotronHForCausalLM"),
    **dict.fromkeys(["tie_word_embeddings", "attention_bias", "mlp_bias", "mamba_proj_bias", "use_bias"], False),
    "torch_dtype": "bfloat16",
    "vocab_size": 131072,
    "eos_token_id": 2,
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*E",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "norm_eps": 1e-5,
    "residual_in_fp32": False,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "sliding_window": None,
    "max_position_embeddings": 262144,
    # Nothing reads these three: attention has no rotation, and the Mamba heads set the inner width.
    "rope_theta": 10000,
    "partial_rotary_factor": 1.0,
    "expand": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "mamba_hidden_act": "silu",
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "chunk_size": 128,
    "time_step_min": 0.001,
    "time_step_max": 0.1,
    "time_step_floor": 0.0001,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
NEMOTRON_SUPER = NEMOTRON_NANO | {
    "hidden_size": 4096,
    "intermediate_size": 2688,
    "mamba_num_heads": 128,
    # The published file has a bare `Infinity`, which is not JSON. This is how transformers saves it.
    "time_step_limit": [0.0, {"__float__": "Infinity"}],
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
    "moe_shared_expert_overlap": False,
    "routed_scaling_factor": 5.0,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}
GRANITE_TINY = COMMON | {
    **architecture("granitemoehybrid", "GraniteMoeHybridForCausalLM"),
    "torch_dtype": "bfloat16",
    "vocab_size": 100352,
    "eos_token_id": 100257,
    "tie_word_embeddings": True,
    "layer_types": ["mamba", "attention"],
    "hidden_size": 1536,
    "normalization_function": "rmsnorm",
    "rms_norm_eps": 1e-5,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0078125,
    "logits_scaling": 6,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "max_position_embeddings": 131072,
    "position_embedding_type": "nope",
    "rope_theta": 10000,
    "rope_scaling": None,
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 256,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
}
GRANITE_SMALL = GRANITE_TINY | {
    "hidden_size": 4096,
    "logits_scaling": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "mamba_n_heads": 128,
    "num_local_experts": 72,
    "num_experts_per_tok": 10,
    "intermediate_size": 768,
    "shared_intermediate_size": 1536,
}
EXPERT_COUNTS = ["n_routed_experts", "num_local_experts", "num_experts"]


def text_config(config):
    return config.get("text_config", config)


def expert_count(config):
    return next(text_config(config)[key] for key in EXPERT_COUNTS if key in text_config(config))


def for_transformers(config):
    """transformers knows Kimi-K2 only by the name of its architecture."""
    return config | {"model_type": "deepseek_v3"} if config["model_type"] == "kimi_k2" else config
