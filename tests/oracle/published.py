"""Describes each published model at its full width, with its tensor names, for a test that loads a sparse file."""

import copy
import math
import re
from functools import partial

import torch
from fixtures import save
from published_configs import (
    BLOCK_FP8,
    DEEPSEEK_V2,
    DEEPSEEK_V2_LITE,
    DEEPSEEK_V32,
    GEMMA4,
    GLM_AIR_FP8,
    GLM_FLASH,
    GRANITE_SMALL,
    GRANITE_TINY,
    KIMI_K2,
    KIMI_K25,
    MINIMAX_M2,
    MOONLIGHT,
    NEMOTRON_NANO,
    NEMOTRON_SUPER,
    QWEN3_235B,
    QWEN3_NEXT,
    QWEN35,
    expert_count,
    for_transformers,
    text_config,
)
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion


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
