"""A run folder: its record, and which of its files are tables."""

import html
import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
RECORD = "run.json"
_REPORT = "report.html"
_GENERATIONS = "generations.jsonl"
# Named like tables, or holding files that are, but only for kengine to read.
_INTERNAL = ("corpus.jsonl", "_inputs", "_shard", "progress")


class Scratch(os.PathLike[str]):
    """A temporary folder, which is removed when nothing refers to it any more."""

    def __init__(self) -> None:
        self._path = tempfile.mkdtemp(prefix="kengine-")
        weakref.finalize(self, shutil.rmtree, self._path, ignore_errors=True)

    def __fspath__(self) -> str:
        return self._path

    def __getstate__(self) -> None:
        raise TypeError("a run in a temporary folder cannot be pickled or copied: give the job `out`")


class Run(os.PathLike[str]):
    """A job's results. It stands for its folder wherever a path is wanted, and a notebook shows its report."""

    def __init__(self, folder: Path, record: dict[str, Any], scratch: Scratch | None = None) -> None:
        self.folder, self._scratch = folder, scratch
        self.record = record
        self.summary: dict[str, Any] | None = record.get("summary")
        self._files = _table_files(folder, record.get("outputs", []))
        self.tables = tuple(sorted(self._files))

    def table(self, name: str) -> "DataFrame":
        """Reads one of `tables`, such as "cells" or "route-dump/routes"."""
        if name not in self._files:
            raise KeyError(f"{self.folder} has no table {name}: it has {', '.join(self.tables) or 'none'}")
        from kengine._tables import read_table

        try:
            return read_table(self._files[name], name, is_complete=self.record.get("finished") is True)
        except ValueError as error:
            raise ValueError(f"cannot read {self._files[name]}: {error}") from None

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str | None:
        if not (report := self.folder / _REPORT).is_file():
            return None
        # The frame keeps the page's style and scripts apart from the notebook's.
        page, style = html.escape(report.read_text("utf-8")), "width: 100%; height: 640px; border: 0"
        return f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        return f"<kengine.Run: {self.record.get('job')} in {self.folder}, with the tables {', '.join(self.tables)}>"


class Generation(Run):
    """What `Model.generate` returns."""

    @property
    def texts(self) -> list[str | None]:
        """Each item's answer, in order. A model without a tokenizer has only the ids in the table `generations`."""
        with (self.folder / _GENERATIONS).open("rb") as lines:
            return [json.loads(line)["text"] for line in lines]


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise FileNotFoundError(f"{folder} is no run folder: it has no {RECORD}")
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except ValueError as error:
        raise ValueError(f"{folder / RECORD} is not JSON: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise ValueError(f"{folder} is no run folder: its {RECORD} has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(f"a later kengine wrote {folder}: upgrade this package")
    return record


def open_run(folder: str | os.PathLike[str], *, unfinished: bool = False) -> Run:
    """Opens the folder that a job wrote. With `unfinished`, also one whose job failed, was stopped or still runs."""
    record = read_record(path := Path(folder))
    if record.get("finished") is not True and not unfinished:
        cause = f" ({record['error']})" if record.get("error") else ""
        raise ValueError(f"the run in {path} is unfinished{cause}: unfinished=True opens what there is of it")
    return Run(path, record, folder._scratch if isinstance(folder, Run) else None)


def _table_files(folder: Path, outputs: list[str]) -> dict[str, Path]:
    # The folder may also hold the user's own files, which the record does not list.
    own = [path for path in folder.iterdir() if path.name in outputs and path.name not in _INTERNAL]
    suffixes = {path.suffix for path in own}
    suffix = next((suffix for suffix in (".parquet", ".csv") if suffix in suffixes), ".jsonl")
    files = [file for path in own for file in (path.iterdir() if path.is_dir() else [path]) if file.suffix == suffix]
    files.append(folder / _GENERATIONS)
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files if file.is_file()}
