"""Which GPU kernel runs an operation, and in what shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.args import PAGE, struct
from outcrop.kernels.cuda.fusions import fused
from outcrop.kernels.cuda.matmul import Matmuls
from outcrop.kernels.memory import Array, Linear, Matrix, ceil_div, round_up
from outcrop.kernels.ops import KvMirror, Ops, Routed, cached_bytes


def _in_fours(cols: int, *views: Any) -> bool:
    return cols % 4 == 0 and all(view.data % 16 == view.stride % 4 == 0 for view in views)


@dataclass
class CudaOps(Ops):
    processors: int = 1
    shared_limit: int = 64 << 10

    @property
    def job_tokens(self) -> int:
        if self.thin or self.deterministic:
            return 8
        return 128 if self.rows >= 2048 and self.shared_limit >= 128 << 10 else 64

    def slices(self, cols: int) -> int:
        return ceil_div(cols, 256 if self.thin else 1024)

    def splits(self, kv_heads: int) -> int:
        return max(1, min(72, 8 * self.processors // (self.rows * kv_heads)))

    @contextmanager
    def fusing(self) -> Iterator[None]:
        first = len(self.launches)
        yield
        if not self.deterministic:  # fused kernels order their sums in other ways
            self.launches[first:] = fused(self.launches[first:], self.rows, self.shared_limit)

    def multiply(self, parts: list[tuple[Matrix, Any]], routed: Routed | None) -> None:
        Matmuls(self, self.processors, self.shared_limit, routed).record(parts)

    def hyper_mix(self, normed: Array, low: Array, up: Linear, out: Array) -> None:
        (matrix,) = up
        if normed.cols != 4 * out.cols or out.cols % 4 or matrix.cols % 32 or matrix.quant.name == "F32":
            return super().hyper_mix(normed, low, up, out)
        self.matmul(low, up, out, silu=1 / 4, mix=normed)
        return None

    def emit_norm(self, args: Any) -> None:
        if args.cols > 4096 or not _in_fours(args.cols, args.x, args.addend, args.out):
            return super().emit_norm(args)
        return self.emit("norm_vec4", args, (args.streams, self.rows), args.cols // 4)

    def emit_gated_norm(self, args: Any, heads: int) -> None:
        if args.cols != 128 or heads % 4 or not _in_fours(args.cols, args.x, args.gate):
            return super().emit_gated_norm(args, heads)
        return self.emit("gated_norm_vec4", args, (heads // 4, self.rows), 128)

    def emit_conv(self, args: Any) -> None:
        usual = (args.width, args.dilation, args.head_cols, args.accumulate, args.cols % 512) == (4, 1, 128, 0, 0)
        if not usual or not _in_fours(args.cols, args.x, args.out):
            return super().emit_conv(args)
        run = 1 if self.thin else 8
        return self.emit(f"conv_vec4<{run}>", args, (args.cols // 512, ceil_div(self.rows, run)), 128)

    def emit_combine(self, args: Any) -> None:
        if not _in_fours(args.cols, args.y, args.shared, args.out):
            return super().emit_combine(args)
        return self.emit("combine_vec4", args, (ceil_div(args.cols, 512) + 1, self.rows), 128)

    def emit_delta(self, args: Any) -> None:
        if args.key_dim % 32 or args.key_dim > 256 or args.value_dim % 16:
            return super().emit_delta(args)
        if self.job_tokens > 8 and args.key_dim == 128 and args.value_dim % 64 == 0:
            return self.emit("delta_chunks", args, (args.value_heads * args.value_dim // 64, self.sequences), 128)
        grid = args.value_heads * args.value_dim // 16, self.sequences
        return self.emit(f"delta_columns<{args.key_dim}>", args, grid, 64)

    def emit_scores(self, kv: Quant, args: Any, rows: int) -> None:
        if kv.name != "F16" or args.dim % 32:
            return super().emit_scores(kv, args, rows)
        tiles = 1 if self.thin or args.dim > 128 else 4
        groups = ceil_div(rows, tiles * (1 + (args.heads <= 4)))
        grid = ceil_div(8 * self.processors, max(groups, 4)), groups
        return self.emit(f"index_tiles<{args.dim}, {tiles}>", args, grid, 128)

    def mirror(self, mirror: KvMirror | None) -> Any:
        return mirror and struct("KvMirror", **vars(mirror))

    def _fill_mirror(self, kv: Quant, args: Any) -> None:
        if self.thin:
            self.emit("claim_mirror_blocks", args, (1, self.rows), args.budget + 1)
            return self.emit(f"mirror_blocks<{kv.name}>", args, (args.budget + 1, self.rows), 512)
        fetching, page = type(args).from_buffer_copy(args), PAGE * args.kv_heads * cached_bytes(kv, args.dim)
        args.cache = fetching.mirror.cache = self.buffers.take(self.batch.page_stride * page).address
        args.mirror.tags = 0
        return self.emit(f"mirror_pages<{kv.name}>", fetching, (32, self.sequences), 512)

    def emit_attend(self, kv: Quant, args: Any) -> None:
        if args.mirror.cells:
            self._fill_mirror(kv, args)
        if kv.name == "F32" or args.dim % 64 or args.dim > 256:
            return super().emit_attend(kv, args)
        group = args.heads // args.kv_heads
        args.tile_step = round_up(group, 16) if args.picks or self.thin else group
        warps, args.joined = 1 if self.thin else 4, args.splits == 1 and _in_fours(args.gate_step, args.gate)
        grid = ceil_div(self.rows * args.tile_step, 16 * warps), args.splits * args.kv_heads
        return self.emit(f"attend_tiles<{kv.name}, {args.dim}>", args, grid, 32 * warps)
