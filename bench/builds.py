"""Times this build of kengine and another in turns, and prints the ratios of their speeds, and their peak memory."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness import BINARY, Outcome, describe_machine, kengine, tokens


@dataclass
class Work:
    name: str
    arguments: str
    items: list[list[int]]


WORKS = [
    Work("prefill 512", "run --max-tokens 1", [tokens(512)]),
    Work("decode 64", "run --max-tokens 65 --ignore-eos", [tokens(1)]),
    Work("decode 32, 16 sequences", "run --max-tokens 33 --ignore-eos", [tokens(1, 7 * item) for item in range(16)]),
    Work("score 24 short items", "score", [tokens(8 + item * 29 % 57, 13 * item) for item in range(24)]),
    Work("record 32 + 16 tokens", "record --max-tokens 16 --ignore-eos", [tokens(32)]),
    Work("sweep, sequence scope", "sweep --layers 12,20 --experts 0-3", [tokens(64, 13 * item) for item in range(4)]),
    Work("sweep, token scope", "sweep --scope token --layers 12,20", [tokens(64, 13 * item) for item in range(4)]),
]


def compare(work: Work, other: Path, rounds: int) -> str:
    ours: list[Outcome] = []
    theirs: list[Outcome] = []
    for number in range(rounds):
        # The builds swap places in each round, so that a drift in the machine's speed favours neither.
        for binary, outcomes in [(BINARY, ours), (other, theirs)][:: 1 if number % 2 else -1]:
            outcomes.append(kengine(work.arguments, work.items, binary))
    ratios = [their.seconds / our.seconds for our, their in zip(ours, theirs, strict=True)]
    seconds = [f"{median(outcome.seconds for outcome in side):.2f}" for side in (ours, theirs)]
    memory = [f"{max(outcome.peak_mb for outcome in side):.0f}" for side in (ours, theirs)]
    ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {' | '.join([work.name, *seconds, ratio, *memory])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other build's binary")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # These runs bring the weights into the page cache, and compile each build's probes.
    for binary in [arguments.other, BINARY]:
        outcome = kengine("record --max-tokens 1", [tokens(64)], binary)
    print(describe_machine(outcome))
    print("| work | seconds | the other's | times as fast | MB | the other's |\n|---|---|---|---|---|---|")
    for work in WORKS:
        print(compare(work, arguments.other, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
