"""The start of an MTP head: a token and the model's state at the position before become one more layer's input."""

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Layout


class HeadInput:
    def __init__(self, layout: Layout, block: str, streams: int) -> None:
        width = layout.settings.count("embedding_length")
        self.width, self.streams = width, streams
        self.eps = layout.settings.real("attention.layer_norm_rms_epsilon")
        sizes = {"enorm": width, "hnorm": streams * width}
        self.norms = [layout.vector(f"{block}nextn.{name}.weight", size) for name, size in sizes.items()]
        self.projection = layout.linear(2 * width, {f"{block}nextn.eh_proj": width})
        self.last = layout.recurrent(streams * width)

    def __call__(self, ops: Ops, embedded: Array, states: Array | None = None) -> Array:
        """Each sequence's first row follows the remembered state, and the others follow `states`."""
        x = ops.new(self.streams * self.width)
        with ops.buffers.scope():
            joined = ops.join(embedded, states, self.last, self.norms, self.eps)
            pairs = zip(
                joined.split(*[2 * self.width] * self.streams), x.split(*[self.width] * self.streams), strict=True
            )
            for stream, (source, target) in enumerate(pairs):
                ops.matmul(source, self.projection, target, beside=stream > 0)
        return x

    def remember(self, ops: Ops, states: Array) -> None:
        ops.remember(states, self.last)
