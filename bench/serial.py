"""Measures the share of a job's work that only one thread can do. It needs Linux and an otherwise idle machine.

The job gets many more threads than there are cores, so that several are runnable whenever there is parallel work. The
serial share is the time during which only one is, over the job's time on one thread. It is a lower bound, because an
idle thread stays runnable for up to 0.3 ms.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from harness import BINARY, tokens

THREADS = 16
JOBS = {
    "prefill of 8 x 512 tokens": ("run --max-tokens 1", 8),
    "a sweep at sequence scope": ("sweep --scope sequence --layers 4,20 --experts 0-3", 1),
    "a sweep at token scope": ("sweep --scope token --layers 4,20", 1),
}


def runnable_threads() -> int:
    """Counts the machine's runnable threads, without the one that asks."""
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1


def watch(arguments: str, items: int, threads: int) -> tuple[float, float]:
    """Returns the seconds that the command takes, and those in which at most one thread is runnable."""
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"input_ids": tokens(512, 13 * index)}) + "\n" for index in range(items))
        Path(folder, "in.jsonl").write_text("".join(lines))
        command = [str(BINARY), *f"{arguments} --input in.jsonl --out out --threads {threads}".split()]
        start = last = time.perf_counter()
        alone = 0.0
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                time.sleep(0.0005)
                before, last = last, time.perf_counter()
                alone += (last - before) * (runnable_threads() <= 1)
        if process.returncode != 0:
            raise SystemExit(f"kengine {arguments} failed")
        return last - start, alone


if __name__ == "__main__":
    for work, (arguments, items) in JOBS.items():
        (whole, _), (_, serial) = (watch(arguments, items, threads) for threads in (1, THREADS))
        print(f"{work}: {serial:.2f} s of {whole:.1f} s, or {serial / whole:.1%}", flush=True)
