"""Finds the files that a job's plan names, and rewrites the plan with paths that hold on any node."""

import copy
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kengine._run import RECORD
from kengine.ray._binary import build_python_probe
from kengine.ray._job import Destination, Job, JobError, Plan
from kengine.ray._worker import LIBRARY, SHARD_FOLDER

# Larger weights are known by their path, size and time, so that they are not read to learn that a node has them.
_HASHED_BYTES = 64 << 20
# These files are copies of the weights for other programs, which often lie beside the safetensors.
_FOREIGN_WEIGHTS = (".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf")
_GGUF_PART = re.compile(r"(.*)-\d{5}(-of-\d{5}\.gguf)")


@dataclass(frozen=True)
class Artifact:
    """A node receives an artifact's files together, and caches them under `key`."""

    key: str
    files: dict[str, Path]
    """Each file's path within the artifact leads to its path on this machine."""


@dataclass(frozen=True)
class StagedJob:
    """A staged job is all that a node needs to run any shard. Its paths are relative to the shard's working folder."""

    binary: str
    plan: Plan
    destination: Destination
    stdin: str | None
    artifacts: dict[str, Artifact]
    """The keys are the folders in which the plan expects the artifacts."""
    original_paths: dict[str, str]
    """Each path on a node leads to the path that the user typed."""

    @property
    def key(self) -> str:
        """The key changes with anything that could change a shard, and not with the resources that a shard gets."""
        plan = {**self.plan, "model": {**self.plan["model"], "threads": None, "cache_bytes": None}}
        artifacts = [artifact.key for artifact in self.artifacts.values()]
        return _digest([self.binary, plan, self.destination["recipe"], artifacts, self.original_paths])

    def plan_file(self) -> str:
        """Returns the text of the file that `kengine exec` reads."""
        return json.dumps({"plan": self.plan, "destination": self.destination})

    def restore_paths(self, text: str) -> str:
        for staged, original in self.original_paths.items():
            text = text.replace(staged, original)
        return text


def stage(job: Job, binary: Path, node_binary: str | None, scratch: Path) -> StagedJob:
    """Streams and built probes are saved in `scratch`, which must last until the shards have run."""
    stager, plan, stdin = _Stager(job.out, binary, scratch), copy.deepcopy(job.plan), None
    plan["model"]["name"] = stager.model(plan["model"]["name"])
    if plan.get("against"):
        plan["against"] = stager.model(plan["against"])
    for source in plan["input"]["sources"]:
        if (contents := source["contents"]) == "stdin":
            stdin = stdin or stager.stdin()
        elif "file" in contents:
            contents["file"] = stager.path(contents["file"])
    for file in job.probe_files:
        entries, index, path = plan["probes"][file["list"]], file["index"], file["path"]
        staged = stager.probe(path) if file["list"] == "probes" else stager.option_file(path)
        entries[index] = entries[index].removesuffix(path) + staged
    # The wheel's command is only a script, and the program itself is in the extension module.
    name, program = (LIBRARY, Path(job.library)) if job.library else ("kengine", binary)
    node_binary = node_binary or stager.add("kengine", name, {name: program})
    # `force` lets a retried score start again, and does not keep a sweep from resuming.
    destination: Destination = {**job.destination, "out": SHARD_FOLDER, "force": True}
    return StagedJob(node_binary, plan, destination, stdin, stager.artifacts, stager.original_paths)


class _Stager:
    """Collects artifacts. Each public method returns the path that its artifact has on a node."""

    def __init__(self, out: Path, binary: Path, scratch: Path) -> None:
        self.artifacts: dict[str, Artifact] = {}
        self.original_paths: dict[str, str] = {}
        self._out, self._binary, self._scratch = out, binary, scratch

    def add(self, original: str, name: str, files: dict[str, Path]) -> str:
        """Adds an artifact of `files`, in which `name` stands for the path `original`."""
        folder = f"kengine-artifact-{len(self.artifacts)}"
        key = _digest([[path, _identity(file)] for path, file in sorted(files.items())])
        self.artifacts[folder] = Artifact(key, files)
        self.original_paths[f"{folder}/{name}"] = original
        return f"{folder}/{name}"

    def model(self, original: str) -> str:
        if not os.path.exists(original):
            # The name is a hub id, or a mistake that kengine will report.
            return original
        path, name = Path(original), self._checked_name(original)
        if path.is_dir():
            own = [file for file in path.iterdir() if file.is_file() and file.suffix not in _FOREIGN_WEIGHTS]
            return self.add(original, name, {f"{name}/{file.name}": file for file in own})
        if series := _GGUF_PART.fullmatch(name):
            matches = ((file, _GGUF_PART.fullmatch(file.name)) for file in path.parent.iterdir())
            parts = {file.name: file for file, match in matches if match and match.groups() == series.groups()}
            return self.add(original, name, parts)
        return self.path(original)

    def stdin(self) -> str:
        with (spool := self._spool()).open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        return self.add("stdin", "stdin", {"stdin": spool})

    def probe(self, original: str) -> str:
        if not os.path.isfile(original):
            raise JobError(f"the probe {original} is no plain file, and planning the job has already read it")
        if not original.endswith(".py"):
            return self.path(original)
        build_python_probe(self._binary, original, built := self._spool().with_suffix(".wasm"))
        return self.add(original, "probe.wasm", {"probe.wasm": built})

    def option_file(self, original: str) -> str:
        if os.path.basename(original) != RECORD or not os.path.exists(original):
            return self.path(original)
        # A recording's run.json stands for its whole folder.
        folder = os.path.dirname(original) or "."
        name = self._checked_name(folder)
        return self.add(original, f"{name}/{RECORD}", dict(_walk(Path(folder), name)))

    def path(self, original: str) -> str:
        if not os.path.exists(original):
            raise JobError(f"there is no file or folder {original}")
        path, name = Path(original), self._checked_name(original)
        if path.is_dir():
            return self.add(original, name, dict(_walk(path, name)))
        if path.is_file():
            return self.add(original, name, {name: path})
        # A pipe can be read only once.
        with path.open("rb") as pipe, (spool := self._spool()).open("wb") as file:
            shutil.copyfileobj(pipe, file)
        return self.add(original, name, {name: spool})

    def _checked_name(self, original: str) -> str:
        """A path keeps its last part, which may tell a format, and which probes see."""
        path, out = Path(original).resolve(), self._out.resolve()
        # The merge does not know what the shards have read, so it could not protect those files.
        if path.is_relative_to(out) or out.is_relative_to(path):
            raise JobError(f"--out {self._out} overlaps {original}, which this job reads: choose another --out")
        return os.path.basename(os.path.abspath(original))

    def _spool(self) -> Path:
        return self._scratch / str(len(self.artifacts))


def _walk(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        # kengine does not read hidden entries, such as .git, either.
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield f"{name}/{path.name}", path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, f"{name}/{path.name}")
        else:
            raise JobError(f"{path} is no plain file, and links to folders are not followed")


def _identity(path: Path) -> Any:
    found = path.stat()
    if found.st_size > _HASHED_BYTES and path.suffix in (".safetensors", ".gguf"):
        return [str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ino]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
