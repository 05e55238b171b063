"""Checkpoints as they are published: their config keys, tensor names and sizes, without their weights.

`write_published` describes each model at its full width, for a test that loads a sparse file. `write_head_sizes` keeps
the sizes of the heads, shrinks the rest, and has transformers score weights that a test can compute for itself.

python tests/oracle/published.py
"""

import copy
import json
import math
import re
import tempfile
from functools import partial
from pathlib import Path

import checkpoints
import numpy as np
import torch
from fixtures import logits_of, save
from measurement import predictions
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion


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


def language_model(config):
    """The name and shape of each tensor of the language model, as transformers would save it alone."""
    text = copy.deepcopy(for_transformers(text_config(config)))
    for key in ["quantization_config", "time_step_limit"]:
        text.pop(key, None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    # Qwen3.5 is published with fused experts, except in FP8, but transformers always saves them one by one.
    if config["model_type"] != "qwen3_5_moe" or "quantization_config" in config:
        tensors = revert_weight_conversion(model, tensors)
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def with_published_prefix(config, shapes):
    if config["model_type"] == "kimi_k25":
        return {f"language_model.{name}": shape for name, shape in shapes.items()}
    if "text_config" in config:
        return {re.sub(r"^model\.", "model.language_model.", name): shape for name, shape in shapes.items()}
    return shapes


def copy_of_layer(shapes, source, target):
    return {target + name.removeprefix(source): shape for name, shape in shapes.items() if name.startswith(source)}


# Each of the next functions gives tensors that a checkpoint has and that transformers does not read.


def deepseek_mtp(shapes):
    vocabulary, hidden = shapes["lm_head.weight"]
    own = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], [hidden]) | {"eh_proj": [hidden, 2 * hidden]}
    own |= dict.fromkeys(["embed_tokens", "shared_head.head"], [vocabulary, hidden])
    layer = copy_of_layer(shapes, "model.layers.1.", "model.layers.2.")
    return layer | {f"model.layers.2.{name}.weight": shape for name, shape in own.items()}


def qwen_mtp(shapes):
    """Its experts are stored one by one, even where the other layers' are fused."""
    hidden, width = shapes["model.layers.1.mlp.shared_expert.down_proj.weight"]
    own = dict.fromkeys(["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"], [hidden])
    own |= {"fc": [hidden, 2 * hidden], "layers.0.mlp.experts.{expert}.down_proj": [hidden, width]}
    own |= {f"layers.0.mlp.experts.{{expert}}.{name}": [width, hidden] for name in ["gate_proj", "up_proj"]}
    layer = copy_of_layer(shapes, "model.layers.1.", "mtp.layers.0.")
    layer = {name: shape for name, shape in layer.items() if ".experts." not in name}
    return layer | {f"mtp.{name}.weight": shape for name, shape in own.items()}


def nemotron_mtp(shapes):
    hidden = shapes["lm_head.weight"][1]
    own = dict.fromkeys(["0.enorm", "0.hnorm", "1.final_layernorm"], [hidden]) | {"0.eh_proj": [hidden, 2 * hidden]}
    attention = copy_of_layer(shapes, "backbone.layers.1.", "mtp.layers.0.")
    experts = copy_of_layer(shapes, "backbone.layers.2.", "mtp.layers.1.")
    return attention | experts | {f"mtp.layers.{name}.weight": shape for name, shape in own.items()}


def kimi_frequencies(_):
    """They have the wrong size for the model's rotation."""
    return {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": [56] for layer in range(2)}


# A few tensors of each vision tower, by `model_type`.
TOWERS = {
    "kimi_k25": {
        "vision_tower.patch_embed.proj.weight": [1152, 3, 14, 14],
        "vision_tower.encoder.blocks.0.wqkv.weight": [3456, 1152],
        "mm_projector.proj.2.weight": [7168, 4608],
    },
    "qwen3_5_moe": {
        "model.visual.patch_embed.proj.weight": [1152, 3, 2, 16, 16],
        "model.visual.blocks.0.attn.qkv.weight": [3456, 1152],
        "model.visual.merger.linear_fc2.weight": [2048, 4608],
    },
    "gemma4": {
        "model.vision_tower.std_scale": [1152],
        "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight": [1152, 1152],
        "model.embed_vision.embedding_projection.weight": [2816, 1152],
    },
}


# Each of the next functions gives the tensors that stand for one quantised matrix.


def block_fp8(rows, columns, scale="F32"):
    grid = [math.ceil(rows / 128), math.ceil(columns / 128)]
    return {"weight": ["F8_E4M3", [rows, columns]], "weight_scale_inv": [scale, grid]}


def channel_fp8(rows, columns):
    return {"weight": ["F8_E4M3", [rows, columns]], "weight_scale": ["F32", [rows, 1]]}


def int4(rows, columns):
    return {
        "weight_packed": ["I32", [rows, columns // 8]],
        "weight_scale": ["BF16", [rows, columns // 32]],
        "weight_shape": ["I32", [2]],
    }


def nvfp4(rows, columns):
    return {
        "weight": ["U8", [rows, columns // 2]],
        "weight_scale": ["F8_E4M3", [rows, columns // 16]],
        "weight_scale_2": ["F32", []],
        "input_scale": ["F32", []],
    }


PROJECTIONS = r"\.((q|k|v|o|q_a|q_b|kv_b|gate|up|down|out)_proj|kv_a_proj_with_mqa|in_proj_(qkv|z)|w[123]|wk|wq_b)\."


def describe(config, unread=None, f32=None, quantise=None, quantised=PROJECTIONS):
    """The patterns `f32` and `quantised` match the tensors that are not stored as BF16."""
    shapes = language_model(config)
    shapes = {re.sub(r"\.experts\.\d+\.", ".experts.{expert}.", name): shape for name, shape in shapes.items()}
    shapes = with_published_prefix(config, shapes | (unread(shapes) if unread else {}))
    tensors = {name: ["BF16", shape] for name, shape in TOWERS.get(config["model_type"], {}).items()}
    for name, shape in shapes.items():
        if quantise and len(shape) == 2 and re.search(quantised, name):
            tensors |= {name.removesuffix("weight") + part: stored for part, stored in quantise(*shape).items()}
        else:
            is_f32 = name.endswith("e_score_correction_bias") or (f32 and re.search(f32, name))
            tensors[name] = ["F32" if is_f32 else "BF16", shape]
    return {"config": config, "tensors": dict(sorted(tensors.items())), "experts": expert_count(config)}


def qwen3_nvfp4():
    """Only a file beside config.json says that it is quantised. The two extra scales are for an FP8 cache."""
    model = describe(QWEN3_235B, quantise=nvfp4)
    model["tensors"] |= {f"model.layers.0.self_attn.{part}_proj.{part}_scale": ["F32", []] for part in "kv"}
    scheme = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
    scheme["exclude_modules"] = ["model.layers.0.mlp.gate", "lm_head"]
    return model | {"hf_quant_config": {"producer": {"name": "modelopt", "version": "0.33.0"}, "quantization": scheme}}


def write_published():
    qwen35_f32, nemotron_f32 = r"A_log|linear_attn\.norm", r"A_log|\.D$|mixer\.gate\.weight"
    qwen35_fp8 = QWEN35 | {"quantization_config": BLOCK_FP8}
    models = {
        "GLM-4.7-Flash": describe(GLM_FLASH, deepseek_mtp),
        "GLM-4.5-Air-FP8": describe(GLM_AIR_FP8, deepseek_mtp, quantise=channel_fp8),
        "Kimi-K2": describe(KIMI_K2, kimi_frequencies, quantise=block_fp8),
        "Kimi-K2.5": describe(KIMI_K25, quantise=int4, quantised=r"\.experts\."),
        "Moonlight-16B-A3B": describe(MOONLIGHT),
        "DeepSeek-V2-Lite": describe(DEEPSEEK_V2_LITE),
        "DeepSeek-V2": describe(DEEPSEEK_V2),
        "DeepSeek-V3.2": describe(DEEPSEEK_V32, deepseek_mtp, f32="norm", quantise=block_fp8),
        "MiniMax-M2": describe(MINIMAX_M2, f32=r"\.gate\.", quantise=block_fp8),
        "Qwen3-235B-A22B-NVFP4": qwen3_nvfp4(),
        "Qwen3-Next-80B-A3B": describe(QWEN3_NEXT, qwen_mtp),
        "Qwen3.5-35B-A3B": describe(QWEN35, qwen_mtp, qwen35_f32),
        "Qwen3.5-35B-A3B-FP8": describe(qwen35_fp8, qwen_mtp, qwen35_f32, partial(block_fp8, scale="BF16")),
        "gemma-4-26B-A4B": describe(GEMMA4),
        "Nemotron-3-Nano-30B-A3B": describe(NEMOTRON_NANO, f32=nemotron_f32),
        "Nemotron-3-Super-120B-A12B": describe(NEMOTRON_SUPER, nemotron_mtp, nemotron_f32),
        "granite-4.0-h-tiny": describe(GRANITE_TINY),
        "granite-4.0-h-small": describe(GRANITE_SMALL),
    }
    save("published", {"models": models})


VOCABULARY = 211
TOKENS = torch.randint(VOCABULARY, (150,), generator=torch.Generator().manual_seed(3)).tolist()
# Each value replaces the published one, in the configs that have one.
SMALL = {
    "vocab_size": VOCABULARY,
    "eos_token_id": 1,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "q_lora_rank": 48,
    "sliding_window": 70,
    "index_n_heads": 16,
    "index_topk": 100,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 4,
    "n_groups": 2,
    "intermediate_size": 40,
    "moe_intermediate_size": 24,
    "moe_latent_size": 32,
    **dict.fromkeys(EXPERT_COUNTS, 6),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 3),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 40),
    "shared_intermediate_size": 40,
}
LATENT_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
GROUPS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2}
# The published config, and what changes in it besides `SMALL`.
HEAD_SIZES = {
    "GLM-4.7-Flash": (GLM_FLASH, LATENT_HEADS),
    "Kimi-K2": (KIMI_K2, LATENT_HEADS),
    "DeepSeek-V2-Lite": (DEEPSEEK_V2_LITE, LATENT_HEADS),
    "DeepSeek-V2": (DEEPSEEK_V2, LATENT_HEADS | GROUPS),
    "DeepSeek-V3.2": (DEEPSEEK_V32, LATENT_HEADS | GROUPS),
    "MiniMax-M2": (MINIMAX_M2, {}),
    "Qwen3-Next-80B-A3B": (QWEN3_NEXT, {}),
    "Qwen3.5-35B-A3B": (QWEN35 | {"vision_config": None}, {}),
    "gemma-4-26B-A4B": (GEMMA4 | {"vision_config": None}, {}),
    "Nemotron-3-Nano-30B-A3B": (NEMOTRON_NANO, {}),
    "Nemotron-3-Super-120B-A12B": (NEMOTRON_SUPER, {}),
    # The hidden size sets the size of its attention heads and the number of its Mamba heads.
    "granite-4.0-h-tiny": (
        GRANITE_TINY,
        {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "mamba_n_heads": 8},
    ),
}
# The least gap between the last score that a top-k takes and the first that it leaves, in standard deviations.
LEAST_MARGIN = 1e-4
LARGEST_ROUNDING_ERROR = 2e-5


def shrink(config, changes):
    small = {key: value for key, value in SMALL.items() if text_config(config).get(key)}
    return {key: value for key, value in with_text(config, small | changes).items() if key != "quantization_config"}


def distribution(config, name, shape, attempt):
    """The centre and the spread of a tensor's values. Each attempt has a larger embedding, and so other margins."""
    text, kind = text_config(config), config["model_type"]
    is_tied, is_qwen = config["tie_word_embeddings"], kind.startswith("qwen")
    rules = [
        # A small embedding keeps a tied head from predicting the token that it was fed.
        ("embed", 0, (8 / shape[-1] if is_tied else 1) * (1 + attempt / 32)),
        # With these two, a head's state lasts for between ten and a few hundred tokens.
        ("A_log", -3 if is_qwen else -1, 1),
        ("dt_bias", -1 if is_qwen else -3, 1),
        ("bias", 0, 0.1),
        ("conv1d", 0, 0.75),
        # Gemma does not divide its attention scores by the root of the head's size.
        (r"\.[qk]_norm", 0.3, 0.1) if kind == "gemma4" else None,
        # Qwen adds one to the weights of every norm but the gated one.
        (r"(?<!linear_attn\.)norm", 0, 0.5) if is_qwen else None,
        (r"^model\.norm", text["logits_scaling"], 1) if "logits_scaling" in text else None,
        (r"norm|scale|scalar|\.D$", 1, 0.5),
        ("", 0, 2 / shape[-1] ** 0.5),
    ]
    _, centre, spread = next(rule for rule in rules if rule and re.search(rule[0], name))
    # A multiple of 1/1024 is the same number in JSON, f64 and f32.
    return {"shape": shape, "centre": round(centre * 1024) / 1024, "spread": round(spread * 1024) / 1024}


def values(name, shape, centre, spread):
    """The splitmix64 sequence whose seed is the FNV-1a hash of the name, mapped to `centre` ± `spread`."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    state = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    unit = (state >> np.uint64(40)).astype(np.float32) / np.float32(2**23) - np.float32(1)
    return torch.from_numpy(np.float32(centre) + np.float32(spread) * unit).reshape(shape)


class DoublePrecision(TorchFunctionMode):
    """Keeps f64 where transformers casts to f32, and notes the narrowest margin of any top-k."""

    margin = math.inf

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        result = function(*map(widen, arguments), **{key: widen(value) for key, value in (keywords or {}).items()})
        if function in (torch.topk, torch.Tensor.topk):
            self.note_margins(arguments[0], result.values.shape[-1])
        return result

    def note_margins(self, scores, k):
        for row in scores.flatten(0, -2):
            # What is masked has a score far below any real one.
            row = row[row > -1e30].sort(descending=True).values
            if len(row) > k:
                self.margin = min(self.margin, ((row[k - 1] - row[k]) / row.std()).item())


def nlls(model):
    return predictions(logits_of(model, TOKENS), TOKENS, 1)["nll"]


def score(config, tensors):
    """The NLLs in f32, their largest distance from those in f64, and the narrowest margin."""
    # Given the outer config, transformers would build Qwen's vision tower at its default size.
    config = text_config(config) if config["model_type"] == "qwen3_5_moe" else config
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(for_transformers(config)))
        weights = {name: values(name, **tensor) for name, tensor in tensors.items()}
        save_file(weights, Path(folder) / "model.safetensors", {"format": "pt"})
        model = checkpoints.load(folder)
        single = nlls(model)
        with DoublePrecision() as mode:
            double = nlls(model.double())
    return single.float(), (single - double).abs().max().item(), mode.margin


def write_head_sizes():
    models, expected = {}, {}
    for model, (published, changes) in HEAD_SIZES.items():
        config = shrink(published, changes)
        shapes = with_published_prefix(config, language_model(config))
        for attempt in range(20):
            tensors = {name: distribution(config, name, shape, attempt) for name, shape in sorted(shapes.items())}
            expected[model], error, margin = score(config, tensors)
            if margin > LEAST_MARGIN:
                break
        assert margin > LEAST_MARGIN, f"{model} has a near-tie in every attempt"
        assert error < LARGEST_ROUNDING_ERROR, f"{model} in f32 is {error} from f64"
        models[model] = {"config": config, "tensors": tensors}
    save("head_sizes", {"input_ids": TOKENS, "models": models}, expected)


if __name__ == "__main__":
    with torch.no_grad():
        write_published()
        write_head_sizes()
