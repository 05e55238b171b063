"""Prunes Granite by each ranking of one sweep, and scores the checkpoints on text that the sweep did not see.

It times nothing. Give it a folder: the sweep is kept there, and is resumed or reused.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import BINARY, ROOT

SWEEP = ["--mode", "mask", "--scope", "token", "--confirm", "48", "--input", str(ROOT / "examples/corpus.jsonl")]
HELD_OUT = ["--input", str(ROOT / "examples/held-out.jsonl")]
RANKINGS = ["kl", "delta-nll", "reap", "frequency", "random --seed 0", "random --seed 1", "random --seed 2"]
KEPT = [24, 16]


def summary(*arguments: str) -> Any:
    command = [str(BINARY), *arguments, "--force", "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(sweep: Path) -> None:
    if not (sweep / "sweep.json").exists():
        summary("sweep", *SWEEP, "--out", str(sweep))
    for keep in KEPT:
        for ranking in RANKINGS:
            with tempfile.TemporaryDirectory() as out:
                pruned = summary("prune", str(sweep), "--keep", str(keep), "--by", *ranking.split(), "--out", out)
                # The checkpoint scores as this mask does, and the mask also gives the KL and an interval.
                cells = ",".join(f"{layer}:{expert}" for layer, expert in pruned["removed"])
                mask = ["--probe", "ablate", "--set", "ablate.mode=mask", "--set", f"ablate.cells={cells}"]
                held = summary("score", *HELD_OUT, *mask, "--out", out)
            print(
                f"keep {keep} by {ranking}: KL {pruned['kl']:.3f} on the corpus; held out: KL {held['kl']:.3f}, "
                f"NLL {held['untouched_nll']:.3f} {held['delta_nll']:+.3f} "
                f"({held['delta_nll_low']:.3f} to {held['delta_nll_high']:.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
