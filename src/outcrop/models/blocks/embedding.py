"""The two ends of a model: from a token to the first residual, and the weights that give the logits."""

from outcrop.kernels.memory import Array, Linear
from outcrop.memory.layout import Layout, Table
from outcrop.models.step import Step


class Embedding:
    def __init__(self, layout: Layout, width: int, copies: int = 1, gain: float = 1.0) -> None:
        """A residual of several streams starts with a copy of the embedding in each."""
        self.table = layout.table(Table(layout.tensor("token_embd.weight", -1, width)))
        self.vocabulary = self.table.tensor.shape[0]
        self.cols = copies * width
        self._copies = copies
        self._gain = gain

    def __call__(self, step: Step) -> Array:
        return _with_images(step, step.lookup(self.table, self._copies, self._gain))

    def plain(self, step: Step) -> Array:
        """One copy, without the gain."""
        return _with_images(step, step.lookup(self.table))


def _with_images(step: Step, x: Array) -> Array:
    if step.image_rows:
        step.ops.insert_images(x, step.image_rows)
    return x


def output_weights(layout: Layout, embedding: Embedding) -> Linear:
    """A file that has none shares the embedding's."""
    if not layout.ends_model:
        return ()
    name = "output" if layout.has("output.weight") else "token_embd"
    return layout.linear(embedding.table.cols, {name: embedding.vocabulary}, scalable=name == "output")
