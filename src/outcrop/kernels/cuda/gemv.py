"""The launches of the matmuls that take a few tokens on the ordinary cores. The sizes were tuned on Hopper cards."""

import math
from dataclasses import dataclass

from outcrop.kernels import structs, table
from outcrop.kernels.args import constant
from outcrop.kernels.cuda.matmul_part import COPY_ALIGNMENT, SMALL_JOB_TOKENS, STAGING_SLACK, WARP, Part, floor_log2
from outcrop.kernels.emitter import FLOAT_BYTES, MAX_THREADS, Emitter
from outcrop.kernels.matmul import GROUP, MIXED_STREAMS
from outcrop.kernels.memory import ceil_div, round_up

MAX_COLS = 32768
INT8_GROUP_BYTES = GROUP + FLOAT_BYTES  # A group of inputs is rounded to int8, and has a scale.
SMALL_BYTES = 24 << 10  # With less than this for each processor, a gemv's time is its latency.
AT_ONCE_BYTES = 160 << 10  # A processor fetches up to this much before it computes.
ROUNDS_SHAPES = ((320, 2), (640, 1))  # These are a block's threads and a processor's blocks, with the best first.
ROUNDS_BLOCK_BYTES = 96 << 10  # Blocks share a processor only if each gets this much, since short rounds are slow.
ROUNDS_MIN_THREADS = 512  # With fewer, a processor waits for its shared memory.

STREAM_SUM_LANES = constant("STREAM_SUM_LANES")
STREAM_STAGE_PASSES = constant("STREAM_STAGE_PASSES")
STREAM_MAX_TOKENS = 4
STREAM_MAX_THREADS = 640  # These leave a processor just enough registers for a prediction's pullers.
STREAM_MIN_BYTES = 8 << 10  # With less than this for each processor, gemm_small is quicker.
STREAM_SUM_BYTES = 32 << 10  # A round has as many rows as fill this with partial sums.


@dataclass(frozen=True)
class _Sizes:
    """A block holds the inputs and whole rows in shared memory. With a mix, a row here is one of each stream."""

    streams: int  # of a hyper-connection's mix, and otherwise 1
    rows: int
    row_multiple: int  # A block's rows are a multiple of this, so that they start on an aligned address.
    row_bytes: int  # They include a partial sum for each group.
    input_bytes: int
    max_block_rows: int

    def shape(self, threads: int, block_rows: int, round_rows: int) -> structs.GemvShape:
        row_lanes = min(threads // (round_rows * self.streams), WARP // self.streams)
        return structs.GemvShape(
            block_rows=block_rows, round_rows=round_rows, input_bytes=self.input_bytes, lane_bits=floor_log2(row_lanes)
        )


def _int8_input_bytes(part: Part) -> int:
    """The room for one token's inputs."""
    return round_up(INT8_GROUP_BYTES * (part.matrix.cols // GROUP), COPY_ALIGNMENT)


def _sizes(part: Part) -> _Sizes:
    matrix = part.matrix
    groups = matrix.cols // GROUP
    streams = MIXED_STREAMS if part.mixes else 1
    weight_bytes = part.quant.nbytes(matrix.cols)
    if part.quant.block > 1:
        input_bytes = _int8_input_bytes(part)
    elif part.args.swiglu or part.args.silu_gain:
        input_bytes = FLOAT_BYTES * matrix.cols
    else:
        input_bytes = 0  # Plain floats are read where they lie.
    row_multiple = COPY_ALIGNMENT // math.gcd(COPY_ALIGNMENT, weight_bytes)
    row_bytes = streams * (weight_bytes + FLOAT_BYTES * (groups | 1))
    fitting_rows = (part.shared_room - COPY_ALIGNMENT - input_bytes) // row_bytes
    return _Sizes(
        streams=streams,
        rows=matrix.rows // streams,
        row_multiple=row_multiple,
        row_bytes=row_bytes,
        input_bytes=input_bytes,
        max_block_rows=fitting_rows // row_multiple * row_multiple,
    )


def is_sparse(emitter: Emitter, experts: int, top_k: int) -> bool:
    """Whether few of a step's tokens share an expert, so that the experts' matmuls can be gemvs."""
    return emitter.short_step and not emitter.deterministic and 4 * emitter.rows * top_k <= experts


def suits(part: Part) -> bool:
    """Nearly every job must have one token, and a block must have room for some rows."""
    emitter = part.emitter
    routing = part.routing
    sparse = routing is not None and is_sparse(emitter, routing.experts, routing.top_k)
    if not (emitter.rows == 1 or sparse) or emitter.deterministic or part.matrix.cols > MAX_COLS:
        return False
    sizes = _sizes(part)
    streams_aligned = not part.mixes or sizes.rows % sizes.row_multiple == 0
    return streams_aligned and sizes.max_block_rows > 0


def _threads(part: Part, wanted: int) -> int:
    """A thread keeps to one group of columns, so a block has threads for a whole number of rows."""
    groups = part.matrix.cols // GROUP
    return round_up(max(wanted // groups, 1) * groups, WARP)


def _occupancy(part: Part, processor_bytes: int) -> tuple[int, float]:
    """About how many threads a block gets, and how many blocks a processor gets."""
    groups = part.matrix.cols // GROUP
    quantised = part.quant.block > 1
    if not _fetched_at_once(part, processor_bytes):
        return 320, ceil_div(processor_bytes, part.shared_limit // 4)  # Some blocks compute while the next ones load.
    if quantised and processor_bytes > SMALL_BYTES and part.routing and part.routing.input_per_token:
        return 320, 3  # The blocks of a pulled expert end last, so they should have little left to do by then.
    if quantised and processor_bytes > SMALL_BYTES:
        return min(round_up(640, groups), MAX_THREADS), 1  # All is fetched at once, and decoding takes the time.
    if quantised and part.args.inputs_ready and groups >= 64:
        return 320, 0.5  # It leaves half the processors to the kernels that it overlaps.
    return 160, 1 if groups > 160 else 2


def _processor_bytes(part: Part) -> int:
    """One processor's share of the weights and of their partial sums."""
    sizes = _sizes(part)
    return part.jobs(SMALL_JOB_TOKENS) * sizes.rows * sizes.row_bytes // part.processors


def _fetched_at_once(part: Part, processor_bytes: int) -> bool:
    return processor_bytes <= min(AT_ONCE_BYTES, part.shared_limit // 2 + (32 << 10))


def emit(part: Part) -> None:
    sizes = _sizes(part)
    jobs = part.jobs(SMALL_JOB_TOKENS)
    processor_bytes = _processor_bytes(part)
    # Experts' jobs differ in their work, so they need many small blocks to keep the processors evenly busy.
    wants_rounds = not part.routing and not _fetched_at_once(part, processor_bytes)
    if wants_rounds and _try_to_emit_rounds(part, sizes):
        return
    wanted_threads, processor_blocks = _occupancy(part, processor_bytes)
    threads = _threads(part, wanted_threads)
    job_blocks = max(int(processor_blocks * part.processors) // jobs, 1)
    block_rows = min(round_up(ceil_div(sizes.rows, job_blocks), sizes.row_multiple), sizes.max_block_rows)
    part.args.gemv = sizes.shape(threads, block_rows, block_rows)
    shared = COPY_ALIGNMENT + sizes.input_bytes + block_rows * sizes.row_bytes
    part.emit(table.GEMV.of(part.quant), (ceil_div(sizes.rows, block_rows), jobs), threads, shared)


def _try_to_emit_rounds(part: Part, sizes: _Sizes) -> bool:
    """Returns False if no shape suits rows of this length."""
    groups = part.matrix.cols // GROUP
    row_bytes = sizes.row_bytes + sizes.streams * part.quant.nbytes(part.matrix.cols)  # It is in both rounds.
    fixed_bytes = COPY_ALIGNMENT + sizes.input_bytes
    for wanted_threads, processor_blocks in ROUNDS_SHAPES:
        if processor_blocks > 1 and part.shared_limit < processor_blocks * ROUNDS_BLOCK_BYTES:
            continue
        threads = _threads(part, wanted_threads)
        room = part.shared_room_of(processor_blocks) - fixed_bytes
        row_multiple = math.lcm(max(wanted_threads // groups, 1), sizes.row_multiple)  # No thread is left idle.
        fitting_rows = room // row_bytes // row_multiple * row_multiple
        if fitting_rows <= 0 or not ROUNDS_MIN_THREADS <= threads * processor_blocks <= MAX_THREADS:
            continue
        block_rows = round_up(ceil_div(sizes.rows, processor_blocks * part.processors), sizes.row_multiple)
        rounds = ceil_div(block_rows, fitting_rows)
        round_rows = round_up(ceil_div(block_rows, rounds), row_multiple)
        part.args.gemv = sizes.shape(threads, block_rows, round_rows)
        grid = ceil_div(sizes.rows, block_rows), 1
        part.emit(table.GEMV_ROUNDS.of(part.quant), grid, threads, fixed_bytes + round_rows * row_bytes)
        return True
    return False


# ---- gemv_stream


@dataclass(frozen=True)
class _StreamSizes:
    """The sizes of gemv_stream, which has one block for each processor."""

    tokens: int
    warps: int
    stage_bytes: int  # of all the warps
    sum_bytes: int  # of one row
    block_rows: int
    round_rows: int  # It is 0 or less if shared memory has no room for a round.


def _stream_sizes(part: Part) -> _StreamSizes:
    groups = part.matrix.cols // GROUP
    tokens = 1 << (part.emitter.rows - 1).bit_length()
    pass_rows = STREAM_MAX_THREADS // groups
    stage_rows = STREAM_STAGE_PASSES * pass_rows
    warps = ceil_div(pass_rows * groups, WARP)
    slice_bytes = round_up(part.quant.nbytes(WARP * GROUP) + STAGING_SLACK, COPY_ALIGNMENT)
    stage_bytes = warps * 2 * STREAM_STAGE_PASSES * slice_bytes
    sum_bytes = FLOAT_BYTES * tokens * (groups // STREAM_SUM_LANES | 1)
    block_rows = ceil_div(part.matrix.rows, part.processors)
    fitting_rows = min(part.shared_room - stage_bytes, STREAM_SUM_BYTES) // sum_bytes // stage_rows * stage_rows
    round_rows = min(fitting_rows, round_up(block_rows, stage_rows))
    return _StreamSizes(tokens, warps, stage_bytes, sum_bytes, block_rows, round_rows)


def suits_stream(part: Part) -> bool:
    emitter = part.emitter
    matrix = part.matrix
    is_dense_and_quantised = not part.routing and not part.mixes and table.GEMV_STREAM.takes(part.quant)
    if not is_dense_and_quantised or emitter.deterministic or emitter.rows > STREAM_MAX_TOKENS:
        return False
    if matrix.cols % (STREAM_SUM_LANES * GROUP) or matrix.cols > STREAM_MAX_THREADS * GROUP:
        return False
    processor_bytes = _processor_bytes(part)
    if processor_bytes < STREAM_MIN_BYTES:
        return False
    if emitter.rows == 1 and _fetched_at_once(part, processor_bytes):
        return False  # A plain gemv is quicker, since all its weights arrive while the kernel before it is ending.
    sizes = _stream_sizes(part)
    inputs_fit = sizes.stage_bytes + sizes.tokens * _int8_input_bytes(part) <= part.shared_room
    return inputs_fit and sizes.round_rows > 0


def emit_stream(part: Part) -> None:
    sizes = _stream_sizes(part)
    input_bytes = _int8_input_bytes(part)
    part.args.gemv = structs.GemvShape(
        block_rows=sizes.block_rows, round_rows=sizes.round_rows, input_bytes=input_bytes, lane_bits=0
    )
    # The partial sums take the place of the inputs.
    shared = sizes.stage_bytes + max(sizes.tokens * input_bytes, sizes.round_rows * sizes.sum_bytes)
    grid = (ceil_div(part.matrix.rows, sizes.block_rows),)
    part.emit(table.GEMV_STREAM.of(part.quant, sizes.tokens), grid, WARP * sizes.warps, shared)
