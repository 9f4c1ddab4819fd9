"""The frame that every architecture fills in: an embedding, layers of blocks around a residual, and a head."""

from collections.abc import Callable
from dataclasses import dataclass

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops, Rope
from outcrop.memory.layout import Layout, Table
from outcrop.models.attention import Attention
from outcrop.models.head import HeadInput
from outcrop.models.residual import HyperConnection, Norm, Residual
from outcrop.models.step import Block, Step

Reader = Norm | HyperConnection


@dataclass(frozen=True)
class Layer:
    blocks: tuple[tuple[Reader, Block], ...]
    before: Callable[[Step, Array], None] | None = None  # changes the residual in place


@dataclass(frozen=True)
class Head:
    input: HeadInput
    layer: Layer
    final: Reader


class Decoder:
    def __init__(
        self,
        layout: Layout,
        rope: Rope,
        layer: Callable[[int, str], Layer],
        final: Reader,
        embedding_gain: float = 1.0,
        residual_gain: float = 1.0,
        head_final: Callable[[str], Reader] | None = None,
    ) -> None:
        """`layer` is given each layer's number and the prefix of its tensors. With `head_final` there can be a head."""
        settings = layout.settings
        self.rope, self.final, self.gains = rope, final, (embedding_gain, residual_gain)
        self.width, self.eps = settings.count("embedding_length"), settings.real("attention.layer_norm_rms_epsilon")
        self.embedding = layout.table(Table(layout.tensor("token_embd.weight", -1, self.width)))
        self.vocabulary = self.embedding.tensor.shape[0]
        self.layers = [layer(i, f"blk.{i}.") for i in range(layout.layers)]
        head = "output" if layout.has("output.weight") else "token_embd"
        self.output = layout.linear(self.width, {head: self.vocabulary})
        self.head, block, before = None, f"blk.{layout.layers}.", layout.weights.size
        if head_final and layout.has_head:
            self.head = Head(HeadInput(layout, block, final.streams), layer(layout.layers, block), head_final(block))
        self.head_bytes = layout.weights.size - before
        layout.finish()

    def embed(self, step: Step) -> Array:
        return step.lookup(self.embedding, self.final.streams, self.gains[0])

    def residual(self, ops: Ops, x: Array) -> Residual:
        return Residual(x, ops.new(self.width), ops.new(self.final.low_cols), self.eps, self.gains[1])

    def run(self, step: Step, x: Array, layers: list[Layer]) -> None:
        """Takes the residual x through these layers, in place."""
        ops = step.ops
        with ops.buffers.scope():
            step.angles, residual = ops.angles(self.rope), self.residual(ops, x)
            for layer in layers:
                if layer.before:
                    with ops.buffers.scope():
                        layer.before(step, residual.settled(ops))
                for read, block in layer.blocks:
                    with ops.buffers.scope():
                        block(step, read(ops, residual), residual.delta)
                    residual.pending = True
            residual.settled(ops)

    def logits(self, ops: Ops, x: Array, final: Reader | None = None) -> Array:
        return ops.matmul((final or self.final)(ops, self.residual(ops, x)), self.output)

    def _handed_on(self, ops: Ops, x: Array, final: Reader) -> Array:
        """A head follows all the streams as they are, or a single one after the final norm."""
        return x if final.streams > 1 else final(ops, self.residual(ops, x))

    def follow(self, step: Step, x: Array) -> None:
        """Keeps the head's cache and state level with the model's. That takes none of its attention or experts."""
        if not (head := self.head):
            return
        ops, (read, attention) = step.ops, head.layer.blocks[0]
        assert isinstance(attention, Attention)
        with ops.buffers.scope():
            step.angles, states = ops.angles(self.rope), self._handed_on(ops, x, self.final)
            joined = head.input(ops, step.lookup(self.embedding), states)
            head.input.remember(ops, states)
            attention.store(step, read(ops, self.residual(ops, joined)))

    def draft(self, step: Step) -> Array:
        """The head's logits, for one token of each sequence."""
        ops, head = step.ops, self.head
        assert head
        self.run(step, x := head.input(ops, step.lookup(self.embedding)), [head.layer])
        head.input.remember(ops, self._handed_on(ops, x, head.final))
        return self.logits(ops, x, head.final)
