"""Quantisers. Each replaces tensors in `stored`, puts what they stand for in `values`, and returns its description."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Neither divides a matrix's sides.
BLOCK = [8, 6]


def fp8_blocks(stored, values):
    for key in [key for key in stored if "_proj" in key and stored[key].dim() > 1]:
        weights = stored[key]
        grid = [-(-side // block) for side, block in zip(weights.shape[-2:], BLOCK, strict=True)]
        scales = torch.empty(*weights.shape[:-2], *grid).uniform_(0.005, 0.02)
        spread = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
        spread = spread[..., : weights.shape[-2], : weights.shape[-1]]
        codes = (weights.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[key], stored[f"{key}_scale_inv"], values[key] = codes, scales, codes.float() * spread
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}


def mxfp4(stored, values):
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"quant_method": "mxfp4"}


def kimi(stored, values):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {
        "actorder": None,
        "block_structure": None,
        "dynamic": False,
        "group_size": 32,
        "num_bits": 4,
        "observer": "minmax",
        "observer_kwargs": {},
        "strategy": "group",
        "symmetric": True,
        "type": "int",
    }
    group = {"input_activations": None, "output_activations": None, "targets": ["Linear"], "weights": weights}
    scheme = QuantizationScheme(**group)
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    for key in [key for key in stored if ".experts." in key]:
        matrix = stored.pop(key)
        groups = matrix.unflatten(1, (-1, 32))
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        parts = compressor.compress({"weight": matrix, "weight_scale": scale}, scheme)
        parts["weight_shape"] = parts["weight_shape"].int()
        values[key] = compressor.decompress(parts | {"weight_scale": scale.float()}, scheme)["weight"]
        stored |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    return {
        "config_groups": {"group_0": group},
        "format": "pack-quantized",
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


QUANTISERS = {
    "qwen3_moe-fused-fp8": fp8_blocks,
    "deepseek_v3-fp8": fp8_blocks,
    "kolibri1-fp8": fp8_blocks,
    "gpt_oss-mxfp4": mxfp4,
    "kimi_k25": kimi,
}
