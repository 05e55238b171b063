"""What the driver asks of kengine on its own machine."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from kengine.ray._job import Job, JobError
from kengine.ray._worker import cache_folder


def find_binary(chosen: str | None) -> Path:
    beside = None if chosen else shutil.which("kengine", path=sysconfig.get_path("scripts"))
    if not (found := beside or shutil.which(chosen or "kengine")):
        raise JobError(f"cannot run {chosen}" if chosen else "kengine is not on the PATH: name it with --kengine")
    return Path(found).absolute()


def cause(stderr: str) -> str:
    """kengine's last line."""
    return stderr.strip().rpartition("\n")[2].removeprefix("error: ")


def inspect(binary: Path, probe: str) -> list[dict[str, Any]]:
    """Describes each probe that one --probe stands for."""
    command = [str(binary), "probe", "inspect", "--json", "--", probe]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode != 0:
        raise JobError(cause(done.stderr))
    described = json.loads(done.stdout)
    return list(described.get("probes", [described]))


def build_python_probe(binary: Path, source: str) -> bytes:
    """The nodes need no toolchain then, and all run the same bytes, without which their shards would not merge."""
    digest = inspect(binary, source)[0]["sha256"].encode()
    # Inspecting has built it into the cache, where an entry is the digest and then the component.
    for entry in (cache_folder() / "python").glob("*"):
        with entry.open("rb") as file:
            if file.read(len(digest)) == digest:
                return file.read()
    raise JobError(f"the build of {source} is not in {cache_folder()}: set KENGINE_CACHE to a folder that is writable")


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
