"""How operations are shared out over the pool."""

from dataclasses import dataclass
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.memory import SLACK, Matrix, ceil_div
from outcrop.kernels.ops import Ops, Routed

INPUT_BYTES, TILE_ROWS, TILE_TOKENS = 44, 16, 128  # as in dots.h and floats.h


@dataclass
class CpuOps(Ops):
    threads: int = 1

    @property
    def job_tokens(self) -> int:
        return self.rows

    def slices(self, cols: int) -> int:
        return 1 if self.deterministic else min(ceil_div(self.threads, self.rows), ceil_div(cols, 512))

    def splits(self, kv_heads: int) -> int:
        return ceil_div(self.threads, self.rows * kv_heads)

    def multiply(self, parts: list[tuple[Matrix, Any]], routed: Routed | None) -> None:
        pairs, groups = self.rows * (routed.top_k if routed else 1), ceil_div(parts[0][0].cols, 32)
        inputs = self.rows if routed and routed.per_token else pairs
        packed: dict[Quant | None, int] = {}
        with self.buffers.scope():
            for matrix, args in parts:
                quant, tiles = matrix.quant, ceil_div(matrix.rows, TILE_ROWS)
                if (form := quant if quant.block > 1 else None) not in packed:
                    packed[form] = self.buffers.take(inputs * groups * (INPUT_BYTES if form else 128)).address
                    teams = min(ceil_div(inputs * groups, 32), 4 * self.threads)
                    self.emit(f"pack_inputs<{quant.name}>", args, (teams,), shared=128 * groups)
                args.packed = packed[form]
                teams = min(tiles * (pairs if routed else ceil_div(pairs, TILE_TOKENS)), 32 * self.threads)
                self.emit(f"matmul<{quant.name}>", args, (teams,), shared=TILE_ROWS * quant.nbytes(args.cols) + SLACK)

    def emit_delta(self, args: Any) -> None:
        if args.key_dim % 16 or args.value_dim % 16:
            return super().emit_delta(args)
        return self.emit("delta_vectors", args, (args.value_heads, self.sequences), shared=8 * self.rows)

    def emit_attend(self, kv: Quant, args: Any) -> None:
        if args.dim % 64:
            return super().emit_attend(kv, args)
        return self.emit(f"attend_vectors<{kv.name}>", args, (args.splits * args.kv_heads, self.rows))
