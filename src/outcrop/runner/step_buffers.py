"""The shared RAM through which Python describes a step and gets its tokens back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.args import record, struct
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Array, Region, ceil_div
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Layout, Table
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.tables import TableReader


@dataclass(frozen=True)
class SampleSpec:
    """How to pick one token: the fields of the `Sampler` struct, `Adjustment` records, and a guide's mask."""

    sampler: tuple[int, float, float, float, int] = (0, 0.0, 1.0, 0.0, 0)
    adjustments: NDArray[np.void] | None = None
    mask: NDArray[np.uint32] | None = None


@dataclass(frozen=True)
class BatchItem:
    """One sequence's share of a step: the next `count` of its tokens, and a draw after each of the last few."""

    tokens: Sequence[int]
    holding: SequenceMemory
    count: int
    draws: Sequence[SampleSpec] = ()
    marks: Mapping[int, int] = field(default_factory=dict)  # the address for the state after that many tokens
    drafts: Sequence[int] = ()  # they follow the tokens

    def ids(self, back: int) -> list[int]:
        """Its tokens and the `back` before them, which are -1 before the start."""
        first, end, known = self.holding.length - back, self.holding.length + self.count, len(self.tokens)
        drafted = self.drafts[max(first - known, 0) : max(end - known, 0)]
        return [*[-1] * -first, *self.tokens[max(first, 0) : end], *drafted]


class StepBuffers:
    def __init__(self, layout: Layout, vocabulary: int, rows: int, outputs: int) -> None:
        self.layout, self.outputs, self.region, self._views = layout, outputs, Region(), dict[str, Any]()
        row, integer, sequences = record("Row"), np.dtype(np.int32), layout.sequences
        self._shapes: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
            # Up to the rows in use, these are copied to the device at the start of each step.
            "sizes": (integer, (2,)),  # rows, outputs
            "terms": (record("Terms"), (1,)),
            "wanted": (integer, (outputs,)),
            "parking": (record("Copy"), (2,)),  # a window's residuals, in and out
            "one": (integer, (1,)),
            "sequences": (row, (sequences,)),
            "pages": (integer, (sequences, layout.page_count)),
            "rows": (row, (rows,)),
            # Kernels use the rest where it lies.
            "samplers": (record("Sampler"), (outputs,)),
            "adjustments": (record("Adjustment"), (outputs, vocabulary)),
            "masks": (np.dtype(np.uint32), (outputs, ceil_div(vocabulary, 32))),
            "chances": (np.dtype(np.float32), (outputs,)),
            "tokens": (integer, (outputs,)),
            "lanes": (record("Lanes"), (1,)),
            "given": (np.dtype(np.int64), (layout.experts[0].count if layout.experts else 1,)),
        }
        self.at = {
            name: self.region.take(kind.itemsize * int(np.prod(shape))) for name, (kind, shape) in self._shapes.items()
        }
        self.rows_of = {
            table: self.region.take(rows * table.tensor.quant.nbytes(table.cols)) for table in layout.tables
        }
        self._rows = rows

    def __getitem__(self, name: str) -> Any:
        return self._views[name]

    def allocate(self, device: Device, pool: Pool) -> None:
        ram = device.allocate_shared(self.region.size)
        self.region.base = ram.ctypes.data
        for name, (kind, shape) in self._shapes.items():
            self._views[name] = np.ndarray(shape, kind, ram, self.at[name].offset)
        self["one"][0] = 1
        self.readers = {
            table: TableReader(self.layout, table, pool, self._rows, at) for table, at in self.rows_of.items()
        }

    def upload(self, ops: Ops) -> dict[str, Array]:
        """Records the copy, points `ops` at it, and returns where its parts will be."""
        near = ops.buffers.take(nbytes := self.at["rows"].offset + ops.rows * record("Row").itemsize)
        ops.copy(self.at["sizes"], near, nbytes)
        parts = {name: near.at(array.offset) for name, array in self.at.items() if array.offset < nbytes}
        fields = {name: parts[name] for name in ("rows", "sequences", "pages")}
        ops.size, ops.batch = near, struct("Batch", size=near, page_stride=self.layout.page_count, **fields)
        ops.sequences = min(self.layout.sequences, ops.rows)
        return parts | {"outputs": near.at(4)}

    def write(self, parts: Sequence[BatchItem], tables: Collection[Table]) -> tuple[int, int]:
        """Returns the numbers of rows and outputs."""
        first = outputs = 0
        self["sequences"]["count"] = 0
        for i, part in enumerate(parts):
            holding, start, end = part.holding, part.holding.length, first + part.count
            row = start, i, first, part.count, holding.slots[0] if start else -1, holding.slots[1], 0
            self["sequences"][i] = self["rows"][first:end] = row
            if part.count > 1:
                self["rows"]["position"][first:end] = range(start, start + part.count)
            for length, address in part.marks.items():
                if start < length <= start + part.count:
                    offset = address - self.layout.state_address(holding.slots[1])
                    self["rows"]["mark"][first + length - start - 1] = offset // 4
            self["pages"][i, : len(holding.pages)] = holding.pages
            for at, draw in enumerate(part.draws, end - len(part.draws)):
                self._write_draw(outputs, at, draw)
                outputs += 1
            first = end
        self["sizes"][:] = first, outputs
        for table in tables:
            self.readers[table].read([part.ids(table.lookback) for part in parts])
        return first, outputs

    def _write_draw(self, output: int, row: int, draw: SampleSpec) -> None:
        adjusted = 0 if draw.adjustments is None else len(draw.adjustments)
        self["wanted"][output], self["samplers"][output] = row, (*draw.sampler, adjusted, draw.mask is not None)
        if adjusted:
            self["adjustments"][output, :adjusted] = draw.adjustments
        if draw.mask is not None:
            words = self["masks"][output]
            words[: len(draw.mask)], words[len(draw.mask) :] = draw.mask[: len(words)], 0
