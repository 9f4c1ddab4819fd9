"""An assistant: an MTP head of a few narrow layers, which attend to the model's own keys and values.

Its input joins a token's embedding with the hidden state at the position before: the model's for the first draft token,
and its own after that. All its draft tokens stand at the first one's position, and see only what the model has read.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from outcrop.kernels.memory import Array
from outcrop.memory.layout import Layout
from outcrop.models.blocks.residual import RmsNorm, Stream, StreamSpec
from outcrop.models.decoder import Decoder, Layer
from outcrop.models.step import Step


class Assistant:
    """The hidden states lie in a ring, by their positions, so a wrong draft needs no undoing."""

    def __init__(
        self,
        layout: Layout,
        model: Decoder[Stream],
        stream: StreamSpec,
        declare_layers: Callable[[], Sequence[Layer[Stream]]],
    ) -> None:
        """`stream` is its own residual."""
        bytes_before = layout.weights.size
        prefix = f"blk.{layout.layers}.nextn."
        model_width = model.residual_cols
        self._model = model
        self._hidden_states = layout.row_ring(model_width)
        self._from_model = layout.linear(2 * model_width, {f"{prefix}pre_projection": stream.width})
        self._to_model = layout.linear(stream.width, {f"{prefix}post_projection": model_width})
        self._body = Decoder(
            embedding=model.embedding,
            rope=replace(model.rope, ahead=1),
            sliding_rope=replace(model.sliding_rope or model.rope, ahead=1),
            open_residual=stream.open,
            layers=declare_layers(),
            final_read=RmsNorm(layout, f"{prefix}output_norm", stream.width),
            output=layout.linear(stream.width, {f"{prefix}token_embd": model.vocabulary}),
        )
        self.weight_bytes = layout.weights.size - bytes_before

    def follow(self, step: Step, x: Array) -> None:
        with step.ops.scope():
            step.ops.keep_rows(self._model.final_hidden(step.ops, x), self._hidden_states)

    def draft(self, step: Step) -> Array:
        ops = step.ops
        joined = ops.join_kept_rows(self._model.embedding(step), self._hidden_states)
        x = ops.matmul(joined, self._from_model)
        self._body.run(step.at_anchors(), x, self._body.layers)
        hidden = self._body.final_hidden(ops, x)
        ops.keep_rows(ops.matmul(hidden, self._to_model), self._hidden_states)
        return ops.matmul(hidden, self._body.output)
