"""Measures the share of a job's work that only one thread can do. It needs Linux's `perf`.

The job runs on one thread while `perf` samples its call stack. A sample is parallel if it lies inside one of rayon's
tasks, and serial otherwise. Starting and ending the process count as serial too. A loop of only a few tasks counts as
parallel, so the share is a lower bound for a machine with many cores.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from harness import BINARY, tokens

SAMPLES_A_SECOND = 100
TASK_FRAMES = ("rayon::iter::plumbing", "rayon_core::join")
JOBS = {
    "prefill of 8 x 512 tokens": ("run --max-tokens 1", 8),
    "16 cells at sequence scope, 512 tokens": ("sweep --scope sequence --layers 4,20 --experts 0-7", 1),
    "64 cells at token scope, 512 tokens": ("sweep --scope token --layers 4,20", 1),
    "a gradient sweep of 4 x 512 tokens": ("sweep --method gradient", 4),
}


def call_stacks(arguments: str, items: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"input_ids": tokens(512, 13 * index)}) + "\n" for index in range(items))
        Path(folder, "in.jsonl").write_text("".join(lines))
        record = f"perf record --quiet -o samples -e cpu-clock -F {SAMPLES_A_SECOND} --call-graph dwarf,32768".split()
        job = [str(BINARY), *f"{arguments} --input in.jsonl --out out --threads 1".split()]
        subprocess.run(record + job, cwd=folder, check=True, capture_output=True)
        script = ["perf", "script", "-i", "samples", "--no-inline", "-F", "comm,ip,sym"]
        return (
            subprocess.run(script, cwd=folder, check=True, capture_output=True, text=True).stdout.strip().split("\n\n")
        )


if __name__ == "__main__":
    for work, (arguments, items) in JOBS.items():
        stacks = call_stacks(arguments, items)
        serial = sum(not any(frame in stack for frame in TASK_FRAMES) for stack in stacks)
        print(f"{work}: {serial} of {len(stacks)} samples are serial, or {serial / len(stacks):.1%}", flush=True)
