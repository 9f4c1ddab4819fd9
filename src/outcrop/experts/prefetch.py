"""Brings a whole layer's missing experts for a window: from the disk to RAM, and from RAM to a stage in VRAM."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.experts.disk import Disk, Read, Reads
from outcrop.experts.pinning import Transfer, merged
from outcrop.experts.ring import Copy
from outcrop.experts.tiers import NOWHERE, Places, Tiers
from outcrop.memory.layout import Experts
from outcrop.memory.plan.plan import WindowPlan
from outcrop.trace import Trace


@dataclass(frozen=True)
class Delivery:
    addresses: NDArray[np.int64]  # They are coded as `Tiers.prefetched` in args.h says.
    pcie_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Prefetcher:
    """It lasts for one window, in which no expert moves before its layer's end. One thread calls it, layer by layer."""

    tiers: Tiers
    disk: Disk
    window: WindowPlan
    places: Places
    trace: Trace

    def __call__(self, layer: Experts) -> Delivery:
        """A stage that is too small takes those from the disk first. The experts that it cannot take stay in RAM."""
        ram_frames = self.places.ram[layer.index]
        missing = np.flatnonzero(self.places.vram[layer.index] == NOWHERE)
        on_disk = missing[ram_frames[missing] == NOWHERE].tolist()
        # A stage that is too small had better leave the pinned ones, which the GPU can still pull.
        pinned_frames = self.tiers.ram.pinned_frames[layer.index]
        unpinned = missing[ram_frames[missing] >= pinned_frames].tolist()
        pinned = missing[(ram_frames[missing] != NOWHERE) & (ram_frames[missing] < pinned_frames)].tolist()

        transit, transit_frames = self._transit_area(layer)
        reads = [Read(transit + index % transit_frames * layer.nbytes, expert) for index, expert in enumerate(on_disk)]
        stage_room = self.window.stage_bytes // layer.nbytes if self.tiers.cached(layer) else 0
        if len(reads) > max(transit_frames, stage_room):
            raise OutcropError("RAM has no room for one layer's experts. Raise --resident-budget-gib.")
        staged = [*on_disk, *unpinned, *pinned][:stage_room]
        addresses = np.zeros(layer.count, np.int64)
        addresses[on_disk] = [-read.target for read in reads]
        addresses[staged] = self._stage_address(layer) + layer.nbytes * np.arange(len(staged))

        def send(arrived: Reads) -> None:
            copies = (Copy(int(addresses[read.expert]), read.target, layer.nbytes) for read in arrived)
            for copy in merged(copy for copy in copies if copy.target > 0):
                self.tiers.device.send(*copy)

        def start_batch(first: int) -> Iterator[Reads]:
            batch = reads[first : first + transit_frames]
            return self.disk.in_parallel(partial(self.disk.read, layer, ahead=True), batch)

        arriving = start_batch(0)
        with self.trace.span("PCIe", f"layer {layer.index}", experts=len(staged)):
            from_ram = staged[len(on_disk) :]
            self.tiers.ram.send(Transfer(layer, int(ram_frames[each]), int(addresses[each])) for each in from_ram)
            for first in range(0, len(reads), transit_frames):
                with self.trace.span("disk", f"layer {layer.index}", experts=min(transit_frames, len(reads) - first)):
                    if first:
                        self.tiers.device.wait_for_sends()  # This batch overwrites the last one.
                        arriving = start_batch(first)
                    for arrived in arriving:
                        send(arrived)
            self.tiers.device.wait_for_sends()
        return Delivery(addresses, len(staged) * layer.nbytes, len(reads) * layer.nbytes)

    def _transit_area(self, layer: Experts) -> tuple[int, int]:
        """The address and the frames of the RAM for this layer's experts from the disk. Layers take areas in turn."""
        plan = self.tiers.plan
        areas = max(plan.transit.areas, 1)
        area_frames = (plan.transit.frames - plan.transit.paused) // areas
        first_frame = plan.transit.paused + layer.index % areas * area_frames
        return self.tiers.transit + first_frame * plan.needs.largest_expert, max(area_frames, 1)

    def _stage_address(self, layer: Experts) -> int:
        """The layers take the stages in turn."""
        end = self.tiers.arena + self.tiers.plan.arena - self.window.base
        return end - (1 + layer.index % self.window.stages) * self.window.stage_bytes
