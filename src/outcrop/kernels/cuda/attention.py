"""The launches of attention on tensor cores: flash attention where it is dense, and a kernel of its own where sparse.

The sizes were tuned on an H200.
"""

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.cuda.matmul import WARP
from outcrop.kernels.emitter import Emitter
from outcrop.kernels.memory import ceil_div

BLOCKS_PER_PROCESSOR = 8  # Kernels that read keys are split until they have about this many.
DECODE_BLOCKS_PER_PROCESSOR = 2  # So many lone warps of flash attention already use all of VRAM's bandwidth.
TILE_QUERIES = 16  # A warp multiplies this many on tensor cores.
LONG_STEP_WARPS = 4


def suits_tensor_cores(emitter: Emitter, quant: Quant, args: structs.Attend) -> bool:
    usual_heads = args.dim % 64 == 0 and args.dim <= 256
    return usual_heads and table.FLASH_ATTENTION.takes(quant) and emitter.can_run(table.FLASH_ATTENTION)


def emit_sparse_attention(emitter: Emitter, quant: Quant, args: structs.Attend) -> None:
    tiles = emitter.rows * ceil_div(args.heads // args.kv_heads, TILE_QUERIES)
    warps = 1 if emitter.short_step else LONG_STEP_WARPS
    grid = ceil_div(tiles, warps), args.splits * args.kv_heads
    emitter.emit(table.SPARSE_ATTENTION.of(quant, args.dim), args, grid, WARP * warps)


def emit_flash_attention(emitter: Emitter, quant: Quant, args: structs.Attend, sequences: int) -> None:
    """A short step is bound by reading the cache, so its blocks are single warps. A long one is bound by arithmetic."""
    warps = 1 if emitter.short_step else LONG_STEP_WARPS
    warp_tiles = 1 if emitter.short_step or args.dim > 128 else 2  # Two tiles of wider heads do not fit in registers.
    block_queries = TILE_QUERIES * warp_tiles * warps
    group = args.heads // args.kv_heads
    full_blocks = ceil_div(emitter.rows * group, block_queries)
    # Each sequence starts a new block.
    blocks = min(full_blocks + sequences - 1, emitter.rows * ceil_div(group, block_queries))

    # A tile of keys and values takes about 16 KiB. Its size sets the order of sums, so it is the same in every step.
    tile_keys = {64: 64, 128: 32}.get(args.dim, 16)
    tile_bytes = tile_keys * (4 * args.dim + 16)  # See KeyTile.
    kernel = table.FLASH_ATTENTION.of(quant, args.dim, warps, warp_tiles, tile_keys)

    with emitter.buffers.scope():
        emitter.split_keys(args, _flash_splits(emitter, args.kv_heads, full_blocks))
        args.joined = args.splits == 1
        emitter.emit(kernel, args, (blocks, args.splits * args.kv_heads), WARP * warps, 2 * tile_bytes)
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
