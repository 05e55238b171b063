"""Reads the tokens of a recording, a goldens file or a file of items, and writes a recording's folder."""

import gzip
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

_FORMAT_VERSION = 1
_RECORD, _GENERATIONS, _STAGES, _ROUTES = "run.json", "generations.jsonl", "stage-dump", "route-dump"


@dataclass
class Item:
    id: Any
    prompt: list[int]
    followed: list[int] | None = None


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _parse(text: str, place: object) -> Any:
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{place} is not a JSON object")
    return parsed


def read_lines(path: Path) -> list[dict[str, Any]]:
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [_parse(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def read_followed(path: Path) -> list[Item]:
    if path.is_dir():
        record = _parse(_read_text(path / _RECORD), path / _RECORD)
        if record.get("job") != "record" or record.get("finished") is not True:
            raise ValueError(f"{path} holds no finished recording")
        if record.get("format_version") != _FORMAT_VERSION:
            raise ValueError(f"{path} has a format version that this package does not read")
        lines = read_lines(path / _GENERATIONS)
    else:
        lines = _parse(_read_text(path), path).get("prompts", [])
    try:
        return [
            Item(
                line.get("id", line.get("prompt")), line["input_ids"], line.get("followed_ids") or line["generated_ids"]
            )
            for line in lines
        ]
    except (KeyError, AttributeError, TypeError):
        raise ValueError(f"an item of {path} lacks input_ids or generated_ids") from None


def check_destination(out: Path, force: bool, followed: Path | None) -> None:
    if followed and followed.resolve().is_relative_to(out.resolve()) and followed.is_dir():
        raise ValueError(f"writing to {out} would destroy {followed}, which is followed")
    if not any((out / name).exists() for name in (_RECORD, _GENERATIONS, _STAGES, _ROUTES)):
        return
    record = _parse(_read_text(out / _RECORD), out / _RECORD) if (out / _RECORD).is_file() else {}
    if record.get("job") != "record" or "kengine_version" in record:
        raise ValueError(f"{out} holds results that this package did not write: choose another folder")
    if not force:
        raise ValueError(f"{out} holds an earlier recording: force replaces it")


class Folder:
    """It says that it is unfinished until `finish`."""

    def __init__(self, out: Path, facts: dict[str, Any]) -> None:
        self._out, self._items = out, 0
        self._record = {"format_version": _FORMAT_VERSION, "job": "record", "finished": False} | facts
        out.mkdir(parents=True, exist_ok=True)
        self._save_record()
        (out / _GENERATIONS).write_text("")
        for part in (out / _STAGES, out / _ROUTES):
            if part.exists():
                shutil.rmtree(part)
            part.mkdir()

    def add(self, line: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        def is_route(name: str) -> bool:
            return not {"experts", "weights", "scores"}.isdisjoint(name.split("."))

        for part in (_STAGES, _ROUTES):
            own = {name: values for name, values in tensors.items() if is_route(name) == (part == _ROUTES)}
            save_file(own, self._out / part / f"pass-{self._items}.safetensors")
        with (self._out / _GENERATIONS).open("a") as generations:
            generations.write(json.dumps(line) + "\n")
        self._items += 1

    def finish(self) -> None:
        self._record |= {"finished": True, "summary": {"items": self._items}}
        self._save_record()

    def _save_record(self) -> None:
        draft = self._out / f".{_RECORD}"
        draft.write_text(json.dumps(self._record, indent=2) + "\n")
        os.replace(draft, self._out / _RECORD)
