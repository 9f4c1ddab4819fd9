"""A residual of several streams, and the hyper-connections that stand in for its norms."""

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import HyperSpec, HyperWeights
from outcrop.memory.layout import Layout
from outcrop.models.blocks.residual import Residual


class HyperStreams(Residual):
    """Each read also decides how much of the next block's output each stream gets, and leaves that in `_low`."""

    def __init__(self, ops: Ops, x: Array, spec: HyperSpec) -> None:
        super().__init__(ops, x, spec.width)
        self._spec = spec
        self._low = ops.new(spec.low_cols)

    def mixed(self, weights: HyperWeights) -> Array:
        return self.ops.hyper_read(self._spec, self.x, self.take_delta(), self._low, weights)

    def settle(self) -> Array:
        delta = self.take_delta()
        if delta is not None:
            self.ops.hyper_add(self._spec, self.x, delta, self._low)
        return self.x


class HyperConnection:
    """Mixes the streams into one input. The last one of a model has no block behind it, and so never `writes`."""

    def __init__(self, layout: Layout, name: str, spec: HyperSpec, writes: bool = True) -> None:
        if layout.has(f"{name}_down_inject.weight"):
            down = {f"{name}_down_inject": spec.low_cols}
        elif writes:
            down = {f"{name}_down": spec.rank, f"{name}_inject": spec.streams}
        else:
            down = {f"{name}_down": spec.rank}
        self._weights = HyperWeights(
            norm=layout.vector(f"{name}_norm.weight", spec.cols),
            down=layout.linear(spec.cols, down),
            up=layout.linear(spec.rank, {f"{name}_up": spec.cols}, scalable=False),
        )

    def __call__(self, residual: HyperStreams) -> Array:
        return residual.mixed(self._weights)
