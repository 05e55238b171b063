"""Prefill and decode beside llama.cpp on the same bf16 weights and threads, and kengine's memory."""

import json
import subprocess
from pathlib import Path
from statistics import median

from harness import THREADS, TOOLS, describe_machine, kengine, tokens

ROUNDS = 5
PREFILL = 512
DECODE = 64


def llama_cpp(file: Path = TOOLS / "granite-bf16.gguf") -> list[float]:
    flags = f"-t {THREADS} -p {PREFILL} -n {DECODE} -r 1 -o json".split()
    command = [str(TOOLS / "build/bin/llama-bench"), "-m", str(file), *flags]
    return [test["avg_ts"] for test in json.loads(subprocess.run(command, check=True, capture_output=True).stdout)]


def ours(flags: str) -> list[float]:
    """As in llama-bench, decoding starts from an empty context."""
    prefill = kengine(f"run --max-tokens 1 {flags}", [tokens(PREFILL)])
    decode = kengine(f"run --max-tokens {DECODE + 1} --ignore-eos {flags}", [tokens(1)])
    return [prefill.summary["prefill_tokens_per_second"], decode.summary["decode_tokens_per_second"]]


def main() -> None:
    # This also brings the weights into the page cache.
    single = kengine(f"run --max-tokens {DECODE} --ignore-eos --probe route-dump", [tokens(PREFILL)])
    print(describe_machine(single))
    # Taking turns spreads any drift of the machine over all three.
    rounds = [(llama_cpp(), ours(""), ours("--probe route-dump")) for _ in range(ROUNDS)]
    for index, test in enumerate([f"prefill {PREFILL}", f"decode {DECODE}"]):
        peer, plain, probed = (median(speeds[index] for speeds in engine) for engine in zip(*rounds, strict=True))
        print(
            f"{test}, tokens/s: llama.cpp {peer:.1f}, kengine {plain:.1f} ({plain / peer:.2f}x), "
            f"with route-dump {probed:.1f} ({probed / peer:.2f}x)"
        )

    print(f"memory beyond the weights, {PREFILL} + {DECODE} tokens with route-dump: {single.peak_mb:.0f} MB")
    for count in [50, 500]:
        many = kengine(
            "run --max-tokens 2 --ignore-eos --probe route-dump", [tokens(32, item) for item in range(count)]
        )
        print(f"memory beyond the weights, {count} items of 32 + 2 tokens: {many.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
