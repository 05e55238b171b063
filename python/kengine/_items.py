"""Turns what a method is given as its items into files for the engine to read, or into values."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from kengine._errors import InputError
from kengine._words import is_collection

if TYPE_CHECKING:
    from pandas import DataFrame

Path: TypeAlias = str | os.PathLike[str]
Item: TypeAlias = str | Iterable[int] | Mapping[str, Any]
"""A text, token ids, or the fields of a line of JSON Lines."""
Items: TypeAlias = "Item | Path | DataFrame | Iterable[Item] | Iterable[os.PathLike[str]]"

# Scoring a file's name would give a plausible wrong number, so a string like this is always a path.
_FILE_NAME = re.compile(r"[^\n]*\.(jsonl|json|csv|tsv|parquet|txt)(\.gz)?", re.IGNORECASE)
_FIELDS = {"text", "prompt", "input_ids", "messages"}


def _is_path(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if _FILE_NAME.fullmatch(item):
        return os.path.exists(item) or " " not in item
    return os.sep in item.strip(os.sep) and os.path.isdir(item)


def _is_one_item(items: Any) -> bool:
    """A row of a data frame is iterable too, and its index holds the names of its fields."""
    pandas = sys.modules.get("pandas")
    is_row = pandas is not None and isinstance(items, pandas.Series) and not _FIELDS.isdisjoint(items.index)
    return is_row or isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable)


def fields_of(item: Any) -> dict[str, Any]:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, bytes) or not isinstance(item, Iterable):
        raise InputError(f"an item is a text, a list of token ids or a dictionary, and not {type(item).__name__}")
    if _is_one_item(item):
        return {str(name): _unbatched(value) if name == "input_ids" else value for name, value in dict(item).items()}
    elements = _unbatched(item)
    if any(isinstance(element, str) for element in elements):
        raise InputError("an item is one text or one list of token ids, and not a list of texts")
    return {"messages" if elements and isinstance(elements[0], Mapping) else "input_ids": elements}


def _unbatched(ids: Any) -> Any:
    """A tokenizer returns its tensors as a batch of one."""
    if getattr(ids, "ndim", 1) == 2 and len(ids) == 1:
        ids = ids[0]
    return ids.tolist() if hasattr(ids, "tolist") else [*ids] if is_collection(ids) else ids


def split(items: Any) -> tuple[list[Path], list[dict[str, Any]] | None]:
    """Returns the files to read, or else the items as values."""
    if _is_path(items):
        return [items], None
    if (pandas := sys.modules.get("pandas")) and isinstance(items, pandas.DataFrame):
        if not items.columns.is_unique:
            raise InputError("two columns of the data frame have one name")
        # A named index is data, such as the items' ids.
        has_own_index = all(name is not None and name not in items.columns for name in items.index.names)
        items = (items.reset_index() if has_own_index else items).to_dict("records")
    if _is_one_item(items):
        return [], [fields_of(items)]
    listed: list[Any] = items.tolist() if hasattr(items, "tolist") else [*items]
    if listed and all(map(_is_path, listed)):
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
