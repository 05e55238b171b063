"""Times kengine and its peers in turns, on the same weights and threads, and prints the ratios with their spread."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median, quantiles

from harness import BINARY, THREADS, TOOLS, describe_machine, kengine, tokens
from peers import gguf, llama_cpp, transformers

DECODE = 64
# Decoding a token reads Granite's 428.6 million active weights, in bf16.
DECODE_GB = 0.857
PAIRS = 40
PROMPT = "The capital of Peru is"
# A cell costs less the higher its layer, so these have the mean of all 24.
LAYERS = "1,4,7,10,13,16,19,22"
# At token scope a cell costs more the more popular its expert, so all are swept.
EXPERTS = {"sequence": "0-1", "token": "0-31"}


def prefill(count: int, flags: str = "") -> float:
    return float(kengine(f"run --max-tokens 1 {flags}", [tokens(count)]).summary["prefill_tokens_per_second"])


def decode(flags: str = "", sequences: int = 1, count: int = DECODE) -> float:
    items = [tokens(1, 7 * index) for index in range(sequences)]
    summary = kengine(f"run --max-tokens {count + 1} --ignore-eos {flags}", items).summary
    return float(summary["decode_tokens_per_second"])


def scoring(lengths: list[int]) -> float:
    outcome = kengine("score", [tokens(length, 13 * index) for index, length in enumerate(lengths)])
    return float(outcome.summary["tokens"] / outcome.seconds)


def sweeping(scope: str) -> float:
    """Cells a second, over the whole command."""
    outcome = kengine(f"sweep --scope {scope} --layers {LAYERS} --experts {EXPERTS[scope]}", [tokens(512)])
    return float(outcome.summary["cells"] / outcome.seconds)


def starts(*command: object) -> float:
    """The inverse of the median time until the first output."""
    seconds = []
    for _ in range(7):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with subprocess.Popen(
                list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as process:
                first = process.stdout and process.stdout.read(1)
                seconds.append(time.perf_counter() - start)
            if not first or process.returncode != 0:
                raise SystemExit(f"{command[0]} failed")
    return 1 / median(seconds)


# In the order of a round, with what is compared close together. More is always faster.
MEASURES: dict[str, Callable[[], float]] = {
    "transformers f32": lambda: transformers("f32", 512),
    "prefill": lambda: prefill(512),
    "prefill, route-dump": lambda: prefill(512, "--probe route-dump"),
    "llama.cpp prefill": lambda: llama_cpp("bf16", prompt=512),
    "prefill bf16": lambda: prefill(512, "--precision bf16"),
    "transformers bf16": lambda: transformers("bf16", 512),
    "long prefill": lambda: prefill(4096),
    "llama.cpp long prefill": lambda: llama_cpp("bf16", prompt=4096),
    "llama.cpp decode": lambda: llama_cpp("bf16", generated=DECODE),
    "decode": decode,
    "decode 16": lambda: decode(sequences=16),
    "decode Q8_0": lambda: decode(f"--model {gguf('Q8_0')}"),
    "llama.cpp Q8_0": lambda: llama_cpp("Q8_0", generated=DECODE),
    "decode Q4_K_M": lambda: decode(f"--model {gguf('Q4_K_M')}"),
    "llama.cpp Q4_K_M": lambda: llama_cpp("Q4_K_M", generated=DECODE),
    "decode int8": lambda: decode(f"--model {gguf('Q4_K_M')} --precision int8"),
    "prefill int8": lambda: prefill(512, f"--model {gguf('Q4_K_M')} --precision int8"),
    "llama.cpp prefill Q4_K_M": lambda: llama_cpp("Q4_K_M", prompt=512),
    "short items": lambda: scoring([8 + index * 29 % 57 for index in range(256)]),
    "long items": lambda: scoring([512] * 6),
    "gradient sweep": lambda: 1 / kengine("sweep --method gradient", [tokens(512), tokens(512, 13)]).seconds,
    "plain score": lambda: 1 / kengine("score", [tokens(512), tokens(512, 13)]).seconds,
    "sequence sweep": lambda: sweeping("sequence"),
    "transformers cell": lambda: median(transformers("f32", 512, all_logits=True) for _ in range(3)) / 512,
    "token sweep": lambda: sweeping("token"),
    "start": lambda: starts(BINARY, "run", "--prompt", PROMPT, "--max-tokens", 1, "--threads", THREADS),
    "llama.cpp start": lambda: starts(TOOLS / "first-token", gguf("bf16"), THREADS, PROMPT),
}


@dataclass
class Row:
    work: str
    ours: str
    peer: str
    peer_name: str
    in_seconds: bool = False


ROWS = [
    Row("prefill 512, f32", "prefill", "transformers f32", "transformers f32"),
    Row("prefill 512, f32", "prefill", "llama.cpp prefill", "llama.cpp bf16"),
    Row("prefill 512, bf16", "prefill bf16", "transformers bf16", "transformers bf16"),
    Row("prefill 512, bf16", "prefill bf16", "llama.cpp prefill", "llama.cpp bf16"),
    Row("prefill 4096, f32", "long prefill", "llama.cpp long prefill", "llama.cpp bf16"),
    Row("decode", "decode", "llama.cpp decode", "llama.cpp bf16"),
    Row("decode, Q8_0", "decode Q8_0", "llama.cpp Q8_0", "llama.cpp"),
    Row("decode, Q4_K_M", "decode Q4_K_M", "llama.cpp Q4_K_M", "llama.cpp"),
    Row("decode, Q4_K_M in int8", "decode int8", "llama.cpp Q4_K_M", "llama.cpp"),
    Row("prefill 512, Q4_K_M in int8", "prefill int8", "llama.cpp prefill Q4_K_M", "llama.cpp"),
    Row("decode, 16 sequences", "decode 16", "decode", "one sequence"),
    Row("256 items of 8 to 64 tokens", "short items", "long items", "items of 512"),
    Row("a cell at sequence scope", "sequence sweep", "transformers cell", "transformers f32", in_seconds=True),
    Row("a cell at token scope", "token sweep", "transformers cell", "transformers f32", in_seconds=True),
    Row("a gradient sweep", "gradient sweep", "plain score", "a plain score", in_seconds=True),
    Row("prefill with route-dump", "prefill, route-dump", "prefill", "no probe"),
    Row("start to first token", "start", "llama.cpp start", "llama.cpp", in_seconds=True),
]


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def show(rows: list[Row], speeds: dict[str, list[float]]) -> None:
    print(
        f"Memory reads {spread(speeds['bandwidth'], 1)} GB/s, and f32 peaks at {spread(speeds['peak'], 0)} GFLOP/s.\n"
    )
    print("| work | kengine | peer | | times as fast |\n|---|---|---|---|---|")
    for row in rows:
        rates = [median(speeds[name]) for name in (row.ours, row.peer)]
        ours, peer = (f"{1 / rate:.3f} s" if row.in_seconds else f"{rate:.1f} tok/s" for rate in rates)
        ratios = [own / other for own, other in zip(speeds[row.ours], speeds[row.peer], strict=True)]
        print(f"| {row.work} | {ours} | {row.peer_name} | {peer} | {spread(ratios, 2)} |")


def machine_limits() -> list[float]:
    """The memory's bandwidth in GB/s, and the peak of f32 in GFLOP/s."""
    output = subprocess.run([TOOLS / "machine", str(THREADS)], check=True, capture_output=True).stdout
    return [float(limit) for limit in output.split()]


def show_bandwidth_share() -> None:
    """The bandwidth of a shared machine drifts, so each short decode has a reading of its own."""
    shares = [decode(count=DECODE // 2) * DECODE_GB / machine_limits()[0] for _ in range(PAIRS // 2)]
    low, middle, high = quantiles(shares)
    print(f"Decoding reads at {middle:.0%} of the memory's bandwidth (quartiles {low:.0%} and {high:.0%}).")


def show_costs() -> None:
    """What the noise of a few long runs would hide."""
    ratios = []
    for pair in range(PAIRS):
        order = ["", "--probe route-dump"][:: 1 if pair % 2 else -1]
        rates = {flags: decode(flags, count=DECODE // 4) for flags in order}
        ratios.append(rates["--probe route-dump"] / rates[""])
    low, middle, high = quantiles(ratios)
    print(f"Decoding with route-dump is {middle:.3f} times as fast (quartiles {low:.3f} and {high:.3f}).")
    for work, count, limit in [("prefill", 512, 1), ("decode", 1, DECODE + 1)]:
        summary = kengine(f"run --max-tokens {limit} --ignore-eos --probe route-dump", [tokens(count)]).summary
        share = summary["probe_seconds"]["route-dump"] / (summary["prefill_seconds"] + summary["decode_seconds"])
        print(f"route-dump's hooks take {share:.2%} of {work}.")


def show_memory() -> None:
    peaks = {count: kengine("run --max-tokens 1", [tokens(count)]).peak_mb for count in [512, 2048, 4096]}
    print(
        "Memory beyond the weights: " + ", ".join(f"{peak:.0f} MB at {count} tokens" for count, peak in peaks.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", metavar="WORDS", default="", help="only the work whose name has them, such as decode")
    parser.add_argument("--kernel", help="kengine's kernel, such as avx2. The peers keep their own")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if arguments.only in row.work]
    if not rows or arguments.rounds < 1:
        parser.error("that leaves nothing to measure")
    if arguments.kernel:
        os.environ["KENGINE_KERNEL"] = arguments.kernel

    # This also brings the weights into the page cache.
    print(describe_machine(kengine("run --max-tokens 1", [tokens(512)])))
    for kind in ["bf16", "Q8_0", "Q4_K_M"]:
        gguf(kind).read_bytes()
    speeds: dict[str, list[float]] = defaultdict(list)
    for number in range(1, arguments.rounds + 1):
        for name, limit in zip(["bandwidth", "peak"], machine_limits(), strict=True):
            speeds[name].append(limit)
        for name, measure in MEASURES.items():
            if any(name in (row.ours, row.peer) for row in rows):
                speeds[name].append(measure())
                print(f"round {number}, {name}: {speeds[name][-1]:.4g} a second", file=sys.stderr)
    show(rows, speeds)
    if arguments.only in "decode":
        print()
        show_bandwidth_share()
        show_costs()
    if not arguments.only:
        show_memory()


if __name__ == "__main__":
    main()
