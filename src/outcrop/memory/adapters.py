"""Finds the LoRA factors for the matrices that a model declares, and lays them out for the kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from outcrop.files.gguf import QUANTS, ModelFile, Tensor
from outcrop.files.gguf.adapter import Adapter, Factors
from outcrop.kernels import structs
from outcrop.kernels.args import constant, record
from outcrop.kernels.memory import Array, ExpertFactors, LowRank, Matrix, Region, round_up

RANK_GROUP = constant("RANK_GROUP")
SLICE_COLS = 256  # One team adds to this many columns.

# The endings of the names of matrices that some files merge, each with those of its pieces, in order.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "_down_inject": ("_down", "_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

Compute = Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class _Found:
    """An adapter's factors, and the first of the outputs that they add to."""

    name: str
    factors: Factors
    first: int


class Adapters:
    """Remembers which factors have found their matrix. It belongs to the thread that builds the model."""

    def __init__(self, model: ModelFile, weights: Region, row_orders: Mapping[Tensor, NDArray[np.int64]]) -> None:
        self.computed: list[tuple[Compute, Array]] = []
        """The dense matrices' factors, each with its place among the weights."""
        self.dense_bytes = 0
        self._model = model
        self._weights = weights
        self._row_orders = row_orders
        self._adapters = [Adapter(file) for file in model.adapters]
        self._unused = [set(adapter.factors) for adapter in self._adapters]

    def _find(self, number: int, parts: Mapping[str, int], cols: int, experts: int) -> list[_Found]:
        """`parts` are matrices whose outputs are adjacent, by name and number of rows."""
        adapter = self._adapters[number]
        found = []
        for name, first, rows in _candidates(parts, adapter.factors):
            factors = adapter.factors[name]
            shapes = [(experts, factors.rank, cols), (experts, rows, factors.rank)]
            given = [(1, *tensor.shape)[-3:] for tensor in (factors.down, factors.up)]
            if given != shapes or not 0 <= first <= sum(parts.values()) - rows:
                raise adapter.error(f"its {name} has another shape than that of {self._model.path.name}")
            self._unused[number].discard(name)
            found.append(_Found(name, factors, first))
        found.sort(key=lambda each: each.first)
        for earlier, later in pairwise(found):
            if earlier.first + earlier.factors.outputs > later.first:
                raise adapter.error(f"its {earlier.name} and {later.name} change the same rows")
        return found

    def of_linear(self, cols: int, parts: Mapping[str, int]) -> tuple[LowRank, ...]:
        """What each adapter adds to dense matrices that share an input."""
        before = self._weights.used
        low_ranks = []
        for number in range(len(self._adapters)):
            found = self._find(number, parts, cols, experts=1)
            if found:
                low_ranks.append(self._low_rank(number, found, cols))
        self.dense_bytes += self._weights.used - before
        return tuple(low_ranks)

    def _low_rank(self, number: int, found: Sequence[_Found], cols: int) -> LowRank:
        slices = []
        lows = 0
        weights = 0
        for each in found:
            rank = round_up(each.factors.rank, RANK_GROUP)
            outputs = each.factors.outputs
            for start in range(0, outputs, SLICE_COLS):
                piece = record(
                    structs.LowRankSlice,
                    first_col=each.first + start,
                    cols=min(SLICE_COLS, outputs - start),
                    first_low=lows,
                    rank=rank,
                    first_weight=weights + start * rank,
                )
                slices.append(piece)
            lows += rank
            weights += outputs * rank
        table = np.array(slices, structs.LowRankSlice.dtype)
        down = self._computed(2 * lows * cols, lambda: np.concatenate([self._down(each) for each in found]))
        up = self._computed(4 * weights, lambda: np.concatenate([self._up(each).ravel() for each in found]))
        return LowRank(
            adapter=number,
            down=Matrix(down, QUANTS["F16"], lows, cols),
            up=up,
            slices=self._computed(table.nbytes, lambda: table),
            slice_count=len(table),
        )

    def _computed(self, nbytes: int, compute: Compute) -> Array:
        array = self._weights.take(nbytes)
        self.computed.append((compute, array))
        return array

    def _values(self, tensor: Tensor) -> NDArray[np.float32]:
        raw = np.empty(tensor.nbytes, np.uint8)
        self._model.read_into(tensor, 0, raw)
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType(tensor.quant.id))
        return np.asarray(values, np.float32).reshape(tensor.shape[-2:])

    def _down(self, found: _Found) -> NDArray[np.float16]:
        padding = -found.factors.rank % RANK_GROUP
        return np.pad(self._values(found.factors.down), ((0, padding), (0, 0))).astype(np.float16)

    def _up(self, found: _Found) -> NDArray[np.float32]:
        values = self._values(found.factors.up) * np.float32(found.factors.gain)
        changed = self._model.tensors.get(f"{found.name}.weight")
        if changed and changed in self._row_orders:
            values = values[self._row_orders[changed]]
        return np.pad(values, ((0, 0), (0, -found.factors.rank % RANK_GROUP)))

    def of_experts(
        self, blob: Region, count: int, cols: int, parts: Mapping[str, int]
    ) -> tuple[tuple[ExpertFactors, ...], dict[Tensor, Array]]:
        """An expert's factors join its blob, and so go wherever it goes. Returns them, and their tensors' places."""
        places: dict[Tensor, Array] = {}

        def matrix(tensor: Tensor) -> Matrix:
            places[tensor] = blob.take(tensor.nbytes // count)
            rows, cols = tensor.shape[-2:]
            return Matrix(places[tensor], tensor.quant, rows, cols)

        all_factors = []
        for number, adapter in enumerate(self._adapters):
            for found in self._find(number, parts, cols, count):
                # Such experts' scales are applied last, and would multiply the adapter's share too.
                if any(self._model.tensors[f"{name}.weight"].quant.name == "NVFP4" for name in parts):
                    raise adapter.error(f"it changes {found.name}, which is NVFP4", "Use another quant of the model.")
                factors = found.factors
                all_factors.append(
                    ExpertFactors(number, matrix(factors.down), matrix(factors.up), found.first, factors.gain)
                )
        return tuple(all_factors), places

    def refuse_unused(self, may_be_unused: Callable[[str], bool]) -> None:
        for adapter, unused in zip(self._adapters, self._unused, strict=True):
            for name in sorted(unused):
                if may_be_unused(name):
                    continue
                if f"{name}.weight" in self._model.tensors:
                    raise adapter.error(f"Outcrop cannot adapt {name}", "Merge the adapter into the model.")
                raise adapter.error(f"it changes {name!r:.80}, which {self._model.path.name} does not have")


def _candidates(parts: Mapping[str, int], factors: Mapping[str, Factors]) -> Iterator[tuple[str, int, int]]:
    """The names under which an adapter has factors for these matrices, each with its first row and number of rows.

    Either the model or the adapter may have merged what the other has in pieces.
    """
    first = 0
    for name, rows in parts.items():
        own_name = "output" if name == "token_embd" else name  # A model may use its embedding as its output matrix.
        if own_name in factors:
            yield own_name, first, rows
        for merged, endings in MERGED.items():
            if name.endswith(merged):
                pieces = [name.removesuffix(merged) + ending for ending in endings]
                for place, piece in enumerate(pieces):
                    if piece in factors:
                        size = factors[piece].outputs
                        # The pieces after the first are of one size.
                        yield piece, first + (rows - (len(pieces) - place) * size if place else 0), size
            stem = name.removesuffix(endings[0])
            if name != stem and stem + merged in factors and all(stem + ending in parts for ending in endings):
                yield stem + merged, first, sum(parts[stem + ending] for ending in endings)
        first += rows
