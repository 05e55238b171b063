"""What recording whole stages adds to a run, and the memory that `compare` takes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import BINARY, TOOLS, describe_machine, kengine, tokens

ROUNDS = 3
MAX_RATIO = 2
MAX_MB = 500
WORK = {"512 + 1 tokens": (1, 512, 1), "16 + 64 tokens": (1, 16, 64), "32 items of 32 + 16 tokens": (32, 32, 16)}


def compare(count: int, length: int) -> float:
    with tempfile.TemporaryDirectory(dir=TOOLS) as name:
        folder = Path(name)
        items = "".join(f'{{"input_ids": {tokens(length, item)}}}\n' for item in range(count))
        (folder / "in.jsonl").write_text(items)
        for flags in ["--input in.jsonl --max-tokens 4 --out f32", "--follow f32 --precision bf16 --out bf16"]:
            subprocess.run([BINARY, "record", *flags.split()], cwd=folder, check=True, capture_output=True)
        size, start = sum(path.stat().st_size for path in folder.rglob("*.safetensors")), time.perf_counter()
        process = subprocess.Popen([BINARY, "compare", "f32", "bf16"], cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            raise SystemExit("kengine compare failed")
    peak_mb = usage.ru_maxrss * 1024 / 1e6
    print(f"compare of {size / 1e9:.1f} GB: {time.perf_counter() - start:.1f} s, {peak_mb:.0f} MB in all")
    return peak_mb


def main() -> int:
    print(describe_machine(kengine("record --max-tokens 1", [tokens(64)])))
    ratios = []
    for title, (count, length, more) in WORK.items():
        items, flags = [tokens(length, item) for item in range(count)], f"--max-tokens {more} --ignore-eos"
        rounds = [[kengine(f"{job} {flags}", items).seconds for job in ["run", "record"]] for _ in range(ROUNDS)]
        plain, recorded = (median(seconds) for seconds in zip(*rounds, strict=True))
        ratios.append(recorded / plain)
        print(f"{title}: run {plain:.2f} s, record {recorded:.2f} s ({ratios[-1]:.2f}x)", flush=True)
    peaks = [compare(1, 64), compare(8, 512)]
    return int(max(ratios) > MAX_RATIO or max(peaks) >= MAX_MB)


if __name__ == "__main__":
    sys.exit(main())
