"""Per-layer embeddings: rows of a huge table, chosen by hashing the last few tokens, gated into every stream."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.memory import Array
from outcrop.memory.layout import Ids, Layout, Table
from outcrop.models.step import Step


@dataclass(frozen=True)
class Hash:
    multipliers: NDArray[np.uint64]  # for the token, its predecessor, and so on
    sizes: NDArray[np.uint64]  # [n-gram length - 2, head]
    offsets: NDArray[np.uint64]
    boundary: int  # stands for every token from an end of text back

    def __call__(self, tokens: Ids) -> Ids:
        back = len(self.multipliers) - 1
        ids = np.where(tokens < 0, self.boundary, tokens).astype(np.uint64)
        mixed, ended, rows = ids[back:] * self.multipliers[0], np.False_, []
        for n in range(1, back + 1):
            earlier = np.where(ended, np.uint64(self.boundary), ids[back - n : -n])
            mixed, ended = mixed ^ earlier * self.multipliers[n], earlier == self.boundary
            rows.append(mixed[:, None] % self.sizes[n - 1] + self.offsets[n - 1])
        return np.concatenate(rows, 1).astype(np.int64)


class Ngrams:
    def __init__(self, layout: Layout, block: str) -> None:
        settings, width = layout.settings, layout.settings.count("embedding_length")
        wide, self.length = width * settings.count("hyper_connection.count"), settings.count("ple.ngram_size", least=2)
        heads, taps = (self.length - 1) * settings.count("ple.heads_per_ngram"), settings.count("ple.conv_kernel")
        tensor = layout.tensor("per_layer_token_embd.weight", -1, settings.count("embedding_length_per_layer_input"))
        sizes, offsets = (settings.counts(f"ple.head_{name}", heads)[:heads] for name in ("vocab_sizes", "offsets"))
        inside = all(0 < size <= tensor.shape[0] - offset for size, offset in zip(sizes, offsets, strict=True))
        settings.require(inside, "its n-gram heads reach outside their table")
        hashing = Hash(
            np.array(settings.counts("ple.layer_multipliers", self.length)[: self.length], np.uint64),
            np.array(sizes, np.uint64).reshape(self.length - 1, -1),
            np.array(offsets, np.uint64).reshape(self.length - 1, -1),
            settings.count("ple.eos_token_id", least=0, most=1 << 30),
        )
        self.table = layout.table(Table(tensor, heads, self.length - 1, hashing))
        self.widths = wide, width
        self.inputs = layout.linear(self.table.cols, {f"{block}ple_key": wide, f"{block}ple_value": width})
        self.norms = [layout.vector(f"{block}ple_norm_{name}.weight", wide) for name in ("key", "query", "conv")]
        self.taps = layout.vector(f"{block}ple_conv1d.weight", wide, taps)
        self.recent = layout.recurrent((taps - 1) * self.length * wide)
        self.eps = settings.real("attention.layer_norm_rms_epsilon")

    def __call__(self, step: Step, x: Array) -> None:
        key, value = step.ops.matmul(step.lookup(self.table), self.inputs).split(*self.widths)
        normed = step.ops.ngram_gate(x, key, value, self.norms, self.eps)
        step.ops.conv(normed, self.taps, self.recent, dilation=self.length, add_to=x)
