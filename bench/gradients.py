"""Sets the gradient method beside exact sweeps and plain runs of Granite, on about 1,500 tokens of mixed text.

Give it a folder, in which the sweeps are kept, and are resumed or reused. DATA holds GSM8K's `gsm8k-train.jsonl` and
`gsm8k-test.jsonl`, and WikiText-2's `wikitext2-valid.txt`.
"""

import argparse
import json
import statistics
import textwrap
from pathlib import Path
from typing import Any

from harness import describe_machine, kengine, stored_job
from scipy.stats import spearmanr

PIECES = 5
PIECE_CHARACTERS = 380


def mixed_text(data: Path, start: int) -> list[dict[str, str]]:
    """Returns pieces of Wikipedia, of maths and of Python's own source, from the `start`-th of each kind on."""
    paragraphs = [line.strip() for line in (data / "wikitext2-valid.txt").open() if len(line) > PIECE_CHARACTERS]
    problems = [json.loads(line) for line in (data / "gsm8k-train.jsonl").open()]
    source = Path(textwrap.__file__).read_text() + Path(statistics.__file__).read_text()
    kinds = {
        "prose": paragraphs[::20],
        "maths": [f"{problem['question']}\n{problem['answer']}" for problem in problems],
        "code": ["def " + part for part in source.split("def ")[1:] if len(part) > PIECE_CHARACTERS],
    }
    pieces = ((kind, text) for kind, texts in kinds.items() for text in texts[start : start + PIECES])
    return [{"text": text[:PIECE_CHARACTERS], "kind": kind} for kind, text in pieces]


def write_corpus(path: Path, items: list[dict[str, str]]) -> str:
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return str(path)


def cells(folder: Path) -> dict[tuple[int, int], Any]:
    rows = json.loads((folder / "sweep.json").read_text())["cells"]
    return {(row["layer"], row["expert"]): row for row in rows if row["kl"] is not None}


def report_speed(corpus: Path) -> None:
    items = [json.loads(line)["input_ids"] for line in corpus.open()]
    sweep = "sweep --method gradient --mode mask"
    before, estimate, after = (kengine(command, items) for command in ("score", sweep, "score"))
    plain = (before.seconds + after.seconds) / 2
    print(f"{describe_machine(before)}: a plain run takes {before.seconds:.1f} s and {after.seconds:.1f} s")
    print(f"the estimate takes {estimate.seconds / plain:.2f} plain runs and {estimate.peak_mb:.0f} MB")
    tenfold = kengine(sweep, items * 10)
    print(
        f"ten times the corpus takes {tenfold.seconds / estimate.seconds:.1f} times as long, {tenfold.peak_mb:.0f} MB"
    )


def report_accuracy(folder: Path, corpus: str, experts: str) -> None:
    stored_job(folder / "exact", "sweep", "--mode", "mask", "--experts", experts, "--input", corpus)
    estimated, exact = cells(folder / "map"), cells(folder / "exact")
    print(f"{len(exact)} exact cells; the strongest of layer 5 is estimated to be", end=" ")
    print(max((cell for cell in estimated if cell[0] == 5), key=lambda cell: estimated[cell]["kl"]))
    for own, truth in [("kl", "kl"), ("frequency", "kl"), ("reap", "kl"), ("delta_nll", "delta_nll")]:
        sides = [estimated[cell][own] for cell in exact], [row[truth] for row in exact.values()]
        print(f"Spearman of {own} with the exact {truth}: {spearmanr(*sides).statistic:.3f}")
    ratios = [estimated[cell]["kl"] / row["kl"] for cell, row in exact.items()]
    low, *_, high = statistics.quantiles(ratios, n=20)
    print(f"ratio to the exact KL: median {statistics.median(ratios):.2f}, 90% from {low:.2f} to {high:.2f}")


def report_pruning(folder: Path, held_out: str) -> None:
    for keep, rounds in [(24, 4), (16, 8)]:
        for name, flags in {"reap": ["--by", "reap"], "once": [], "rounds": ["--rounds", str(rounds)]}.items():
            job = ["prune", str(folder / "map"), "--keep", str(keep), "--held-out", held_out, *flags]
            pruned = stored_job(folder / f"{name}-{keep}", *job)
            print(f"keep {keep}, {name}: held-out KL {pruned['kl']:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["speed", "accuracy", "pruning"])
    parser.add_argument("--experts", default="4,13,22,31", help="the experts that are measured exactly")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    corpus = write_corpus(folder / "mixed.jsonl", mixed_text(arguments.data, 0))
    held_out = write_corpus(folder / "held-out.jsonl", mixed_text(arguments.data, PIECES))
    swept = stored_job(folder / "map", "sweep", "--method", "gradient", "--mode", "mask", "--input", corpus)
    print(f"{swept['tokens']} tokens in {swept['items']} items", flush=True)
    if arguments.only in (None, "speed"):
        report_speed(folder / "map/corpus.jsonl")
    if arguments.only in (None, "accuracy"):
        report_accuracy(folder, corpus, arguments.experts)
    if arguments.only in (None, "pruning"):
        report_pruning(folder, held_out)


if __name__ == "__main__":
    main()
