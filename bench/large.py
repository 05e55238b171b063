"""Runs and sweeps a synthetic checkpoint with Kolibri-1's shapes in FP8, and reports the memory beyond the mapping.

The file is sparse, and takes about 3 GB of disk. The embedding, the head, the routers and the swept layer are random,
so tokens spread over the experts as in a real model. All other matrices are zeros, which cost the same to multiply.
"""

import json
import math
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from harness import TOOLS, describe_machine, kengine, tokens
from transformers import AutoConfig, AutoModelForCausalLM

LAYER = 40
BLOCK = 128
LIMIT_MB = 2000
BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1}

Spec = tuple[str, str, list[int]]


def specs(model: torch.nn.Module) -> Iterator[Spec]:
    def quantised(name: str, shape: list[int]) -> list[Spec]:
        return [(name, "F8_E4M3", shape), (f"{name}_scale_inv", "F32", [-(-side // BLOCK) for side in shape])]

    for name, tensor in model.state_dict().items():
        shape, (module, _, part) = list(tensor.shape), name.rpartition(".")
        if module.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
            for expert, part in ((expert, part) for expert in range(shape[0]) for part in parts):
                yield from quantised(f"{module}.{expert}.{part}.weight", [shape[1] // len(parts), shape[2]])
        elif module.endswith("_proj"):
            yield from quantised(name, shape)
        else:
            yield name, "F32" if part.endswith("bias") else "BF16", shape


def values(name: str, dtype: str, shape: list[int]) -> Iterator[torch.Tensor]:
    if "norm" in name:
        yield torch.ones(shape, dtype=torch.bfloat16)
    elif dtype == "BF16":
        yield torch.randn(shape, dtype=torch.bfloat16) / shape[-1] ** 0.5
    elif f".layers.{LAYER}." in name and not name.endswith("bias"):
        yield torch.randn(shape).to(torch.float8_e4m3fn) if dtype == "F8_E4M3" else torch.full(shape, 0.02)


def write_weights(path: Path, tensors: list[Spec], pieces: Callable[[*Spec], Iterator[torch.Tensor]]) -> int:
    """Writes a safetensors file and returns the size of its data. A tensor with no pieces is a hole in the file."""
    offsets, end = {}, 0
    for name, dtype, shape in tensors:
        offsets[name] = [end, end := end + math.prod(shape) * BYTES[dtype]]
    entries = {name: {"dtype": dtype, "shape": shape, "data_offsets": offsets[name]} for name, dtype, shape in tensors}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(start + end)
        for spec in tensors:
            file.seek(start + offsets[spec[0]][0])
            for piece in pieces(*spec):
                file.write(piece.view(torch.uint8).numpy().tobytes())
    return end


def write_checkpoint(folder: Path) -> int:
    config = AutoConfig.for_model("kolibri1")
    with torch.device("meta"):
        tensors = list(specs(AutoModelForCausalLM.from_config(config)))
    size = write_weights(folder / "model.safetensors", tensors, values)
    quantisation = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": quantisation}))
    return size


def main() -> int:
    torch.manual_seed(0)
    jobs = {
        "run, 1 + 1 tokens": ("run --max-tokens 1", 1),
        "run, 128 + 16 tokens": ("run --max-tokens 16 --ignore-eos --probe route-dump", 128),
        f"sweep of layer {LAYER}, token scope, 128 tokens": (f"sweep --layers {LAYER} --scope token", 128),
        f"sweep of layer {LAYER}, sequence scope, 32 tokens": (f"sweep --layers {LAYER}", 32),
    }
    peaks = []
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        print(f"{write_checkpoint(Path(folder)) / 1e9:.1f} GB of weights", flush=True)
        for title, (arguments, length) in jobs.items():
            outcome = kengine(f"{arguments} --model {folder}", [tokens(length)])
            peaks.append(outcome.peak_mb)
            print(f"{title}: {outcome.seconds:.1f} s, {outcome.peak_mb:.0f} MB beyond the mapping", flush=True)
    print(describe_machine(outcome))
    return int(max(peaks) >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
