"""What a model declares: its weights, experts, tables, KV cache and recurrent state. Nothing is allocated here."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.config import Config
from outcrop.files.gguf import I32, QUANTS, ModelFile, Quant, Tensor
from outcrop.files.gguf.values import read_floats
from outcrop.kernels.args import PAGE
from outcrop.kernels.constants import Constants
from outcrop.kernels.memory import ALIGNMENT, Array, ExpertFactors, Linear, Matrix, Region, round_up
from outcrop.kernels.specs import (
    NO_EPILOGUE,
    ROW_RING_WINDOW,
    Epilogue,
    KvCache,
    KvMirror,
    cached_bytes,
    compressed_bytes,
    ring_pages,
)
from outcrop.memory.adapters import Adapters
from outcrop.memory.capacity import Capacity
from outcrop.memory.settings import Settings

MAX_BLOCKS = 1024
KV_TYPES = {"fp16": QUANTS["F16"], "int8": QUANTS["Q8_0"], "f32": QUANTS["F32"]}
FLOAT_BYTES = 4
PAGE_ALIGNMENT = 16  # Pages are copied in vectors of this many bytes.

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Table:
    """A tensor that stays on disk. Each token needs `per_token` of its rows."""

    tensor: Tensor
    per_token: int = 1
    lookback: int = 0
    rows_of: Callable[[Ids], Ids] = lambda tokens: tokens
    """Gives the rows of some tokens. They follow `lookback` earlier ids, which are -1 before the sequence's start."""
    rows_of_last: Callable[[Sequence[int]], Sequence[int]] = lambda tokens: tokens
    """The same for one token, without numpy, whose every call costs microseconds between two steps."""

    @property
    def cols(self) -> int:
        return self.per_token * self.tensor.shape[-1]


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's routed experts. Each is one blob of `nbytes`, into which the matrices are offsets."""

    index: int
    """The layer's place among those that have experts."""
    count: int
    top_k: int
    gate_up: Linear
    down: Linear
    nbytes: int
    sources: tuple[tuple[Tensor, int], ...]
    """The tensors that the blobs are read from, each with the offset of its part in a blob."""
    after_gate_up: Epilogue = NO_EPILOGUE
    after_down: Epilogue = NO_EPILOGUE
    gate_up_factors: tuple[ExpertFactors, ...] = ()
    down_factors: tuple[ExpertFactors, ...] = ()

    @property
    def vectors(self) -> list[Array]:
        """The gains and biases, which are small, and so lie among the dense weights."""
        epilogues = self.after_gate_up, self.after_down
        return [vector for each in epilogues for vector in (each.gains, each.biases) if vector]


class Layout:
    """Collects a model's declarations, and gives each its place in a region.

    A model says what one token or one sequence needs, and `capacity` says how many of those the engine holds. The
    layout owns the regions, whose addresses are 0 until `memory.load.allocate`. One thread builds the model and calls
    `finish`. After the allocation nothing changes, and any thread may read it.
    """

    def __init__(
        self,
        file: ModelFile,
        config: Config,
        mtp_head: bool = True,
        tiers_dense_networks: bool = False,
        own_layers: range | None = None,
    ) -> None:
        """Without `mtp_head`, an MTP head in the file is left unused. The default for `own_layers` is all."""
        self.file = file
        self.tiers_dense_networks = tiers_dense_networks
        """A model without experts is too large for the GPU, so each layer's network is declared as an expert."""
        self.settings = Settings(file)
        self.capacity = Capacity.of(config, self.settings)

        blocks = self.settings.count("block_count", most=MAX_BLOCKS)
        beyond = next((name for name in file.tensors if name.startswith(f"blk.{blocks}.")), None)
        self.settings.require(not beyond, f"its tensor {beyond!r:.80} lies beyond its block_count of {blocks}")
        self.settings.count("nextn_predict_layers", 0, least=0, most=blocks - 1)  # This only checks the key.
        self.layers = file.layers
        self.own_layers = own_layers or range(self.layers)
        """The layers to declare. Where several GPUs share a model, each has a layout of its own run of them."""
        self.has_mtp_head = mtp_head and file.mtp_layers > 0 and config.spec != 0 and self.ends_model
        self.last_layers = range(self.layers - 1, self.layers)
        """These must be on one device with the MTP head. A model whose head reads other layers' KV adds those."""

        self.kv_type = KV_TYPES[config.kv]
        self.index_type = QUANTS["F32" if config.kv == "f32" else "F16"]

        self.weights = Region()
        self.kv = Region()
        self.state = Region()
        # Sparse attention reads little of a long context. That KV lies in RAM, and a GPU mirrors the blocks in use.
        self.host_kv = Region()
        self.kv_mirror = Region()
        self.mirror_tags = Region()

        self.constants = Constants(self.weights)
        self.copied: list[tuple[Tensor, Array]] = []
        """The tensors that are copied to the device as they are, each with its place."""
        self.row_orders: dict[Tensor, Ids] = {}
        """Some of those get their rows in another order."""
        self.adapters = Adapters(file, self.weights, self.row_orders)
        self.computed: list[tuple[Callable[[], Floats], Array]] = []
        """The vectors that are computed while loading, each with its place."""
        self.paged: list[tuple[Array, int]] = []
        """Every layer's caches, each with its bytes per page."""
        self.page_shapes: list[tuple[int, int, int]] = []
        """The heads, rows and bytes per row of a page of each of those. The rows divide the page's tokens evenly."""
        self.state_bytes = 0
        """The size of one state buffer, which holds the recurrent state of all layers."""
        self.sliding_bytes = 0
        """The part of that which is the KV of layers with a sliding window."""
        self.tables: list[Table] = []
        self.experts: list[Experts] = []
        self._declared: set[str] = set()

    @property
    def starts_model(self) -> bool:
        return self.own_layers.start == 0

    @property
    def ends_model(self) -> bool:
        """Only such a layout has the output matrix and the MTP head."""
        return self.own_layers.stop == self.layers

    @property
    def max_draft(self) -> int:
        """The most draft tokens in a step."""
        return self.capacity.max_draft(recurrent=self.state_bytes > 0)

    @property
    def has_mtp_experts(self) -> bool:
        """Whether the last of `experts` are the MTP head's."""
        return any(self._is_in_mtp_head(tensor.name) for layer in self.experts[-1:] for tensor, _ in layer.sources)

    @property
    def sees_images(self) -> bool:
        return self.file.tower is not None

    def state_address(self, buffer: int) -> int:
        return self.state.base + buffer * self.state_bytes

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._declared.add(name)
        return declare_tensor(self.file, self.settings, name, shape)

    def linear(self, cols: int, parts: Mapping[str, int], scalable: bool = True) -> Linear:
        """Declares matrices that share an input, by name and number of rows. `Ops.matmul` applies any NVFP4 scales."""
        tensors = {self.tensor(f"{name}.weight", rows, cols): rows for name, rows in parts.items()}
        scaled = [name for name in parts if scalable and self._has_nvfp4_scale(name)]
        gains = {self.file.tensors[f"{name}.weight"]: self.vector(f"{name}.scale", 1) for name in scaled}
        (first, *others), places = _stack(self.weights, tensors, cols, gains)
        self.copied += places.items()
        return replace(first, low_ranks=self.adapters.of_linear(cols, parts)), *others

    def _has_nvfp4_scale(self, name: str) -> bool:
        if self.file.tensors[f"{name}.weight"].quant.name != "NVFP4":
            return False
        self._declared.add(f"{name}.input_scale")  # It serves only engines that round their inputs to four bits.
        return self.has(f"{name}.scale")

    def reorder_rows(self, name: str, order: Ids) -> None:
        """Row i of a matrix that `linear` has declared will be the file's row `order[i]`."""
        self.row_orders[self.file.tensors[f"{name}.weight"]] = order

    def floats(self, name: str, *shape: int) -> Callable[[], Floats]:
        """Declares an unquantised tensor, and returns the function that reads it."""
        tensor = self.tensor(name, *shape)
        self.settings.require(tensor.quant.block == 1, f"{name} is quantised, and must be F32, F16 or BF16")
        return partial(read_floats, self.file, tensor)

    def dequantised(self, name: str, *shape: int) -> Array:
        """Declares a small tensor that quantisers may have taken for a matrix. The device holds it as F32."""
        return self.constant(math.prod(shape), partial(read_floats, self.file, self.tensor(name, *shape)))

    def vector(self, name: str, *shape: int) -> Array:
        """Declares an unquantised tensor, which the device holds as F32."""
        return self.constant(math.prod(shape), self.floats(name, *shape))

    def constant(self, length: int, compute: Callable[[], Floats]) -> Array:
        """Declares F32 values that are computed while loading."""
        array = self.weights.rows(1, length)
        self.computed.append((compute, array))
        return array

    def per_expert(self, count: int, parts: Mapping[str, int]) -> Array:
        """Declares unquantised tensors with a row for each expert, by name and length. Their rows are joined."""
        reads = [self.floats(name, count, length) for name, length in parts.items()]
        array = self.weights.rows(count, sum(parts.values()))

        def joined() -> Floats:
            padding = np.zeros((count, array.stride - array.cols), np.float32)
            return np.concatenate([*(read().reshape(count, -1) for read in reads), padding], axis=1)

        self.computed.append((joined, array))
        return array

    def per_head(self, name: str, heads: int, rows: int, cols: int) -> Matrix:
        """Declares a matrix for each head, and returns the first. The others follow it, on an axis or as more rows."""
        is_flat = self.has(f"{name}.weight") and len(self.file.tensors[f"{name}.weight"].shape) == 2
        tensor = self.tensor(f"{name}.weight", *((heads * rows, cols) if is_flat else (heads, rows, cols)))
        matrix = Matrix(self.weights.take(tensor.nbytes), tensor.quant, rows, cols)
        self.settings.require(matrix.nbytes % PAGE_ALIGNMENT == 0, f"a head of {name} has an odd size")
        self.copied.append((tensor, matrix.data))
        return matrix

    def table(self, table: Table) -> Table:
        self.tables.append(table)
        return table

    def id_table(self, name: str, tokens: int, cols: int) -> Table:
        """Declares a table with a row of whole numbers for each token."""
        self.settings.require(self.has(name), f"it lacks the tensor {name}")
        tensor = self.file.tensors[name]
        is_sound = tensor.quant == I32 and tensor.shape == (tokens, cols)
        self.settings.require(is_sound, f"{name} does not hold {cols} whole numbers for each token")
        self._declared.add(name)
        return self.table(Table(tensor))

    def routed(
        self,
        prefix: str,
        width: int,
        hidden: int,
        count: int,
        top_k: int,
        after_gate_up: Epilogue = NO_EPILOGUE,
        after_down: Epilogue = NO_EPILOGUE,
        suffix: str = "_exps",
    ) -> Experts:
        """Declares a layer's experts. A file may hold the gate and up matrices as one tensor or as two."""
        fused = self.has(f"{prefix}ffn_gate_up{suffix}.weight")
        parts = {"gate_up": 2 * hidden} if fused else {"gate": hidden, "up": hidden}
        gate_up_tensors = {
            self.tensor(f"{prefix}ffn_{name}{suffix}.weight", count, rows, width): rows for name, rows in parts.items()
        }
        down_tensor = self.tensor(f"{prefix}ffn_down{suffix}.weight", count, width, hidden)
        names = [f"{prefix}ffn_{name}{suffix}" for name in parts]
        if all(map(self._has_nvfp4_scale, names)):
            after_gate_up = replace(after_gate_up, gains=self.per_expert(count, {f"{name}.scale": 1 for name in names}))
        down_name = f"{prefix}ffn_down{suffix}"
        if self._has_nvfp4_scale(down_name) or self.has(f"{down_name}.scale"):  # Gemma 4 has these in any type.
            after_down = replace(after_down, gains=self.per_expert(count, {f"{down_name}.scale": 1}))
        blob = Region()
        gate_up, gate_up_places = _stack(blob, gate_up_tensors, width, {})
        down, down_places = _stack(blob, {down_tensor: width}, hidden, {})
        gate_up_rows = dict(zip(names, parts.values(), strict=True))
        gate_up_factors, gate_up_factor_places = self.adapters.of_experts(blob, count, width, gate_up_rows)
        down_factors, down_factor_places = self.adapters.of_experts(blob, count, hidden, {down_name: width})
        places = gate_up_places | down_places | gate_up_factor_places | down_factor_places
        experts = Experts(
            index=len(self.experts),
            count=count,
            top_k=top_k,
            gate_up=gate_up,
            down=down,
            nbytes=round_up(blob.used, ALIGNMENT),
            sources=tuple((tensor, place.offset) for tensor, place in places.items()),
            after_gate_up=after_gate_up,
            after_down=after_down,
            gate_up_factors=gate_up_factors,
            down_factors=down_factors,
        )
        self.experts.append(experts)
        return experts

    def index_keys(self, dim: int, block_tokens: int) -> Array:
        """Declares an indexer's cache, which has one key for each block of tokens."""
        return self._paged(self.kv, 1, PAGE // block_tokens, self.index_type.nbytes(dim))

    def latent_cache(self, cols: int) -> Array:
        """Declares a layer's latent vectors, each of which stands for a token's keys and values."""
        return self._paged(self.kv, 1, PAGE, cached_bytes(self.kv_type, cols))

    def compressed_cache(self, quant: Quant, dim: int, block_tokens: int) -> Array:
        """Declares a compressor's entries, one for each block of tokens. A page has room for at least one."""
        return self._paged(self.kv, 1, max(PAGE // block_tokens, 1), compressed_bytes(quant, dim))

    def declare_only_rings(self) -> None:
        """Says, before any layer is declared, that the whole model has no recurrent state but `sliding_cache`s."""
        assert not self.state_bytes
        self.capacity = replace(self.capacity, only_rings=True)

    def sliding_cache(self, heads: int, cols: int, window: int) -> Array:
        """Declares `cols` numbers for each head of a layer that sees only so many tokens. They are recurrent state."""
        self.settings.require(cols % 4 == 0, "its attention heads have an odd size")
        return self._ring(window, heads * cached_bytes(self.kv_type, cols))

    def row_ring(self, cols: int) -> KvCache:
        """Declares so many floats for each of the latest tokens, which are kept as a sliding window's KV is."""
        self.settings.require(cols % 4 == 0, "its hidden state has an odd size")
        return KvCache(self._ring(ROW_RING_WINDOW, FLOAT_BYTES * cols), QUANTS["F32"])

    def _ring(self, window: int, token_bytes: int) -> Array:
        nbytes = ring_pages(window) * PAGE * token_bytes
        self.sliding_bytes += nbytes
        return self._take_state(nbytes // FLOAT_BYTES)

    def cache(self, heads: int, dim: int, block_tokens: int = 0) -> tuple[Array, KvMirror | None]:
        """Declares a layer's keys and values. With `block_tokens`, they are read sparsely, in blocks of that size."""
        row_bytes = cached_bytes(self.kv_type, 2 * dim)
        mirror_pages = self.capacity.mirror_pages
        if not block_tokens or not mirror_pages:
            return self._paged(self.kv, heads, PAGE, row_bytes), None
        mirror_tokens = mirror_pages * PAGE
        tag_bytes = np.int32().nbytes * mirror_tokens // block_tokens
        tags = self.mirror_tags.take(tag_bytes)
        wants = self.kv_mirror.take(tag_bytes)
        rows = self.kv_mirror.take(mirror_tokens * heads * row_bytes)
        mirror = KvMirror(rows, tags, wants, mirror_tokens, block_tokens)
        return self._paged(self.host_kv, heads, PAGE, row_bytes), mirror

    def _paged(self, region: Region, heads: int, rows: int, row_bytes: int) -> Array:
        page_bytes = heads * rows * row_bytes
        problem = f"a layer's page of keys is not a multiple of {PAGE_ALIGNMENT} bytes"
        self.settings.require(page_bytes % PAGE_ALIGNMENT == 0, problem)
        array = region.take(self.capacity.pages * page_bytes)
        self.paged.append((array, page_bytes))
        self.page_shapes.append((heads, rows, row_bytes))
        return array

    def recurrent(self, values: int) -> Array:
        """Declares that many floats in every state buffer."""
        assert not self.capacity.only_rings, "The model has declared that it has no such state."
        return self._take_state(values)

    def _take_state(self, values: int) -> Array:
        start = self.state_bytes
        self.state_bytes = round_up(start + FLOAT_BYTES * values, ALIGNMENT)
        self.state.size = self.capacity.all_states * self.state_bytes
        self.state.stride = self.state_bytes // FLOAT_BYTES
        return Array(self.state, start, values)

    def finish(self) -> None:
        """Refuses what the file holds and the model has not used, since its results would silently be wrong."""
        if len(self.own_layers) < self.layers:  # The layout of the whole model has been checked.
            return
        for name in self.file.tensors.keys() - self._declared:
            self.settings.require(self._is_in_mtp_head(name), f"Outcrop has no use for its tensor {name!r:.80}")
        self.adapters.refuse_unused(lambda name: self._is_in_mtp_head(name) and self.has(f"{name}.weight"))
        self.settings.refuse_unread(self.capacity.sequence_tokens)

    def _is_in_mtp_head(self, name: str) -> bool:
        kind, _, rest = name.partition(".")
        number = rest.partition(".")[0]
        return kind == "blk" and number.isdecimal() and int(number) >= self.layers


def declare_tensor(file: ModelFile, settings: Settings, name: str, shape: tuple[int, ...]) -> Tensor:
    """Finds a tensor of that shape, in which axes of length 1 are ignored, and -1 matches any length."""
    settings.require(name in file.tensors, f"it lacks the tensor {name}")
    tensor = file.tensors[name]
    problem = f"{name} has the shape {tensor.shape}, where its metadata implies {shape}"
    settings.require(_has_shape(tensor, shape), problem)
    settings.require(tensor.quant != I32, f"{name} holds whole numbers, where weights belong")
    return tensor


def _has_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    found = [length for length in tensor.shape if length != 1]
    wanted = [length for length in shape if length != 1]
    return len(found) == len(wanted) and all(b in (a, -1) for a, b in zip(found, wanted, strict=True))


def _stack(
    region: Region, tensors: Mapping[Tensor, int], cols: int, gains: Mapping[Tensor, Array]
) -> tuple[Linear, dict[Tensor, Array]]:
    """Places tensors with those numbers of rows. Neighbours of one type become one matrix, and so one launch."""
    matrices: list[Matrix] = []
    places = {}
    for tensor, rows in tensors.items():
        if matrices and matrices[-1].quant == tensor.quant and not matrices[-1].gain and tensor not in gains:
            previous = matrices.pop()
            places[tensor] = previous.data.at(previous.nbytes)
            matrix = replace(previous, rows=previous.rows + rows)
            region.used = previous.data.offset  # The grown matrix takes the previous one's place.
            region.take(matrix.nbytes)
        else:
            places[tensor] = region.take(rows * tensor.quant.nbytes(cols))
            matrix = Matrix(places[tensor], tensor.quant, rows, cols, gains.get(tensor))
        matrices.append(matrix)
    return tuple(matrices), places
