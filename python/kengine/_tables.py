"""Reads a table of any format into a data frame with the same types."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

# Columns that are text whatever they hold. The text formats do not say so themselves.
_TEXT = {
    "items": {"id"},
    "generations": {"id", "text"},
    "prompts": {"id"},
    "labels": {"label", "value"},
    "cells_by_label": {"label", "value"},
    "sets_by_label": {"label", "value"},
    "matched_sets_by_label": {"label", "value"},
    "contrasts": {"label", "value"},
    "expert-atlas/atlas": {"label"},
    "expert-atlas/experts": {"top_label"},
}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")

# How kengine spells each kind in CSV. A float always has a point or an exponent, and no number has a leading zero.
_INTEGER = r"0|-?[1-9]\d*"
_FLOAT = r"-?(0|[1-9]\d*)(\.\d*[1-9]|\.0|(\.\d*[1-9])?e[+-]?[1-9]\d*)"
_ELEMENT = rf'({_INTEGER}|{_FLOAT}|"(NaN|-?Infinity)")'
# It puts no apostrophe before text that Rust reads as a number, so one that stands there is the text's own.
_OWN_APOSTROPHE = r"(?i)^'[+-](inf|infinity|nan|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)$"


def read_table(path: Path, name: str, is_complete: bool) -> pd.DataFrame:
    if path.suffix == ".parquet":
        table = pyarrow.parquet.ParquetFile(path).read()
        columns = dict(zip(table.column_names, table.columns, strict=True))
    else:
        data = path.read_bytes()
        # A kill can cut the last row anywhere, even within a number.
        data = data if is_complete else data[: data.rfind(b"\n") + 1]
        cells, typed = (_csv_cells(data), _from_csv) if path.suffix == ".csv" else (_jsonl_cells(data), _from_json)
        # A label is never a list or a NaN, so one that looks like it is text.
        columns = {key: typed(values, key in _TEXT.get(name, ()), name == "items") for key, values in cells.items()}
    # Arrow's types keep a null apart from NaN, and an integer an integer beside a null.
    wide = {key: column.cast(_widened(column.type)) for key, column in columns.items()}
    return pa.table(wide).to_pandas(types_mapper=pd.ArrowDtype)


def _widened(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(pa.int64() if pa.types.is_null(kind.value_type) else _widened(kind.value_type))
    if pa.types.is_integer(kind):
        return pa.int64()
    # Most columns that hold only nulls are figures that were not measured.
    return pa.float64() if pa.types.is_floating(kind) or pa.types.is_null(kind) else kind


def _jsonl_cells(data: bytes) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    rows = 0
    for number, line in enumerate(io.BytesIO(data), 1):
        if line.isspace():
            continue
        try:
            row = json.loads(line).items()
        except (ValueError, AttributeError):
            raise ValueError(f"line {number} is not a JSON object") from None
        for key, value in row:
            if key not in columns:
                columns[key] = [None] * rows
            columns[key].append(value)
        rows += 1
        # A line of a recording may leave fields out.
        if len(row) < len(columns):
            for values in columns.values():
                values.extend([None] * (rows - len(values)))
    return columns


def _from_json(values: list[Any], is_text: bool, is_label: bool) -> pa.Array:
    def number(value: Any) -> Any:
        if isinstance(value, list):
            return [number(element) for element in value]
        return float(value) if value in _NOT_FINITE else value

    def text(value: Any) -> str | None:
        is_plain = value is None or isinstance(value, str)
        return value if is_plain else json.dumps(value, separators=(",", ":"), ensure_ascii=False)

    words = {value for value in values if isinstance(value, str)}
    if is_text or (words and (is_label or not words.issubset(_NOT_FINITE))):
        return pa.array([text(value) for value in values], pa.string())
    has_lists = isinstance(next((value for value in values if value is not None), None), list)
    try:
        return pa.array([number(value) for value in values] if words or has_lists else values)
    except (pa.ArrowException, OverflowError):
        raise ValueError("a column holds values of several kinds") from None


def _csv_cells(data: bytes) -> dict[str, pa.ChunkedArray]:
    if not data:
        return {}
    names = next(csv.reader(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="")))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        # A row must fit in a block.
        pyarrow.csv.ReadOptions(block_size=1 << 28),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )
    return dict(zip(_unprotected(pa.array(table.column_names)).to_pylist(), table.columns, strict=True))


def _from_csv(cells: pa.ChunkedArray, is_text: bool, is_label: bool) -> pa.Array | pa.ChunkedArray:
    def all_match(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(cells, f"^({pattern})$")).as_py())

    if is_text:
        return _unprotected(cells)
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    floats = _FLOAT if is_label else f"{_FLOAT}|NaN|-?Infinity"
    for pattern, kind in ((_INTEGER, pa.int64()), (floats, pa.float64()), ("true|false", pa.bool_())):
        if all_match(pattern):
            try:
                return cells.cast(kind)
            except pa.ArrowInvalid:
                # Too many digits for an integer that kengine wrote.
                break
    if not is_label and all_match(rf"\[({_ELEMENT}(,{_ELEMENT})*)?\]"):
        return _from_json([cell and json.loads(cell) for cell in cells.to_pylist()], False, False)
    return _unprotected(cells)


def _unprotected(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Without the apostrophe that keeps a spreadsheet from running text as a formula."""
    bare = pc.replace_substring_regex(cells, r"^'([=+\-@\t\r])", r"\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(cells, _OWN_APOSTROPHE), cells, bare)
