"""A vector that the engine holds, so that arithmetic with a tensor's rows copies nothing into the probe."""

import operator
from collections.abc import Iterable
from typing import SupportsFloat

from kengine_probe import _wit


class Vector:
    """Floats in double precision, for `Tensor.sum_into`, `dot` and `add`. Make one in `configure` or later."""

    def __init__(self, values: Iterable[SupportsFloat]) -> None:
        self._handle = _wit.host.Vector([*map(float, values)])

    @classmethod
    def zeros(cls, width: int) -> "Vector":
        if not 0 <= operator.index(width) < 1 << 32:
            raise ValueError(f"a vector cannot have {width} values")
        vector = cls.__new__(cls)
        vector._handle = _wit.host.Vector.zeros(operator.index(width))
        return vector

    def read(self) -> list[float]:
        return list(self._handle.read())
