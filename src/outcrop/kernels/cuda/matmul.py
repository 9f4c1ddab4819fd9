"""Which kernel runs a matmul on the GPU, and how its blocks divide the matrix. The sizes were tuned on an H200.

    gemv          one token for each job, as integer dot products
    gemv_stream   the same for a large dense quantised matrix, and for up to 4 tokens
    gemv_rounds   a gemv for the large dense matrices that cannot be streamed
    gemm_small    up to 8 tokens for each job, on tensor cores
    gemm          64 or 128 tokens for each job, on tensor cores, from inputs that were packed first as fp16 or int8
    simt_gemm     in place of those two, on a card without tensor cores
    matmul_exact  short steps of F32 weights, and rows of any length

A job is a run of tokens that are multiplied by the same matrix.
"""

from contextlib import nullcontext
from dataclasses import dataclass

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.constants import MAX_SPLIT_BLOCKS
from outcrop.kernels.cuda import gemv, simt_matmul
from outcrop.kernels.cuda.matmul_part import COPY_ALIGNMENT, SMALL_JOB_TOKENS, STAGING_SLACK, WARP, Part, floor_log2
from outcrop.kernels.emitter import FLOAT_BYTES, MAX_THREADS, Emitter
from outcrop.kernels.matmul import GROUP, Matmul
from outcrop.kernels.memory import Array, ceil_div, round_up

HALF_BYTES = 2
TILE_ROWS = 16  # A warp multiplies this many rows of the matrix on tensor cores.

GEMM_SMALL_WARPS = 24  # Rows are shared among warps until each processor has this many.
GEMM_SMALL_INPUT_BYTES = 20 << 10  # No more inputs are staged at once, so that several blocks share a processor.

# These are a block's tokens and warps, and how many such blocks must fit on a processor, with the best first. A
# processor wants 16 warps, and a GeForce card has shared memory for that many only if they share their inputs.
GEMM_SHAPES = (
    (128, 8, 2),
    (128, 16, 1),
    (128, 12, 1),
    (64, 8, 2),
    (64, 16, 1),
    (64, 12, 1),
    (128, 8, 1),
    (64, 8, 1),
    (64, 4, 1),
    (64, 2, 1),
    (128, 4, 1),
    (128, 2, 1),
)
GEMM_CHUNK_COLS = 128
GEMM_ALIGNMENT = 1024
GEMM_MIN_SPLIT_COLS = 512
GEMM_SLAB_TOKENS = 64  # The results of this many tokens pass through shared memory at once.


@dataclass(frozen=True)
class _Precision:
    """One of the ways in which gemm can multiply."""

    pack: table.Kernel[structs.Matmul]
    gemm: table.Kernel[structs.Matmul]
    chunk_bytes: int  # for `GEMM_CHUNK_COLS` packed inputs


_FP16 = _Precision(table.PACK_FP16_INPUTS, table.GEMM_FP16, HALF_BYTES * GEMM_CHUNK_COLS)
_INT8 = _Precision(table.PACK_INT8_INPUTS, table.GEMM_INT8, GEMM_CHUNK_COLS + 32)  # Its sums and its scale follow.


def emit_matmul(emitter: Emitter, matmul: Matmul) -> None:
    routing = matmul.routing
    input_rows = matmul.input_rows(emitter.rows)
    has_matrix_cores = emitter.capabilities.matrix_cores
    packed: dict[_Precision, tuple[Array, Array]] = {}
    simt_packed: Array | None = None
    # The kernels of a short step overlap, so one's scratch memory must not be handed to the next.
    with nullcontext() if emitter.short_step else emitter.buffers.scope():
        for matrix, args in matmul.parts(emitter.constants):
            args.inputs_ready = args.inputs_ready and emitter.short_step
            args.weights_ready = not routing or routing.is_settled
            part = Part(emitter, routing, matrix, args)
            whole_groups = matrix.cols % GROUP == 0
            long_jobs = whole_groups and emitter.job_tokens > SMALL_JOB_TOKENS
            if long_jobs and not has_matrix_cores:
                if matrix.quant.block > 1:
                    simt_packed = simt_packed or simt_matmul.pack_inputs(emitter, args, input_rows)
                    args.packed = simt_packed
                simt_matmul.emit_gemm(part)
            elif long_jobs:
                in_int8 = emitter.capabilities.prefers_int8 and table.GEMM_INT8.takes(matrix.quant)
                precision = _INT8 if in_int8 else _FP16
                if precision not in packed:
                    packed[precision] = _pack_inputs(emitter, precision, args, input_rows)
                args.packed, args.input_scales = packed[precision]
                _emit_gemm(part, precision)
            elif gemv.suits_stream(part):
                gemv.emit_stream(part)
            elif whole_groups and gemv.suits(part):
                gemv.emit(part)
            elif not whole_groups or matrix.quant.name == "F32":
                _emit_exact(part)
            elif has_matrix_cores:
                _emit_gemm_small(part)
            else:
                simt_matmul.emit_gemm(part)


def _pitch(quant: Quant, cols: int) -> int:
    """Room for a staged row at any alignment. An odd multiple of 16 bytes spreads the rows over the banks."""
    return COPY_ALIGNMENT * (ceil_div(quant.nbytes(cols) + STAGING_SLACK, COPY_ALIGNMENT) | 1)


def _emit_exact(part: Part) -> None:
    """Each of a block's 8 warps takes one row."""
    jobs = part.jobs(part.emitter.job_tokens if part.routing else SMALL_JOB_TOKENS)
    part.emit(table.MATMUL_EXACT.of(part.quant), (ceil_div(part.matrix.rows, 8), jobs), 8 * WARP, 0)


# ---- gemm_small


def _emit_gemm_small(part: Part) -> None:
    """A warp takes a tile of rows through its columns, a chunk at a time."""
    emitter = part.emitter
    matrix = part.matrix
    jobs = part.jobs(SMALL_JOB_TOKENS)
    tiles = ceil_div(matrix.rows, TILE_ROWS)
    chunk_cols = 256 if part.quant.nbytes(256) <= 224 else 128
    chunks = ceil_div(matrix.cols, chunk_cols)
    pitch = _pitch(part.quant, chunk_cols)

    # A block must hold two chunks for each of its warps, and one chunk of the inputs.
    input_chunk_bytes = HALF_BYTES * SMALL_JOB_TOKENS * chunk_cols
    fitting_warps = (part.shared_room - input_chunk_bytes) // (2 * TILE_ROWS * pitch)
    warps = 1 << floor_log2(min(fitting_warps, 8))
    tile_warps = _warps_per_tile(part, tiles, chunks, warps)
    blocks = ceil_div(tiles * tile_warps, warps)
    rounds = ceil_div(chunks, tile_warps)
    splits = _column_splits(part, blocks * jobs, rounds)
    if splits > 1:
        part.args.partial = emitter.new(splits * matrix.rows)
        part.args.arrivals = emitter.constants.arrival_counters(len(emitter.launches))

    # Shared memory has each warp's next chunks, and as many columns of the inputs as fit.
    block_rounds = ceil_div(rounds, splits)
    block_cols = block_rounds * tile_warps * chunk_cols
    stages = min(block_rounds, 2)
    weight_bytes = warps * stages * TILE_ROWS * pitch
    column_bytes = HALF_BYTES * min(emitter.rows, SMALL_JOB_TOKENS)
    fitting_chunks = min(GEMM_SMALL_INPUT_BYTES, part.shared_room - weight_bytes) // (column_bytes * chunk_cols)
    staged_cols = min(block_cols, min(chunks, fitting_chunks) * chunk_cols)
    part.args.gemm = structs.GemmShape(
        block_cols=block_cols,
        staged_cols=staged_cols,
        pitch=pitch,
        stages=stages,
        warp_bits=floor_log2(tile_warps),
        splits=0,  # The kernel takes them from its grid.
    )

    # With two blocks or fewer for each processor, padding stops the first ones to fall idle from taking three each.
    follows_experts = part.routing is not None and part.args.weights_ready
    padded = part.processors < blocks * jobs <= 2 * part.processors and not follows_experts
    shared = weight_bytes + column_bytes * staged_cols
    at_least = part.shared_limit // 3 if padded else 0
    part.emit(table.GEMM_SMALL.of(part.quant), (blocks, jobs, splits), WARP * warps, shared, at_least)


def _warps_per_tile(part: Part, tiles: int, chunks: int, block_warps: int) -> int:
    """With few tiles, several warps share each one's chunks."""
    jobs = part.jobs(SMALL_JOB_TOKENS)
    if part.emitter.deterministic:
        # The result orders a sum, so it must not depend on the rows of the step.
        jobs = part.routing.top_k if part.routing else 1
    wanted = GEMM_SMALL_WARPS * part.processors // (tiles * jobs)
    tile_warps = 1 << floor_log2(min(wanted, 2 * chunks - 1, block_warps))
    blocks = ceil_div(tiles * tile_warps, block_warps) * jobs
    if part.may_split and chunks > 16 and part.processors < blocks < 2 * part.processors:
        return max(tile_warps // 2, 1)  # Otherwise some processors would take twice as long as the rest.
    return tile_warps


def _column_splits(part: Part, blocks: int, rounds: int) -> int:
    """With fewer blocks than processors, several blocks share each tile's chunks too."""
    if not part.may_split or blocks >= min(part.processors, MAX_SPLIT_BLOCKS) or rounds <= 3:
        return 1
    block_rounds = ceil_div(rounds, 4 * part.processors // blocks)
    return ceil_div(rounds, block_rounds)


# ---- gemm


def _pack_inputs(emitter: Emitter, precision: _Precision, args: structs.Matmul, rows: int) -> tuple[Array, Array]:
    """Returns the buffers of the activated inputs, and of each row's scale. The caller puts them in `args`."""
    packed = emitter.buffers.take(rows * ceil_div(args.cols, GEMM_CHUNK_COLS) * precision.chunk_bytes)
    scales = emitter.buffers.take(FLOAT_BYTES * rows)
    emitter.emit(precision.pack, args, (rows,), min(args.cols // 8, 256))
    return packed, scales


def _suits_job(part: Part, tokens: int) -> bool:
    """The dispatch kernel has fixed the size of experts' jobs. Other jobs should be no larger than the step."""
    if part.routing:
        return tokens == part.emitter.job_tokens
    return tokens <= max(part.emitter.rows, GEMM_SLAB_TOKENS)


def _gemm_shape(part: Part, precision: _Precision, pitch: int) -> tuple[int, int, int]:
    """A block's tokens, its warps, and its shared memory, which has two chunks of inputs and one of weights."""
    for tokens, warps, processor_blocks in GEMM_SHAPES:
        operand_bytes = 2 * precision.chunk_bytes * tokens + warps * TILE_ROWS * pitch
        result_bytes = FLOAT_BYTES * GEMM_SLAB_TOKENS * (warps * TILE_ROWS + 4)
        shared = GEMM_ALIGNMENT + max(operand_bytes, result_bytes)
        if _suits_job(part, tokens) and shared <= part.shared_room_of(processor_blocks):
            return tokens, warps, shared
    raise AssertionError(f"No gemm of {part.quant.name} fits in {part.shared_limit} bytes")


def _emit_gemm(part: Part, precision: _Precision) -> None:
    emitter = part.emitter
    matrix = part.matrix
    args = part.args
    args.gemm.pitch = _pitch(part.quant, max(part.quant.block, GEMM_CHUNK_COLS))
    tokens, warps, shared = _gemm_shape(part, precision, args.gemm.pitch)
    blocks = ceil_div(matrix.rows, TILE_ROWS * warps)
    jobs = part.jobs(tokens)

    # With few rows and few tokens, most of the card would be idle unless blocks shared the columns.
    wanted_splits = 1
    if part.may_split:
        wanted_splits = max(min(2 * part.processors // (blocks * jobs), matrix.cols // GEMM_MIN_SPLIT_COLS), 1)
    args.gemm.block_cols = round_up(ceil_div(matrix.cols, wanted_splits), 256)
    splits = ceil_div(matrix.cols, args.gemm.block_cols)
    part.emit(precision.gemm.of(part.quant, tokens), (blocks, jobs, splits), WARP * warps, shared)
    if splits > 1:
        partial_sums = emitter.new(matrix.rows, splits)
        summing = args.clone()
        summing.x = partial_sums
        summing.gemm.splits = splits
        args.y = partial_sums
        emitter.emit(table.SUM_SPLITS, summing, (1, emitter.rows), min(matrix.rows, MAX_THREADS))
