"""Brings a whole layer's missing experts for a window: from the disk to RAM, and from RAM to a stage in VRAM."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.disk import Disk
from outcrop.experts.tiers import Places, Tiers
from outcrop.kernels.device import Gpu
from outcrop.memory.layout import Experts
from outcrop.memory.plan.plan import Window
from outcrop.trace import Trace


@dataclass(frozen=True)
class Delivery:
    given: NDArray[np.int64]  # see `Tiers` in args.h
    pcie_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Feed:
    tiers: Tiers
    disk: Disk
    window: Window
    places: Places  # no expert moves while a window is open
    trace: Trace

    def __call__(self, layer: Experts) -> Delivery:
        """If the stage is too small, it takes those from the disk and then the lowest numbers; the rest stay in RAM."""
        tiers, window, size = self.tiers, self.window, layer.nbytes
        plan, transit, ram_of = tiers.plan, tiers.plan.transit, self.places.ram[layer.index]
        missing = np.flatnonzero(self.places.slot[layer.index] < 0)
        absent, present = missing[ram_of[missing] < 0].tolist(), missing[ram_of[missing] >= 0].tolist()
        area = (transit.slots - transit.paused) // (transit.areas or 1)
        if len(absent) > area:
            raise AssertionError(f"{len(absent)} experts are on the disk, and the plan has room for {area}")
        start = tiers.transit + (transit.paused + layer.index % (transit.areas or 1) * area) * plan.needs.largest
        reads, given = [(start + i * size, e) for i, e in enumerate(absent)], np.zeros(layer.count, np.int64)
        given[absent] = [-address for address, _ in reads]
        stage = tiers.arena + plan.arena - window.base - (1 + layer.index % window.stages) * window.stage_bytes
        staged = [*absent, *present][: window.stage_bytes // size * tiers.cached(layer)]
        given[staged] = stage + size * np.arange(len(staged))
        arriving = self.disk.in_parallel(partial(self.disk.read, layer, ahead=True), reads)
        with self.trace.span("PCIe", f"layer {layer.index}", experts=len(staged)):
            self._send([(tiers.ram_address(layer, int(ram_of[e])), e) for e in staged[len(absent) :]], given, size)
            if reads:
                with self.trace.span("disk", f"layer {layer.index}", experts=len(reads)):
                    for done in arriving:
                        self._send([(address, e) for address, e in done if given[e] > 0], given, size)
            if isinstance(tiers.device, Gpu):
                tiers.device.wait_for_sends()
        return Delivery(given, len(staged) * size, len(reads) * size)

    def _send(self, sources: list[tuple[int, int]], given: NDArray[np.int64], size: int) -> None:
        """Neighbours in both memories go as one copy."""
        runs: list[list[int]] = []
        for source, expert in sources:
            if runs and source == runs[-1][1] + runs[-1][2] and given[expert] == runs[-1][0] + runs[-1][2]:
                runs[-1][2] += size
            else:
                runs.append([int(given[expert]), source, size])
        if isinstance(gpu := self.tiers.device, Gpu):
            for run in runs:
                gpu.send(*run)
