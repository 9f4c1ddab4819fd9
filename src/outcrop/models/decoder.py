"""The frame that every architecture fills in: an embedding, layers of blocks around a residual, and an output layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from outcrop.kernels.memory import Array, Linear
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import NO_EPILOGUE, Epilogue, Rope
from outcrop.models.blocks.embedding import Embedding
from outcrop.models.blocks.feed_forward import needs_only_its_input
from outcrop.models.blocks.residual import Residual
from outcrop.models.step import Block, Step

R = TypeVar("R", bound=Residual)


@dataclass(frozen=True)
class Sublayer(Generic[R]):
    """residual += block(read(residual))"""

    read: Callable[[R], Array]
    block: Block

    def __call__(self, step: Step, residual: R) -> None:
        self.block(step, self.read(residual), residual.delta)
        residual.mark_written()


Layer = Sequence[Callable[[Step, R], None]]  # Its parts change the residual in turn. Most are sublayers.


class DraftHead(Protocol):
    """A small network that guesses the token after the one that the model has just chosen."""

    weight_bytes: int

    def follow(self, step: Step, x: Array) -> None:
        """Keeps its caches level with the model's, given the model's residual after the last layer."""

    def draft(self, step: Step) -> Array:
        """Its logits, for one token of each sequence."""


@dataclass(frozen=True)
class Decoder(Generic[R]):
    embedding: Embedding
    rope: Rope
    open_residual: Callable[[Ops, Array], R]
    layers: Sequence[Layer[R]]
    final_read: Callable[[R], Array]
    output: Linear
    draft_head: DraftHead | None = None
    sliding_rope: Rope | None = None  # Without it, layers with a sliding window take `rope` too.
    after_output: Epilogue = NO_EPILOGUE

    @property
    def vocabulary(self) -> int:
        return self.embedding.vocabulary

    @property
    def residual_cols(self) -> int:
        return self.embedding.cols

    @property
    def can_skip_last_part(self) -> bool:
        """Whether a row that is not sampled can skip the last layer's last part. A draft head needs every row's."""
        last = self.layers[-1][-1]
        return isinstance(last, Sublayer) and needs_only_its_input(last.block) and not self.draft_head

    def set_angles(self, step: Step) -> None:
        step.angles = step.ops.angles(self.rope)
        step.sliding_angles = step.ops.angles(self.sliding_rope) if self.sliding_rope else step.angles

    def run(self, step: Step, x: Array, layers: Sequence[Layer[R]]) -> None:
        """Takes the residual x through these layers, in place."""
        with step.ops.scope():
            self.set_angles(step)
            self._run_parts(step, x, [part for layer in layers for part in layer])

    def run_last_part(self, step: Step, x: Array) -> None:
        """Takes the residual x through the last layer's last part, in place. That part must need no positions."""
        with step.ops.scope():
            self._run_parts(step, x, self.layers[-1][-1:])

    def _run_parts(self, step: Step, x: Array, parts: Layer[R]) -> None:
        residual = self.open_residual(step.ops, x)
        for part in parts:
            with step.ops.scope():
                part(step, residual)
        residual.settle()

    def final_hidden(self, ops: Ops, x: Array) -> Array:
        """The output layer's input, from the residual x."""
        return self.final_read(self.open_residual(ops, x))

    def logits(self, ops: Ops, x: Array) -> Array:
        return ops.epilogue(ops.matmul(self.final_hidden(ops, x), self.output), self.after_output)
