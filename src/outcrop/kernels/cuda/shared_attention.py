"""The launches on tensor cores of attention to one shared vector, and of its indexer. No size was tuned on a card."""

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.cuda.attention import BLOCKS_PER_PROCESSOR, LONG_STEP_WARPS, MAX_WARP_DIM, TILE_QUERIES
from outcrop.kernels.cuda.matmul import HALF_BYTES
from outcrop.kernels.cuda.matmul_part import WARP
from outcrop.kernels.emitter import FLOAT_BYTES, Emitter
from outcrop.kernels.memory import ceil_div

MAX_DIM = 512
TILE_KEYS = 16
MAX_BLOCK_TILES = 4  # A block has registers for this many tiles of the widest heads.
MAX_SPLITS = 32  # Each split writes as much as reading 128 keys would take.
MAX_INDEX_TILE_COLS = 512  # A warp's registers hold the indexer's tiles of queries up to this many columns in all.


def suits_shared_attention(emitter: Emitter, quant: Quant, args: structs.Attend) -> bool:
    usual_heads = args.dim % 64 == 0 and args.dim <= MAX_DIM
    return usual_heads and table.SHARED_ATTENTION.takes(quant) and emitter.can_run(table.SHARED_ATTENTION)


def emit_shared_attention(emitter: Emitter, quant: Quant, args: structs.Attend) -> None:
    """With few rows, their keys are split until each of the card's processors has a block."""
    tiles = min(ceil_div(args.heads, TILE_QUERIES), MAX_BLOCK_TILES)
    warps = 2 * tiles if args.dim > MAX_WARP_DIM else tiles
    blocks = emitter.rows * ceil_div(args.heads, tiles * TILE_QUERIES)
    splits = min(ceil_div(emitter.capabilities.processors, blocks), MAX_SPLITS)
    tile_bytes = TILE_KEYS * (HALF_BYTES * args.dim + 16)
    exchange_bytes = FLOAT_BYTES * warps * TILE_QUERIES * TILE_KEYS
    kernel = table.SHARED_ATTENTION.of(quant, args.dim)
    emit_in_splits(emitter, kernel, args, (blocks, splits), WARP * warps, 2 * tile_bytes + exchange_bytes)


def emit_in_splits(
    emitter: Emitter,
    kernel: table.Kernel[structs.Attend],
    args: structs.Attend,
    grid: tuple[int, int],
    threads: int,
    shared: int,
) -> None:
    """With one split the kernel writes the output itself. Buffers for its parts would be as large as the queries."""
    blocks, splits = grid
    with emitter.buffers.scope():
        args.joined = splits == 1 or emitter.deterministic
        if args.joined:
            args.splits = 1
        else:
            emitter.split_keys(args, splits)
        emitter.emit(kernel, args, (blocks, args.splits), threads, shared)
        if not args.joined:
            emitter.join_splits(args)


def suits_index_heads(emitter: Emitter, quant: Quant, args: structs.IndexScores) -> bool:
    fits = args.dim % 32 == 0 and ceil_div(args.heads, TILE_QUERIES) * args.dim <= MAX_INDEX_TILE_COLS
    return fits and quant.name == "F16" and emitter.can_run(table.INDEX_HEADS)


def emit_index_heads(emitter: Emitter, args: structs.IndexScores, rows: int) -> None:
    warps = LONG_STEP_WARPS if rows % LONG_STEP_WARPS == 0 else 1
    row_groups = rows // warps
    splits = ceil_div(BLOCKS_PER_PROCESSOR * emitter.capabilities.processors, row_groups)
    kernel = table.INDEX_HEADS.of(args.dim, ceil_div(args.heads, TILE_QUERIES))
    emitter.emit(kernel, args, (splits, row_groups), WARP * warps)
