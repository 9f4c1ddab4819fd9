"""The launches of simt_gemm.h. Their sizes follow from a Pascal card's limits, and have not been tuned on one."""

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.constants import MAX_SPLIT_BLOCKS
from outcrop.kernels.cuda.matmul_part import COPY_ALIGNMENT, WARP, Part
from outcrop.kernels.emitter import FLOAT_BYTES, Emitter
from outcrop.kernels.matmul import GROUP
from outcrop.kernels.memory import Array, ceil_div, round_up

BLOCK_WARPS = 8
BLOCK_ROWS = 64
CHUNK_SLICES = 8
FLOAT_SLICE_COLS = 8
BYTE_INPUTS_BYTES = 48  # A group of rounded inputs, with its scale and its sums.
RESULT_BYTES = FLOAT_BYTES * BLOCK_WARPS * 8 * BLOCK_ROWS  # Each warp passes on the sums of 8 tokens at a time.
BLOCKS_PER_PROCESSOR = 4  # Columns are split until there are this many, so that some compute while others load.
MIN_SPLIT_COLS = 512


def pack_inputs(emitter: Emitter, args: structs.Matmul, rows: int) -> Array:
    """Rounds the inputs of long jobs of quantised weights. The caller puts the buffer that it returns in `args`."""
    emitter.emit(table.PACK_SIMT_INPUTS, args, (rows,), min(args.cols // 8, 256))
    return emitter.buffers.take(rows * args.cols // GROUP * BYTE_INPUTS_BYTES)


def emit_gemm(part: Part) -> None:
    emitter = part.emitter
    matrix = part.matrix
    args = part.args
    quantised = part.quant.block > 1
    chunk_cols = CHUNK_SLICES * (GROUP if quantised else FLOAT_SLICE_COLS)
    blocks = ceil_div(matrix.rows, BLOCK_ROWS)
    jobs = part.jobs(emitter.job_tokens)

    args.gemm.pitch = _pitch(part.quant, chunk_cols)
    args.gemm.block_cols = round_up(ceil_div(matrix.cols, _wanted_splits(part, blocks * jobs)), chunk_cols)
    splits = ceil_div(matrix.cols, args.gemm.block_cols)
    if splits > 1:
        args.partial = emitter.new(splits * matrix.rows)
        args.arrivals = emitter.constants.arrival_counters(len(emitter.launches))

    token_bytes = CHUNK_SLICES * BYTE_INPUTS_BYTES if quantised else FLOAT_BYTES * chunk_cols
    shared = max(emitter.job_tokens * token_bytes + BLOCK_ROWS * args.gemm.pitch, RESULT_BYTES)
    part.emit(table.SIMT_GEMM.of(part.quant, emitter.job_tokens), (blocks, jobs, splits), WARP * BLOCK_WARPS, shared)


def _pitch(quant: Quant, cols: int) -> int:
    """See StagedRows. A row that is not aligned starts up to 15 bytes in, and its last piece may end 15 bytes late."""
    if quant.block == 1 or quant.size % COPY_ALIGNMENT == 0:
        return COPY_ALIGNMENT * (quant.nbytes(cols) // COPY_ALIGNMENT | 1)
    return 4 * (ceil_div(quant.nbytes(cols) + 30, 4) | 1)


def _wanted_splits(part: Part, blocks: int) -> int:
    """With few rows and few tokens, most of the card would be idle unless blocks shared the columns."""
    if not part.may_split:
        return 1
    wanted_blocks = min(BLOCKS_PER_PROCESSOR * part.processors, MAX_SPLIT_BLOCKS)
    return max(min(wanted_blocks // blocks, part.matrix.cols // MIN_SPLIT_COLS), 1)
