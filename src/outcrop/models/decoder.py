"""The frame that every architecture fills in: an embedding, layers of blocks around a residual, and a head."""

from collections.abc import Callable
from dataclasses import dataclass

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops, Rope
from outcrop.layout.layout import Layout, Table
from outcrop.models.residual import HyperConnection, Norm, Residual
from outcrop.models.step import Block, Step

Reader = Norm | HyperConnection


@dataclass(frozen=True)
class Layer:
    blocks: tuple[tuple[Reader, Block], ...]
    before: Callable[[Step, Array], None] | None = None  # changes the residual in place


class Decoder:
    def __init__(
        self,
        layout: Layout,
        rope: Rope,
        layer: Callable[[int, str], Layer],
        final: Reader,
        embedding_gain: float = 1.0,
        residual_gain: float = 1.0,
    ) -> None:
        """`layer` is given each layer's number and the prefix of its tensors."""
        settings = layout.settings
        self.rope, self.final, self.gains = rope, final, (embedding_gain, residual_gain)
        self.width, self.eps = settings.count("embedding_length"), settings.real("attention.layer_norm_rms_epsilon")
        self.embedding = layout.table(Table(layout.tensor("token_embd.weight", -1, self.width)))
        self.vocabulary = self.embedding.tensor.shape[0]
        self.layers = [layer(i, f"blk.{i}.") for i in range(depth(layout))]
        head = "output" if layout.has("output.weight") else "token_embd"
        self.output = layout.linear(self.width, {head: self.vocabulary})
        layout.finish(len(self.layers))

    def embed(self, step: Step) -> Array:
        return step.lookup(self.embedding, self.final.streams, self.gains[0])

    def residual(self, ops: Ops, x: Array) -> Residual:
        return Residual(x, ops.new(self.width), ops.new(self.final.low_cols), self.eps, self.gains[1])

    def run(self, step: Step, x: Array, layers: slice = slice(None)) -> None:
        """Takes the residual x through these layers, in place."""
        ops = step.ops
        with ops.buffers.scope():
            step.angles, residual = ops.angles(self.rope), self.residual(ops, x)
            for layer in self.layers[layers]:
                if layer.before:
                    with ops.buffers.scope():
                        layer.before(step, residual.settled(ops))
                for read, block in layer.blocks:
                    with ops.buffers.scope():
                        block(step, read(ops, residual), residual.delta)
                    residual.pending = True
            residual.settled(ops)

    def logits(self, ops: Ops, x: Array) -> Array:
        return ops.product(self.final(ops, self.residual(ops, x)), self.output)


def depth(layout: Layout) -> int:
    """The number of layers, less those of a draft head."""
    blocks = layout.settings.count("block_count", most=1024)
    beyond = next((name for name in layout.file.tensors if name.startswith(f"blk.{blocks}.")), None)
    layout.settings.require(not beyond, f"its tensor {beyond!r:.80} lies beyond its block_count of {blocks}")
    return blocks - layout.settings.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
