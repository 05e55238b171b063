"""Runs kengine on the driver's own machine, to plan a job, build its probes and merge its shards."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

from kengine.ray._job import Job, JobError


def find_binary(chosen: str | None) -> Path:
    beside = None if chosen else shutil.which("kengine", path=sysconfig.get_path("scripts"))
    if not (found := beside or shutil.which(chosen or "kengine")):
        raise JobError(f"cannot run {chosen}" if chosen else "kengine is not on the PATH: name it with --kengine")
    return Path(found).absolute()


def error_message(stderr: str) -> str:
    """Returns kengine's error, which is the last line that it writes."""
    return stderr.strip().rpartition("\n")[2].removeprefix("error: ")


def _output(binary: Path, *words: str) -> str:
    """Returns what a command prints. The command gets no stdin, which may hold the job's input."""
    command = [str(binary), *words]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode != 0:
        raise JobError(error_message(done.stderr) or f"{binary} exited with {done.returncode}")
    return done.stdout


def plan_job(binary: Path, words: list[str]) -> Job:
    """Has kengine parse and check `words`, which are all that follows the driver's own options."""
    words = words[1:] if words[:1] == ["--"] else words
    if words[:1] not in (["sweep"], ["score"]):
        raise JobError("name the job, sweep or score, after the options of kengine-ray")
    try:
        return Job(**json.loads(_output(binary, "plan", *words)))
    except JobError:
        # A valid job may have these words too, as its prompt, so they ask for help only where there is no plan.
        if "--help" in words or "-h" in words:
            raise JobError(f"the job's flags are kengine's: see `kengine {words[0]} --help`") from None
        raise


def build_python_probe(binary: Path, source: str, out: Path) -> None:
    """One build serves all nodes, so they need no toolchain. Shards merge only if their probes have the same bytes."""
    _output(binary, "probe", "build", f"--out={out}", "--", source)


def merge(binary: Path, shards: list[Path], job: Job) -> int:
    flags = [f"--out={job.out}", *["--force"] * job.force, *["--json"] * job.json]
    with subprocess.Popen([binary, "merge", *shards, *flags], stdin=subprocess.DEVNULL) as process:
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise
    return status if status >= 0 else 128 - status
