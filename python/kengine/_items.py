"""Turns what a method is given as its items into files for the engine to read, or into values."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from kengine._errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

Path: TypeAlias = str | os.PathLike[str]
Item: TypeAlias = str | Iterable[int] | Mapping[str, Any]
"""A text, token ids, or the fields of a line of JSON Lines."""
Items: TypeAlias = "Item | Path | DataFrame | Iterable[Item] | Iterable[os.PathLike[str]]"

# Scoring a file's name would give a plausible wrong number, so a string like this is always a path.
_FILE_NAME = re.compile(r"[^\n]*\.(jsonl|json|csv|tsv|parquet|txt)(\.gz)?", re.IGNORECASE)


def fields_of(item: Item) -> dict[str, Any]:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Mapping):
        return {str(name): value for name, value in item.items()}
    if isinstance(item, bytes) or not isinstance(item, Iterable):
        raise InputError(f"an item is a text, a list of token ids or a dictionary, and not {type(item).__name__}")
    return {"input_ids": item.tolist() if hasattr(item, "tolist") else [*item]}


def split(items: Items) -> tuple[list[Path], list[dict[str, Any]] | None]:
    """Returns the files to read, or else the items as values."""
    if isinstance(items, os.PathLike):
        return [items], None
    if isinstance(items, str) and _FILE_NAME.fullmatch(items) and (os.path.exists(items) or " " not in items):
        return [items], None
    if (pandas := sys.modules.get("pandas")) and isinstance(items, pandas.DataFrame):
        if not items.columns.is_unique:
            raise InputError("two columns of the data frame have one name")
        # A named index is data, such as the items' ids.
        has_own_index = all(name is not None and name not in items.columns for name in items.index.names)
        items = (items.reset_index() if has_own_index else items).to_dict("records")
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        return [], [fields_of(items)]
    listed: list[Any] = items.tolist() if hasattr(items, "tolist") else [*items]
    if listed and all(isinstance(item, os.PathLike) for item in listed):
        return listed, None
    if listed and all(isinstance(item, Integral) for item in listed):
        return [], [fields_of(listed)]
    return [], [*map(fields_of, listed)]


def plain(value: Any) -> Any:
    """Gives `json` a value of NumPy's or pandas' in a form that it can write."""
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes | set):
        raise InputError(f"an item cannot hold {type(value).__name__}")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
