"""Brings a whole layer's missing experts for a window: from the disk to RAM, and from RAM to a stage in VRAM."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.experts.disk import Disk, Read, Reads
from outcrop.experts.tiers import NOWHERE, Places, Tiers
from outcrop.memory.layout import Experts
from outcrop.memory.plan.plan import WindowPlan
from outcrop.trace import Trace


@dataclass(frozen=True)
class Delivery:
    addresses: NDArray[np.int64]  # They are coded as `Tiers.prefetched` in args.h says.
    pcie_bytes: int
    disk_bytes: int


@dataclass
class _Copy:
    target: int
    source: int
    size: int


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
        in_ram = missing[ram_frames[missing] != NOWHERE].tolist()

        transit, transit_frames = self._transit_area(layer)
        reads = [Read(transit + index % transit_frames * layer.nbytes, expert) for index, expert in enumerate(on_disk)]
        stage_room = self.window.stage_bytes // layer.nbytes if self.tiers.cached(layer) else 0
        if len(reads) > max(transit_frames, stage_room):
            raise OutcropError("RAM has no room for one layer's experts. Raise --resident-budget-gib.")
        staged = [*on_disk, *in_ram][:stage_room]
        addresses = np.zeros(layer.count, np.int64)
        addresses[on_disk] = [-read.target for read in reads]
        addresses[staged] = self._stage_address(layer) + layer.nbytes * np.arange(len(staged))

        def send(sources: Iterable[tuple[int, int]]) -> None:
            """Each is an address in RAM, and the expert that lies there."""
            targets = ((int(addresses[expert]), source) for source, expert in sources)
            self._send([_Copy(target, source, layer.nbytes) for target, source in targets if target > 0])

        def start_batch(first: int) -> Iterator[Reads]:
            batch = reads[first : first + transit_frames]
            return self.disk.in_parallel(partial(self.disk.read, layer, ahead=True), batch)

        arriving = start_batch(0)
        with self.trace.span("PCIe", f"layer {layer.index}", experts=len(staged)):
            send((self.tiers.ram_address(layer, int(ram_frames[expert])), expert) for expert in staged[len(on_disk) :])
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

    def _send(self, copies: list[_Copy]) -> None:
        """Neighbours in both memories go as one copy."""
        merged: list[_Copy] = []
        for copy in copies:
            last = merged[-1] if merged else None
            if last and copy.source == last.source + last.size and copy.target == last.target + last.size:
                last.size += copy.size
            else:
                merged.append(copy)
        for copy in merged:
            self.tiers.device.send(copy.target, copy.source, copy.size)
