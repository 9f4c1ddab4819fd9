"""Which kernel runs a product on the GPU, and how its blocks divide the matrix. The sizes were tuned on an H200."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.codebooks import codebook_bytes
from outcrop.kernels.memory import Matrix, ceil_div, round_up
from outcrop.kernels.ops import Ops, Routed

FEW_BYTES, AT_ONCE_BYTES = 24 << 10, 160 << 10  # of a gemv on one processor
GEMM_SMALL_WARPS = 24  # per processor, up to which gemm_small splits its rows
INPUT_BYTES = 20 << 10  # that gemm_small stages at once, so that several blocks share a processor
GEMM_SHAPES = (128, 8), (64, 8), (64, 4), (64, 2)  # tokens and warps, best first
STATIC_BYTES = 2048  # at most, of a kernel's own shared variables


def _pitch(quant: Quant, cols: int) -> int:
    """Room for a staged row at any alignment. An odd multiple of 16 bytes spreads rows over the banks."""
    return 16 * (ceil_div(quant.nbytes(cols) + 19, 16) | 1)


def _log2(n: int) -> int:
    return max(n, 1).bit_length() - 1


@dataclass(frozen=True)
class Matmuls:
    ops: Ops
    processors: int
    shared_limit: int
    routed: Routed | None

    def record(self, parts: list[tuple[Matrix, Any]]) -> None:
        ops, packed = self.ops, None
        with nullcontext() if ops.thin else ops.buffers.scope():  # kernels that overlap must not share memory
            for matrix, args in parts:
                args.inputs_ready &= ops.thin
                args.weights_ready = not (self.routed and self.routed.per_token)
                if ops.job_tokens > 8 and matrix.cols % 32 == 0:
                    if packed is None:
                        self._pack(args)
                        packed = args
                    args.packed = packed.packed
                    args.input_scales = packed.input_scales
                    self._gemm(matrix, args)
                elif self._suits_gemv(matrix, args):
                    self._gemv(matrix, args)
                elif matrix.quant.name == "F32" or matrix.cols % 32:
                    grid = ceil_div(matrix.rows, 8), self._jobs(ops.job_tokens if self.routed else 8)
                    ops.emit(f"matmul_exact<{matrix.quant.name}>", args, grid)
                else:
                    self._gemm_small(matrix, args)

    def _jobs(self, tokens: int) -> int:
        if not self.routed:
            return ceil_div(self.ops.rows, tokens)
        pairs = self.ops.rows * self.routed.top_k
        return min(pairs, self.routed.experts + pairs // tokens)

    def _room(self, quant: Quant) -> int:
        """A block's shared memory, besides its codebook."""
        return self.shared_limit - STATIC_BYTES - codebook_bytes(quant.name)

    @staticmethod
    def _gemv_sizes(matrix: Matrix, args: Any) -> tuple[int, int, int]:
        """The rows of a block are a multiple of the first. Then its bytes for inputs, and for each row."""
        groups, row_bytes = matrix.cols // 32, matrix.quant.nbytes(matrix.cols)
        activated = 4 * matrix.cols * bool(args.swiglu or args.silu_gain)
        inputs = round_up(36 * groups, 16) if matrix.quant.block > 1 else activated
        return 16 // math.gcd(16, row_bytes), inputs, (row_bytes + 4 * (groups | 1)) * (4 if args.mix.data else 1)

    def _suits_gemv(self, matrix: Matrix, args: Any) -> bool:
        """Nearly every job must have one token, and a block must hold whole rows from a multiple of 16 bytes on."""
        ops, routed = self.ops, self.routed
        lone = ops.rows == 1 or (routed and ops.thin and 4 * ops.rows * routed.top_k <= routed.experts)
        if not lone or ops.deterministic or matrix.cols % 32 or matrix.cols > 32768:
            return False
        step, inputs, per_row = self._gemv_sizes(matrix, args)
        aligned = not args.mix.data or matrix.rows // 4 % step == 0
        return aligned and 16 + inputs + step * per_row <= self._room(matrix.quant)

    def _gemv(self, matrix: Matrix, args: Any) -> None:
        quant, groups, jobs, streams = matrix.quant, matrix.cols // 32, self._jobs(8), 4 if args.mix.data else 1
        step, inputs, per_row = self._gemv_sizes(matrix, args)
        args.gemv.input_bytes, rows = inputs, matrix.rows // streams
        each = jobs * rows * per_row // self.processors
        blocks: float  # for a processor
        if each > min(AT_ONCE_BYTES, self.shared_limit // 2 + (32 << 10)):  # blocks take turns as the next ones load
            threads, blocks = 320, ceil_div(each, self.shared_limit // 4)
        elif quant.block > 1 and each > FEW_BYTES:  # all of it is fetched at once, and unpacking takes the time
            threads, blocks = min(round_up(640, groups), 1024), 1
        elif quant.block > 1 and args.inputs_ready and groups >= 64:  # it leaves half the processors to its neighbours
            threads, blocks = 320, 0.5
        else:
            threads, blocks = 160, 1 if groups > 160 else 2
        threads = round_up(max(threads // groups, 1) * groups, 32)
        share = round_up(ceil_div(rows, max(int(blocks * self.processors) // jobs, 1)), step)
        args.gemv.block_rows = min(share, (self._room(quant) - 16 - args.gemv.input_bytes) // per_row // step * step)
        args.gemv.lane_bits = _log2(min(threads // (args.gemv.block_rows * streams), 32 // streams))
        shared = codebook_bytes(quant.name) + 16 + args.gemv.input_bytes + args.gemv.block_rows * per_row
        self.ops.emit(f"gemv<{quant.name}>", args, (ceil_div(rows, args.gemv.block_rows), jobs), threads, shared)

    def _gemm_small(self, matrix: Matrix, args: Any) -> None:
        """To be deterministic, nothing that orders a sum may depend on the number of rows."""
        ops, routed, quant, room = self.ops, self.routed, matrix.quant, self._room(matrix.quant)
        tiles, jobs, chunk = ceil_div(matrix.rows, 16), self._jobs(8), 256 if quant.nbytes(256) <= 224 else 128
        chunks, tokens, args.gemm.pitch = ceil_div(matrix.cols, chunk), min(ops.rows, 8), _pitch(quant, chunk)
        warps = next(n for n in (8, 4, 2, 1) if 32 * n * args.gemm.pitch + 16 * chunk <= room)
        # With few tiles, several warps share each one's chunks.
        work = tiles * (jobs if not ops.deterministic else routed.top_k if routed else 1)
        ways = 1 << _log2(min(GEMM_SMALL_WARPS * self.processors // work, 2 * chunks - 1, warps))
        may_split = not (routed or ops.deterministic or args.mix.data)
        if may_split and chunks > 16 and self.processors < ceil_div(tiles * ways, warps) * jobs < 2 * self.processors:
            ways = max(ways // 2, 1)  # some processors would take twice as long as the rest
        args.gemm.warp_bits, blocks, turns = _log2(ways), ceil_div(tiles * ways, warps), ceil_div(chunks, ways)
        # With fewer still, so do several blocks.
        few = may_split and blocks * jobs < min(self.processors, 512) and turns > 3
        splits = ceil_div(turns, ceil_div(turns, 4 * self.processors // (blocks * jobs))) if few else 1
        if splits > 1:
            arrivals = ops.constants.arrivals
            args.partial = ops.new(splits * matrix.rows).address
            args.arrivals = arrivals.at(len(ops.launches) % 8 * 4 * arrivals.stride).address
        # Shared memory has each warp's next chunks, and as many columns of the inputs as fit.
        args.gemm.block_cols, args.gemm.stages = ceil_div(turns, splits) * ways * chunk, min(ceil_div(turns, splits), 2)
        staged = 16 * args.gemm.pitch * args.gemm.stages * warps
        args.gemm.staged_cols = min(
            args.gemm.block_cols, chunks * chunk, min(INPUT_BYTES, room - staged) // (2 * tokens * chunk) * chunk
        )
        shared = codebook_bytes(quant.name) + staged + 2 * tokens * args.gemm.staged_cols
        if self.processors < blocks * jobs <= 2 * self.processors and not (routed and args.weights_ready):
            shared = max(shared, self.shared_limit // 3)  # or the first processors to fall idle would take three each
        ops.emit(f"gemm_small<{quant.name}>", args, (blocks, jobs, splits), 32 * warps, shared)

    def _pack(self, args: Any) -> None:
        inputs = self.ops.rows * (self.routed.top_k if self.routed and not self.routed.per_token else 1)
        args.packed = self.ops.buffers.take(2 * inputs * round_up(args.cols, 128)).address
        args.input_scales = self.ops.buffers.take(4 * inputs).address
        self.ops.emit("pack_inputs", args, (inputs,), min(args.cols // 8, 256))

    def _gemm(self, matrix: Matrix, args: Any) -> None:
        ops, quant = self.ops, matrix.quant
        args.gemm.pitch = _pitch(quant, max(quant.block, 128))
        for tokens, warps in GEMM_SHAPES:
            staged = 1024 + 512 * tokens + 16 * warps * args.gemm.pitch  # the first is for alignment
            suits = tokens == ops.job_tokens if self.routed else tokens == 64 or ops.rows > 64
            if suits and staged <= self._room(quant):
                break
        else:
            raise AssertionError(f"No gemm of {quant.name} fits in {self.shared_limit} bytes")
        blocks, jobs = ceil_div(matrix.rows, 16 * warps), self._jobs(tokens)
        # With few rows and few tokens, the blocks would leave most of the card idle.
        splits = 1 if self.routed or args.mix.data else min(2 * self.processors // (blocks * jobs), matrix.cols // 512)
        args.gemm.block_cols = round_up(ceil_div(matrix.cols, max(splits, 1)), 256)
        splits, summing = ceil_div(matrix.cols, args.gemm.block_cols), type(args).from_buffer_copy(args)
        if splits > 1:
            parts = ops.new(matrix.rows, splits)
            args.y = summing.x = parts.address, parts.stride
            summing.gemm.splits = splits
        shared = codebook_bytes(quant.name) + staged
        ops.emit(f"gemm<{quant.name}, {tokens}>", args, (blocks, jobs, splits), 32 * warps, shared)
        if splits > 1:
            ops.emit("sum_splits", summing, (1, ops.rows), min(matrix.rows, 1024))
