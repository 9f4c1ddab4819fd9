"""The residual stream, and the two ways to read a block's input from it."""

from dataclasses import dataclass

import numpy as np

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Layout


@dataclass
class Residual:
    """A block leaves its output in `delta`. The next read adds it, which saves a pass and a launch."""

    x: Array
    delta: Array
    low: Array  # a hyper-connection's low-rank values, then its weights for the write
    eps: float
    gain: float
    pending: bool = False

    def read(self, ops: Ops, weight: Array | None) -> Array:
        streams = self.x.cols // self.delta.cols
        inject = self.low.split(self.low.cols - streams, streams)[1] if self.low.cols else None
        delta, self.pending = self.delta if self.pending else None, False
        return ops.norm(self.x, weight, self.eps, streams, delta, self.gain, inject) if delta or weight else self.x

    def settled(self, ops: Ops) -> Array:
        return self.read(ops, None)


class Norm:
    streams, low_cols = 1, 0

    def __init__(self, layout: Layout, name: str, divisor: float = 1.0) -> None:
        read = layout.floats(f"{name}.weight", width := layout.settings.count("embedding_length"))
        self.weight = layout.constant(width, lambda: read() / np.float32(divisor))

    def __call__(self, ops: Ops, residual: Residual) -> Array:
        return residual.read(ops, self.weight)


class HyperConnection:
    """Mixes several streams into one input, and decides how much of the block's output each will get."""

    def __init__(self, layout: Layout, name: str, writes: bool = True) -> None:
        self.streams = layout.settings.count("hyper_connection.count")
        rank = layout.settings.count("hyper_connection.low_rank")
        wide, self.low_cols = self.streams * layout.settings.count("embedding_length"), rank + self.streams
        down = {f"{name}_down": rank} | ({f"{name}_inject": self.streams} if writes else {})
        merged = layout.has(f"{name}_down_inject.weight")
        self.weight = layout.vector(f"{name}_norm.weight", wide)
        self.down = layout.linear(wide, {f"{name}_down_inject": self.low_cols} if merged else down)
        self.up = layout.linear(rank, {f"{name}_up": wide})

    def __call__(self, ops: Ops, residual: Residual) -> Array:
        mixed = ops.new(residual.delta.cols)
        with ops.buffers.scope(), ops.fusing():
            normed = residual.read(ops, self.weight)
            ops.matmul(normed, self.down, residual.low)
            ops.hyper_mix(normed, residual.low, self.up, mixed)
        return mixed
