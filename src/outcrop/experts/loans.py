"""Cache slots that prompts have borrowed, and their return to service."""

import time

import numpy as np

from outcrop.experts.tiers import Tiers
from outcrop.kernels.device import Gpu
from outcrop.trace import Trace


class Loans:
    """Slots come back one per layer at a time, by copies that run beside a step and are published after it."""

    def __init__(self, tiers: Tiers, gpu: Gpu, trace: Trace) -> None:
        self._tiers, self._gpu, self._trace = tiers, gpu, trace
        self.slots = tiers.plan.cache_slots  # in service
        self.refill_bytes = 0
        self._chosen: list[tuple[int, int, int]] = []  # slot, expert, and its place in RAM
        self._end, self._started = 0, 0.0

    @property
    def outstanding(self) -> bool:
        return self.slots < self._tiers.plan.cache_slots

    def lend(self, kept: int) -> None:
        self.slots = min(self.slots, kept)

    def choose(self) -> None:
        """Before the step: for each layer, the hottest expert that RAM has and VRAM lacks."""
        tiers, places = self._tiers, self._tiers.places(self.slots)
        best = np.where((places.slot < 0) & (places.ram >= 0), places.heat, -1).argmax(1).tolist()
        self._end = min(self.slots + len(tiers.layers), tiers.plan.cache_slots)
        for slot in range(self.slots, self._end):
            at = (i := slot % len(tiers.layers)), best[i]
            if places.slot[at] < 0 <= places.ram[at] and tiers.cached(tiers.layers[i]):
                self._chosen.append((slot, best[i], int(places.ram[at])))

    def send(self) -> None:
        tiers, self._started = self._tiers, time.perf_counter()
        for slot, _, ram in self._chosen:
            layer = tiers.layers[slot % len(tiers.layers)]
            self._gpu.send(
                tiers.slot_address(layer, slot // len(tiers.layers)), tiers.ram_address(layer, ram), layer.nbytes
            )
            self.refill_bytes += layer.nbytes

    def publish(self) -> None:
        """After the step, which may have pulled one of them itself, or put another expert where it was being read."""
        if not self._end:
            return
        self._gpu.wait_for_sends()
        places = self._tiers.places(self.slots)
        for slot, expert, ram in self._chosen:
            rank, i = divmod(slot, len(self._tiers.layers))
            if places.slot[i, expert] < 0 and places.ram[i, expert] == ram:
                places.slot[i, expert] = rank
        self._tiers.set_slots(places.slot)
        self._trace.add("PCIe", "refill", self._started, experts=len(self._chosen))
        self.slots, self._end, self._chosen = self._end, 0, []
