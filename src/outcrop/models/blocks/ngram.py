"""Per-layer embeddings: rows of a huge table, chosen by hashing the last few tokens, and gated into every stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.specs import Convolution, HyperSpec, NgramNorms
from outcrop.memory.layout import Ids, Layout, Table
from outcrop.models.blocks.residual import Residual
from outcrop.models.step import Step

UINT64_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class NgramHash:
    """For each length of n-gram from two tokens up, several heads each pick a row from their own part of the table."""

    multipliers: NDArray[np.uint64]  # The first is the token's, the second its predecessor's, and so on.
    sizes: NDArray[np.uint64]  # [n-gram length - 2, head]
    offsets: NDArray[np.uint64]  # [n-gram length - 2, head]
    end_of_text: int  # No n-gram reaches back past this token. It stands in for all that came before it.

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    def __call__(self, tokens: Ids) -> Ids:
        """[token, head], for all but the first `longest - 1` tokens. A token of -1 lies before the start."""
        lookback = self.longest - 1
        ids = np.where(tokens < 0, self.end_of_text, tokens).astype(np.uint64)
        mixed = ids[lookback:] * self.multipliers[0]
        ended = np.False_
        rows = []
        for distance in range(1, self.longest):
            earlier = np.where(ended, np.uint64(self.end_of_text), ids[lookback - distance : -distance])
            ended = earlier == self.end_of_text
            mixed = mixed ^ earlier * self.multipliers[distance]
            rows.append(mixed[:, None] % self.sizes[distance - 1] + self.offsets[distance - 1])
        return np.concatenate(rows, 1).astype(np.int64)

    @cached_property
    def _plain_multipliers(self) -> list[int]:
        multipliers: list[int] = self.multipliers.tolist()
        return multipliers

    @cached_property
    def _plain_heads(self) -> list[list[list[int]]]:
        """The size and the offset of each head, for each length."""
        heads: list[list[list[int]]] = np.stack([self.sizes, self.offsets], 2).tolist()
        return heads

    def of_last(self, tokens: Sequence[int]) -> list[int]:
        """The same for the last of `longest` tokens."""
        multipliers = self._plain_multipliers
        mixed = (tokens[-1] if tokens[-1] >= 0 else self.end_of_text) * multipliers[0]
        ended = False
        rows = []
        for distance, heads in enumerate(self._plain_heads, 1):
            earlier = tokens[-1 - distance]
            ended = ended or earlier < 0 or earlier == self.end_of_text
            mixed = (mixed ^ (self.end_of_text if ended else earlier) * multipliers[distance]) & UINT64_MASK
            rows += [mixed % size + offset for size, offset in heads]
        return rows


@dataclass(frozen=True)
class NgramSpec:
    hash: NgramHash
    head_dim: int
    conv_taps: int


class NgramEmbedding:
    def __init__(self, layout: Layout, prefix: str, streams: HyperSpec, spec: NgramSpec) -> None:
        hashing = spec.hash
        tensor = layout.tensor("per_layer_token_embd.weight", -1, spec.head_dim)
        parts = zip(hashing.sizes.ravel().tolist(), hashing.offsets.ravel().tolist(), strict=True)
        inside = all(0 < size <= tensor.shape[0] - offset for size, offset in parts)
        layout.settings.require(inside, "its n-gram heads reach outside their table")
        self._streams = streams
        self._table = layout.table(Table(tensor, hashing.sizes.size, hashing.longest - 1, hashing, hashing.of_last))
        key_value_rows = {f"{prefix}ple_key": streams.cols, f"{prefix}ple_value": streams.width}
        self._key_value = layout.linear(self._table.cols, key_value_rows)
        self._norms = NgramNorms(
            key=layout.vector(f"{prefix}ple_norm_key.weight", streams.cols),
            query=layout.vector(f"{prefix}ple_norm_query.weight", streams.cols),
            output=layout.vector(f"{prefix}ple_norm_conv.weight", streams.cols),
        )
        self._convolution = Convolution(
            taps=layout.vector(f"{prefix}ple_conv1d.weight", streams.cols, spec.conv_taps),
            recent=layout.recurrent((spec.conv_taps - 1) * hashing.longest * streams.cols),
            dilation=hashing.longest,
        )

    def __call__(self, step: Step, residual: Residual) -> None:
        ops = step.ops
        x = residual.settle()
        key, value = ops.matmul(step.lookup(self._table), self._key_value).split(
            self._streams.cols, self._streams.width
        )
        gated = ops.ngram_gate(x, key, value, self._norms, self._streams.eps)
        ops.add_convolved(x, gated, self._convolution)
