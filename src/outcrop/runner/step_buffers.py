"""The shared RAM through which Python describes a step and gets its tokens back."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels import structs
from outcrop.kernels.args import record
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.emitter import Emitter
from outcrop.kernels.memory import Array, Region, ceil_div
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import SampleBuffers
from outcrop.memory.layout import Layout, Table
from outcrop.runner.images import MAX_SPANS
from outcrop.runner.tables import TableReader
from outcrop.runner.work import BatchItem, Cost, SampleSpec

# The kernels count the first fields of a `Cost`, under the same names.
LANE_COUNTERS = Cost._fields[: Cost._fields.index("host_ns")]
INT = np.dtype(np.int32)
FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Uploaded:
    """The parts of a step's description in the device's copy of it, and operations on the batch that it describes."""

    ops: Ops
    anchors: structs.Batch  # See `write_anchors`.
    cache_state: Array
    sample_count: Array
    sampled_rows: Array
    unpark: Array  # These two are the copies of residuals that are parked, each as a list whose length is at `one`.
    park: Array
    one: Array


class StepBuffers:
    """Owns one block of RAM that the device can reach, and knows where each part of it lies.

    Steps can be recorded against it before `allocate`. The buffers describe one step at a time, and only
    `write_late_masks` may be called while it runs. Only the runner's thread may call it.
    """

    def __init__(self, layout: Layout, vocabulary: int, rows: int, samples: int, image_width: int = 0) -> None:
        """`image_width` is that of an image's embeddings, or 0 if the model reads none. `samples` may be 0."""
        self.region = Region()
        self.readers: dict[Table, TableReader] = {}
        self._layout = layout
        self._rows = rows
        self._samples = samples
        self._segment = 0
        self._defers_masks = False  # Only a GPU works while the runner's thread computes a mask.
        self._has_anchors = layout.has_mtp_head and layout.capacity.only_rings
        self._views: dict[str, NDArray[Any]] = {}
        self._late_masks: dict[int, Callable[[], NDArray[np.uint32] | None]] = {}  # by sample
        experts = layout.experts[0].count if layout.experts else 1
        self._shapes: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
            # These are copied to the device at the start of each step, as far as the rows of its bucket.
            "sizes": (INT, (2,)),  # the numbers of rows and of samples
            "cache_state": (structs.CacheState.dtype, (1,)),
            "sampled_rows": (INT, (samples,)),  # the row of each sample
            "parking": (structs.Copy.dtype, (2,)),  # the residuals that are parked, in and out
            "one": (INT, (1,)),  # the number of copies in each of those two
            "sequences": (structs.Row.dtype, (layout.capacity.sequences,)),
            "anchors": (structs.Row.dtype, (layout.capacity.sequences if self._has_anchors else 0,)),
            "pages": (INT, (layout.capacity.sequences, layout.capacity.pages)),
            "rows": (structs.Row.dtype, (rows,)),
            # Kernels use the rest where it lies.
            "samplers": (structs.Sampler.dtype, (samples,)),
            "late_samplers": (structs.Sampler.dtype, (samples,)),  # the same, once the late masks are known
            "adjustments": (structs.Adjustment.dtype, (samples, vocabulary)),
            "masks": (np.dtype(np.uint32), (samples, ceil_div(vocabulary, 32))),
            "chances": (FLOAT, (samples,)),
            "tokens": (INT, (samples,)),
            "lanes": (structs.Lanes.dtype, (1,)),
            "prefetched": (np.dtype(np.int64), (experts,)),  # where a window has staged each expert of its layer
            "grids": (structs.ImageGrid.dtype, (layout.capacity.sequences, MAX_SPANS if image_width else 0)),
            "image_rows": (FLOAT, (rows, image_width)),
        }
        self._at: dict[str, Array] = {}
        for name, (dtype, shape) in self._shapes.items():
            self._at[name] = self.region.take(dtype.itemsize * math.prod(shape))
        self.lanes = self._at["lanes"]
        self.late_samplers = self._at["late_samplers"]
        self.prefetched = self._at["prefetched"]
        self.image_rows = replace(self._at["image_rows"], cols=image_width, stride=image_width) if image_width else None
        self.rows_of: dict[Table, Array] = {}
        for table in layout.tables:
            self.rows_of[table] = self.region.take(rows * table.tensor.quant.nbytes(table.cols))

    def allocate(self, device: Device, pool: Pool, segment: int) -> None:
        """`segment` is the number of the segment whose steps it describes."""
        self._segment = segment
        self._defers_masks = device.capabilities.has_vram
        ram = device.allocate_shared(self.region.size)
        self.region.base = ram.ctypes.data
        views = self._views
        for name, (dtype, shape) in self._shapes.items():
            views[name] = np.ndarray(shape, dtype, ram, self._at[name].offset)
        # A view of a struct's field takes longer to make than to use.
        views["sequence_counts"] = views["sequences"]["count"]
        views["positions"] = views["rows"]["position"]
        views["marks"] = views["rows"]["mark"]
        views["lane_counters"] = views["lanes"][list(LANE_COUNTERS)]
        views["failure"] = views["lanes"]["failed"]
        views["one"][0] = 1
        for table, rows in self.rows_of.items():
            self.readers[table] = TableReader(self._layout, table, pool, self._rows, rows)

    def close(self) -> None:
        for reader in self.readers.values():
            reader.close()

    def upload(self, emitter: Emitter) -> Uploaded:
        """Records the copy of the step's description to the device, with which every step starts."""
        nbytes = self._at["rows"].offset + emitter.rows * structs.Row.dtype.itemsize
        copy = emitter.buffers.take(nbytes)
        emitter.copy(self._at["sizes"], copy, nbytes)

        def copied(name: str) -> Array:
            return copy.at(self._at[name].offset)

        capacity = self._layout.capacity

        def batch(rows: str, sequences: str) -> structs.Batch:
            return structs.Batch(
                size=copied("sizes"),
                rows=copied(rows),
                sequences=copied(sequences),
                pages=copied("pages"),
                page_stride=capacity.pages,
                grids=self._at["grids"],
            )

        return Uploaded(
            ops=Ops(emitter, copied("sizes"), batch("rows", "sequences"), min(capacity.sequences, emitter.rows)),
            anchors=batch("anchors", "anchors"),
            cache_state=copied("cache_state"),
            sample_count=copied("sizes").at(INT.itemsize),
            sampled_rows=copied("sampled_rows"),
            unpark=copied("parking"),
            park=copied("parking").at(structs.Copy.dtype.itemsize),
            one=copied("one"),
        )

    def for_sampling(self, with_probabilities: bool) -> SampleBuffers:
        return SampleBuffers(
            samplers=self._at["samplers"],
            adjustments=self._at["adjustments"],
            masks=self._at["masks"],
            tokens=self._at["tokens"],
            probabilities=self._at["chances"] if with_probabilities else None,
        )

    def write_batch(self, items: Sequence[BatchItem], tables: Collection[Table]) -> tuple[int, int]:
        """Describes a step, and reads its tokens' rows of these tables. Returns its numbers of rows and samples."""
        rows = 0
        samples = 0
        self._late_masks.clear()
        self._views["sequence_counts"].fill(0)
        for sequence, item in enumerate(items):
            self._write_rows(sequence, item, rows)
            if item.images.spans:
                self._write_images(sequence, item, rows, with_embeddings=bool(tables))
            rows += item.count
            specs = item.samples if self._samples else ()
            for row, spec in enumerate(specs, rows - len(specs)):
                self._write_sample(samples, row, spec)
                samples += 1
        sizes = self._views["sizes"]
        sizes[0] = rows
        sizes[1] = samples
        for table in tables:
            self.readers[table].read([item.ids(table.lookback) for item in items])
        return rows, samples

    def write_anchors(self, items: Sequence[BatchItem]) -> None:
        """Follows `write_batch` in a run of the MTP head. An *anchor* is the last token that the model has read."""
        if self._has_anchors:
            anchors = self._views["anchors"]
            anchors[:] = self._views["sequences"]
            anchors["position"][: len(items)] = [item.memory.length - len(item.drafts) - 1 for item in items]

    def _write_rows(self, sequence: int, item: BatchItem, first_row: int) -> None:
        views = self._views
        memory = item.memory
        position = memory.length
        end_row = first_row + item.count
        state_in = memory.slots[0] if position else -1
        state_out = memory.target(item.count)
        row = record(
            structs.Row,
            position=position,
            sequence=sequence,
            first=first_row,
            count=item.count,
            state_in=state_in,
            state_out=state_out,
            mark=0,
            image_left=0,
            grids=0,
        )
        views["sequences"][sequence] = row
        if item.count == 1:
            views["rows"][first_row] = row
        else:
            views["rows"][first_row:end_row] = row
            views["positions"][first_row:end_row] = np.arange(position, position + item.count)
        for length, place in item.marks.items():
            if position < length <= position + item.count:
                distance = place[self._segment] - self._layout.state_address(state_out)
                views["marks"][first_row + length - position - 1] = distance // FLOAT.itemsize
        views["pages"][sequence, : len(memory.pages)] = memory.pages

    def _write_images(self, sequence: int, item: BatchItem, first_row: int, with_embeddings: bool) -> None:
        images = item.images
        start = item.memory.length
        end = start + item.count
        rows = self._views["rows"][first_row : first_row + item.count]
        self._views["grids"][sequence, : len(images.grids)] = images.grids
        rows["grids"] = np.searchsorted(images.grids["start"], rows["position"], side="right")
        for span in images.between(start, end):
            positions = range(max(span.start, start), min(span.end, end))
            in_step = slice(positions.start - start, positions.stop - start)
            rows["image_left"][in_step] = span.end - np.array(positions)
            if with_embeddings:
                in_span = slice(positions.start - span.start, positions.stop - span.start)
                self._views["image_rows"][first_row:][in_step] = images.embeddings[span.digest][in_span]

    def _write_sample(self, sample: int, row: int, spec: SampleSpec) -> None:
        views = self._views
        adjusted = 0 if spec.adjustments is None else len(spec.adjustments)
        mask = spec.mask
        if spec.late_mask and self._defers_masks:
            self._late_masks[sample] = spec.late_mask
        elif spec.late_mask:
            mask = spec.late_mask()
        views["sampled_rows"][sample] = row
        key, temperature, top_p, min_p, top_k = spec.sampler
        views["samplers"][sample] = record(
            structs.Sampler,
            key=key,
            temperature=temperature,
            top_p=top_p,
            min_p=min_p,
            top_k=top_k,
            adjusted=adjusted,
            masked=mask is not None,
        )
        if adjusted:
            views["adjustments"][sample, :adjusted] = spec.adjustments
        if mask is not None:
            self._write_mask(sample, mask)

    def _write_mask(self, sample: int, mask: NDArray[np.uint32]) -> None:
        words = self._views["masks"][sample]
        words[: len(mask)] = mask[: len(words)]
        words[len(mask) :] = 0

    def write_late_masks(self) -> bool:
        """Computes the step's late masks, and returns whether any sample has one. The step reads none of this."""
        masked = []
        for sample, compute in self._late_masks.items():
            mask = compute()
            if mask is not None:
                self._write_mask(sample, mask)
                masked.append(sample)
        if masked:
            samplers = self._views["late_samplers"]
            samplers[:] = self._views["samplers"]
            samplers["masked"][masked] = True
        return bool(masked)

    def write_cache_state(self, frames_in_service: int, extra_frames: int, frozen: range) -> None:
        self._views["cache_state"][0] = record(
            structs.CacheState,
            frames=frames_in_service,
            extra_frames=extra_frames,
            frozen_first=frozen.start,
            frozen_end=frozen.stop,
        )

    def write_staged_experts(self, addresses: NDArray[np.int64]) -> None:
        self._views["prefetched"][:] = addresses

    def write_parking(self, source: int, residual: Array, target: int, rows: range) -> None:
        """A program that parks residuals takes these rows from the address `source`, and leaves them at `target`."""
        row_bytes = FLOAT.itemsize * residual.stride
        offset = rows.start * row_bytes
        nbytes = len(rows) * row_bytes
        unpark = record(structs.Copy, source=source + offset, target=residual.address, bytes=nbytes)
        park = record(structs.Copy, source=residual.address, target=target + offset, bytes=nbytes)
        self._views["parking"][:] = [unpark, park]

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

    def failure(self) -> int:
        """Returns `failed` of `Lanes` in args.h. Unless that is 0, the step's results are wrong."""
        return int(self._views["failure"].item())
