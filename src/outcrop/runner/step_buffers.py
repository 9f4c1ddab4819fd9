"""The shared RAM through which Python describes a step and gets its tokens back."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.args import record, struct
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Array, Region, ceil_div
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Layout, Table
from outcrop.runner.tables import TableReader
from outcrop.runner.work import BatchItem, Cost, SampleSpec

# The kernels count the first fields of a `Cost`, under the same names.
LANE_COUNTERS = Cost._fields[: Cost._fields.index("host_ns")]
INT = np.dtype(np.int32)
FLOAT = np.dtype(np.float32)


class StepBuffers:
    """Owns one block of RAM that the device can reach, and knows where each part of it lies.

    Steps are recorded against `at` and `rows_of`, which exist before `allocate`. The buffers describe one step at a
    time, and must not be written while it runs. Only the runner's thread may call it.
    """

    def __init__(self, layout: Layout, vocabulary: int, rows: int, outputs: int) -> None:
        self.outputs = outputs
        self.region = Region()
        self.readers: dict[Table, TableReader] = {}
        self._layout = layout
        self._rows = rows
        self._views: dict[str, NDArray[Any]] = {}
        experts = layout.experts[0].count if layout.experts else 1
        self._shapes: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
            # These are copied to the device at the start of each step, as far as the rows of its bucket.
            "sizes": (INT, (2,)),  # the numbers of rows and of samples
            "terms": (record("CacheState"), (1,)),
            "wanted": (INT, (outputs,)),  # the row of each sample
            "parking": (record("Copy"), (2,)),  # a window's residuals, in and out
            "one": (INT, (1,)),  # the number of copies in each of those two
            "sequences": (record("Row"), (layout.capacity.sequences,)),
            "pages": (INT, (layout.capacity.sequences, layout.capacity.pages)),
            "rows": (record("Row"), (rows,)),
            # Kernels use the rest where it lies.
            "samplers": (record("Sampler"), (outputs,)),
            "adjustments": (record("Adjustment"), (outputs, vocabulary)),
            "masks": (np.dtype(np.uint32), (outputs, ceil_div(vocabulary, 32))),
            "chances": (FLOAT, (outputs,)),
            "tokens": (INT, (outputs,)),
            "lanes": (record("Lanes"), (1,)),
            "given": (np.dtype(np.int64), (experts,)),  # where a window has staged each expert of its layer
        }
        self.at: dict[str, Array] = {}
        for name, (dtype, shape) in self._shapes.items():
            self.at[name] = self.region.take(dtype.itemsize * math.prod(shape))
        self.rows_of: dict[Table, Array] = {}
        for table in layout.tables:
            self.rows_of[table] = self.region.take(rows * table.tensor.quant.nbytes(table.cols))

    def allocate(self, device: Device, pool: Pool) -> None:
        ram = device.allocate_shared(self.region.size)
        self.region.base = ram.ctypes.data
        views = self._views
        for name, (dtype, shape) in self._shapes.items():
            views[name] = np.ndarray(shape, dtype, ram, self.at[name].offset)
        # A view of a struct's field takes longer to make than to use.
        views["sequence_counts"] = views["sequences"]["count"]
        views["positions"] = views["rows"]["position"]
        views["marks"] = views["rows"]["mark"]
        views["lane_counters"] = views["lanes"][list(LANE_COUNTERS)]
        views["timed_out"] = views["lanes"]["failed"]
        views["one"][0] = 1
        for table, rows in self.rows_of.items():
            self.readers[table] = TableReader(self._layout, table, pool, self._rows, rows)

    def upload(self, ops: Ops) -> dict[str, Array]:
        """Records the copy to the device, points `ops` at it, and returns where its parts will be."""
        nbytes = self.at["rows"].offset + ops.rows * record("Row").itemsize
        copy = ops.buffers.take(nbytes)
        ops.copy(self.at["sizes"], copy, nbytes)
        parts = {name: copy.at(array.offset) for name, array in self.at.items() if array.offset < nbytes}
        parts["outputs"] = parts["sizes"].at(INT.itemsize)
        ops.size = parts["sizes"]
        ops.sequences = min(self._layout.capacity.sequences, ops.rows)
        ops.batch = struct(
            "Batch",
            size=parts["sizes"],
            rows=parts["rows"],
            sequences=parts["sequences"],
            pages=parts["pages"],
            page_stride=self._layout.capacity.pages,
        )
        return parts

    def write_batch(self, items: Sequence[BatchItem], tables: Collection[Table]) -> tuple[int, int]:
        """Describes a step, and reads its tokens' rows of these tables. Returns its numbers of rows and samples."""
        rows = 0
        samples = 0
        self._views["sequence_counts"].fill(0)
        for sequence, item in enumerate(items):
            self._write_rows(sequence, item, rows)
            rows += item.count
            for row, spec in enumerate(item.samples, rows - len(item.samples)):
                self._write_sample(samples, row, spec)
                samples += 1
        sizes = self._views["sizes"]
        sizes[0] = rows
        sizes[1] = samples
        for table in tables:
            self.readers[table].read([item.ids(table.lookback) for item in items])
        return rows, samples

    def _write_rows(self, sequence: int, item: BatchItem, first_row: int) -> None:
        views = self._views
        memory = item.memory
        position = memory.length
        end_row = first_row + item.count
        state_in, state_out = memory.slots
        if position == 0:
            state_in = -1
        row = (position, sequence, first_row, item.count, state_in, state_out, 0)
        views["sequences"][sequence] = row
        if item.count == 1:
            views["rows"][first_row] = row
        else:
            views["rows"][first_row:end_row] = row
            views["positions"][first_row:end_row] = np.arange(position, position + item.count)
        for length, address in item.marks.items():
            if position < length <= position + item.count:
                distance = address - self._layout.state_address(state_out)
                views["marks"][first_row + length - position - 1] = distance // FLOAT.itemsize
        views["pages"][sequence, : len(memory.pages)] = memory.pages

    def _write_sample(self, sample: int, row: int, spec: SampleSpec) -> None:
        views = self._views
        adjusted = 0 if spec.adjustments is None else len(spec.adjustments)
        views["wanted"][sample] = row
        views["samplers"][sample] = (*spec.sampler, adjusted, spec.mask is not None)
        if adjusted:
            views["adjustments"][sample, :adjusted] = spec.adjustments
        if spec.mask is not None:
            words = views["masks"][sample]
            words[: len(spec.mask)] = spec.mask[: len(words)]
            words[len(spec.mask) :] = 0

    def write_cache_state(self, slots_in_service: int, freeze_experts: bool) -> None:
        self._views["terms"][0] = (slots_in_service, freeze_experts)

    def write_staged_experts(self, addresses: NDArray[np.int64]) -> None:
        self._views["given"][:] = addresses

    def write_parking(self, parked: int, residual: int, nbytes: int) -> None:
        """A window's layer starts by copying its residuals from the address `parked`, and ends by copying them back."""
        self._views["parking"][:] = [(parked, residual, nbytes), (residual, parked, nbytes)]

    def tokens(self, samples: int) -> list[int]:
        tokens: list[int] = self._views["tokens"][:samples].tolist()
        return tokens

    def confidences(self, samples: int) -> list[float]:
        confidences: list[float] = self._views["chances"][:samples].tolist()
        return confidences

    def lane_totals(self) -> tuple[int, ...]:
        """Returns the values of `LANE_COUNTERS`, which have been rising since loading."""
        totals: tuple[int, ...] = self._views["lane_counters"].item()
        return totals

    def timed_out(self) -> bool:
        """Whether the GPU gave up waiting for the CPU, so that the step's results are wrong."""
        return bool(self._views["timed_out"].item())
