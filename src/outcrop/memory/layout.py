"""What a model declares: its weights, experts, tables, KV cache and recurrent state. Nothing is allocated here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from outcrop.config import Config
from outcrop.files.gguf import ModelFile, Tensor
from outcrop.files.quants import QUANTS
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ALIGNMENT, Array, Linear, Matrix, Region, round_up
from outcrop.kernels.ops import Constants, Hot, cached_bytes
from outcrop.memory.capacity import Capacity
from outcrop.memory.settings import Settings

Ids = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Table:
    """A tensor that stays on disk. Each token needs `per_token` of its rows."""

    tensor: Tensor
    per_token: int = 1
    lookback: int = 0
    rows_of: Callable[[Ids], Ids] = lambda tokens: tokens  # given `lookback` earlier ids too, -1 before the start

    @property
    def cols(self) -> int:
        return self.per_token * self.tensor.shape[-1]


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's routed experts. Each is one blob of `nbytes`, into which the matrices are offsets."""

    index: int  # among the layers that have experts
    count: int
    top_k: int
    inner: Linear  # gate, then up
    outer: Linear
    nbytes: int
    sources: tuple[tuple[Tensor, int], ...]  # and where in the blob each goes


class Layout:
    def __init__(self, file: ModelFile, config: Config, head: bool = True) -> None:
        self.file, self.settings = file, Settings(file)
        self.capacity = capacity = Capacity.of(config, self.settings)
        blocks = self.settings.count("block_count", most=1024)
        beyond = next((name for name in file.tensors if name.startswith(f"blk.{blocks}.")), None)
        self.settings.require(not beyond, f"its tensor {beyond!r:.80} lies beyond its block_count of {blocks}")
        self.layers = blocks - self.settings.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.has_head = head and self.layers < blocks and config.spec != 0
        self.context, self.sequences, self.page_count = capacity.pool_tokens, capacity.sequences, capacity.pages
        self.state_slots, self.mark_slots = capacity.running_states, capacity.checkpoint_states
        self.draft_slots, self.head_rows = capacity.draft_states, capacity.mtp_rows
        self.hot_pages = capacity.mirror_pages
        self.state_bytes = 0  # of one slot, which holds every layer's state
        self.paged: list[tuple[Array, int]] = []  # each cache, and its bytes per page
        self.kv_type = QUANTS[{"fp16": "F16", "int8": "Q8_0", "f32": "F32"}[config.kv]]
        self.index_type = QUANTS["F32" if config.kv == "f32" else "F16"]
        self.weights, self.kv, self.state = Region(), Region(), Region()
        # Sparse attention reads little of a long context. That lies in RAM, and a GPU has copies of its hot blocks.
        self.far_kv, self.hot_kv, self.hot_tags = Region(), Region(), Region()
        self.constants = Constants(self.weights)
        self.copied: list[tuple[Tensor, Array]] = []
        self.computed: list[tuple[Callable[[], NDArray[np.float32]], Array]] = []
        self.tables: list[Table] = []
        self.experts: list[Experts] = []
        self._declared: set[str] = set()

    @property
    def max_draft(self) -> int:
        """The most draft tokens in a step."""
        return self.capacity.max_draft(recurrent=self.state_bytes > 0)

    depth = max_draft

    def state_address(self, slot: int) -> int:
        return self.state.base + slot * self.state_bytes

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Axes of length 1 are ignored, and -1 matches any length."""
        self.settings.require(self.has(name), f"it lacks the tensor {name}")
        tensor = self.file.tensors[name]
        found, wanted = ([n for n in dims if n != 1] for dims in (tensor.shape, shape))
        matches = len(found) == len(wanted) and all(b in (a, -1) for a, b in zip(found, wanted, strict=True))
        self.settings.require(matches, f"{name} has the shape {tensor.shape}, where its metadata implies {shape}")
        self._declared.add(name)
        return tensor

    def linear(self, cols: int, parts: Mapping[str, int]) -> Linear:
        """Matrices that share an input, by name and number of rows."""
        tensors = [self.tensor(f"{name}.weight", rows, cols) for name, rows in parts.items()]
        linear, places = _stack(self.weights, tensors, list(parts.values()), cols)
        self.copied += zip(tensors, places, strict=True)
        return linear

    def floats(self, name: str, *shape: int) -> Callable[[], NDArray[np.float32]]:
        tensor = self.tensor(name, *shape)
        self.settings.require(tensor.quant.block == 1, f"{name} is quantised, and must be F32, F16 or BF16")

        def read() -> NDArray[np.float32]:
            self.file.read_into(tensor, 0, raw := np.empty(tensor.nbytes, np.uint8))
            if tensor.quant.name == "BF16":
                return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            return raw.view(f"f{tensor.quant.size}").astype(np.float32)

        return read

    def vector(self, name: str, *shape: int) -> Array:
        return self.constant(math.prod(shape), self.floats(name, *shape))

    def constant(self, length: int, compute: Callable[[], NDArray[np.float32]]) -> Array:
        self.computed.append((compute, array := self.weights.rows(1, length)))
        return array

    def table(self, table: Table) -> Table:
        self.tables.append(table)
        return table

    def routed(self, block: str, width: int, hidden: int, count: int, top_k: int) -> Experts:
        fused = self.has(f"{block}ffn_gate_up_exps.weight")
        inner = {"gate_up": 2 * hidden} if fused else {"gate": hidden, "up": hidden}
        tensors = [self.tensor(f"{block}ffn_{name}_exps.weight", count, rows, width) for name, rows in inner.items()]
        down, blob = self.tensor(f"{block}ffn_down_exps.weight", count, width, hidden), Region()
        first, places = _stack(blob, tensors, list(inner.values()), width)
        second, (last,) = _stack(blob, [down], [width], hidden)
        sources = tuple(zip([*tensors, down], [place.offset for place in (*places, last)], strict=True))
        nbytes = round_up(blob.used, ALIGNMENT)
        self.experts.append(Experts(len(self.experts), count, top_k, first, second, nbytes, sources))
        return self.experts[-1]

    def _paged(self, region: Region, page_bytes: int) -> Array:
        self.settings.require(page_bytes % 16 == 0, "a layer's page of keys is not a multiple of 16 bytes")
        self.paged.append((array := region.take(self.page_count * page_bytes), page_bytes))
        return array

    def index_keys(self, dim: int, ratio: int) -> Array:
        """A key for every `ratio` tokens."""
        return self._paged(self.kv, PAGE // ratio * self.index_type.nbytes(dim))

    def cache(self, heads: int, dim: int, ratio: int = 0) -> tuple[Array, Hot | None]:
        """Keys and values. With a `ratio`, they are read sparsely, in blocks of that many tokens."""
        page_bytes, cells = PAGE * heads * cached_bytes(self.kv_type, dim), self.hot_pages * PAGE
        if not (ratio and cells):
            return self._paged(self.kv, page_bytes), None
        tags, wants = (region.take(4 * cells // ratio) for region in (self.hot_tags, self.hot_kv))
        hot = Hot(self.hot_kv.take(self.hot_pages * page_bytes), tags, wants, cells, ratio)
        return self._paged(self.far_kv, page_bytes), hot

    def recurrent(self, values: int) -> Array:
        """That many floats in every state slot."""
        start, self.state_bytes = self.state_bytes, round_up(self.state_bytes + 4 * values, ALIGNMENT)
        self.state.size, self.state.stride = self.draft_slots.stop * self.state_bytes, self.state_bytes // 4
        return Array(self.state, start, values)

    def finish(self) -> None:
        """An unknown tensor would silently change the model's results, unless it is a draft head's."""
        for name in self.file.tensors.keys() - self._declared:
            kind, number, *_ = *name.split("."), ""
            drafts = kind == "blk" and number.isdecimal() and int(number) >= self.layers
            self.settings.require(drafts, f"Outcrop has no use for its tensor {name!r:.80}")


def _stack(region: Region, tensors: list[Tensor], rows: list[int], cols: int) -> tuple[Linear, list[Array]]:
    """Neighbours of one type become one matrix, and so one launch."""
    matrices: list[Matrix] = []
    places = []
    for tensor, count in zip(tensors, rows, strict=True):
        if matrices and (last := matrices[-1]).quant == tensor.quant:
            places.append(last.data.at(last.nbytes))
            matrices[-1], region.used = replace(last, rows=last.rows + count), last.data.offset
            region.take(matrices[-1].nbytes)
        else:
            places.append(region.take(count * tensor.quant.nbytes(cols)))
            matrices.append(Matrix(places[-1], tensor.quant, count, cols))
    return tuple(matrices), places
