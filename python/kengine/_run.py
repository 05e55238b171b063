"""A run folder: its record, and which of its files are tables."""

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
RECORD = "run.json"
_GENERATIONS = "generations.jsonl"
# Named like tables, or holding files that are, but only for kengine to read.
_INTERNAL = ("corpus.jsonl", "_inputs", "_shard", "progress")


class Run:
    """What `open_run` returns."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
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

    def __repr__(self) -> str:
        return f"<kengine.Run: {self.record.get('job')} in {self.folder}, with the tables {', '.join(self.tables)}>"


def open_run(folder: str | PathLike[str], *, unfinished: bool = False) -> Run:
    """Opens the folder that a job wrote. With `unfinished`, also one whose job failed, was stopped or still runs."""
    folder = Path(folder)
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
    if record.get("finished") is not True and not unfinished:
        cause = f" ({record['error']})" if record.get("error") else ""
        raise ValueError(f"the run in {folder} is unfinished{cause}: unfinished=True opens what there is of it")
    return Run(folder, record)


def _table_files(folder: Path, outputs: list[str]) -> dict[str, Path]:
    # The folder may also hold the user's own files, which the record does not list.
    own = [path for path in folder.iterdir() if path.name in outputs and path.name not in _INTERNAL]
    suffixes = {path.suffix for path in own}
    suffix = next((suffix for suffix in (".parquet", ".csv") if suffix in suffixes), ".jsonl")
    files = [file for path in own for file in (path.iterdir() if path.is_dir() else [path]) if file.suffix == suffix]
    files.append(folder / _GENERATIONS)
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files if file.is_file()}
