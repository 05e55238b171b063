"""Prefill and decode beside llama.cpp on the same quantised files."""

import subprocess
import tempfile
from pathlib import Path
from statistics import median

from generation import llama_cpp, ours
from harness import TOOLS

ROUNDS = 3


def main() -> None:
    for kind in ["Q8_0", "Q4_K_M"]:
        with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
            file = Path(folder) / "granite.gguf"
            command = [str(TOOLS / "build/bin/llama-quantize"), str(TOOLS / "granite-bf16.gguf"), str(file), kind]
            subprocess.run(command, check=True, capture_output=True)
            rounds = [(llama_cpp(file), ours(f"--model {file}")) for _ in range(ROUNDS)]
        for index, test in enumerate(["prefill", "decode"]):
            peer, own = (median(speeds[index] for speeds in engine) for engine in zip(*rounds, strict=True))
            print(f"{kind} {test}, tokens/s: llama.cpp {peer:.1f}, kengine {own:.1f} ({own / peer:.2f}x)")


if __name__ == "__main__":
    main()
