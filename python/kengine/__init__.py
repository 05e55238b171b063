"""Runs Mixture-of-Experts models with probes, opens run folders as data frames, and records transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING

from kengine._errors import Error, InputError, ModelError, OutOfMemoryError, OutputError, ProbeError
from kengine._run import Generation, Run, open_run

if TYPE_CHECKING:
    from kengine._model import Model as Model
    from kengine._model import compare as compare
    from kengine._model import load as load
    from kengine._model import merge as merge
    from kengine._model import rerun as rerun
    from kengine._recorder import record as record
    from kengine._trace import Trace as Trace
else:
    _NEED_ENGINE = ["Model", "Trace", "compare", "load", "merge", "rerun"]

    def __getattr__(name: str) -> object:
        """PyTorch and the engine are optional and take time to import, so each is loaded when it is asked for."""
        from kengine._extras import require, require_engine

        if name == "record":
            require("record")
            return import_module("kengine._recorder").record
        if name in _NEED_ENGINE:
            require_engine()
            return getattr(import_module("kengine._model"), name)
        raise AttributeError(f"module 'kengine' has no attribute '{name}'")


# Without the names above, so that `import *` works in every installation.
__all__ = [
    "Error",
    "Generation",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
    "OutputError",
    "ProbeError",
    "Run",
    "open_run",
]
