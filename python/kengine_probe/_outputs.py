import threading
from numbers import Integral, Real
from typing import Any

from kengine_probe import _wit
from kengine_probe._guards import guard_of, integer
from kengine_probe._handles import Stream, TensorFile

# The name of each kind of column, and what stands in for a null there.
_KINDS: dict[object, tuple[str, object]] = {
    bool: ("Boolean", False),
    int: ("Int64", 0),
    float: ("Float64", 0.0),
    str: ("Text", ""),
    list[float]: ("Vector", []),
    list[int]: ("Integers", []),
}
_Stream, _TensorFile = guard_of(Stream), guard_of(TensorFile)
_FLUSH_ROWS = 1 << 14


class _Unsent(threading.local):
    """The tables with rows that wait for the hook's end. Probes in process may run on several threads at once."""

    def __init__(self) -> None:
        self.tables: list[Table] = []


_unsent = _Unsent()


def flush_all() -> None:
    while _unsent.tables:
        _unsent.tables.pop()._flush()


def _checked(kind: object, column: str, value: Any) -> Any:
    """The bindings would crash on a value of another type, without naming it."""
    if kind is float and isinstance(value, (int, float, Real)):
        return float(value)
    # NumPy's scalars are not Python's own.
    if kind is int and isinstance(value, (int, Integral)):
        return integer(value, signed=True)
    if kind is bool and type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    if kind is str and isinstance(value, str):
        return value
    if not isinstance(kind, type) and not isinstance(value, str | int | float):
        return [_checked(float if kind == list[float] else int, column, element) for element in value]
    raise TypeError(f"the column {column} cannot hold {value!r}")


class Table:
    """A table in the probe's folder, such as `Table("counts", layer=int, share=float)`.

    A column is bool, int, float, str, list[float] or list[int]. Any cell may be None.
    """

    def __init__(self, name: str, /, **columns: object) -> None:
        if wrong := [column for column, kind in columns.items() if kind not in _KINDS]:
            raise TypeError(f"the column {wrong[0]} cannot be of the kind {columns[wrong[0]]}")
        self._columns = {column.removesuffix("_"): kind for column, kind in columns.items()}
        types = _wit.types
        specs = [
            types.ColumnSpec(key, types.ColumnKind[_KINDS[kind][0].upper()]) for key, kind in self._columns.items()
        ]
        self._handle = _wit.output.open_table(name, specs)
        self._rows: list[list[Any]] = []

    def add(self, *cells: object) -> None:
        """Adds a row, with a cell for each column in order."""
        if len(cells) != len(self._columns):
            raise ValueError(f"a row has {len(cells)} cells, but its table has {len(self._columns)} columns")
        columns = zip(self._columns.items(), cells, strict=True)
        row = [None if cell is None else _checked(kind, column, cell) for (column, kind), cell in columns]
        if not self._rows:
            _unsent.tables.append(self)
        self._rows.append(row)
        if len(self._rows) >= _FLUSH_ROWS:
            flush_all()

    def _flush(self) -> None:
        columns = []
        for kind, cells in zip(self._columns.values(), zip(*self._rows, strict=True), strict=True):
            name, placeholder = _KINDS[kind]
            filled = getattr(_wit.types, f"Cells_{name}")([placeholder if cell is None else cell for cell in cells])
            columns.append(_wit.types.Column(filled, [row for row, cell in enumerate(cells) if cell is None]))
        self._rows.clear()
        self._handle.append(columns)


def open_stream(name: str) -> Stream:
    """A file of that name in the probe's folder."""
    stream: Stream = _Stream(_wit.output.open_stream(name))
    return stream


def open_tensors(name: str) -> TensorFile:
    """`NAME.safetensors` in the probe's folder."""
    tensors: TensorFile = _TensorFile(_wit.output.open_tensors(name))
    return tensors
