"""A multi-token prediction (MTP) head: one more layer, which guesses the token after the next.

Its input joins a token's embedding with the hidden state at the position before. While it follows the model, that
state is the model's. While it drafts, the state is its own, from the draft token before.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol

import numpy as np

from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import MtpNorms
from outcrop.memory.layout import Layout
from outcrop.models.decoder import Decoder, R, Sublayer
from outcrop.models.step import Block, Step


class HeadAttention(Block, Protocol):
    def store(self, step: Step, x: Array) -> None:
        """Brings its cache up to date, and attends to nothing."""


@dataclass(frozen=True)
class MtpParts(Generic[R]):
    """What an architecture supplies: the head's layer, and the read before the output layer."""

    attention_read: Callable[[R], Array]
    attention: HeadAttention
    feed_forward: Sublayer[R]
    final_read: Callable[[R], Array]
    open_residual: Callable[[Ops, Array], R] | None = None  # Without it, the head's residual is of the model's kind.


def final_norm_name(layout: Layout, prefix: str) -> str:
    """A head that has no last norm of its own uses the model's."""
    own = f"{prefix}nextn.shared_head_norm"
    return own if layout.has(f"{own}.weight") else "output_norm"


class MtpHead(Generic[R]):
    def __init__(
        self,
        layout: Layout,
        prefix: str,
        model: Decoder[Any],
        declare_parts: Callable[[], MtpParts[R]],
        eps: float,
        follows_final_read: bool,
        one_norm: bool = False,
    ) -> None:
        """The hidden state is the output layer's input if `follows_final_read`, and otherwise the whole residual.

        With `one_norm`, all the streams of that state have the same weights for their norm.
        """
        bytes_before = layout.weights.size - layout.adapters.dense_bytes
        self._width = model.embedding.table.cols
        self._eps = eps
        self._follows_final_read = follows_final_read
        hidden_cols = self._width if follows_final_read else model.residual_cols
        norm_cols = self._width if one_norm else hidden_cols
        read_norm = layout.floats(f"{prefix}nextn.hnorm.weight", norm_cols)
        self._norms = MtpNorms(
            embedding=layout.vector(f"{prefix}nextn.enorm.weight", self._width),
            hidden=layout.constant(hidden_cols, lambda: np.tile(read_norm(), hidden_cols // norm_cols)),
        )
        self._projection = layout.linear(2 * self._width, {f"{prefix}nextn.eh_proj": self._width})
        self._last_hidden = layout.recurrent(hidden_cols)
        self._parts = declare_parts()
        self.weight_bytes = layout.weights.size - layout.adapters.dense_bytes - bytes_before
        layer = Sublayer(self._parts.attention_read, self._parts.attention), self._parts.feed_forward
        self._model = model
        open_residual = self._parts.open_residual or model.open_residual
        self._body = replace(model, layers=[layer], final_read=self._parts.final_read, open_residual=open_residual)

    def follow(self, step: Step, x: Array) -> None:
        """Only the head's KV cache and its last hidden state must keep up, so it neither attends nor runs experts."""
        ops = step.ops
        with ops.scope():
            self._body.set_angles(step)
            hidden = self._hidden(ops, self._model, x)
            joined = self._join(step, hidden)
            ops.save_last_row(hidden, self._last_hidden)
            residual = self._body.open_residual(ops, joined)
            self._parts.attention.store(step, self._parts.attention_read(residual))

    def draft(self, step: Step) -> Array:
        ops = step.ops
        x = self._join(step, None)
        self._body.run(step, x, self._body.layers)
        ops.save_last_row(self._hidden(ops, self._body, x), self._last_hidden)
        return self._body.logits(ops, x)

    def _hidden(self, ops: Ops, decoder: Decoder[Any], x: Array) -> Array:
        return decoder.final_hidden(ops, x) if self._follows_final_read else x

    def _join(self, step: Step, hidden: Array | None) -> Array:
        """The layer's input. A sequence's first row takes the remembered state, and the others rows of `hidden`."""
        ops = step.ops
        embedded = self._body.embedding.plain(step)
        x = ops.new(self._last_hidden.cols)
        with ops.scope():
            joined = ops.mtp_inputs(embedded, hidden, self._last_hidden, self._norms, self._eps)
            ops.matmul_streams(joined, self._projection, x)
        return x
