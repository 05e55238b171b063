"""Checks that a prebuilt kengine gives the CPU's bits on a GPU, and then times it beside transformers.

    python bench/gpu.py PATH/TO/kengine [--device cuda:1] [--layers 48]

It needs no network, and exits with 1 if a check fails. The timed model has random weights of Qwen3-30B-A3B's shapes.
Each of its layers takes 1.2 GB of the temporary folder, and 2.5 GB of the GPU's memory in transformers' f32.
`--device candle-cpu --small` tries the script itself without a GPU.
"""

import argparse
import os
import site
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from harness import ROOT, Outcome, kengine, tokens
from shapes import QWEN3, write_checkpoint
from transformers import AutoModelForCausalLM

SMALL = {"vocab_size": 49155, "hidden_size": 64, "moe_intermediate_size": 16, "num_hidden_layers": 2}
PREFILL = 512
DECODE = 64
ROUNDS = 3
# A multiprocessor of each major compute capability has this many f32 lanes. The A100, of 8.0, has half as many.
LANES = 128

DUMP = "--probe stage-dump --set stage-dump.whole=true --set stage-dump.stages="
PASS = "stage-dump/pass-0.safetensors"
# Each job's arguments, and the file that must not differ by a byte.
JOBS = {
    "prefill": (f"score {DUMP}logits", PASS),
    "small batches": (f"score --batch-tokens 7 {DUMP}logits", PASS),
    "bf16": (f"score --precision bf16 --kernel portable {DUMP}logits", PASS),
    "decoding": (f"run --max-tokens 4 --ignore-eos {DUMP}logits", PASS),
    "gradients": (f"score {DUMP}grad.embed", PASS),
}
SWEEPS = {
    f"a sweep at {scope} scope": (f"sweep --layers 1 --experts 0-2 --scope {scope} --format csv", "cells.csv")
    for scope in ["sequence", "token"]
}


def differences(binary: Path, device: str, model: Path, length: int) -> Iterator[str]:
    """Names the jobs whose results on the device differ from those on the CPU."""
    items = [[token % 53 for token in tokens(count, count)] for count in [length, 5]]
    has_experts = kengine(f"score --model {model}", items, binary).record["model"]["expert_layers"]
    for job, (arguments, file) in (JOBS | SWEEPS if has_experts else JOBS).items():
        own, expected = (
            kengine(f"{arguments} --model {model} --device {place}", items, binary, (file,)).outputs[file]
            for place in [device, "cpu"]
        )
        if own != expected:
            yield job


def our_speeds(binary: Path, device: str, model: Path, precision: str) -> tuple[float, float]:
    """Returns tokens a second in prefill and in decoding. A short run is subtracted, to leave out the warming up."""

    def run(items: int, prompt: int, count: int) -> Outcome:
        flags = f"run --model {model} --device {device} --precision {precision} --ignore-eos --max-tokens {count}"
        return kengine(f"{flags} --batch-tokens {8 * PREFILL}", [tokens(prompt)] * items, binary)

    short, long = (run(items, PREFILL, 1).summary["prefill_seconds"] for items in [1, 9])
    few, many = (run(1, 1, count).summary["decode_seconds"] for count in [4, 4 + 4 * DECODE])
    return 8 * PREFILL / (long - short), 4 * DECODE / (many - few)


def their_speeds(model: Any) -> tuple[float, float]:
    def seconds(items: int, prompt: int, count: int) -> float:
        ids, start = torch.tensor([tokens(prompt)] * items, device=model.device), time.perf_counter()
        model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0).cpu()
        return time.perf_counter() - start

    seconds(8, PREFILL, 2)
    return 8 * PREFILL / seconds(8, PREFILL, 1), DECODE / seconds(1, 1, DECODE)


def prefill_flops(config: dict[str, Any]) -> int:
    """Counts the work of one token of a prefill, in which only the last token of each item reaches the head."""
    hidden, queries = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    projections = 2 * hidden * (queries + config["num_key_value_heads"] * config["head_dim"])
    experts = hidden * (config["num_experts"] + 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"])
    return int(2 * config["num_hidden_layers"] * (projections + experts + queries * PREFILL))


def peak_flops(device: str) -> float:
    gpu = torch.cuda.get_device_properties(device)
    lanes = LANES // 2 if (gpu.major, gpu.minor) == (8, 0) else LANES
    return float(2 * lanes * gpu.multi_processor_count * gpu.clock_rate * 1e3)


def time_both(binary: Path, device: str, folder: Path, config: dict[str, Any]) -> None:
    place = device if device.startswith("cuda") else "cpu"
    print(torch.cuda.get_device_name(place) if place != "cpu" else "No GPU")
    for precision, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
        rounds = []
        for _ in range(ROUNDS):
            theirs = their_speeds(model.to(place))
            # kengine would stream its experts if transformers kept the GPU's memory.
            model.cpu()
            torch.cuda.empty_cache()
            rounds.append((*our_speeds(binary, device, folder, precision), *theirs))
        prefill, decode, peer_prefill, peer_decode = map(median, zip(*rounds, strict=True))
        for name, own, peer in [("prefill", prefill, peer_prefill), ("decode", decode, peer_decode)]:
            print(f"{name} in {precision}, tokens/s: transformers {peer:.1f}, kengine {own:.1f} ({own / peer:.2f}x)")
        if place != "cpu":
            print(f"prefill in {precision}: {prefill * prefill_flops(config) / peak_flops(place):.0%} of the FMA peak")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=8, help="of the timed model, which is published with 48")
    parser.add_argument("--small", action="store_true", help="times a far smaller model")
    arguments = parser.parse_args()
    # A machine with only a driver has NVIDIA's libraries among PyTorch's packages.
    bundled = [str(folder) for parent in site.getsitepackages() for folder in Path(parent).glob("nvidia/*/lib")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *bundled]))

    fixtures, failures = ROOT / "tests/fixtures/models", 0
    tiny = sorted([*(config.parent for config in fixtures.glob("*/config.json")), *fixtures.glob("gguf*/[!s]*.gguf")])
    config = QWEN3 | {"num_hidden_layers": arguments.layers} | (SMALL if arguments.small else {})
    with tempfile.TemporaryDirectory() as parent:
        large = Path(parent) / "random"
        write_checkpoint(large, config)
        for model in [*tiny, large]:
            different = list(differences(arguments.binary, arguments.device, model, 300 if model == large else 70))
            failures += len(different)
            print(f"FAIL {model.name}: {', '.join(different)}" if different else f"ok   {model.name}", flush=True)
        time_both(arguments.binary, arguments.device, large, config)
    return int(failures > 0)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
