"""Runs of launches that fewer kernels can do. In a short step, a launch costs more than a small kernel's work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs, table
from outcrop.kernels.args import constant
from outcrop.kernels.cuda.matmul_part import SMALL_JOB_TOKENS
from outcrop.kernels.emitter import FLOAT_BYTES
from outcrop.kernels.matmul import MIXED_STREAMS
from outcrop.kernels.memory import ceil_div
from outcrop.kernels.table import Kernel, Launch

HYPER_DOWN_ROWS = constant("HYPER_DOWN_ROWS")
HYPER_UP_COLS = constant("HYPER_UP_COLS")
HYPER_MAX_ROWS = 4
HYPER_STATIC_BYTES = 8 << 10  # The hyper kernels' own shared variables take no more.
DELTA_NET_MAX_ROWS = 8
DELTA_NET_SHARED_BYTES = 32 << 10
DELTA_NET_STATIC_BYTES = 17 << 10

_BF16 = QUANTS["BF16"]
_F16 = QUANTS["F16"]

# A pattern lists the kernels that may stand at each place of a run.
Pattern = Sequence[Sequence[Kernel[Any]]]
_BF16_MATMULS = (
    table.GEMV.of(_BF16),
    table.GEMV_ROUNDS.of(_BF16),
    table.GEMM_SMALL.of(_BF16),
    table.SIMT_GEMM.of(_BF16, SMALL_JOB_TOKENS),
)
_HYPER_CONNECTION: Pattern = ([table.NORM_VEC4.of(1)], _BF16_MATMULS, _BF16_MATMULS)
_DELTA_NET: Pattern = ([table.CONV_VEC4.of(1)], [table.DELTA_COLUMNS.of(128)], [table.GATED_NORM_VEC4])
_ROTATIONS: Pattern = (
    [table.ROTATE.of(QUANTS[name]) for name in table.ROTATE_INDEXED.formats],
    [table.INDEX_KEYS.of(_F16)],
    [table.ROTATE.of(_F16)],
)


def fused(launches: list[Launch], rows: int, shared_limit: int) -> list[Launch]:
    """A run that no fused kernel suits comes back as it is."""
    if rows <= HYPER_MAX_ROWS and _matches(launches, _HYPER_CONNECTION):
        return _hyper_connection(launches, rows, shared_limit)
    delta_net_fits = shared_limit >= DELTA_NET_SHARED_BYTES + DELTA_NET_STATIC_BYTES
    if rows <= DELTA_NET_MAX_ROWS and delta_net_fits and _matches(launches, _DELTA_NET):
        return _delta_net(launches)
    if _matches(launches, _ROTATIONS):
        return _rotations(launches)
    return launches


def _matches(launches: list[Launch], pattern: Pattern) -> bool:
    if len(launches) != len(pattern):
        return False
    return all(launch.kernel in kernels for launch, kernels in zip(launches, pattern, strict=True))


def _hyper_connection(launches: list[Launch], rows: int, shared_limit: int) -> list[Launch]:
    norm = cast(structs.Norm, launches[0].args)
    down = cast(structs.Matmul, launches[1].args)
    up = cast(structs.Matmul, launches[2].args)
    width = norm.cols
    rank = up.cols
    tokens = 1 << (rows - 1).bit_length()
    down_shared = HYPER_DOWN_ROWS * _BF16.nbytes(width)
    up_shared = MIXED_STREAMS * HYPER_UP_COLS * _BF16.nbytes(rank) + FLOAT_BYTES * tokens * rank
    fits_shared = max(down_shared, up_shared) + HYPER_STATIC_BYTES <= shared_limit
    fits_scratch = down.rows + 2 <= width  # See `Hyper` in args.h for what the norm's output then holds.
    if width % 256 or rank % 64 or not fits_shared or not fits_scratch:
        return launches
    args = structs.Hyper(norm=norm, down=down.weights, up=up.weights, out=up.y, rank=rank, down_rows=down.rows)
    down_grid = ceil_div(down.rows, HYPER_DOWN_ROWS), MIXED_STREAMS
    up_grid = (ceil_div(width, HYPER_UP_COLS),)
    return [
        Launch(table.HYPER_DOWN.of(tokens), args, down_grid, width // 8, down_shared, overlaps=True),
        Launch(table.HYPER_UP.of(tokens), args, up_grid, 16 * HYPER_UP_COLS, up_shared, overlaps=True),
    ]


def _delta_net(launches: list[Launch]) -> list[Launch]:
    args = structs.DeltaNet(
        conv=cast(structs.Conv, launches[0].args),
        delta=cast(structs.Delta, launches[1].args),
        norm=cast(structs.GatedNorm, launches[2].args),
    )
    _, sequences = launches[1].grid
    grid = args.delta.value_heads, sequences
    return [Launch(table.DELTA_NET, args, grid, 256, DELTA_NET_SHARED_BYTES, overlaps=True)]


def _rotations(launches: list[Launch]) -> list[Launch]:
    """The three do not depend on each other, so one grid holds all their teams."""
    first = launches[0]
    args = structs.RotateIndexed(
        rotate=cast(structs.Rotate, first.args),
        keys=cast(structs.IndexKeys, launches[1].args),
        queries=cast(structs.Rotate, launches[2].args),
    )
    kernel = replace(table.ROTATE_INDEXED, template=first.kernel.template)
    grid = sum(launch.grid[0] for launch in launches), first.grid[1]
    shared = max(launch.shared for launch in launches)
    return [Launch(kernel, args, grid, first.threads, shared, first.overlaps)]
