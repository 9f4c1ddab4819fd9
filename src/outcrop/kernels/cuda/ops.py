"""Which GPU kernel runs an operation, and in what shape."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.args import PAGE, struct
from outcrop.kernels.codebooks import codebook_bytes
from outcrop.kernels.memory import Array, Linear, Matrix, ceil_div, round_up
from outcrop.kernels.ops import Hot, Ops, Routed, cached_bytes

THIN_WARPS = 24  # per processor, up to which a thin product splits its rows (H100)
INPUT_BYTES = 20 << 10  # that a thin product stages at once, so that several blocks share a processor
WIDE_SHAPES = (128, 8), (64, 8), (64, 4), (64, 2)  # tokens and warps, best first
SINGLE_THREADS, SINGLE_BYTES, SINGLE_BLOCKS = 160, 40 << 10, 2  # for one block; blocks per processor, at least (H200)
STATIC_BYTES = 2048  # at most, of a kernel's own shared variables


def _pitch(quant: Quant, cols: int) -> int:
    """Room for a staged row at any alignment. An odd multiple of 16 bytes spreads rows over the banks."""
    return 16 * (ceil_div(quant.nbytes(cols) + 19, 16) | 1)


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

    def multiply(self, parts: list[tuple[Matrix, Any]], routed: Routed | None) -> None:
        packed = None
        with nullcontext() if self.thin else self.buffers.scope():  # kernels that overlap must not share memory
            for matrix, args in parts:
                args.beside &= self.thin
                if self.job_tokens > 8 and matrix.cols % 32 == 0:
                    args.packed = packed = packed or self._pack(args, routed)
                    self._wide(matrix, args, routed)
                elif self._single(matrix, args, routed):
                    pass
                elif matrix.quant.name == "F32" or matrix.cols % 32:
                    grid = ceil_div(matrix.rows, 8), self._jobs(routed, self.job_tokens if routed else 8)
                    self.emit(f"product_exact<{matrix.quant.name}>", args, grid)
                else:
                    self._thin(matrix, args, routed)

    def _pack(self, args: Any, routed: Routed | None) -> int:
        inputs = self.rows * (routed.top_k if routed and not routed.per_token else 1)
        packed = self.buffers.take(2 * inputs * round_up(args.cols, 128)).address
        self.emit("pack", args, (inputs,), min(args.cols // 8, 256))
        return packed

    def _jobs(self, routed: Routed | None, tokens: int) -> int:
        if not routed:
            return ceil_div(self.rows, tokens)
        pairs = self.rows * routed.top_k
        return min(pairs, routed.experts + pairs // tokens)

    def _thin(self, matrix: Matrix, args: Any, routed: Routed | None) -> None:
        """To be deterministic, nothing that orders a sum may depend on the number of rows."""
        quant, tiles, jobs = matrix.quant, ceil_div(matrix.rows, 16), self._jobs(routed, 8)
        chunk = 256 if quant.nbytes(256) <= 224 else 128
        chunks, tokens, args.pitch = ceil_div(matrix.cols, chunk), min(self.rows, 8), _pitch(quant, chunk)
        room = self.shared_limit - STATIC_BYTES - codebook_bytes(quant.name)
        warps = next(n for n in (8, 4, 2, 1) if 32 * n * args.pitch + 16 * chunk <= room)
        work = tiles * (jobs if not self.deterministic else routed.top_k if routed else 1)
        args.way_bits = max(min(THIN_WARPS * self.processors // work, 2 * chunks - 1, warps), 1).bit_length() - 1
        ways = 1 << args.way_bits
        blocks, turns = ceil_div(tiles * ways, warps), ceil_div(chunks, ways)
        few = blocks * jobs < min(self.processors, 512) and not (routed or self.deterministic or args.mix.data)
        splits = turns if few and turns > 3 else 1
        args.share, args.stages = ceil_div(turns, splits) * ways * chunk, min(ceil_div(turns, splits), 2)
        staged = 16 * args.pitch * args.stages * warps
        args.span = min(args.share, chunks * chunk, min(INPUT_BYTES, room - staged) // (2 * tokens * chunk) * chunk)
        args.early = not (routed and routed.per_token)
        if splits > 1:
            arrivals = self.constants.arrivals
            args.partial = self.new(splits * matrix.rows).address
            args.arrivals = arrivals.at(len(self.launches) % 8 * 4 * arrivals.stride).address
        shared = codebook_bytes(quant.name) + staged + 2 * tokens * args.span
        if self.processors < blocks * jobs <= 2 * self.processors and not (routed and args.early):
            shared = max(shared, self.shared_limit // 3)  # or the first processors to fall idle would take three each
        self.emit(f"product_thin<{quant.name}>", args, (blocks, jobs, splits), 32 * warps, shared)

    def _single(self, matrix: Matrix, args: Any, routed: Routed | None) -> bool:
        """Where nearly every job has one token. Returns whether it applies."""
        lone = self.rows == 1 or (routed and self.thin and 4 * self.rows * routed.top_k <= routed.experts)
        if not lone or self.deterministic or matrix.cols % 32:
            return False
        quant, groups, jobs = matrix.quant, matrix.cols // 32, self._jobs(routed, 8)
        streams, row_bytes, active = 4 if args.mix.data else 1, quant.nbytes(matrix.cols), args.swiglu or args.silu
        step, rows = 16 // math.gcd(16, row_bytes), matrix.rows // streams  # a block's bytes start on a multiple of 16
        most, rounds = self._single_shape(jobs * matrix.nbytes, matrix, routed)
        threads = round_up(max(most // groups, 1) * groups, 32)
        args.span = round_up(36 * groups, 16) if quant.block > 1 else 4 * matrix.cols * bool(active)
        fixed, per_row = codebook_bytes(quant.name) + 16 + args.span, streams * (row_bytes + 4 * (groups | 1))
        room = self.shared_limit - STATIC_BYTES - fixed
        if threads > 1024 or step * per_row > room or (streams > 1 and rows % step):
            return False
        share = round_up(ceil_div(rows, max(rounds * self.processors // jobs, 1)), step)
        args.share = min(share, room // per_row // step * step)
        args.way_bits = max(min(threads // (args.share * streams), 32 // streams), 1).bit_length() - 1
        args.early = not (routed and routed.per_token)
        grid = ceil_div(rows, args.share), jobs
        self.emit(f"product_single<{quant.name}>", args, grid, threads, fixed + args.share * per_row)
        return True

    def _single_shape(self, nbytes, matrix, routed):
        each = nbytes // self.processors
        if each > 128 << 10:
            return 240, ceil_div(each, 48 << 10)
        if matrix.cols > 4096:
            return 640 if matrix.quant.block > 1 else 320, 1
        return (320, 3) if routed else (320, 2) if each > 24 << 10 else (160, 2)

    def _wide(self, matrix: Matrix, args: Any, routed: Routed | None) -> None:
        args.pitch = _pitch(matrix.quant, max(matrix.quant.block, 128))
        for tokens, warps in WIDE_SHAPES:
            staged = codebook_bytes(matrix.quant.name) + 512 * tokens + 16 * warps * args.pitch
            shared = 1024 + max(staged, 256 * (16 * warps + 4))
            blocks, jobs = ceil_div(matrix.rows, 16 * warps), self._jobs(routed, tokens)
            suits = tokens == self.job_tokens if routed else tokens == 64 or self.rows > 64
            if suits and shared + STATIC_BYTES <= self.shared_limit:
                break
        # With few rows and few tokens, the blocks would leave most of the card idle.
        splits = 1 if routed or args.mix.data else min(2 * self.processors // (blocks * jobs), matrix.cols // 512)
        args.share = round_up(ceil_div(matrix.cols, max(splits, 1)), 256)
        splits, summing = ceil_div(matrix.cols, args.share), type(args).from_buffer_copy(args)
        if splits > 1:
            parts = self.new(matrix.rows, splits)
            args.y = summing.x = parts.address, parts.stride
            summing.stages = splits
        self.emit(f"product_wide<{matrix.quant.name}, {tokens}>", args, (blocks, jobs, splits), 32 * warps, shared)
        if splits > 1:
            self.emit("add_splits", summing, (1, self.rows), min(matrix.rows, 1024))

    def hyper_mix(self, normed: Array, low: Array, up: Linear, out: Array) -> None:
        (matrix,) = up
        if normed.cols != 4 * out.cols or out.cols % 4 or matrix.cols % 32 or matrix.quant.name == "F32":
            return super().hyper_mix(normed, low, up, out)
        self.product(low, up, out, silu=1 / 4, mix=normed)
        return None

    def emit_norm(self, args: Any) -> None:
        if args.cols > 4096 or not _in_fours(args.cols, args.x, args.delta, args.out):
            return super().emit_norm(args)
        return self.emit("norm_fours", args, (args.streams, self.rows), args.cols // 4)

    def emit_gated_norm(self, args: Any, heads: int) -> None:
        if args.cols != 128 or heads % 4 or not _in_fours(args.cols, args.x, args.gate):
            return super().emit_gated_norm(args, heads)
        return self.emit("gated_norm_fours", args, (heads // 4, self.rows), 128)

    def emit_conv(self, args: Any) -> None:
        usual = (args.width, args.dilation, args.head, args.accumulate, args.cols % 512) == (4, 1, 128, 0, 0)
        if not usual or not _in_fours(args.cols, args.x, args.out):
            return super().emit_conv(args)
        run = 1 if self.thin else 8
        return self.emit(f"conv_fours<{run}>", args, (args.cols // 512, ceil_div(self.rows, run)), 128)

    def emit_combine(self, args: Any) -> None:
        if not _in_fours(args.cols, args.y, args.shared, args.out):
            return super().emit_combine(args)
        return self.emit("combine_fours", args, (ceil_div(args.cols, 512) + 1, self.rows), 128)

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

    def hot(self, hot: Hot | None) -> Any:
        return hot and struct("Hot", **vars(hot))

    def _fetch_hot(self, kv: Quant, args: Any) -> None:
        if self.thin:
            self.emit("want_blocks", args, (1, self.rows), args.budget + 1)
            return self.emit(f"fetch_blocks<{kv.name}>", args, (args.budget + 1, self.rows), 512)
        fetching, page = type(args).from_buffer_copy(args), PAGE * args.kv_heads * cached_bytes(kv, args.dim)
        args.cache = fetching.hot.cache = self.buffers.take(self.batch.page_stride * page).address
        args.hot.tags = 0
        return self.emit(f"fetch_pages<{kv.name}>", fetching, (32, self.sequences), 512)

    def emit_attend(self, kv: Quant, args: Any) -> None:
        if args.hot.cells:
            self._fetch_hot(kv, args)
        if kv.name == "F32" or args.dim % 64 or args.dim > 256:
            return super().emit_attend(kv, args)
        group = args.heads // args.kv_heads
        args.tile_step = round_up(group, 16) if args.picks or self.thin else group
        warps, args.joined = 1 if self.thin else 4, args.splits == 1 and _in_fours(args.gate_step, args.gate)
        grid = ceil_div(self.rows * args.tile_step, 16 * warps), args.splits * args.kv_heads
        return self.emit(f"attend_tiles<{kv.name}, {args.dim}>", args, grid, 32 * warps)
