"""One matrix in the formats of compressed-tensors and Model Optimizer, packed and unpacked by compressed-tensors.

Each function returns the tensors by the last part of their names, and the values in f32 that they stand for.
"""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def extremes(matrix, arguments):
    """The least and greatest of the weights that share each scale."""
    rows, columns = matrix.shape
    if arguments.strategy == "tensor":
        return matrix.aminmax()
    height, width = arguments.block_structure or [1, arguments.group_size or columns]
    padded = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compress(matrix, format_name, weights):
    """`weights` is that part of the config. The scales have the matrix's type, except in NVFP4."""
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor, is_nvfp4 = BaseCompressor.get_value_from_registry(format_name), "nvfp4" in format_name
    parts = {"weight_global_scale": generate_gparam(*matrix.float().aminmax())} if is_nvfp4 else {}
    scale, zero_point = calculate_qparams(*extremes(matrix, scheme.weights), scheme.weights, *parts.values())
    parts = compressor.compress(
        parts | {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero_point}, scheme
    )
    exact_scale = parts["weight_scale"].float()
    if not is_nvfp4:
        return parts, compressor.decompress(parts | {"weight_scale": exact_scale}, scheme)["weight"]
    # The library's own decompression of NVFP4 takes these same steps, but always in bf16.
    codes = unpack_fp4_from_uint8(parts["weight_packed"], *matrix.shape, dtype=torch.float32)
    return parts, dequantize(codes, exact_scale, args=scheme.weights, global_scale=parts["weight_global_scale"])


def modelopt_fp8(matrix, weights):
    parts, values = compress(matrix.float(), "float-quantized", weights)
    return parts | {"weight_scale": parts["weight_scale"].squeeze()}, values


def modelopt_nvfp4(matrix, weights):
    """The codes and their scales are the same, but the tensor's scale multiplies where the other format's divides."""
    parts, _ = compress(matrix, "nvfp4-pack-quantized", weights)
    packed, scale, second = parts["weight_packed"], parts["weight_scale"], 1 / parts["weight_global_scale"].squeeze()
    codes = unpack_fp4_from_uint8(packed, *matrix.shape, dtype=torch.float32)
    values = codes * (scale.float() * second).repeat_interleave(weights["group_size"], 1)
    return {"weight": packed, "weight_scale": scale, "weight_scale_2": second}, values
