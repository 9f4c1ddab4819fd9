"""Which GPU kernel runs an operation, and in what shape."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.args import PAGE, struct
from outcrop.kernels.codebooks import codebook_bytes
from outcrop.kernels.memory import Matrix, ceil_div, round_up
from outcrop.kernels.ops import Hot, Ops, Routed, cached_bytes

STAGED_BYTES = 36 << 10  # of weights per block, so that several blocks share a processor
STATIC_BYTES = 2048  # at most, of a kernel's own shared variables


def _pitch(quant: Quant, cols: int) -> int:
    """Room for a staged row at any alignment. An odd multiple of 16 bytes spreads rows over the banks."""
    return 16 * (ceil_div(quant.nbytes(cols) + 19, 16) | 1)


@dataclass
class CudaOps(Ops):
    processors: int = 1
    shared_limit: int = 64 << 10

    @property
    def job_tokens(self) -> int:
        return 8 if self.thin or self.deterministic else 64

    def slices(self, cols: int) -> int:
        return ceil_div(cols, 256 if self.thin else 1024)

    def splits(self, kv_heads: int) -> int:
        return max(1, min(64, 8 * self.processors // (self.rows * kv_heads)))

    def multiply(self, parts: list[tuple[Matrix, Any]], routed: Routed | None) -> None:
        packed = None
        with nullcontext() if self.thin else self.buffers.scope():  # kernels that overlap must not share memory
            for matrix, args in parts:
                args.beside &= self.thin
                # With few rows and few tokens, wide blocks would leave most of the card idle.
                small = not routed and 4 * ceil_div(matrix.rows, 128) * ceil_div(self.rows, 64) < self.processors
                if self.job_tokens > 8 and matrix.cols % 32 == 0 and not small:
                    args.packed = packed = packed or self._pack(args, routed)
                    self._wide(matrix, args, routed)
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
        quant, tiles = matrix.quant, ceil_div(matrix.rows, 16)

        def shared(span: int, tokens: int, warps: int) -> int:
            return codebook_bytes(quant.name) + 16 * _pitch(quant, span) + 512 * warps + 2 * tokens * span

        # Nothing that orders the sum may depend on the number of rows.
        widest = max(
            span
            for span in range(256, 2561, 256)
            if 16 * _pitch(quant, span) <= STAGED_BYTES and shared(span, 8, 8) + STATIC_BYTES <= self.shared_limit
        )
        args.span = round_up(ceil_div(matrix.cols, ceil_div(matrix.cols, widest)), max(quant.block, 128))
        args.pitch, args.early = _pitch(quant, args.span), not (routed and routed.per_token)
        steps = args.span // 128
        warps = ceil_div(steps, ceil_div(steps, 5 if routed else 8))
        enough = routed or tiles * ceil_div(self.rows, 8) > 512  # blocks, without splitting the columns
        splits = 1 if enough or self.deterministic else ceil_div(matrix.cols, args.span)
        if splits > 1:
            arrivals = self.constants.arrivals
            args.partial = self.new(splits * matrix.rows).address
            args.arrivals = arrivals.at(len(self.launches) % 8 * 4 * arrivals.stride).address
        grid = tiles, self._jobs(routed, 8), splits
        self.emit(f"product_thin<{quant.name}>", args, grid, 32 * warps, shared(args.span, min(self.rows, 8), warps))

    def _wide(self, matrix: Matrix, args: Any, routed: Routed | None) -> None:
        args.pitch = _pitch(matrix.quant, max(matrix.quant.block, 128))
        for tokens, warps in ((128, 8), (64, 8), (64, 4), (64, 2)):
            shared = codebook_bytes(matrix.quant.name) + 512 * tokens + 16 * warps * args.pitch
            blocks = ceil_div(matrix.rows, 16 * warps), self._jobs(routed, tokens)
            too_few = tokens > 64 and (routed or blocks[0] * blocks[1] < 2 * self.processors)
            if not too_few and shared + STATIC_BYTES <= self.shared_limit:
                break
        self.emit(f"product_wide<{matrix.quant.name}, {tokens}>", args, blocks, 32 * warps, shared)

    def emit_delta(self, args: Any) -> None:
        if args.key_dim % 32 or args.key_dim > 256 or args.value_dim % 16:
            return super().emit_delta(args)
        grid = args.value_heads * args.value_dim // 16, self.sequences
        return self.emit(f"delta_columns<{args.key_dim}>", args, grid, 64)

    def emit_scores(self, kv: Quant, args: Any, rows: int) -> None:
        if kv.name != "F16" or args.dim % 32:
            return super().emit_scores(kv, args, rows)
        return self.emit(f"index_tiles<{args.dim}>", args, (ceil_div(8 * self.processors, max(rows, 4)), rows), 128)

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
        warps = 1 if self.thin else 4
        grid = ceil_div(self.rows * args.tile_step, 16 * warps), args.splits * args.kv_heads
        return self.emit(f"attend_tiles<{kv.name}, {args.dim}>", args, grid, 32 * warps)
