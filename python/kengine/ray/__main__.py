"""Runs a sweep or a score in shards on Ray, and merges them here. The nodes need no disk in common."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from kengine._extras import require
from kengine._terminal import fail, note
from kengine.ray._binary import find_binary, merge, plan_job
from kengine.ray._cluster import connected
from kengine.ray._job import JobError
from kengine.ray._shard_store import MAX_SHARDS, ShardStore, check_out
from kengine.ray._staging import stage

_EPILOG = """\
The job is written as for kengine, and needs --out. Its --threads are the CPUs of each shard (default: all of the
smallest node), and --device cuda gives each shard one GPU.

example:
  kengine-ray --address head:6379 --shards 16 sweep --input corpus.jsonl --threads 8 --out runs/map
"""


class _Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def _count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not a number from {least} to {most}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kengine-ray",
        usage="%(prog)s [OPTIONS] sweep|score ... --out DIR",
        description=__doc__,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.error = fail  # type: ignore[method-assign, assignment]
    add = parser.add_argument
    add("--address", metavar="HOST:PORT", help="of the cluster (default: RAY_ADDRESS, or a new one on this machine)")
    add("--shards", metavar="N", type=_count(1, MAX_SHARDS), help="(default: as many as can run at once)")
    add("--retries", metavar="N", type=_count(0, 1000), default=3, help="for each shard (default: 3)")
    add("--kengine", metavar="PATH", help="the binary (default: the one beside this Python, or on the PATH)")
    add("--node-kengine", metavar="PATH", help="a binary that the nodes have (default: they are sent this machine's)")
    add("job", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _stop(number: int, frame: FrameType | None) -> None:
    raise _Stopped(number)


def _run(options: argparse.Namespace) -> int:
    require("ray")
    binary = find_binary(options.kengine)
    job = plan_job(binary, options.job)
    check_out(job)
    with tempfile.TemporaryDirectory(prefix="kengine-ray-") as scratch:
        staged = stage(job, binary, options.node_kengine, Path(scratch))
        with ShardStore(job, staged.key, options.shards) as store:
            if store.count is None or store.missing():
                with connected(options.address or os.environ.get("RAY_ADDRESS")):
                    # This module imports Ray, which must not happen before `connected` has set its environment.
                    from kengine.ray._shards import run_shards

                    run_shards(job, staged, store, options.retries)
            status = merge(binary, store.folders(), job)
            if status == 0:
                store.remove()
            return status


def main() -> None:
    options = _parser().parse_args()
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    try:
        sys.exit(_run(options))
    except (JobError, OSError, ImportError) as error:
        fail(error)
    except _Stopped as stop:
        note("Stopped.")
        sys.exit(stop.status)


if __name__ == "__main__":
    main()
