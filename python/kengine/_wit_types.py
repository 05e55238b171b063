"""The WIT's types for a probe in process, with the names and fields that componentize-py generates for the sandbox."""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

Access = Enum("Access", "READ WRITE")
OptionKind = Enum("OptionKind", "BOOLEAN INTEGER NUMBER TEXT INTEGERS NUMBERS TEXTS FILE RECORDING")
ColumnKind = Enum("ColumnKind", "BOOLEAN INT64 FLOAT64 TEXT VECTOR INTEGERS")


@dataclass
class Err(Exception):
    value: str


@dataclass
class Case:
    """A case of the variant `value` or `cells`."""

    name: str
    value: Any


def __getattr__(name: str) -> Any:
    variant, _, case = name.partition("_")
    if variant not in ("Value", "Cells"):
        raise AttributeError(name)
    return partial(Case, case)


@dataclass
class Row:
    pass_: int
    item: int
    position: int
    token: int


@dataclass
class Ranked:
    index: int
    value: float


@dataclass
class Summary:
    minimum: float
    maximum: float
    mean: float
    norm: float
    non_finite: int


@dataclass
class Digest:
    sum: float
    sq: float
    max: float
    hash: int


@dataclass
class Recorded:
    positions: list[int]
    width: int
    values: list[float]


@dataclass
class HookUse:
    hook: str
    access: Access


@dataclass
class OptionSpec:
    name: str
    help: str
    kind: OptionKind
    fallback: Case | None
    required: bool
    choices: list[str]
    per_pass: bool


@dataclass
class Manifest:
    name: str
    version: str
    about: str
    options: list[OptionSpec]
    hooks: list[HookUse]
    row_local: bool


@dataclass
class ColumnSpec:
    name: str
    kind: ColumnKind


@dataclass
class Column:
    cells: Case
    nulls: list[int]
