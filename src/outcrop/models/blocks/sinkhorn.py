"""A residual of four streams, and the Sinkhorn hyper-connections through which blocks read and write it."""

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import SINKHORN_STREAMS, SinkhornSpec, SinkhornWeights
from outcrop.memory.layout import Layout
from outcrop.models.blocks.residual import Residual

MIX_PARTS = 3  # Each part of the mixes has one scale.


class SinkhornStreams(Residual):
    """Each read also decides how the next block's output is written, and leaves that in `_mixes`."""

    def __init__(self, ops: Ops, x: Array, spec: SinkhornSpec) -> None:
        super().__init__(ops, x, spec.width)
        self._spec = spec
        self._mixes = ops.new(spec.mix_cols)

    def mixed(self, weights: SinkhornWeights | None, norm: Array) -> Array:
        return self.ops.read_streams(self._spec, self.settle(), weights, norm, self._mixes)

    def settle(self) -> Array:
        delta = self.take_delta()
        if delta is not None:
            self.ops.write_streams(self.x, delta, self._mixes)
        return self.x


class SinkhornConnection:
    """Mixes the streams into one input, and norms it. The last of a model has no block behind it, and never `writes`.

    Without a `name` it has no weights, and takes the streams' mean.
    """

    def __init__(self, layout: Layout, name: str | None, norm: str, spec: SinkhornSpec, writes: bool = True) -> None:
        self._norm = layout.vector(f"{norm}.weight", spec.width)
        self._weights = None
        if name:
            mixes = spec.mix_cols if writes else SINKHORN_STREAMS
            self._weights = SinkhornWeights(
                matrix=layout.linear(spec.cols, {f"{name}_fn": mixes}),
                scales=layout.vector(f"{name}_scale.weight", MIX_PARTS if writes else 1),
                biases=layout.vector(f"{name}_base.weight", mixes),
            )

    def __call__(self, residual: SinkhornStreams) -> Array:
        return residual.mixed(self._weights, self._norm)
