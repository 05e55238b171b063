from collections.abc import Collection, Sequence
from typing import ClassVar, Literal

from kengine_probe._handles import Candidates, Routing, Tensor
from kengine_probe._options import Option, Pass

Writable = Literal["scores", "routing", "contribution", "stage", "logits"]


class Probe:
    """Each hook that a subclass defines is called. The first line of its docstring says what it is for.

    What a hook is lent is valid only until it returns. An exception stops the run.
    """

    #: By default the name of the file or the folder, and in process that of the class.
    name: str | None = None
    version: ClassVar[str] = "0.1.0"
    #: The hooks in which it may change what it is lent.
    writes: ClassVar[Collection[Writable]] = ()
    #: A promise that its edits to a row depend on no other row.
    row_local: ClassVar[bool] = False

    #: Where the hooks are called. None is everywhere. Set them in the class, or in `configure`.
    at_layers: Sequence[int] | None = None
    at_experts: Sequence[int] | None = None
    at_stages: Sequence[str] | None = None

    def __init__(self, **options: object) -> None:
        """Sets options of an instance that will run in process."""
        for name, value in options.items():
            if not isinstance(getattr(type(self), name, None), Option):
                raise TypeError(f"{type(self).__name__} has no option {name}")
            setattr(self, name, value)

    def configure(self) -> None:
        """Called first. Options and `model` can be read, and outputs opened."""

    def begin_pass(self, walk: Pass) -> None:
        """Before the first row of a walk over an item. Many passes are open at once."""

    def end_pass(self, walk: Pass) -> None:
        """After its last row."""

    def scores(self, layer: int, logits: Tensor, candidates: Candidates) -> None:
        """The router's raw logits, before top-k."""

    def routing(self, layer: int, routing: Routing) -> None:
        """Experts and weights, before the experts run."""

    def contribution(self, layer: int, expert: int, values: Tensor) -> None:
        """One expert's weighted output for the rows routed to it."""

    def stage(self, stage: str, layer: int | None, values: Tensor) -> None:
        """`layer` is None for `embed` and `final_norm`."""

    def logits(self, logits: Tensor) -> None:
        """Of the rows whose next token is chosen or scored."""

    def finish(self) -> None:
        """Called last."""
