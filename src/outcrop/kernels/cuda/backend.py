"""Which GPU kernel runs an operation, and on what grid. The sizes were tuned on an H200."""

from collections.abc import Iterator
from contextlib import contextmanager

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.args import PAGE, constant
from outcrop.kernels.backend import Backend
from outcrop.kernels.cuda import simt_attention
from outcrop.kernels.cuda.attention import (
    BLOCKS_PER_PROCESSOR,
    emit_flash_attention,
    emit_sparse_attention,
    suits_flash_attention,
    suits_sparse_attention,
)
from outcrop.kernels.cuda.fusions import fused
from outcrop.kernels.cuda.gemv import is_sparse
from outcrop.kernels.cuda.matmul import emit_matmul
from outcrop.kernels.cuda.matmul_part import SMALL_JOB_TOKENS, WARP
from outcrop.kernels.cuda.shared_attention import (
    emit_index_heads,
    emit_shared_attention,
    suits_index_heads,
    suits_shared_attention,
)
from outcrop.kernels.emitter import FLOAT_BYTES, MAX_THREADS, Emitter
from outcrop.kernels.matmul import GROUP, MIXED_STREAMS, Matmul
from outcrop.kernels.memory import Array, Linear, ceil_div
from outcrop.kernels.specs import cached_bytes

MAX_KEY_SPLITS = 72
DELTA_STAGED_TOKENS = 16  # `delta_columns` has two runs of 8 tokens in shared memory.
CHANNEL_CHUNKS_BYTES = constant("CHANNEL_CHUNKS_BYTES")
VEC4_THREADS = 128
VEC4_BLOCK_COLS = 4 * VEC4_THREADS


def _vec4_aligned(cols: int, *views: structs.View) -> bool:
    """Whether a kernel can load and store four floats at a time."""
    return cols % 4 == 0 and all(view.data % 16 == 0 and view.stride % 4 == 0 for view in views)


class CudaEmitter(Emitter):
    @property
    def job_tokens(self) -> int:
        if self.short_step or self.deterministic:
            return SMALL_JOB_TOKENS
        if self.rows >= 2048 and self.capabilities.matrix_cores and self.capabilities.shared_bytes >= 99 << 10:
            return 128
        return 64

    def hit_job_tokens(self, experts: int, top_k: int) -> int:
        """A gemv takes a job's tokens one after another, so the few jobs with several would end last."""
        return 1 if is_sparse(self, experts, top_k) else self.job_tokens

    def row_slices(self, cols: int) -> int:
        return ceil_div(cols, 256 if self.short_step else 1024)

    def key_splits(self, kv_heads: int) -> int:
        blocks = BLOCKS_PER_PROCESSOR * self.capabilities.processors
        return max(1, min(MAX_KEY_SPLITS, blocks // (self.rows * kv_heads)))

    @contextmanager
    def fusing(self) -> Iterator[None]:
        first = len(self.launches)
        yield
        if not self.deterministic:  # Fused kernels order their sums in other ways.
            self.launches[first:] = fused(self.launches[first:], self.rows, self.capabilities.shared_bytes)

    def matmul(self, matmul: Matmul) -> None:
        emit_matmul(self, matmul)

    # ---- Rows

    def norm(self, args: structs.Norm) -> None:
        """In the fast kernel each thread holds four values of the row, or eight of a long one."""
        pieces = ceil_div(args.cols, 4 * MAX_THREADS)
        if pieces <= 2 and _vec4_aligned(args.cols, args.x, args.addend, args.out):
            self.emit(table.NORM_VEC4.of(pieces), args, (args.streams, self.rows), ceil_div(args.cols, 4 * pieces))
        else:
            super().norm(args)

    def hyper_mix(self, size: Array, normed: Array, low: Array, up: Linear, out: Array) -> None:
        """At the usual sizes the matmul's kernel does the mix as well."""
        (matrix,) = up
        usual_streams = normed.cols == MIXED_STREAMS * out.cols and out.cols % 4 == 0
        if usual_streams and matrix.cols % GROUP == 0 and matrix.quant.name != "F32":
            self.matmul(Matmul(size, low, up, out, silu_gain=1 / MIXED_STREAMS, mix=normed))
        else:
            super().hyper_mix(size, normed, low, up, out)

    def read_streams(self, args: structs.ReadStreams) -> None:
        if args.cols <= 4 * MAX_THREADS and _vec4_aligned(args.cols, args.x, args.out):
            self.emit(table.READ_STREAMS_VEC4, args, (1, self.rows), args.cols // 4)
        else:
            super().read_streams(args)

    def combine(self, args: structs.Combine) -> None:
        if _vec4_aligned(args.cols, args.y, args.shared, args.out):
            blocks = ceil_div(args.cols, VEC4_BLOCK_COLS) + 1  # The extra block keeps the lanes' accounts.
            self.emit(table.COMBINE_VEC4, args, (blocks, self.rows), VEC4_THREADS)
        else:
            super().combine(args)

    # ---- Recurrent layers

    def conv(self, args: structs.Conv) -> None:
        """The fast kernel is a delta net's: it has four taps, and a warp for each head of 128 columns."""
        usual_taps = args.width == 4 and args.dilation == 1 and not args.accumulate
        usual_heads = args.head_cols == 4 * WARP and args.cols % VEC4_BLOCK_COLS == 0
        if usual_taps and usual_heads and _vec4_aligned(args.cols, args.x, args.out):
            block_rows = 1 if self.short_step else 8
            grid = args.cols // VEC4_BLOCK_COLS, ceil_div(self.rows, block_rows)
            self.emit(table.CONV_VEC4.of(block_rows), args, grid, VEC4_THREADS)
        else:
            super().conv(args)

    def delta(self, args: structs.Delta, sequences: int) -> None:
        """A block that works in chunks takes 64 of a head's values, and one of `delta_columns` takes 16."""
        values = args.value_heads * args.value_dim
        may_round = not self.short_step and not self.deterministic and self.can_run(table.DELTA_CHUNKS)
        in_chunks = may_round and args.key_dim == 128 and args.value_dim % 64 == 0
        if in_chunks and args.per_channel:
            self.emit(table.CHANNEL_CHUNKS, args, (values // 64, sequences), 128, CHANNEL_CHUNKS_BYTES)
        elif in_chunks:
            self.emit(table.DELTA_CHUNKS, args, (values // 64, sequences), 128)
        elif args.key_dim % WARP == 0 and args.key_dim <= 256 and args.value_dim % 16 == 0:
            template = (args.key_dim, 1) if args.per_channel else (args.key_dim,)
            factor_bytes = FLOAT_BYTES * DELTA_STAGED_TOKENS * args.key_dim if args.per_channel else 0
            self.emit(table.DELTA_COLUMNS.of(*template), args, (values // 16, sequences), 64, factor_bytes)
        else:
            super().delta(args, sequences)

    def gated_norm(self, args: structs.GatedNorm, heads: int) -> None:
        """The fast kernel has a warp for each head of 128 columns."""
        block_heads = VEC4_THREADS // WARP
        if args.cols == 4 * WARP and heads % block_heads == 0 and _vec4_aligned(args.cols, args.x, args.gate):
            self.emit(table.GATED_NORM_VEC4, args, (heads // block_heads, self.rows), VEC4_THREADS)
        else:
            super().gated_norm(args, heads)

    # ---- Attention

    def index_scores(self, quant: Quant, args: structs.IndexScores, rows: int) -> None:
        if not self.capabilities.matrix_cores and simt_attention.suits_indexer(args):
            simt_attention.emit_index_scores(self, quant, args, rows)
            return
        if quant.name != "F16" or args.dim % 32 or not self.can_run(table.INDEX_TILES):
            super().index_scores(quant, args, rows)
            return
        tiles = 1 if self.short_step or args.dim > 128 else 4
        tokens_per_tile = 2 if args.heads <= 4 else 1
        row_groups = ceil_div(rows, tiles * tokens_per_tile)
        splits = ceil_div(BLOCKS_PER_PROCESSOR * self.capabilities.processors, max(row_groups, 4))
        self.emit(table.INDEX_TILES.of(args.dim, tiles), args, (splits, row_groups), 128)

    def weighted_index_scores(self, quant: Quant, args: structs.IndexScores, rows: int) -> None:
        if suits_index_heads(self, quant, args):
            emit_index_heads(self, args, rows)
        elif not self.capabilities.matrix_cores and simt_attention.suits_indexer(args):
            simt_attention.emit_index_scores(self, quant, args, rows, weighted=True)
        else:
            super().weighted_index_scores(quant, args, rows)

    def attend_shared(self, quant: Quant, args: structs.Attend) -> None:
        if suits_shared_attention(self, quant, args):
            emit_shared_attention(self, quant, args)
        elif self._suits_simt_attention(args):
            simt_attention.emit_shared(self, quant, args)
        else:
            super().attend_shared(quant, args)

    def attend(self, quant: Quant, args: structs.Attend, sequences: int) -> None:
        dense = not args.budget and not args.mirror.cells
        if dense and suits_flash_attention(self, quant, args):
            emit_flash_attention(self, quant, args, sequences)
        elif dense and self._suits_simt_attention(args):
            simt_attention.emit_dense(self, quant, args, sequences)
        else:
            super().attend(quant, args, sequences)

    def attend_splits(self, quant: Quant, args: structs.Attend, sequences: int) -> None:
        if args.mirror.cells and self.short_step:
            self._mirror_picked_blocks(quant, args)
        elif args.mirror.cells:
            self._mirror_all_pages(quant, args, sequences)
        if args.budget and suits_sparse_attention(self, quant, args):
            args.joined = args.splits == 1 and _vec4_aligned(args.gate_step, args.gate)
            emit_sparse_attention(self, quant, args)
        elif self._suits_simt_attention(args):
            simt_attention.emit_sparse(self, quant, args)
        else:
            super().attend_splits(quant, args, sequences)

    def _suits_simt_attention(self, args: structs.Attend) -> bool:
        aligned = _vec4_aligned(args.value_dim, args.q, args.out)
        return not self.capabilities.matrix_cores and aligned and simt_attention.suits_heads(args)

    def _mirror_picked_blocks(self, quant: Quant, args: structs.Attend) -> None:
        blocks = args.budget + 1  # Each row also reads its last, incomplete block.
        self.emit(table.CLAIM_MIRROR_BLOCKS, args, (1, self.rows), blocks)
        self.emit(table.MIRROR_BLOCKS.of(quant), args, (blocks, self.rows), 512)

    def _mirror_all_pages(self, quant: Quant, args: structs.Attend, sequences: int) -> None:
        """A long step reads most blocks, so its sequences' pages are copied to a buffer, and it attends to that."""
        page_bytes = PAGE * args.kv_heads * cached_bytes(quant, 2 * args.dim)
        pages = self.buffers.take(args.batch.page_stride * page_bytes)
        copying = args.clone()
        copying.mirror.cache = pages
        self.emit(table.MIRROR_PAGES.of(quant), copying, (32, sequences), 512)
        args.cache = pages
        args.mirror.tags = None


class CudaBackend(Backend):
    emitter_class = CudaEmitter
