"""Checks what a probe passes to the engine. The bindings crash on a wrong value, without saying where."""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin, get_type_hints

from kengine_probe._handles import Stream, Tensor, TensorFile
from kengine_probe._vector import Vector


def integer(value: Any, signed: bool = False) -> int:
    low, high = (-(1 << 63), 1 << 63) if signed else (0, 1 << 32)
    if not low <= (number := operator.index(value)) < high:
        raise ValueError(f"{number} is not from {low} to {high - 1}")
    return number


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value


def converter(kind: Any, signed: bool = False) -> Callable[[Any], Any]:
    if get_origin(kind) in (Iterable, list):
        element = converter(get_args(kind)[0], signed)
        return lambda values: list(map(element, values))
    if kind == int | None:
        return lambda value: None if value is None else integer(value)
    if kind in (Stream, TensorFile):
        return lambda output: output._handle
    simple: dict[Any, Callable[[Any], Any]] = {int: lambda value: integer(value, signed), float: float, bool: bool}
    return simple.get(kind, _text)


class Guard:
    """Has the methods of one protocol, and passes them on while its handle is valid."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def _valid(self) -> Any:
        if self._handle is None:
            raise RuntimeError("what a hook is lent is valid only until it returns: copy what you need")
        return self._handle


def _method(name: str, declared: Any) -> Callable[..., Any]:
    signature, kinds = inspect.signature(declared), get_type_hints(declared)
    keys = list(signature.parameters)[1:]
    converters = [converter(kinds[key], signed=name == "append_integers") for key in keys]

    def method(self: Guard, *arguments: Any, **keywords: Any) -> Any:
        if not (keys or arguments or keywords):
            return getattr(self._valid(), name)()
        if keywords or len(arguments) != len(keys):
            arguments = signature.bind(self, *arguments, **keywords).args[1:]
        return getattr(self._valid(), name)(*map(operator.call, converters, arguments))

    return method


def guard_of(protocol: type, base: type = Guard) -> Any:
    methods = {name: _method(name, declared) for name, declared in vars(protocol).items() if not name.startswith("_")}
    return type(protocol.__name__, (base,), methods)


def _rows(rows: Iterable[int] | None) -> list[int] | None:
    if rows is None:
        return None
    listed = [*rows]
    # A mask would otherwise be read as rows 0 and 1.
    if any(isinstance(row, bool) for row in listed):
        raise TypeError("rows are indices, and not a mask")
    return [*map(integer, listed)]


def _held(vector: Any) -> Any:
    return (vector if isinstance(vector, Vector) else Vector(vector))._handle


class _Arithmetic(Guard):
    def sum(self, rows: Iterable[int] | None = None) -> Any:
        return self._valid().sum(_rows(rows))

    def mean(self, rows: Iterable[int] | None = None) -> Any:
        return self._valid().mean(_rows(rows))

    def sum_into(self, total: Vector, rows: Iterable[int] | None = None) -> None:
        if not isinstance(total, Vector):
            raise TypeError("sum_into needs a Vector, such as Vector.zeros(values.width())")
        self._valid().sum_into(_rows(rows), total._handle)

    def dot(self, vector: Any, rows: Iterable[int] | None = None) -> Any:
        return self._valid().dot(_rows(rows), _held(vector))

    def add(self, vector: Any, factor: Any = 1.0, rows: Iterable[int] | None = None) -> None:
        factors = [*map(float, factor)] if isinstance(factor, Iterable) else [float(factor)]
        self._valid().add(_rows(rows), _held(vector), factors)

    def numpy(self) -> Any:
        if not hasattr(handle := self._valid(), "numpy"):
            raise RuntimeError("the sandbox has no numpy: use sum, dot, add or read, or run the probe in process")
        return handle.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        view = self.numpy()
        return view.astype(dtype or view.dtype, copy=bool(copy))


TensorGuard = guard_of(Tensor, _Arithmetic)
