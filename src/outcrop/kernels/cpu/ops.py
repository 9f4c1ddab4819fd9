"""How operations are shared out over the pool."""

from dataclasses import dataclass
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.memory import Matrix, ceil_div
from outcrop.kernels.ops import Ops, Routed

UNIT_BYTES, PANEL_BYTES = 224, 3072  # per 128 columns: `Unit` and the widest `Panel` of dots.h


@dataclass
class CpuOps(Ops):
    threads: int = 1

    @property
    def job_tokens(self) -> int:
        return self.rows

    def slices(self, cols: int) -> int:
        return 1

    def splits(self, kv_heads: int) -> int:
        return ceil_div(self.threads, self.rows * kv_heads)

    def multiply(self, parts: list[tuple[Matrix, Any]], routed: Routed | None) -> None:
        inputs, units = self.rows * (routed.top_k if routed else 1), ceil_div(parts[0][0].cols, 128)
        packed: dict[bool, int] = {}
        with self.buffers.scope():
            for matrix, args in parts:
                fresh = (quantized := matrix.quant.block > 1) not in packed
                if fresh:
                    packed[quantized] = self.buffers.take(inputs * units * (UNIT_BYTES if quantized else 512)).address
                args.packed, args.panels = packed[quantized], not self.deterministic
                if fresh:
                    teams = min(ceil_div(inputs, 2), 4 * self.threads)
                    self.emit(f"pack<{str(quantized).lower()}>", args, (teams,), shared=512 * units)
                teams = min(ceil_div(matrix.rows, 16) * ceil_div(inputs, 1 if routed else 128), 16 * self.threads)
                self.emit(f"product<{matrix.quant.name}>", args, (teams,), shared=PANEL_BYTES * units)

    def emit_attend(self, kv: Quant, args: Any) -> None:
        if args.dim % 64:
            return super().emit_attend(kv, args)
        return self.emit(f"attend_vectors<{kv.name}>", args, (args.splits * args.kv_heads, self.rows))
