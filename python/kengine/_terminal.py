"""What the commands write to stderr."""

import sys
from typing import NoReturn


def note(message: str) -> None:
    # One write, because threads share the stream. Foreign text must not steer the terminal.
    sys.stderr.write("".join(letter if letter.isprintable() else " " for letter in message) + "\n")


def fail(cause: object) -> NoReturn:
    note(f"error: {cause}")
    sys.exit(2)
