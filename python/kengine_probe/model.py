"""Facts about the loaded model. Available from `Probe.configure` on."""

from collections.abc import Iterable
from typing import Any

from kengine_probe import _wit
from kengine_probe._guards import integer


def _fact(key: str) -> Any:
    return _wit.model.fact(key).value


def family() -> str:
    return str(_fact("family"))


def layers() -> int:
    """Dense ones included."""
    return int(_fact("layers"))


def expert_layers() -> list[int]:
    return list(_fact("expert-layers"))


def experts() -> int:
    return int(_fact("experts"))


def top_k() -> int:
    return int(_fact("top-k"))


def renormalises() -> bool:
    return bool(_fact("renormalises"))


def hidden_size() -> int:
    return int(_fact("hidden-size"))


def vocab_size() -> int:
    return int(_fact("vocab-size"))


def stages() -> list[str]:
    """In the order of computation."""
    return list(_fact("stages"))


def token_text(token: int) -> str | None:
    """None without a tokenizer."""
    text: str | None = _wit.model.token_text(integer(token))
    return text


def logits(rows: Iterable[float]) -> list[float]:
    """Sends rows of `hidden_size()` values through the final norm and the head."""
    return list(_wit.model.logits([*map(float, rows)]))
