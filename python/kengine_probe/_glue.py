"""Connects the WIT's exported functions to a subclass of `Probe`."""

import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterable
from io import TextIOWrapper
from types import ModuleType
from typing import Any, cast

from kengine_probe import _wit, model
from kengine_probe._guards import TensorGuard, guard_of, integer
from kengine_probe._handles import Candidates, Routing
from kengine_probe._options import Option, Pass
from kengine_probe._outputs import flush_all
from kengine_probe._probe import Probe

_HOOKS = ["scores", "routing", "contribution", "stage", "logits"]
_METHODS = [*_HOOKS, "begin_pass", "end_pass", "configure", "finish"]
# The guard of each hook's last argument.
_GUARDS = dict.fromkeys(_HOOKS, TensorGuard) | {"scores": guard_of(Candidates), "routing": guard_of(Routing)}
_OWN_FOLDERS = ("/kengine_probe/", "/wit_world/", "/kengine/_", "<frozen ")


def _find_class(module: ModuleType) -> type[Probe]:
    own = [kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__]
    probes = [kind for kind in own if issubclass(kind, Probe) and not kind.__subclasses__()]
    if len(probes) != 1:
        raise TypeError(f"a probe's file needs one subclass of kengine_probe.Probe, and this one has {len(probes)}")
    return probes[0]


def _numbers(given: Any) -> list[int] | None:
    return None if given is None else [*map(integer, given if isinstance(given, Iterable) else [given])]


def describe_failure(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in _OWN_FOLDERS)]
    place = f" ({own[-1].filename.rpartition('/')[2]}, line {own[-1].lineno})" if own else ""
    if isinstance(error, ValueError) and "read-only" in str(error):
        place += ": to edit in a hook, name it in the class's `writes`"
    return (error.value if isinstance(error, _wit.results.Err) else f"{type(error).__name__}: {error}") + place


class Glue:
    def __init__(self, kind: type[Probe], name: str, make: Callable[[], Probe]) -> None:
        self.kind, self.name, self.make = kind, name, make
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
        lent = TensorGuard(logits)
        try:
            return self.probe.scores(layer, lent, candidates)
        finally:
            lent._handle = None

    def describe(self) -> Any:
        hooks = [_wit.types.HookUse(hook, self._access(hook)) for hook in ["pass"] * self.has_passes + self.hooks]
        about, specs = (self.kind.__doc__ or "").strip().partition("\n")[0], [option._spec() for option in self.options]
        return _wit.types.Manifest(self.name, self.kind.version, about, specs, hooks, self.kind.row_local)

    def configure(self, setup: Any) -> None:
        probe = self.probe = self.make()
        self.calls |= {hook: getattr(probe, hook) for hook in _HOOKS} | {
            "scores": self._scores,
            "begin_pass": lambda handle: probe.begin_pass(Pass(handle, self.options)),
            "end_pass": lambda handle: probe.end_pass(Pass(handle, self.options)),
            "finish": probe.finish,
        }
        for option in self.options:
            vars(probe)[option._attribute] = option._read(setup)
        probe.configure()
        layers, experts = _numbers(probe.at_layers), _numbers(probe.at_experts)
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

    def call(self, method: str, *arguments: Any) -> None:
        """This runs for every layer of every step, so it does as little as it can."""
        guard = _GUARDS.get(method)
        lent = guard and guard(arguments[-1])
        try:
            call = self.calls[method]
            if (call(*arguments[:-1], lent) if lent else call(*arguments)) is not None:
                raise TypeError(f"{method} returns a value, which would be ignored: edit through what it is lent")
        finally:
            if lent:
                lent._handle = None
            flush_all()


def _flush_prints() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _exported(load: Callable[[], Glue], method: str) -> Callable[..., None]:
    def exported(_: object, *arguments: Any) -> None:
        glue = load()
        try:
            if method == "configure":
                # Otherwise its state would be that of the build.
                random.seed(0)
                cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
            glue.call(method, *arguments)
        except BaseException as error:
            _flush_prints()
            raise _wit.results.Err(describe_failure(error)) from None
        if method == "finish":
            _flush_prints()

    return exported


def exports(load: Callable[[], Glue]) -> dict[str, type]:
    """A class for each exported interface, by the name that the toolchain looks for."""
    lifecycle = {method: _exported(load, method) for method in ["configure", "finish"]}
    interfaces: dict[str, dict[str, Any]] = {
        "Lifecycle": {"describe": lambda _: load().describe(), **lifecycle},
        "PassHook": {method: _exported(load, method) for method in ["begin_pass", "end_pass"]},
    } | {f"{hook.title()}Hook": {f"on_{hook}": _exported(load, hook)} for hook in _HOOKS}
    return {name: type(name, (), methods) for name, methods in interfaces.items()}


def glue_of(module: ModuleType, name: str) -> Glue:
    kind = _find_class(module)
    return Glue(kind, kind.name or name, kind)


def exports_of(module: ModuleType, name: str) -> dict[str, type]:
    glue = glue_of(module, name)
    return exports(lambda: glue)
