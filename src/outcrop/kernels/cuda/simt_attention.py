"""The launches of simt_attention.h and simt_indexer.h.

Their sizes follow from a Pascal card's limits, and have not been tuned on one.
"""

from dataclasses import dataclass

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.cuda.attention import BLOCKS_PER_PROCESSOR
from outcrop.kernels.cuda.matmul_part import WARP
from outcrop.kernels.cuda.shared_attention import MAX_SPLITS, emit_in_splits
from outcrop.kernels.emitter import FLOAT_BYTES, Emitter
from outcrop.kernels.memory import ceil_div

MAX_WARPS = 4
RESIDENT_BLOCKS = 2  # A thread has about 200 registers, so two of the largest blocks share a processor.
MAX_BAND_QUERIES = 4
LANE_COLS = 16  # A lane holds about this many columns of each query.
MAX_KEY_DIM = 640
MAX_ENTRY_COLS = 1024
TILE_FLOATS = 4096  # A usual tile of keys and values holds this many.
SPLIT_KEYS = 32  # A split of dense attention has a multiple of this many.

INDEX_THREADS = 128
MAX_INDEX_DIM = 256
MAX_INDEX_ROWS = 16
INDEX_QUERY_BYTES = 32 << 10


def suits_heads(args: structs.Attend) -> bool:
    return args.dim % 4 == 0 and args.dim <= MAX_KEY_DIM and _entry_cols(args) <= MAX_ENTRY_COLS


def _entry_cols(args: structs.Attend) -> int:
    return args.dim if args.value_dim < args.dim else 2 * args.dim


@dataclass(frozen=True)
class _Block:
    """A band is `band_lanes` neighbouring lanes, which share `band_queries` queries."""

    band_lanes: int  # It orders the sums, so it depends only on the head's size.
    band_queries: int
    warps: int
    tile_keys: int

    @property
    def queries(self) -> int:
        return self.warps * WARP // self.band_lanes * self.band_queries


def _block_for(args: structs.Attend, queries: int, entry_cols: int) -> _Block:
    """The block with the fewest warps that holds that many queries, or else the largest."""
    band_lanes = next((lanes for lanes in (4, 8, 16) if lanes * LANE_COLS >= args.dim), WARP)
    bands = WARP // band_lanes
    warps = min(ceil_div(queries, bands * MAX_BAND_QUERIES), MAX_WARPS)
    band_queries = min(ceil_div(queries, bands * warps), MAX_BAND_QUERIES)
    tile_keys = next((keys for keys in (32, 16) if keys * entry_cols <= TILE_FLOATS), 8)
    return _Block(band_lanes, band_queries, warps, tile_keys)


def _emit(emitter: Emitter, quant: Quant, args: structs.Attend, block: _Block, blocks: int, sparse: bool) -> None:
    args.joined = args.splits == 1
    shape = args.dim, args.value_dim, block.band_lanes, block.band_queries, block.tile_keys
    grid = blocks, args.splits * args.kv_heads
    shared = FLOAT_BYTES * block.tile_keys * _entry_cols(args)
    emitter.emit(table.SIMT_ATTENTION.of(quant, *shape, int(sparse)), args, grid, WARP * block.warps, shared)


def emit_sparse(emitter: Emitter, quant: Quant, args: structs.Attend) -> None:
    """The keys have been split already, and the caller joins the splits."""
    group = args.heads // args.kv_heads
    block = _block_for(args, group, _entry_cols(args))
    _emit(emitter, quant, args, block, emitter.rows * ceil_div(group, block.queries), sparse=True)


def emit_dense(emitter: Emitter, quant: Quant, args: structs.Attend, sequences: int) -> None:
    """The rows of a short step are usually of different sequences, so its blocks are sized for one row."""
    group = args.heads // args.kv_heads
    block = _block_for(args, group if emitter.short_step else emitter.rows * group, _entry_cols(args))
    full_blocks = ceil_div(emitter.rows * group, block.queries)
    # Each sequence starts a new block.
    blocks = min(full_blocks + sequences - 1, emitter.rows * ceil_div(group, block.queries))
    splits = BLOCKS_PER_PROCESSOR * emitter.capabilities.processors // (full_blocks * args.kv_heads)
    if args.window.tokens:
        splits = min(splits, ceil_div(args.window.tokens, SPLIT_KEYS) + 1)
    with emitter.buffers.scope():
        emitter.split_keys(args, max(splits, 1))
        _emit(emitter, quant, args, block, blocks, sparse=False)
        if not args.joined:
            emitter.join_splits(args)


def emit_shared(emitter: Emitter, quant: Quant, args: structs.Attend) -> None:
    """Attention to one vector that all heads share. With few rows, their keys are split."""
    block = _block_for(args, args.heads, args.dim)
    blocks = emitter.rows * ceil_div(args.heads, block.queries)
    splits = min(ceil_div(RESIDENT_BLOCKS * emitter.capabilities.processors, blocks), MAX_SPLITS)
    kernel = table.SIMT_SHARED_ATTENTION.of(quant, args.dim, block.band_lanes, block.band_queries, block.tile_keys)
    shared = FLOAT_BYTES * block.tile_keys * args.dim
    emit_in_splits(emitter, kernel, args, (blocks, splits), WARP * block.warps, shared)


def suits_indexer(args: structs.IndexScores) -> bool:
    usual_heads = args.dim % 32 == 0 and args.dim <= MAX_INDEX_DIM
    return usual_heads and FLOAT_BYTES * args.heads * args.dim <= INDEX_QUERY_BYTES


def emit_index_scores(
    emitter: Emitter, quant: Quant, args: structs.IndexScores, rows: int, weighted: bool = False
) -> None:
    """A block's rows are a power of two, so that none takes rows of the next launch."""
    row_bytes = FLOAT_BYTES * args.heads * args.dim
    fitting_rows = min(INDEX_QUERY_BYTES // row_bytes, MAX_INDEX_ROWS)
    block_rows = 1 if emitter.short_step else 1 << fitting_rows.bit_length() - 1
    row_groups = ceil_div(rows, block_rows)
    splits = ceil_div(BLOCKS_PER_PROCESSOR * emitter.capabilities.processors, row_groups)
    kernel = table.SIMT_INDEX_SCORES.of(quant, args.dim, block_rows, int(weighted))
    emitter.emit(kernel, args, (splits, row_groups), INDEX_THREADS, block_rows * row_bytes)
