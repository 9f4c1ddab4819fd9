"""The launches of attention on tensor cores: flash attention where it is dense, and a kernel of its own where sparse.

The sizes were tuned on an H200.
"""

import sys

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.cuda.matmul import HALF_BYTES
from outcrop.kernels.cuda.matmul_part import WARP
from outcrop.kernels.emitter import FLOAT_BYTES, Emitter
from outcrop.kernels.memory import ceil_div

BLOCKS_PER_PROCESSOR = 8  # Kernels that read keys are split until they have about this many.
DECODE_BLOCKS_PER_PROCESSOR = 2  # So many lone warps of flash attention already use all of VRAM's bandwidth.
TILE_QUERIES = 16  # A warp multiplies this many on tensor cores.
LONG_STEP_WARPS = 4
MAX_WARP_DIM = 256  # Two warps of flash attention share a wider head.
MAX_FLASH_DIM = 576
STATIC_BYTES = 1024


def suits_sparse_attention(emitter: Emitter, quant: Quant, args: structs.Attend) -> bool:
    usual_heads = args.dim % 64 == 0 and args.dim <= MAX_WARP_DIM
    return usual_heads and table.SPARSE_ATTENTION.takes(quant) and emitter.can_run(table.SPARSE_ATTENTION)


def suits_flash_attention(emitter: Emitter, quant: Quant, args: structs.Attend) -> bool:
    usual_heads = args.dim % 64 == 0 and args.value_dim % 64 == 0 and args.dim <= MAX_FLASH_DIM
    fits = _stages_fit(emitter, args, 1)
    return usual_heads and fits and table.FLASH_ATTENTION.takes(quant) and emitter.can_run(table.FLASH_ATTENTION)


def _tile_keys(args: structs.Attend) -> int:
    """A usual tile of keys and values takes 16 KiB. Its size orders the sums, so it is the same in every step."""
    return {64: 64, 128: 32}.get(args.dim, 16)


def _stages_fit(emitter: Emitter, args: structs.Attend, stages: int) -> bool:
    """Turing has room for only one tile of keys and values if heads are 512 wide."""
    return _flash_shared_bytes(args, LONG_STEP_WARPS, stages) + STATIC_BYTES <= emitter.capabilities.shared_bytes


def _flash_shared_bytes(args: structs.Attend, warps: int, stages: int) -> int:
    """See KeyTile, and add_other_half()."""
    entry_cols = args.dim if args.value_dim < args.dim else 2 * args.dim
    tile_bytes = _tile_keys(args) * (HALF_BYTES * entry_cols + 16)
    exchange_bytes = FLOAT_BYTES * warps * TILE_QUERIES * _tile_keys(args) if args.dim > MAX_WARP_DIM else 0
    return stages * tile_bytes + exchange_bytes


def emit_sparse_attention(emitter: Emitter, quant: Quant, args: structs.Attend) -> None:
    tiles = emitter.rows * ceil_div(args.heads // args.kv_heads, TILE_QUERIES)
    warps = 1 if emitter.short_step else LONG_STEP_WARPS
    grid = ceil_div(tiles, warps), args.splits * args.kv_heads
    emitter.emit(table.SPARSE_ATTENTION.of(quant, args.dim), args, grid, WARP * warps)


def emit_flash_attention(emitter: Emitter, quant: Quant, args: structs.Attend, sequences: int) -> None:
    """A short step is bound by reading the cache, so its blocks are small. A long one is bound by arithmetic."""
    warps_per_query = 2 if args.dim > MAX_WARP_DIM else 1
    warps = warps_per_query if emitter.short_step else LONG_STEP_WARPS
    warp_tiles = 1 if emitter.short_step or args.dim > 128 else 2  # Two tiles of wider heads do not fit in registers.
    block_queries = TILE_QUERIES * warp_tiles * warps // warps_per_query
    group = args.heads // args.kv_heads
    full_blocks = ceil_div(emitter.rows * group, block_queries)
    # Each sequence starts a new block.
    blocks = min(full_blocks + sequences - 1, emitter.rows * ceil_div(group, block_queries))

    tile_keys = _tile_keys(args)
    stages = 2 if _stages_fit(emitter, args, 2) else 1
    shared = _flash_shared_bytes(args, warps, stages)
    is_sliding = int(args.window.tokens > 0)
    shape = args.dim, args.value_dim, warps, warp_tiles, tile_keys
    kernel = table.FLASH_ATTENTION.of(quant, *shape, is_sliding, args.two_way, stages)
    most_splits = ceil_div(args.window.tokens, tile_keys) + 1 if is_sliding else sys.maxsize

    with emitter.buffers.scope():
        emitter.split_keys(args, min(_flash_splits(emitter, args.kv_heads, full_blocks), most_splits))
        args.joined = args.splits == 1
        emitter.emit(kernel, args, (blocks, args.splits * args.kv_heads), WARP * warps, shared)
        if args.joined:
            return
        if emitter.short_step:
            emitter.join_splits(args)
        else:
            grid = ceil_div(args.heads, LONG_STEP_WARPS), emitter.rows
            emitter.emit(table.ATTEND_JOIN_WARPS, args, grid, WARP * LONG_STEP_WARPS)


def _flash_splits(emitter: Emitter, kv_heads: int, blocks: int) -> int:
    processors = emitter.capabilities.processors
    if emitter.short_step:
        blocks = emitter.rows  # The rows are usually of different sequences.
        most = ceil_div(DECODE_BLOCKS_PER_PROCESSOR * processors, kv_heads)
    else:
        most = WARP  # The join has a lane for each split.
    return max(1, min(most, BLOCKS_PER_PROCESSOR * processors // (blocks * kv_heads)))
