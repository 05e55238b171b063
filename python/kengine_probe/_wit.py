"""The bindings to the engine. A build generates them, and `kengine._guest` puts its own here for a probe in process."""

from importlib import import_module
from typing import Any


def _generated(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        return None


types, model, output, recordings, host = (
    _generated(f"wit_world.imports.{name}") for name in ["types", "model", "output", "recordings", "host"]
)
results = _generated("componentize_py_types")
