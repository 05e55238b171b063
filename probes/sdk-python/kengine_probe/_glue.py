"""Connects the WIT's exported functions to the one subclass of `Probe` in a module."""

import inspect
import random
import sys
import traceback
from collections.abc import Callable
from io import TextIOWrapper
from types import ModuleType
from typing import Any, cast

from componentize_py_types import Err

from kengine_probe import _wit, model
from kengine_probe._guards import guard_of, integer
from kengine_probe._handles import Candidates, Routing, Tensor
from kengine_probe._options import Option, Pass
from kengine_probe._outputs import flush_all, unsent
from kengine_probe._probe import Probe

_HOOKS = ["scores", "routing", "contribution", "stage", "logits"]
_METHODS = [*_HOOKS, "begin_pass", "end_pass", "configure", "finish"]
_Candidates, _Routing, _Tensor = map(guard_of, [Candidates, Routing, Tensor])


def _find_class(module: ModuleType) -> type[Probe]:
    own = [kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__]
    probes = [kind for kind in own if issubclass(kind, Probe) and not kind.__subclasses__()]
    if len(probes) != 1:
        raise TypeError(f"a probe's file needs one subclass of kengine_probe.Probe, and this one has {len(probes)}")
    return probes[0]


def _describe_failure(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in ("/kengine_probe/", "/wit_world/"))]
    place = f" ({own[-1].filename.rpartition('/')[2].removeprefix('probe ')}, line {own[-1].lineno})" if own else ""
    return (error.value if isinstance(error, Err) else f"{type(error).__name__}: {error}") + place


class _Glue:
    def __init__(self, kind: type[Probe], name: str) -> None:
        self.kind, self.name = kind, kind.name or name
        self.options = [value for key in dir(kind) if isinstance(value := getattr(kind, key), Option)]
        if taken := [option._attribute for option in self.options if hasattr(Probe, option._attribute)]:
            raise TypeError(f"an option cannot be called {taken[0]}, which Probe uses: call it {taken[0]}_")
        self.hooks = [hook for hook in _HOOKS if self._defines(hook)]
        self.has_passes = self._defines("begin_pass") or self._defines("end_pass")
        self.writes = {kind.writes} if isinstance(kind.writes, str) else set(kind.writes)
        if stray := self.writes - set(self.hooks):
            raise TypeError(f"writes names {min(stray)}, which is no hook that {kind.__name__} defines")
        for method in _METHODS:
            defined = getattr(kind, method)
            if hasattr(kind, f"on_{method}") and not self._defines(method):
                raise TypeError(f"on_{method} would never be called: name it {method}")
            if inspect.iscoroutinefunction(defined) or inspect.isgeneratorfunction(defined):
                raise TypeError(f"{method} must be a plain function, with no async or yield")
        if not self.hooks and not self.has_passes:
            raise TypeError(f"{kind.__name__} defines none of the hooks {', '.join(_METHODS[:-2])}")
        self.probe: Any = None
        self.calls: dict[str, Callable[..., object]] = {"configure": self.configure}

    def _defines(self, method: str) -> bool:
        return getattr(self.kind, method) is not getattr(Probe, method)

    def _access(self, hook: str) -> Any:
        return _wit.types.Access.WRITE if hook in self.writes else _wit.types.Access.READ

    def _scores(self, layer: int, logits: Any, candidates: Any) -> Any:
        lent = _Tensor(logits)
        try:
            return self.probe.scores(layer, lent, candidates)
        finally:
            lent._handle = None

    def _finish(self) -> None:
        self.probe.finish()
        _flush_prints()

    def describe(self) -> Any:
        hooks = [_wit.types.HookUse(hook, self._access(hook)) for hook in ["pass"] * self.has_passes + self.hooks]
        about, specs = (self.kind.__doc__ or "").strip().partition("\n")[0], [option._spec() for option in self.options]
        return _wit.types.Manifest(self.name, self.kind.version, about, specs, hooks, self.kind.row_local)

    def configure(self, setup: Any) -> None:
        # Otherwise its state would be that of the build.
        random.seed(0)
        cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
        probe = self.probe = self.kind()
        self.calls |= {hook: getattr(probe, hook) for hook in _HOOKS} | {
            "scores": self._scores,
            "begin_pass": lambda handle: probe.begin_pass(Pass(handle, self.options)),
            "end_pass": lambda handle: probe.end_pass(Pass(handle, self.options)),
            "finish": self._finish,
        }
        for option in self.options:
            setattr(probe, option._attribute, option._read(setup))
        probe.configure()
        layers, experts = (None if ids is None else [*map(integer, ids)] for ids in (probe.at_layers, probe.at_experts))
        if self.has_passes:
            setup.subscribe_passes()
        for hook in self.hooks:
            if hook == "stage":
                stages = model.stages() if probe.at_stages is None else probe.at_stages
                for stage in [stages] if isinstance(stages, str) else stages:
                    setup.subscribe_stage(stage, layers, self._access(hook))
            else:
                places = {"contribution": [layers, experts], "logits": []}.get(hook, [layers])
                getattr(setup, f"subscribe_{hook}")(*places, self._access(hook))


def _exported(glue: _Glue, method: str, guard: Any = None) -> Callable[..., None]:
    """`guard` wraps the last argument. This runs for every layer of every step, so it does as little as it can."""

    def exported(_: object, *arguments: Any) -> None:
        lent = guard and guard(arguments[-1])
        try:
            call = glue.calls[method]
            if (call(*arguments[:-1], lent) if lent else call(*arguments)) is not None:
                raise TypeError(f"{method} returns a value, which would be ignored: edit through what it is lent")
        except BaseException as error:
            _flush_prints()
            raise Err(_describe_failure(error)) from None
        finally:
            if lent:
                lent._handle = None
            if unsent:
                flush_all()

    return exported


def _flush_prints() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def exports(module: ModuleType, name: str) -> dict[str, type]:
    """A class for each exported interface, by the name that the toolchain looks for."""
    glue = _Glue(_find_class(module), name)
    guards = {"scores": _Candidates, "routing": _Routing}
    lifecycle = {method: _exported(glue, method) for method in ["configure", "finish"]}
    interfaces: dict[str, dict[str, Any]] = {
        "Lifecycle": {"describe": lambda _: glue.describe(), **lifecycle},
        "PassHook": {method: _exported(glue, method) for method in ["begin_pass", "end_pass"]},
    } | {f"{hook.title()}Hook": {f"on_{hook}": _exported(glue, hook, guards.get(hook, _Tensor))} for hook in _HOOKS}
    return {name: type(name, (), methods) for name, methods in interfaces.items()}
