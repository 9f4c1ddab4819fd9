"""The residual stream, and the norm that reads a block's input from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Layout


class Residual(ABC):
    """The residual `x` during one recording.

    A block leaves its output in `delta`, and the next read adds that to `x`, which saves a pass over `x`.
    So `x` is up to date only after a read or after `settle`.
    """

    def __init__(self, ops: Ops, x: Array, width: int) -> None:
        self.ops = ops
        self.x = x
        self.delta = ops.new(width)
        self._written = False

    def mark_written(self) -> None:
        self._written = True

    def take_delta(self) -> Array | None:
        """The output that has not been added to `x` yet. The caller must add it."""
        delta = self.delta if self._written else None
        self._written = False
        return delta

    @abstractmethod
    def settle(self) -> Array:
        """Brings `x` up to date, and returns it."""


@dataclass(frozen=True)
class StreamSpec:
    """The usual residual, which is one stream."""

    width: int
    eps: float
    gain: float = 1.0  # It scales each block's output.

    def open(self, ops: Ops, x: Array) -> "Stream":
        return Stream(ops, x, self)


class Stream(Residual):
    def __init__(self, ops: Ops, x: Array, spec: StreamSpec) -> None:
        super().__init__(ops, x, spec.width)
        self._spec = spec

    def normed(self, weight: Array) -> Array:
        return self.ops.add_norm(self.x, self.take_delta(), weight, self._spec.eps, self._spec.gain)

    def settle(self) -> Array:
        delta = self.take_delta()
        if delta is not None:
            self.ops.add_norm(self.x, delta, None, self._spec.eps, self._spec.gain)
        return self.x


class RmsNorm:
    def __init__(self, layout: Layout, name: str, width: int, divisor: float = 1.0) -> None:
        read_weight = layout.floats(f"{name}.weight", width)
        self._weight = layout.constant(width, lambda: read_weight() / np.float32(divisor))

    def __call__(self, residual: Stream) -> Array:
        return residual.normed(self._weight)
