"""Quantisers of whole checkpoints.

Each replaces tensors in `stored`, puts what they stand for in `values`, and returns the format's description by the
name of the file that holds it.
"""

from functools import partial

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Neither divides a matrix's sides.
BLOCK = [8, 6]
DEFAULTS = {
    "actorder": None,
    "block_structure": None,
    "dynamic": False,
    "group_size": None,
    "observer": "minmax",
    "observer_kwargs": {},
    "symmetric": True,
}
FP8 = DEFAULTS | {"num_bits": 8, "type": "float", "strategy": "tensor"}
INT4 = DEFAULTS | {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
NVFP4 = DEFAULTS | {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}
DYNAMIC_FP8 = FP8 | {"dynamic": True, "observer": None, "strategy": "token"}


def fp8_blocks(stored, values):
    for key in [key for key in stored if "_proj" in key and stored[key].dim() > 1]:
        weights = stored[key]
        grid = [-(-side // block) for side, block in zip(weights.shape[-2:], BLOCK, strict=True)]
        scales = torch.empty(*weights.shape[:-2], *grid).uniform_(0.005, 0.02)
        spread = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
        spread = spread[..., : weights.shape[-2], : weights.shape[-1]]
        codes = (weights.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[key], stored[f"{key}_scale_inv"], values[key] = codes, scales, codes.float() * spread
    return {"config.json": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}}


def mxfp4(stored, values):
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"config.json": {"quant_method": "mxfp4"}}


def library():
    """It is imported late, so that the parts that quantise nothing run without compressed-tensors."""
    import compressed

    return compressed


def replace(stored, values, quantise, within=""):
    """Quantises the projections whose names contain `within`, and returns the names of their modules."""
    modules = [key.removesuffix(".weight") for key in stored if key.endswith("_proj.weight") and within in key]
    for module in modules:
        matrix = stored.pop(f"{module}.weight")
        parts, exact = quantise(matrix)
        assert exact.dtype == torch.float32 and (exact - matrix).norm() < 0.2 * matrix.float().norm(), module
        stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        values[f"{module}.weight"] = exact.contiguous()
    return modules


def left_alone(stored):
    """Configs list the output head and the routers as the linear modules that are not quantised."""
    return [key.removesuffix(".weight") for key in stored if key.endswith(("lm_head.weight", "mlp.gate.weight"))]


def add_scales(stored, names, shape, dtype):
    """Scales for activations and caches say nothing about the weights. None is near 1, so applying one would show."""
    stored |= {name: torch.empty(shape).uniform_(0.01, 0.1).to(dtype) for name in names}


def attentions(modules):
    return [module.removesuffix(".k_proj") for module in modules if module.endswith(".k_proj")]


def describe(format_name, weights, activations, ignore, cache=None):
    group = {"input_activations": activations, "output_activations": None, "targets": ["Linear"], "weights": weights}
    return {
        "config_groups": {"group_0": group},
        "format": format_name,
        "ignore": ignore,
        "kv_cache_scheme": cache,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def compressed_tensors(format_name, weights, stored, values, activations=None, cache=None, dtype=torch.bfloat16):
    """Quantises every projection, with the tensors and keys that LLM Compressor writes."""
    modules = replace(stored, values, lambda matrix: library().compress(matrix.to(dtype), format_name, weights))
    if activations and activations["dynamic"] == "local":
        add_scales(stored, [f"{module}.input_global_scale" for module in modules], [1], torch.float32)
    if activations and not activations["dynamic"]:
        add_scales(stored, [f"{module}.input_scale" for module in modules], [1], dtype)
    if cache:
        add_scales(stored, [f"{block}.{side}_scale" for block in attentions(modules) for side in "kv"], [1], dtype)
    description = describe(format_name, weights, activations, left_alone(stored), cache)
    description["config_groups"]["group_0"]["format"] = format_name
    unused = {"global_compression_ratio": None, "sparsity_config": {}, "transform_config": {}}
    return {"config.json": description | unused}


def kimi(stored, values):
    """Only the routed experts are quantised, and their shapes are 32-bit integers where the library writes 64."""
    quantise = partial(library().compress, format_name="pack-quantized", weights=INT4)
    for module in replace(stored, values, quantise, within=".experts."):
        stored[f"{module}.weight_shape"] = stored[f"{module}.weight_shape"].int()
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    return {"config.json": describe("pack-quantized", INT4, None, ignore)}


def modelopt(algorithm, quantise, stored, values, **settings):
    modules = replace(stored, values, quantise)
    caches = [f"{block}.{side}_proj.{side}_scale" for block in attentions(modules) for side in "kv"]
    add_scales(stored, [f"{module}.input_scale" for module in modules] + caches, [], torch.float32)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", **settings}
    return {
        "producer": {"name": "modelopt", "version": "0.33.0"},
        "quantization": settings | {"exclude_modules": left_alone(stored)},
    }


def modelopt_nvfp4(stored, values):
    """Older exports say nothing of the format in config.json."""
    quantise = partial(library().modelopt_nvfp4, weights=NVFP4)
    return {"hf_quant_config.json": modelopt("NVFP4", quantise, stored, values, group_size=16)}


def modelopt_fp8(stored, values):
    """Newer exports describe the format in both files."""
    own = modelopt("FP8", partial(library().modelopt_fp8, weights=FP8), stored, values)
    static = {"dynamic": False, "num_bits": 8, "type": "float"}
    description = {
        "config_groups": {"group_0": {"input_activations": static, "weights": static, "targets": ["Linear"]}},
        "ignore": left_alone(stored),
        "quant_algo": "FP8",
        "kv_cache_scheme": static,
        "producer": own["producer"],
        "quant_method": "modelopt",
    }
    return {"config.json": description, "hf_quant_config.json": own}


floats, integers = partial(compressed_tensors, "float-quantized"), partial(compressed_tensors, "pack-quantized")
QUANTISERS = {
    "qwen3_moe-fused-fp8": fp8_blocks,
    "deepseek_v3-fp8": fp8_blocks,
    "kolibri1-fp8": fp8_blocks,
    "gpt_oss-mxfp4": mxfp4,
    "kimi_k25": kimi,
    "glm4_moe-fp8-channel": partial(
        floats, FP8 | {"strategy": "channel"}, activations=DYNAMIC_FP8, dtype=torch.float32
    ),
    "qwen3_moe-fp8-tensor": partial(floats, FP8, activations=FP8, cache=FP8),
    "qwen3_moe-fp8-block": partial(
        floats,
        FP8 | {"strategy": "block", "block_structure": BLOCK},
        activations=DYNAMIC_FP8 | {"strategy": "group", "group_size": BLOCK[1]},
    ),
    # This ordering affects only the calibration, and leaves the columns where they are.
    "qwen3_moe-int4": partial(integers, INT4 | {"actorder": "weight"}),
    "qwen3_moe-int4-asymmetric": partial(integers, INT4 | {"group_size": 10, "symmetric": False}, dtype=torch.float16),
    "qwen3_moe-nvfp4": partial(
        compressed_tensors, "nvfp4-pack-quantized", NVFP4, activations=NVFP4 | {"dynamic": "local"}
    ),
    "qwen3_moe-modelopt-nvfp4": modelopt_nvfp4,
    "qwen3_moe-modelopt-fp8": modelopt_fp8,
}
