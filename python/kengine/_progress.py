"""Shows a job's notes and progress on stderr. Its warnings become Python's."""

import sys
import warnings
from collections.abc import Sequence

from tqdm import tqdm

from kengine._guest import Guest

# A bar appears only once a task has taken this long.
_DELAY_SECONDS = 1.0


class Watcher:
    def __init__(self, shows: bool, guests: Sequence[Guest]) -> None:
        self._shows, self._guests = shows, guests
        self._bar: tqdm[None] | None = None

    def note(self, message: str) -> None:
        prefix, is_warning, rest = message.partition("warning: ")
        if is_warning:
            # No line of Python is the cause, so none is shown.
            warnings.warn_explicit(prefix + rest, UserWarning, "kengine", 0)
        elif self._shows:
            tqdm.write(message, file=sys.stderr)

    def begin(self, title: str, unit: str, done: int, total: int) -> None:
        self.end()
        if self._shows:
            self._bar = tqdm(
                desc=title,
                initial=done,
                total=total,
                unit={"Bytes": "B", "Items": " items"}.get(unit, " tokens"),
                unit_scale=unit == "Bytes",
                bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]" if unit == "Work" else None,
                delay=_DELAY_SECONDS,
                leave=False,
            )

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def interrupt(self) -> None:
        for guest in self._guests:
            guest.interrupt()
