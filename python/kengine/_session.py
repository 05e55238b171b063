"""Passes requests to the extension, with their probes, their progress and a folder for their results."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from kengine import _items, _native
from kengine._errors import Error, InputError, ProbeError
from kengine._guest import Guest, is_in_hook
from kengine._progress import Watcher
from kengine._run import Run, Scratch, read_record
from kengine._words import flags, is_collection
from kengine_probe import Probe

AnyProbe: TypeAlias = "_items.Path | Probe"
"""A built-in name, a `.wasm` or `.py` file, a bundle or `oci://REF`, all sandboxed; or an instance, which is not."""
AnyRun = TypeVar("AnyRun", bound=Run)

# A run folder keeps its items under this name, so the command that it shows can be run there.
KEPT_ITEMS = "_inputs/items.jsonl"


def listed(probes: "AnyProbe | Sequence[AnyProbe] | None") -> list[AnyProbe]:
    return [probes] if isinstance(probes, str | os.PathLike | Probe | type) else [*(probes or ())]


def _option_value(value: object, stack: ExitStack) -> object:
    """An option of the kind `bytes` is read from a file. Texts go as JSON if a list between commas would alter them."""
    if is_collection(value):
        elements = [*value]
        is_altered = any(isinstance(text, str) and (not text or "," in text or text != text.strip()) for text in elements)
        return json.dumps([*map(str, elements)]) if is_altered else elements
    if not isinstance(value, bytes):
        return value
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data")
    path.write_bytes(value)
    return path


class Session:
    def __init__(self, progress: bool) -> None:
        self.native, self._progress, self._process = _native.Session(), progress, os.getpid()

    def ask(
        self,
        kind: str,
        request: dict[str, Any],
        probes: Sequence[AnyProbe] = (),
        options: Mapping[str, object] | None = None,
    ) -> Any:
        """The probes and their options are added to the request's `words`."""
        if is_in_hook():
            raise InputError("a probe cannot run a model: do that before the run, and give the probe the result")
        if os.getpid() != self._process:
            raise Error("a model's threads do not survive a fork: load it again in this process")
        guests: dict[str, Guest] = {}
        names: list[_items.Path] = []
        given: dict[str, object] = {}
        with ExitStack() as stack:
            for probe in probes:
                if isinstance(probe, Probe):
                    guest = stack.enter_context(Guest(probe))
                    if (name := f"python:{guest.name}") in guests:
                        raise InputError(f"two probes are named {guest.name}: set another `name` on one")
                    guests[name] = guest
                    names.append(name)
                    given |= guest.given_options()
                elif isinstance(probe, str | os.PathLike):
                    names.append(probe)
                else:
                    raise InputError(
                        f"a probe is a name, a file or an instance of kengine_probe.Probe, and not {probe!r}"
                    )
            given |= options or {}
            values = {name: _option_value(value, stack) for name, value in given.items() if value is not None}
            if names or values:
                request = request | {"words": request["words"] + flags({"probe": names, "set": values})}
            watcher = Watcher(self._progress, [*guests.values()])
            stack.callback(watcher.end)
            try:
                return json.loads(
                    self.native.answer(json.dumps({kind: request}, default=_items.plain), guests, watcher)
                )
            except ProbeError as error:
                raise error from next((guest.error for guest in guests.values() if guest.error is not None), None)

    def job(
        self,
        kind: type[AnyRun],
        command: str,
        keywords: Mapping[str, Any],
        items: "_items.Items | None" = None,
        arguments: Sequence[_items.Path] = (),
    ) -> AnyRun:
        """Without the keyword `out`, the results lie in a temporary folder for as long as the run is referred to."""
        own = dict(keywords)
        probes, options = listed(own.pop("probes", ())), own.pop("options", None)
        scratch = Scratch() if own.get("out") is None else None
        own["out"] = Path(scratch or own["out"]).expanduser().absolute()
        files, values = ([], None) if items is None else _items.split(items)
        own["held_out" if command == "prune" else "input"] = files if values is None else KEPT_ITEMS
        words = ["kengine", command, *map(os.path.abspath, arguments), *flags(own)]
        self.ask("job", {"words": words, "items": values}, probes, options)
        # A pruned GGUF file has its run folder beside it.
        folder = own["out"] if own["out"].is_dir() else Path(f"{own['out']}.run")
        return kind(folder, read_record(folder), scratch)
