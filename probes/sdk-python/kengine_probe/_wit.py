"""The bindings that the toolchain generates. Outside a build there are none, and the SDK serves only for its types."""

from importlib import import_module
from typing import Any


def _interface(name: str) -> Any:
    try:
        return import_module(f"wit_world.imports.{name}")
    except ModuleNotFoundError:
        return None


types, model, output, recordings = map(_interface, ["types", "model", "output", "recordings"])
