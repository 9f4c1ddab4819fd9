"""Which CPU kernel runs an operation, and how its work is shared out over the pool."""

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.args import constant
from outcrop.kernels.backend import Backend
from outcrop.kernels.emitter import FLOAT_BYTES, Emitter
from outcrop.kernels.matmul import GROUP, Matmul
from outcrop.kernels.memory import SLACK, Array, ceil_div

INT8_GROUP_BYTES = constant("CPU_INPUT_GROUP_BYTES")
FLOAT_GROUP_BYTES = GROUP * FLOAT_BYTES
TILE_ROWS = constant("CPU_TILE_ROWS")
TILE_TOKENS = constant("CPU_TILE_TOKENS")
VECTOR_FLOATS = 16

# With several teams for each thread, one that is held up delays the others little.
MAX_PACKING_TEAMS_PER_THREAD = 4
MAX_MATMUL_TEAMS_PER_THREAD = 32
# Less work than this does not pay for a team of its own.
MIN_PACKED_GROUPS = 32
MIN_SLICE_COLS = 512


class CpuEmitter(Emitter):
    @property
    def threads(self) -> int:
        return self.capabilities.processors

    @property
    def job_tokens(self) -> int:
        return self.rows

    def row_slices(self, cols: int) -> int:
        if self.deterministic:
            return 1
        return min(ceil_div(self.threads, self.rows), ceil_div(cols, MIN_SLICE_COLS))

    def key_splits(self, kv_heads: int) -> int:
        return ceil_div(self.threads, self.rows * kv_heads)

    def matmul(self, matmul: Matmul) -> None:
        """The inputs are packed once for each quant format, and once as floats for all unquantised formats."""
        outputs = matmul.output_rows(self.rows)
        jobs = outputs if matmul.routing else ceil_div(outputs, TILE_TOKENS)
        packed: dict[Quant | None, Array] = {}
        with self.buffers.scope():
            for matrix, args in matmul.parts(self.constants):
                quant = matrix.quant
                form = quant if quant.block > 1 else None
                if form not in packed:
                    packed[form] = self._pack_inputs(quant, args, matmul.input_rows(self.rows))
                args.packed = packed[form]
                teams = min(ceil_div(matrix.rows, TILE_ROWS) * jobs, MAX_MATMUL_TEAMS_PER_THREAD * self.threads)
                tile_bytes = TILE_ROWS * quant.nbytes(matrix.cols)
                self.emit(table.CPU_MATMUL.of(quant), args, (teams,), shared=tile_bytes + SLACK)

    def _pack_inputs(self, quant: Quant, args: structs.Matmul, rows: int) -> Array:
        row_groups = ceil_div(args.cols, GROUP)
        groups = rows * row_groups
        teams = min(ceil_div(groups, MIN_PACKED_GROUPS), MAX_PACKING_TEAMS_PER_THREAD * self.threads)
        self.emit(table.CPU_PACK_INPUTS.of(quant), args, (teams,), shared=row_groups * FLOAT_GROUP_BYTES)
        return self.buffers.take(groups * (INT8_GROUP_BYTES if quant.block > 1 else FLOAT_GROUP_BYTES))

    def delta(self, args: structs.Delta, sequences: int) -> None:
        if args.key_dim % VECTOR_FLOATS == 0 and args.value_dim % VECTOR_FLOATS == 0:
            self.emit(table.DELTA_VECTORS, args, (args.value_heads, sequences), shared=2 * FLOAT_BYTES * self.rows)
        else:
            super().delta(args, sequences)

    def attend_splits(self, quant: Quant, args: structs.Attend, sequences: int) -> None:
        if args.dim % VECTOR_FLOATS == 0 and args.value_dim % (4 * VECTOR_FLOATS) == 0:
            self.emit(table.ATTEND_VECTORS.of(quant), args, (args.splits * args.kv_heads, self.rows))
        else:
            super().attend_splits(quant, args, sequences)

    def attend_shared_splits(self, quant: Quant, args: structs.Attend) -> None:
        if args.dim % (4 * VECTOR_FLOATS) == 0:
            self.emit(table.ATTEND_SHARED_VECTORS.of(quant), args, (args.splits, self.rows))
        else:
            super().attend_shared_splits(quant, args)


class CpuBackend(Backend):
    emitter_class = CpuEmitter
