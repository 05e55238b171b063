"""Checks what a probe passes to the engine. The bindings crash on a wrong value, without saying where."""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin, get_type_hints

from kengine_probe._handles import Stream, TensorFile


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


def _method(name: str, declared: Any) -> Callable[..., Any]:
    signature, kinds = inspect.signature(declared), get_type_hints(declared)
    keys = list(signature.parameters)[1:]
    converters = [converter(kinds[key], signed=name == "append_integers") for key in keys]

    def method(self: Guard, *arguments: Any, **keywords: Any) -> Any:
        if self._handle is None:
            raise RuntimeError("what a hook is lent is valid only until it returns: copy what you need")
        if not (keys or arguments or keywords):
            return getattr(self._handle, name)()
        if keywords or len(arguments) != len(keys):
            arguments = signature.bind(self, *arguments, **keywords).args[1:]
        return getattr(self._handle, name)(*map(operator.call, converters, arguments))

    return method


def guard_of(protocol: type) -> Any:
    methods = {name: _method(name, declared) for name, declared in vars(protocol).items() if not name.startswith("_")}
    return type(protocol.__name__, (Guard,), methods)
