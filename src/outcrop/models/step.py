"""What a block is given while a step is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from outcrop.experts.lanes import Lanes
from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Table


@dataclass
class Step:
    ops: Ops
    experts: Lanes
    rows_of: Mapping[Table, Array]  # each table's rows for the step's tokens, still packed
    angles: Array = field(init=False)
    tables: set[Table] = field(default_factory=set)  # those looked up so far

    def lookup(self, table: Table, copies: int = 1, gain: float = 1.0) -> Array:
        self.tables.add(table)
        return self.ops.unpack(self.rows_of[table], table.tensor.quant, table.cols, copies, gain)


class Block(Protocol):
    def __call__(self, step: Step, x: Array, out: Array) -> None: ...
