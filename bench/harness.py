"""Runs kengine and watches its time and memory. Linux only."""

import json
import os
import platform
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools/bench"
BINARY = Path(os.environ.get("KENGINE_BINARY", ROOT / "target/release/kengine"))
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
THREADS = len(os.sched_getaffinity(0))


@dataclass
class Outcome:
    summary: dict[str, Any]
    record: dict[str, Any]
    seconds: float
    # The most anonymous memory seen, which leaves out mapped files.
    peak_mb: float
    # The files of the run folder that were asked for.
    outputs: dict[str, bytes]

    def rows(self, name: str) -> list[Any]:
        return [json.loads(line) for line in self.outputs[name].splitlines()]


def tokens(count: int, start: int = 0) -> list[int]:
    """Real text, since random tokens would be routed unlike it. The passage repeats as needed."""
    passage = json.loads((ROOT / "tests/fixtures/expected/granite.json").read_text())["passage"]["input_ids"]
    return [passage[(start + index) % len(passage)] for index in range(count)]


def anonymous_mb(pid: int) -> float:
    found = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def kengine(arguments: str, items: list[list[int]], binary: Path = BINARY, outputs: tuple[str, ...] = ()) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in items))
        flags = f"{arguments} --input in.jsonl --out out --threads {THREADS}".split()
        start, peak = time.perf_counter(), 0.0
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([binary.resolve(), *flags], cwd=folder, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            peak = max(peak, anonymous_mb(process.pid))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if process.returncode != 0:
            raise SystemExit(f"kengine {arguments} failed: {(folder / 'log').read_text()}")
        record = json.loads((folder / "out/run.json").read_text())
        files = {name: path.read_bytes() for name in outputs if (path := folder / "out" / name).exists()}
        return Outcome(record["summary"], record, seconds, peak, files)


def stored_job(folder: Path, *arguments: str) -> Any:
    """Returns the summary of a job in `folder`. The job runs or resumes unless it has finished there."""
    record = folder / "run.json"
    if not (record.exists() and json.loads(record.read_text())["finished"]):
        subprocess.run([BINARY, *arguments, "--out", folder, "--force"], check=True, stdout=subprocess.DEVNULL)
    return json.loads(record.read_text())["summary"]


def describe_machine(outcome: Outcome) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else platform.machine()}, {THREADS} threads, kernel {outcome.record['kernel']}"
