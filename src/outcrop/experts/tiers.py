"""The experts in VRAM and in RAM. Python fills both and their tables; then the dispatch kernel keeps them.

A frame is the room for one expert. VRAM's frames are dealt to the layers in turn, so the last of all are adjacent.
A layer may also have *extra* frames, outside the arena. They come first in its numbering, so no loan reaches them.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.experts.disk import Disk, Read, Reads
from outcrop.experts.pinning import ExpertRam
from outcrop.kernels import structs
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.kernels.memory import SLACK, Array, Region
from outcrop.memory.layout import Experts
from outcrop.memory.plan.plan import Plan
from outcrop.memory.vacancies import Vacancy

log = logging.getLogger("outcrop")

ADDRESS_BYTES = 8
NOWHERE = -1
# These guesses, in bytes per nanosecond, serve until the lanes have been timed.
PCIE_SPEED = 25.0
CORE_SPEED = 3.0
FIRST_PRECISION = 0.6  # Predictions of routes are trusted until they have been judged.
# The lanes are timed apart for three classes of steps, which have at least these numbers of rows.
COST_CLASS_ROWS = (1, 2, SHORT_STEP_ROWS + 1)


@dataclass(frozen=True)
class Places:
    """The tables at one moment. Each is [layer, expert], and frames are counted within their layer."""

    vram: NDArray[np.int32]  # The expert's frame in VRAM, or NOWHERE.
    ram: NDArray[np.int32]  # Its frame in RAM, or NOWHERE.
    heat: NDArray[np.float32]  # A count of its uses that fades.


class Tiers:
    """Owns the RAM that holds experts, and the tables on the device that say where each expert is.

    The plan's frames lie at the start of the arena, and `frames_in_service` counts only those. While a step runs the
    tables belong to its kernels, so the runner's thread reads and writes them only between steps. Any thread may ask
    for an address in RAM.
    """

    def __init__(
        self, layers: list[Experts], plan: Plan, device: Device, pool: Pool, arena: int, deterministic: bool
    ) -> None:
        self.layers = layers
        self.plan = plan
        self.device = device
        self.arena = arena
        self.shape = (len(layers), layers[0].count)
        self.vacancies: Sequence[Vacancy] = ()  # Each gives every layer one extra frame.
        self._deterministic = deterministic

        # The three tables of `Places` are adjacent, so that one copy reads them all.
        tables = Region()
        self._table_bytes = 4 * len(layers) * layers[0].count
        self._places = tables.take(3 * self._table_bytes)
        self.lane_totals = tables.take(structs.Lanes.dtype.itemsize)
        self._costs = tables.take(len(COST_CLASS_ROWS) * len(layers) * structs.Cost.dtype.itemsize)
        self._extra_addresses = tables.take(ADDRESS_BYTES * len(layers) * plan.extra_frames_per_layer)
        self._ahead = tables.take(structs.Ahead.dtype.itemsize)
        self._listed_ahead = tables.take(4 * layers[0].count)
        tables.base = device.allocate(tables.size)

        self.transit = device.allocate_shared(plan.transit_bytes + SLACK).ctypes.data
        ram_frames = [layer.count - plan.needs.frames_of_layer(plan.unbacked, layer.index) for layer in layers]
        self.ram = ExpertRam(layers, ram_frames, device, pool, whole_layers=deterministic)

    def cached(self, layer: Experts) -> bool:
        """Whether a GPU computes any of this layer's experts. To be deterministic, it must be able to compute all."""
        all_pinned = self.ram.pinned_frames[layer.index] == self.ram.frames[layer.index]
        return self.device.capabilities.has_vram and (all_pinned or not self._deterministic)

    def needs_promotion(self) -> bool:
        """Whether the GPU caches any expert that it cannot pull."""
        ram = self.ram
        return any(self.cached(each) and ram.pinned_frames[each.index] < ram.frames[each.index] for each in self.layers)

    def vram_address(self, layer: Experts, frame: int) -> int:
        extra = len(self.vacancies)
        if frame < extra:
            return int(self.vacancies[frame].addresses[layer.index])
        return self.arena + self.plan.needs.frame_bytes((frame - extra) * len(self.layers) + layer.index)

    def cost(self, layer: Experts, rows: int) -> Array:
        """The place of the layer's measured times, for steps of that size."""
        cost_class = bisect_right(COST_CLASS_ROWS, rows) - 1
        return self._costs.at((cost_class * len(self.layers) + layer.index) * structs.Cost.dtype.itemsize)

    def args(self, layer: Experts, stage: int, stage_frames: int, prefetched: Array | None) -> structs.Tiers:
        """Describes one layer to the dispatch kernel. It must be called after `fill`."""
        row = self._places.at(4 * layer.index * layer.count)
        return structs.Tiers(
            layer=layer.index,
            layers=len(self.layers),
            bytes=layer.nbytes,
            frames=self.arena + self.plan.needs.frame_bytes(layer.index),
            extra=self._extra_addresses.at(ADDRESS_BYTES * layer.index * self.plan.extra_frames_per_layer),
            frame_stride=self.plan.needs.frame_bytes(len(self.layers)),
            stage=stage,
            stage_frames=stage_frames,
            ram=self.ram.address(layer, 0),
            ram_frames=self.ram.frames[layer.index],
            pinned=self.ram.pinned_address(layer),
            pinned_frames=self.ram.pinned_frames[layer.index],
            transit=self.transit,
            transit_frames=self.plan.transit_bytes // layer.nbytes,
            frame_of=row,
            ram_of=row.at(self._table_bytes),
            heat=row.at(2 * self._table_bytes),
            prefetched=prefetched,
            ahead=self._ahead,
            listed_ahead=self._listed_ahead,
            cached=self.cached(layer),
        )

    def frames_by_layer(self, frames_in_service: int) -> NDArray[np.int32]:
        """How many of those frames each layer has, together with its extra ones."""
        layers = len(self.layers)
        return len(self.vacancies) + (frames_in_service + layers - 1 - np.arange(layers, dtype=np.int32)) // layers

    def places(self, frames_in_service: int) -> Places:
        """An expert whose frame is lent counts as not being in VRAM."""
        self.ram.finish_exchanges()
        tables = np.empty((3, *self.shape), np.int32)
        self.device.read(self._places.address, tables)
        frame_of, ram_of, heat = tables
        frames = self.frames_by_layer(frames_in_service)[:, None]
        frame_of[frame_of >= frames] = NOWHERE
        return Places(frame_of, ram_of, heat.view(np.float32))

    def lasting_places(self, frames_in_service: int) -> Places:
        """Like `places`, but an expert that is only in an extra frame counts as on the disk, where it may soon be."""
        places = self.places(frames_in_service)
        places.vram[(places.vram < len(self.vacancies)) & (places.ram == NOWHERE)] = NOWHERE
        return places

    def set_vram_frames(self, frame_of: NDArray[np.int32]) -> None:
        self.device.write(self._places.address, frame_of)

    def set_vacancies(self, vacancies: Sequence[Vacancy]) -> None:
        """Replaces the extra frames, and numbers all frames anew. No expert is copied."""
        numbers = {vacancy: number for number, vacancy in enumerate(vacancies)}
        of_extra = [numbers.get(vacancy, NOWHERE) for vacancy in self.vacancies]
        of_arena = range(len(vacancies), len(vacancies) + self.shape[1])
        new_numbers = np.array([*of_extra, *of_arena, NOWHERE], np.int32)  # The last is for what is NOWHERE.
        frame_of = np.empty(self.shape, np.int32)
        self.device.read(self._places.address, frame_of)
        self.set_vram_frames(new_numbers[frame_of])

        addresses = np.zeros((len(self.layers), self.plan.extra_frames_per_layer), np.int64)
        for number, vacancy in enumerate(vacancies):
            addresses[:, number] = vacancy.addresses
        self.device.write(self._extra_addresses.address, addresses)
        self.vacancies = vacancies

    def set_places(self, places: Places) -> None:
        self.device.write(self._places.address, np.stack([places.vram, places.ram, places.heat.view(np.int32)]))

    def forget_failure(self) -> None:
        self.device.write(self.lane_totals.address + structs.Lanes.offset_of("failed"), np.zeros(1, np.int32))

    def fill(self, disk: Disk, heat: NDArray[np.float32], advance: Callable[[int], None]) -> None:
        """Reads the experts, and writes the tables. `advance` is told of the bytes that have been read."""
        places = Places(np.full(self.shape, NOWHERE, np.int32), np.full(self.shape, NOWHERE, np.int32), heat)
        for layer in self.layers:
            self._place(layer, places)
            self._read_layer(disk, layer, places, advance)
        if self.device.capabilities.has_vram:
            self._pin()
            self._send_copies(places)
        self.set_places(places)
        self._guess_costs()

    def _place(self, layer: Experts, places: Places) -> None:
        """The hottest experts get the frames that are lent last. If RAM is short, it holds no copies of those."""
        plan = self.plan
        hottest_first = np.argsort(-places.heat[layer.index], kind="stable")
        in_vram = hottest_first[: plan.needs.frames_of_layer(plan.cache_frames, layer.index)]
        only_in_vram = plan.needs.frames_of_layer(min(plan.unbacked, plan.cache_frames), layer.index)
        backed = hottest_first[only_in_vram : only_in_vram + self.ram.frames[layer.index]]
        # Pinning serves the hottest that can miss, so the experts whose frames are never lent come last.
        never_lent = plan.needs.frames_of_layer(plan.kept_frames, layer.index)
        in_pinning_order = np.roll(backed, -max(never_lent - only_in_vram, 0))
        pinned, unpinned = np.split(in_pinning_order, [self.ram.pinned_frames[layer.index]])
        in_ram = np.concatenate([np.sort(pinned), np.sort(unpinned)])
        places.vram[layer.index, in_vram] = np.arange(len(in_vram))
        places.ram[layer.index, in_ram] = np.arange(len(in_ram))

    def _read_layer(self, disk: Disk, layer: Experts, places: Places, advance: Callable[[int], None]) -> None:
        keep = not self.plan.transit.frames  # A model that fits in memory starts from the page cache next time.
        to_ram = []
        to_vram = []
        both_places = zip(places.vram[layer.index].tolist(), places.ram[layer.index].tolist(), strict=True)
        for expert, (frame, ram_frame) in enumerate(both_places):
            if ram_frame != NOWHERE:
                to_ram.append(Read(self.ram.address(layer, ram_frame), expert))
            elif frame != NOWHERE:
                to_vram.append(Read(self.vram_address(layer, frame), expert))
        for done in disk.in_parallel(partial(disk.read, layer, keep=keep), to_ram):
            advance(len(done) * layer.nbytes)
        for done in disk.in_parallel(partial(self._read_to_vram, disk, layer, keep), to_vram):
            advance(len(done) * layer.nbytes)

    def _read_to_vram(self, disk: Disk, layer: Experts, keep: bool, reads: Reads) -> Reads:
        """The targets of these reads are in VRAM, so each passes through a buffer."""
        blob = np.zeros(layer.nbytes, np.uint8)
        for read in reads:
            disk.read(layer, [Read(blob.ctypes.data, read.expert)], keep=keep)
            self.device.write(read.target, blob)
        return reads

    def _send_copies(self, places: Places) -> None:
        """Fills the frames in VRAM whose experts are in RAM too."""
        for layer, frames, ram_frames in zip(self.layers, places.vram, places.ram, strict=True):
            in_both = (frames != NOWHERE) & (ram_frames != NOWHERE)
            targets = np.array([self.vram_address(layer, frame) for frame in frames[in_both].tolist()], np.int64)
            self.ram.send(self.ram.pack_layer(layer, ram_frames[in_both], targets))
        self.device.wait_for_sends()

    def _guess_costs(self) -> None:
        sizes = np.array([layer.nbytes for layer in self.layers])
        costs = np.zeros((len(COST_CLASS_ROWS), len(self.layers)), structs.Cost.dtype)
        costs["pull"] = sizes / PCIE_SPEED
        costs["cpu"] = sizes / CORE_SPEED / self.plan.hardware.threads
        costs["precision"] = FIRST_PRECISION
        self.device.write(self._costs.address, costs)

    def _pin(self) -> None:
        self.ram.pin()
        on_cpu = sum(not self.cached(layer) for layer in self.layers)
        if not on_cpu:
            return
        problem = (
            f"--deterministic computes all the experts of {on_cpu} of {len(self.layers)} layers on the CPU, "
            "since the system would not pin their RAM. The limit is on host memory, not VRAM."
        )
        if self.plan.unbacked:
            raise OutcropError(f"{problem} Every expert must then be in RAM: try --resident-experts.")
        log.warning("%s", problem)

    def close(self) -> None:
        self.ram.finish_exchanges()
