"""What a block is given while a step is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from outcrop.experts.lanes import Lanes
from outcrop.kernels import structs
from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Angles
from outcrop.memory.layout import Table


@dataclass
class Step:
    """It lasts for one recording, on the thread that loads the model."""

    ops: Ops
    experts: Lanes
    table_rows: Mapping[Table, Array]  # Each table's rows for the step's tokens, still quantised.
    image_rows: Array | None = None  # The embeddings of the tokens that belong to images, if there is a tower.
    anchors: structs.Batch | None = None  # An MTP head's run has these: the last token that the model has read of each.
    angles: Angles = field(init=False)  # The decoder sets them before it calls a block.
    sliding_angles: Angles = field(init=False)  # These are for layers with a sliding window.
    used_tables: set[Table] = field(default_factory=set)

    def at_anchors(self) -> "Step":
        """Continues the same recording with each row at its anchor's position."""
        return Step(replace(self.ops, batch=self.anchors), self.experts, self.table_rows, used_tables=self.used_tables)

    def lookup(self, table: Table, copies: int = 1, gain: float = 1.0) -> Array:
        """Each token's rows of the table, as floats, repeated `copies` times side by side."""
        return self.ops.unpack(self.packed_rows(table), table.tensor.quant, table.cols, copies, gain)

    def packed_rows(self, table: Table) -> Array:
        """Each token's rows of the table as the file has them, in shared RAM."""
        self.used_tables.add(table)
        return self.table_rows[table]


class Block(Protocol):
    def __call__(self, step: Step, x: Array, out: Array) -> None:
        """Records out = block(x). What it takes from the step's buffers is free again afterwards."""
