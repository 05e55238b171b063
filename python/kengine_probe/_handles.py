"""What the engine lends to a hook. `first`, `count` and `rows` are indices into the batch."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from kengine_probe._vector import Vector

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray


class Row(Protocol):
    """One token of one pass. A batch mixes passes."""

    pass_: int
    item: int
    position: int
    token: int


class Ranked(Protocol):
    index: int
    value: float


class Summary(Protocol):
    minimum: float
    maximum: float
    mean: float
    norm: float
    non_finite: int


class Digest(Protocol):
    sum: float
    sq: float
    max: float
    hash: int


class Stream(Protocol):
    def append_text(self, text: str) -> None: ...


class TensorFile(Protocol):
    def append(self, name: str, width: int, values: Iterable[float]) -> None: ...
    def append_integers(self, name: str, width: int | None, values: Iterable[int]) -> None: ...


class Arithmetic(Protocol):
    """What the engine computes over a tensor's rows. `rows` names each at most once, and None is all of them."""

    def sum(self, rows: Iterable[int] | None = None) -> list[float]: ...
    def mean(self, rows: Iterable[int] | None = None) -> list[float]: ...

    def sum_into(self, total: Vector, rows: Iterable[int] | None = None) -> None:
        """Adds the rows to `total`. It is far faster than `sum`, since nothing is copied."""

    def dot(self, vector: Vector | Iterable[SupportsFloat], rows: Iterable[int] | None = None) -> list[float]:
        """Each row's dot product with `vector`."""

    def add(
        self,
        vector: Vector | Iterable[SupportsFloat],
        factor: SupportsFloat | Iterable[SupportsFloat] = 1.0,
        rows: Iterable[int] | None = None,
    ) -> None:
        """Adds `factor` times `vector` to each row. There is one factor for all rows, or one for each."""

    def numpy(self) -> "NDArray[float32]":
        """The values as an array, for a probe in process: a view if the hook is among `writes`, and else a copy.

        An array that is kept past its hook holds the values that it had then, and no longer affects the model.
        """

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "NDArray[Any]": ...


class Tensor(Arithmetic, Protocol):
    """A matrix with a row for each token. Only `read` and `read_bytes` copy it into the probe."""

    def row_count(self) -> int: ...
    def width(self) -> int: ...
    def rows(self) -> Sequence[Row]: ...
    def read(self, first: int, count: int) -> list[float]: ...
    def write(self, first: int, values: Iterable[float]) -> None: ...
    def scale(self, rows: Iterable[int], factor: float) -> None: ...
    def summarize(self) -> Sequence[Summary]: ...
    def digest(self) -> Sequence[Digest]: ...
    def dump(self, first: int, count: int, to: Stream) -> None: ...
    def save(self, first: int, count: int, to: TensorFile, name: str) -> None: ...

    def read_bytes(self, first: int, count: int) -> bytes:
        """Far faster than `read`. `memoryview(...).cast("f")` gives the floats."""

    def top(self, row: int, count: int) -> Sequence[Ranked]:
        """The largest values, best first."""

    def lens(self, first: int, count: int, best: int) -> Sequence[Sequence[Ranked]]:
        """For each row, the likeliest tokens after the final norm and the head, with their log-probabilities."""


class Candidates(Protocol):
    """Which experts top-k may choose from."""

    def chosen(self, row: int) -> list[int]: ...
    def exclude(self, rows: Iterable[int], experts: Iterable[int]) -> None: ...
    def force(self, rows: Iterable[int], experts: Iterable[int]) -> None: ...


class Routing(Protocol):
    """`top_k()` slots for each row, row after row and best first. An empty slot is None."""

    def row_count(self) -> int: ...
    def top_k(self) -> int: ...
    def rows(self) -> Sequence[Row]: ...
    def experts(self) -> list[int | None]: ...
    def weights(self) -> list[float]: ...
    def logits(self) -> list[float]: ...
    def scores(self) -> list[float]: ...
    def write(self, first: int, experts: Iterable[int | None], weights: Iterable[float]) -> None: ...

    def select(self, first: int, experts: Iterable[int | None]) -> None:
        """Replaces the experts of whole rows, and has the engine weigh them by the model's rule."""

    def without(self, row: int, expert: int) -> Sequence[Ranked]:
        """The experts and weights that a row would get if the checkpoint did not have `expert`."""

    def weigh(self, row: int, experts: Iterable[int]) -> Sequence[Ranked]:
        """These experts, with the weights that `select` would give them in a row."""

    def stand_by(self, row: int, experts: Iterable[int]) -> None:
        """Has the backward pass run these experts on a row too, so that `grad.gates` has their columns."""
