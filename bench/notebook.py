"""What a trace, a NumPy probe and an edit of a sandboxed Python probe cost. Run scripts/test first."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles

import numpy as np
from harness import BINARY, MODEL, ROOT, THREADS, tokens

sys.path.insert(0, str(ROOT / "python"))

import kengine  # noqa: E402
from kengine_probe import Pass, Probe, Tensor, model  # noqa: E402

SANDBOXED = """
from kengine_probe import Probe, Vector, model

class Sums(Probe):
    def configure(self):
        self.sums = [[Vector.zeros(model.hidden_size()) for _ in range(model.experts())] for _ in range(model.layers())]

    def contribution(self, layer, expert, values):
        values.sum_into(self.sums[layer][expert])
"""


class Means(Probe):
    """Averages every expert's output"""

    def configure(self) -> None:
        self.sums = np.zeros((model.layers(), model.experts(), model.hidden_size()))
        self.counts = np.zeros((model.layers(), model.experts()))

    def contribution(self, layer: int, expert: int, values: Tensor) -> None:
        rows = values.numpy()
        self.sums[layer, expert] += rows.sum(axis=0)
        self.counts[layer, expert] += len(rows)


class Clock(Probe):
    """Times a pass"""

    def begin_pass(self, walk: Pass) -> None:
        self.began = time.perf_counter()

    def end_pass(self, walk: Pass) -> None:
        self.ended = time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(title: str, ours: Callable[[], float], peer: Callable[[], float], pairs: int) -> None:
    ours(), peer()
    low, middle, high = quantiles(ours() / peer() for _ in range(pairs))
    print(f"{title}: {middle:.3f}x (quartiles {low:.3f} and {high:.3f})")


def measure(granite: kengine.Model, count: int, pairs: int, script: Path) -> None:
    ids = tokens(count)

    def forward() -> float:
        """A score's last token is not fed, so this one feeds as many rows as the trace, with logits for each."""
        granite.score([tokens(count + 1)], probes=[clock := Clock()])
        return clock.ended - clock.began

    def trace(*probes: Probe) -> float:
        return seconds(lambda: granite.trace(ids, probes=probes))

    def probed(*probes: Path) -> float:
        summary = granite.generate([ids], max_tokens=32, ignore_eos=True, probes=probes).summary or {}
        return float(summary["prefill_seconds"] + summary["decode_seconds"])

    show(f"{count} tokens, a trace against the forward pass", trace, forward, pairs)
    show(f"{count} tokens, the NumPy probe against a plain trace", lambda: trace(Means()), trace, pairs)
    show(f"{count} + 32 tokens, the sandboxed sums against no probe", lambda: probed(script), probed, 5)


def main() -> None:
    os.environ["PATH"] += f":{ROOT}/.tools/probes/bin"
    granite = kengine.load(MODEL, threads=THREADS, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "sums.py")).write_text(SANDBOXED)
        measure(granite, 6, 40, script)
        measure(granite, 128, 15, script)

        def after_edit(number: int) -> float:
            script.write_text(f"{SANDBOXED}# {number}")
            command = [
                str(BINARY),
                "run",
                "--prompt",
                "The capital of Peru is",
                "--max-tokens",
                "1",
                "--probe",
                str(script),
            ]
            return seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))

        print(f"From an edit to the end of `run`: {median(map(after_edit, range(5))):.2f} s")


if __name__ == "__main__":
    main()
