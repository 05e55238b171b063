"""Runs an instance of `Probe` in this process. It has no sandbox, but calls the same host as a component does."""

import ctypes
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from kengine import _wit_types
from kengine._errors import InputError, ProbeError
from kengine._native import Host
from kengine_probe import Probe, _wit
from kengine_probe._glue import Glue, describe_failure


class _Running(threading.local):
    """The host of the hook that this thread is in."""

    host: Host | None = None


_running = _Running()


def is_in_hook() -> bool:
    return _running.host is not None


def _host() -> Host:
    if _running.host is None:
        raise RuntimeError("this works only in a probe's methods while it runs, from `configure` on")
    return _running.host


class _Handle:
    """A resource of the WIT, whose methods are the host's."""

    def __init__(self, host: Host, kind: str, rep: int = 0) -> None:
        self._host, self._kind, self.rep = host, kind, rep

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, f"{self._kind}.{method}")

    def _call(self, name: str, *arguments: Any) -> Any:
        for other in arguments:
            if isinstance(other, _Handle) and other._host is not self._host:
                raise RuntimeError(
                    f"the {other._kind} belongs to another probe or an earlier run: make it in configure"
                )
        return self._host.call(name, self, *arguments)

    def numpy(self) -> Any:
        return np.asarray(self._host.view())


class _Owned(_Handle):
    def __deepcopy__(self, _: object) -> "_Owned":
        return self

    def __del__(self) -> None:
        # The engine closes what is still open when the run ends.
        with suppress(RuntimeError):
            self.drop()


def _function(name: str) -> Callable[..., Any]:
    return lambda *arguments: _host().call(name, *arguments)


def _constructor(name: str, kind: str) -> Any:
    return lambda *arguments: _Owned(_host(), kind, _host().call(name, *arguments))


_wit.types = _wit.results = _wit_types
_wit.model = SimpleNamespace(**{name: _function(f"model.{name}") for name in ["fact", "token_text", "logits"]})
_wit.recordings = SimpleNamespace(
    **{name: _function(f"recordings.{name}") for name in ["item_count", "tokens", "read"]}
)
_wit.output = SimpleNamespace(
    **{f"open_{kind}": _constructor(f"output.open_{kind}", kind) for kind in ["table", "stream", "tensors"]}
)
_wit.host = SimpleNamespace(Vector=_constructor("vector.new", "vector"))
_wit.host.Vector.zeros = _constructor("vector.zeros", "vector")

# The resources that each method is lent after its other arguments.
_LENT = {"configure": ["setup"], "begin_pass": ["pass"], "end_pass": ["pass"], "finish": []}
_LENT |= {"scores": ["tensor", "candidates"], "routing": ["routing"]}
_LENT |= {hook: ["tensor"] for hook in ["contribution", "stage", "logits"]}


class Guest:
    """One run of an instance. The extension sets `host`, and calls `describe` and `call` from the engine's threads."""

    host: Host

    def __init__(self, probe: Probe) -> None:
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", type(probe).__name__)
        self.probe, self.name = probe, probe.name or "-".join(words).lower() or "probe"
        self.error: BaseException | None = None
        self._thread: int | None = None
        self._interrupted: set[int] = set()
        if "writes" in vars(probe):
            raise ProbeError(f"probe {self.name}: set `writes` in the class, and not on an instance")
        try:
            self._glue = Glue(type(probe), self.name, lambda: probe)
        except TypeError as error:
            raise ProbeError(f"probe {self.name}: {error}") from None

    def given_options(self) -> dict[str, object]:
        return {f"{self.name}.{key}": value for key, value in vars(self.probe).get("_given", {}).items()}

    def __enter__(self) -> "Guest":
        if vars(self.probe).setdefault("_is_running", id(self)) != id(self):
            raise InputError(f"probe {self.name} is given twice, or is already running")
        return self

    def __exit__(self, *_: object) -> None:
        attributes = vars(self.probe)
        del attributes["_is_running"]
        # The options get the user's own objects back, so that a change to a list counts in the next run.
        given = attributes.get("_given", {})
        attributes |= {option._attribute: given[option._key] for option in self._glue.options if option._key in given}
        # An interruption that came just too late must not wait for the thread's next hook.
        for thread in self._interrupted:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), None)

    def describe(self) -> Any:
        return self._glue.describe()

    def call(self, method: str, *arguments: Any) -> None:
        host = _running.host = self.host
        if method == "configure":
            self._lent = {name: [_Handle(host, kind) for kind in kinds] for name, kinds in _LENT.items()}
        try:
            self._thread = threading.get_ident()
            self._glue.call(method, *arguments, *self._lent[method])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.error = error
            raise RuntimeError(describe_failure(error)) from None
        finally:
            self._thread = _running.host = None

    def interrupt(self) -> None:
        """Python sends Ctrl-C only to its main thread, so a hook that loops would never get it."""
        if (thread := self._thread) is not None:
            self._interrupted.add(thread)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))
