"""Brings a whole layer's missing experts for a window: from the disk to RAM, and from RAM to a stage in VRAM."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.experts.disk import Disk, Read, Reads
from outcrop.experts.pinning import Shipment, merged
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
class Order:
    """All that a delivery takes. It is worked out beforehand, so that PCIe does not stand idle for that."""

    layer: Experts
    addresses: NDArray[np.int64]  # They become those of the `Delivery`.
    staged: int  # experts
    from_ram: Shipment
    reads: Reads


@dataclass(frozen=True)
class Prefetcher:
    """It lasts for one window, in which no expert moves before its layer's end.

    Any thread may make an order. One thread carries them out by calling it, layer by layer.
    """

    tiers: Tiers
    disk: Disk
    window: WindowPlan
    places: Places
    trace: Trace

    def order(self, layer: Experts) -> Order:
        """A stage that is too small takes those from the disk first. The experts that it cannot take stay in RAM."""
        ram_frames = self.places.ram[layer.index]
        missing = self.places.vram[layer.index] == NOWHERE
        on_disk = np.flatnonzero(missing & (ram_frames == NOWHERE))
        # A stage that is too small had better leave the pinned ones, which the GPU can still pull.
        pinned_frames = self.tiers.ram.pinned_frames[layer.index]
        unpinned = np.flatnonzero(missing & (ram_frames >= pinned_frames))
        pinned = np.flatnonzero(missing & (ram_frames != NOWHERE) & (ram_frames < pinned_frames))

        transit, transit_frames = self._transit_area(layer)
        read_targets = transit + np.arange(len(on_disk)) % transit_frames * layer.nbytes
        stage_room = self.window.stage_bytes // layer.nbytes if self.tiers.cached(layer) else 0
        if len(on_disk) > max(transit_frames, stage_room):
            raise OutcropError("RAM has no room for one layer's experts. Raise --resident-budget-gib.")
        staged = np.concatenate([on_disk, unpinned, pinned])[:stage_room]
        addresses = np.zeros(layer.count, np.int64)
        addresses[on_disk] = -read_targets
        addresses[staged] = self._stage_address(layer) + layer.nbytes * np.arange(len(staged))

        in_ram = staged[len(on_disk) :]
        from_ram = self.tiers.ram.pack_layer(layer, ram_frames[in_ram], addresses[in_ram])
        reads = list(map(Read, read_targets.tolist(), on_disk.tolist()))
        return Order(layer, addresses, len(staged), from_ram, reads)

    def __call__(self, order: Order) -> Delivery:
        layer = order.layer
        reads = order.reads
        _, transit_frames = self._transit_area(layer)

        def start_batch(first: int) -> Iterator[Reads]:
            batch = reads[first : first + transit_frames]
            return self.disk.in_parallel(partial(self.disk.read, layer, ahead=True), batch)

        arriving = start_batch(0)
        with self.trace.span("PCIe", f"layer {layer.index}", experts=order.staged):
            self.tiers.ram.send(order.from_ram)
            for first in range(0, len(reads), transit_frames):
                with self.trace.span("disk", f"layer {layer.index}", experts=min(transit_frames, len(reads) - first)):
                    if first:
                        self.tiers.device.wait_for_sends()  # This batch overwrites the last one.
                        arriving = start_batch(first)
                    for arrived in arriving:
                        self._send_from_transit(order, arrived)
            self.tiers.device.wait_for_sends()
        return Delivery(order.addresses, order.staged * layer.nbytes, len(reads) * layer.nbytes)

    def _send_from_transit(self, order: Order, arrived: Reads) -> None:
        targets = order.addresses[[read.expert for read in arrived]]
        sources = np.array([read.target for read in arrived], np.int64)
        staged = targets > 0
        for copy in merged(targets[staged], sources[staged], order.layer.nbytes):
            self.tiers.device.send(*copy)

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
