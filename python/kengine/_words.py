"""Spells keyword arguments as the command line's flags, whose parser then makes the job's plan."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import TypeGuard

# These take one list. Any other flag is repeated for each element.
_LISTS = {"layers", "experts", "positions", "sites", "together", "remove", "whole_layers"}


def is_collection(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def spell(value: object, separator: str = ",") -> str:
    """A list goes between commas, and a cell such as (3, 7) within it becomes 3:7."""
    if isinstance(value, os.PathLike):
        return os.path.expanduser(os.fsdecode(value))
    if is_collection(value):
        return separator.join(spell(element, ":") for element in value)
    # A NumPy float32 prints its shortest digits, which are another number as a double.
    return str(value.item() if hasattr(value, "item") else value)


def flags(keywords: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        if value is None or isinstance(value, bool):
            words += [flag] if value else []
        elif isinstance(value, Mapping):
            text = json.dumps if name == "template_var" else spell
            words += [f"{flag}={key}={text(own)}" for key, own in value.items()]
        elif is_collection(value) and name not in _LISTS:
            words += [f"{flag}={spell(element)}" for element in value]
        else:
            words.append(f"{flag}={spell(value)}")
    return words
