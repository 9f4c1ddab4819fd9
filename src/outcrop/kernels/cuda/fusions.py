"""Runs of launches that fewer kernels can do. In a short step a kernel costs more for being one than for its work."""

from dataclasses import replace

from outcrop.kernels.args import HYPER_DOWN_ROWS, HYPER_UP_COLS, struct
from outcrop.kernels.device import Launch
from outcrop.kernels.memory import ceil_div

STATIC_BYTES = 8 << 10  # at most, of the hyper kernels' own shared variables
BF16_MATMULS = "gemv<BF16>", "gemm_small<BF16>"


def fused(launches: list[Launch], rows: int, shared_limit: int) -> list[Launch]:
    match [launch.kernel for launch in launches]:
        case ["norm_vec4", down, up] if rows <= 4 and down in BF16_MATMULS and up in BF16_MATMULS:
            return _hyper_connection(launches, rows, shared_limit)
        case ["conv_vec4<1>", "delta_columns<128>", "gated_norm_vec4"] if rows <= 8:
            return _delta_net(launches)
        case [_, "index_keys<F16>", "rotate<F16>"]:
            return _rotations(launches)
    return launches


def _hyper_connection(launches: list[Launch], rows: int, shared_limit: int) -> list[Launch]:
    norm, down, up = (launch.args for launch in launches)
    cols, rank, tokens = norm.cols, up.cols, 1 << (rows - 1).bit_length()
    shared = 2 * HYPER_DOWN_ROWS * cols, 8 * HYPER_UP_COLS * rank + 4 * tokens * rank
    if cols % 256 or rank % 64 or down.rows + 2 > cols or max(shared) + STATIC_BYTES > shared_limit:
        return launches
    args = struct("Hyper", norm=norm, down=down.weights, up=up.weights, out=up.y, rank=rank, down_rows=down.rows)
    return [
        Launch(f"hyper_down<{tokens}>", args, (ceil_div(down.rows, HYPER_DOWN_ROWS), 4), cols // 8, shared[0], True),
        Launch(f"hyper_up<{tokens}>", args, (ceil_div(cols, HYPER_UP_COLS),), 16 * HYPER_UP_COLS, shared[1], True),
    ]


def _delta_net(launches: list[Launch]) -> list[Launch]:
    conv, delta, norm = (launch.args for launch in launches)
    args, sequences = struct("DeltaNet", conv=conv, delta=delta, norm=norm), launches[1].grid[1]
    return [Launch("delta_net", args, (delta.value_heads, sequences), 256, 32 << 10, True)]


def _rotations(launches: list[Launch]) -> list[Launch]:
    first, (rotate, keys, queries) = launches[0], (launch.args for launch in launches)
    args, teams = struct("RotateIndexed", rotate=rotate, keys=keys, queries=queries), sum(x.grid[0] for x in launches)
    kernel, shared = first.kernel.replace("rotate", "rotate_indexed"), max(each.shared for each in launches)
    return [replace(first, kernel=kernel, args=args, grid=(teams, first.grid[1]), shared=shared)]
