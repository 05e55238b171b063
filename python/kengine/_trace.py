"""What `Model.trace` returns, and the probes that collect it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kengine._run import Scratch
from kengine_probe import Pass, Probe, Routing, Tensor, model

if TYPE_CHECKING:
    from pandas import DataFrame

Floats: TypeAlias = NDArray[np.float32]
ByLayer: TypeAlias = dict[int | None, Floats]
"""An array for each layer. The key is None for `embed` and `final_norm`."""

GRADIENT = "grad."


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One forward pass. The first axis of every array is the token's position."""

    tokens: NDArray[np.int64]
    #: Each token's text, or None without a tokenizer.
    texts: list[str | None]
    #: Row i predicts the token after position i.
    logits: Floats
    #: By layer, the k experts of each token, best first, and their weights. An empty slot has -1 and 0.
    experts: dict[int, NDArray[np.int64]]
    weights: dict[int, Floats]
    #: By layer, each slot's weighted term: tokens x k x width.
    expert_terms: dict[int, Floats]
    stages: dict[str, ByLayer]
    gradients: dict[str, ByLayer]
    _scratch: Scratch

    def table(self, name: str) -> "DataFrame":
        """Reads a table that a probe wrote, such as "expert-stats/experts"."""
        from kengine._tables import read_table

        folder = Path(self._scratch)
        files = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.glob("*/*.parquet")}
        if name not in files:
            raise KeyError(f"the probes wrote no table {name}: they wrote {', '.join(sorted(files)) or 'none'}")
        return read_table(files[name], name, is_complete=True)

    def __repr__(self) -> str:
        return f"<kengine.Trace of {len(self.tokens)} tokens>"


class _Filling:
    """An array with a row for each token, which batches fill in order."""

    def __init__(self, tokens: int, width: int) -> None:
        self.values, self._filled = np.empty((tokens, width), np.float32), 0

    def extend(self, rows: Floats) -> None:
        self.values[self._filled : self._filled + len(rows)] = rows
        self._filled += len(rows)


class Outcome(Probe):
    """Keeps a trace's tokens, routes and logits"""

    name = "kengine-trace"

    def begin_pass(self, walk: Pass) -> None:
        self.tokens, self.texts = walk.tokens, [*map(model.token_text, walk.tokens)]
        self.all_logits = _Filling(len(walk.tokens), model.vocab_size())
        self._experts: dict[int, list[int | None]] = {}
        self._weights: dict[int, list[float]] = {}

    def routing(self, layer: int, routing: Routing) -> None:
        self._experts.setdefault(layer, []).extend(routing.experts())
        self._weights.setdefault(layer, []).extend(routing.weights())

    def logits(self, logits: Tensor) -> None:
        self.all_logits.extend(logits.numpy())

    def experts(self) -> dict[int, NDArray[np.int64]]:
        return {
            layer: np.array([-1 if expert is None else expert for expert in slots]).reshape(len(self.tokens), -1)
            for layer, slots in self._experts.items()
        }

    def weights(self) -> dict[int, Floats]:
        return {layer: np.array(own, np.float32).reshape(len(self.tokens), -1) for layer, own in self._weights.items()}


class Stages(Probe):
    """Keeps a trace's stages and gradients"""

    name = "kengine-stages"

    def __init__(self, stages: Sequence[str], layers: Sequence[int] | None) -> None:
        self.at_stages, self.at_layers = stages, layers
        self._kept: dict[str, dict[int | None, _Filling]] = {stage: {} for stage in stages}

    def begin_pass(self, walk: Pass) -> None:
        self._tokens = len(walk.tokens)

    def stage(self, stage: str, layer: int | None, values: Tensor) -> None:
        if layer not in self._kept[stage]:
            self._kept[stage][layer] = _Filling(self._tokens, values.width())
        self._kept[stage][layer].extend(values.numpy())

    def arrays(self, of_gradients: bool) -> dict[str, ByLayer]:
        return {
            name.removeprefix(GRADIENT): {
                layer: layers[layer].values for layer in sorted(layers, key=lambda own: own or 0)
            }
            for name, layers in self._kept.items()
            if name.startswith(GRADIENT) == of_gradients
        }


class Terms(Probe):
    """Keeps each expert's weighted term in a trace"""

    name = "kengine-terms"

    def __init__(self, layers: Sequence[int]) -> None:
        self.at_layers = layers
        self._kept: list[tuple[int, int, list[int], Floats]] = []

    def contribution(self, layer: int, expert: int, values: Tensor) -> None:
        self._kept.append((layer, expert, [row.position for row in values.rows()], values.numpy().copy()))

    def arrays(self, experts: dict[int, NDArray[np.int64]]) -> dict[int, Floats]:
        terms: dict[int, Floats] = {}
        for layer, expert, positions, values in self._kept:
            if layer not in terms:
                terms[layer] = np.zeros((*experts[layer].shape, values.shape[1]), np.float32)
            # An expert in two slots of a token runs once, so its term goes in the first.
            terms[layer][positions, (experts[layer][positions] == expert).argmax(axis=1)] = values
        return terms
