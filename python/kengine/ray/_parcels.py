"""Finds the files that a job's arguments name, and gives them names that hold on any node."""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kengine._run import RECORD
from kengine.ray._binary import build_python_probe, inspect
from kengine.ray._job import Argument, Job, JobError

# Larger weights are known by their place, size and time, so that they are not read to learn that a node has them.
_HASHED_BYTES = 64 << 20
# Copies of the weights for other programs, which often lie beside the safetensors.
_FOREIGN_WEIGHTS = (".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf")
_GGUF_PART = re.compile(r"(.*)-\d{5}(-of-\d{5}\.gguf)")


@dataclass(frozen=True)
class Parcel:
    """Files that a node fetches together, and keeps under `key`."""

    key: str
    files: dict[str, Path]
    """Each one's path within the parcel, and where it lies on this machine."""


@dataclass
class Order:
    """All that a node needs to run any shard."""

    command: list[str] = field(default_factory=list)
    stdin: str | None = None
    parcels: dict[str, Parcel] = field(default_factory=dict)
    """By the folder in which the command expects each."""
    typed: dict[str, str] = field(default_factory=dict)
    """What the user typed for each path in the command."""
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Changes with anything that could change a shard."""
        keys = [parcel.key for parcel in self.parcels.values()]
        return _digest([self.command, keys, self.typed, self.environment])

    def as_typed(self, text: str) -> str:
        for sent, typed in self.typed.items():
            text = text.replace(sent, typed)
        return text


def pack(job: Job, binary: Path, node_binary: str | None, scratch: Path) -> Order:
    """Streams and built probes wait in `scratch`."""
    packer = _Packer(job, binary, scratch)
    order = packer.order
    words = [word for argument in job.arguments for word in packer.translate(argument).words()]
    order.command = [node_binary or packer.add("kengine", "kengine", {"kengine": binary}), *words]
    if kernel := os.environ.get("KENGINE_KERNEL"):
        order.environment["KENGINE_KERNEL"] = kernel
    return order


class _Packer:
    def __init__(self, job: Job, binary: Path, scratch: Path) -> None:
        self.order = Order()
        self._job, self._binary, self._scratch = job, binary, scratch

    def translate(self, argument: Argument) -> Argument:
        ways = {"--model": self._model, "--input": self._input, "--probe": self._probe, "--set": self._option}
        if argument.flag in ways and argument.value:
            return replace(argument, value=ways[argument.flag](argument.value))
        return argument

    def add(self, typed: str, name: str, files: dict[str, Path]) -> str:
        """Returns the path that stands for `typed` on a node, where it is `name` in a parcel of `files`."""
        folder = f"kengine-parcel-{len(self.order.parcels)}"
        key = _digest([[path, _identity(file)] for path, file in sorted(files.items())])
        self.order.parcels[folder] = Parcel(key, files)
        self.order.typed[f"{folder}/{name}"] = typed
        return f"{folder}/{name}"

    def _model(self, typed: str) -> str:
        path = Path(typed)
        if not path.exists():
            # A hub id, or a mistake that kengine will name.
            return typed
        name = self._checked_name(typed)
        if path.is_dir():
            own = [file for file in path.iterdir() if file.is_file() and file.suffix not in _FOREIGN_WEIGHTS]
            return self.add(typed, name, {f"{name}/{file.name}": file for file in own})
        if series := _GGUF_PART.fullmatch(name):
            matches = ((file, _GGUF_PART.fullmatch(file.name)) for file in path.parent.iterdir())
            parts = {file.name: file for file, match in matches if match and match.groups() == series.groups()}
            return self.add(typed, name, parts)
        return self._whole(typed)

    def _input(self, typed: str) -> str:
        if typed != "-":
            return self._whole(typed)
        with (spool := self._spool()).open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        self.order.stdin = self.add("stdin", "stdin", {"stdin": spool})
        return typed

    def _probe(self, typed: str) -> str:
        # A file's own name may hold an equals sign.
        name = typed if os.path.isfile(typed) else typed.split("=", 1)[-1]
        alias = typed.removesuffix(name)
        if not os.path.isfile(name):
            return typed
        if not name.endswith(".py"):
            return alias + self._whole(name)
        (built := self._spool()).write_bytes(build_python_probe(self._binary, name))
        return alias + self.add(name, "probe.wasm", {"probe.wasm": built})

    def _option(self, typed: str) -> str:
        option, _, value = typed.partition("=")
        if not os.path.exists(value) or option not in self._file_options():
            return typed
        if os.path.basename(value) != RECORD:
            return f"{option}={self._whole(value)}"
        # A recording's record stands for its folder.
        folder = os.path.dirname(value) or "."
        name = self._checked_name(folder)
        return f"{option}={self.add(value, f'{name}/{RECORD}', dict(_walk(Path(folder), name)))}"

    def _file_options(self) -> set[str]:
        """Other options' values, such as 3 or logits, may be the names of files by chance."""
        return {
            f"{probe['name']}.{option['name']}"
            for argument in self._job.arguments
            if argument.flag == "--probe" and argument.value
            for probe in inspect(self._binary, argument.value)
            for option in probe["options"]
            if option["kind"] in ("file", "recording")
        }

    def _whole(self, typed: str) -> str:
        path = Path(typed)
        if not path.exists():
            raise JobError(f"there is no file or folder {typed}")
        name = self._checked_name(typed)
        if path.is_dir():
            return self.add(typed, name, dict(_walk(path, name)))
        if path.is_file():
            return self.add(typed, name, {name: path})
        # A pipe can be read only once.
        with path.open("rb") as pipe, (spool := self._spool()).open("wb") as file:
            shutil.copyfileobj(pipe, file)
        return self.add(typed, name, {name: spool})

    def _checked_name(self, typed: str) -> str:
        """A path keeps its last part, which may tell a format, and which probes see."""
        path, out = Path(typed).resolve(), self._job.out.resolve()
        # The merge does not know what the shards have read, so it could not protect it.
        if path.is_relative_to(out) or out.is_relative_to(path):
            raise JobError(f"--out {self._job.out} overlaps {typed}, which this job reads: choose another --out")
        return os.path.basename(os.path.abspath(typed))

    def _spool(self) -> Path:
        return self._scratch / str(len(self.order.parcels))


def _walk(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        # Such as .git, which kengine does not read either.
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
