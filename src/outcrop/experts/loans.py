"""The cache frames that prompts have borrowed, and their return to service."""

import time
from typing import NamedTuple

import numpy as np

from outcrop.experts.pinning import Transfer
from outcrop.experts.tiers import NOWHERE, Places, Tiers
from outcrop.trace import Trace

# A step's pulls cross PCIe anyway, and fill empty frames at no cost. So beside a step, each layer also gets back this
# many frames without a refill. That is a little more than a layer pulls in a step.
EMPTY_FRAMES_PER_STEP = 3


class Refill(NamedTuple):
    layer: int
    expert: int
    frame: int  # It is counted within the layer.
    ram_frame: int


class Loans:
    """Owns the number of frames in service. Only the runner's thread may change it, but any may read it.

    The frames in service are always the first ones. Lent frames come back a few for each layer at a time, in three
    parts: `choose` before a step, `send` while it runs, and `publish` after it. Once all are back, the same three fill
    the extra frames that are empty, but only while no step runs, since those are in service.
    """

    def __init__(self, tiers: Tiers, trace: Trace, pulls_misses: bool) -> None:
        self.frames = tiers.plan.cache_frames
        self.refill_bytes = 0  # It counts all refills since loading.
        self.extra_may_be_empty = False
        self._tiers = tiers
        self._trace = trace
        self._pulls_misses = pulls_misses
        self._has_promotion = tiers.needs_promotion()
        self._refills: list[Refill] = []
        self._returning = range(0)
        self._send_time = 0.0

    @property
    def outstanding(self) -> bool:
        return self.frames < self._tiers.plan.cache_frames

    def lend(self, kept: int) -> None:
        self.frames = min(self.frames, kept)

    def choose(self, beside_step: bool) -> None:
        """Beside a step there are no refills unless all is pinned, since the ring needs the pool's threads."""
        tiers = self._tiers
        empty = EMPTY_FRAMES_PER_STEP if beside_step and self._pulls_misses else 0
        end = min(self.frames + (1 + empty) * len(tiers.layers), tiers.plan.cache_frames)
        self._returning = range(self.frames, end)
        self._refills = [] if beside_step and self._has_promotion else self._choose_refills()

    def _choose_refills(self) -> list[Refill]:
        """Picks for each layer the hottest expert that RAM has and VRAM lacks. A frame without one stays empty."""
        tiers = self._tiers
        places = tiers.places(self.frames)
        eligible = (places.vram == NOWHERE) & (places.ram != NOWHERE)
        hottest = np.where(eligible, places.heat, -1).argmax(1).tolist()
        refills = []
        for layer, frame in self._returning_frames() or self._empty_extra_frames(places):
            expert = hottest[layer]
            if eligible[layer, expert] and tiers.cached(tiers.layers[layer]):
                refills.append(Refill(layer, expert, frame, int(places.ram[layer, expert])))
        if not refills and not self._returning:
            self.extra_may_be_empty = False
        return refills

    def _returning_frames(self) -> list[tuple[int, int]]:
        """The layer and the number of each layer's first frame among those that are returning."""
        layers = len(self._tiers.layers)
        extra = len(self._tiers.vacancies)
        return [(dealt % layers, extra + dealt // layers) for dealt in self._returning[:layers]]

    def _empty_extra_frames(self, places: Places) -> list[tuple[int, int]]:
        """The same for each layer's first extra frame that has no expert."""
        extra = len(self._tiers.vacancies)
        frames = places.vram
        taken = np.zeros((len(frames), extra + 2), bool)  # The last column is for all other frames, and NOWHERE.
        np.put_along_axis(taken, np.where(frames < extra, frames, NOWHERE), True, axis=1)
        return [(layer, frame) for layer, frame in enumerate(taken.argmin(1).tolist()) if frame < extra]

    def send(self) -> None:
        tiers = self._tiers
        self._send_time = time.perf_counter()
        transfers = []
        for refill in self._refills:
            layer = tiers.layers[refill.layer]
            transfers.append(Transfer(layer, refill.ram_frame, tiers.vram_address(layer, refill.frame)))
            self.refill_bytes += layer.nbytes
        tiers.ram.send(tiers.ram.pack(transfers))

    def publish(self) -> None:
        """A refill is dropped if the step pulled that expert itself, or put another where it was being read from."""
        if not self._returning and not self._refills:
            return
        self._tiers.device.wait_for_sends()
        places = self._tiers.places(self.frames)
        for layer, expert, frame, ram_frame in self._refills:
            if places.vram[layer, expert] == NOWHERE and places.ram[layer, expert] == ram_frame:
                places.vram[layer, expert] = frame
        self._tiers.set_vram_frames(places.vram)
        self._trace.add("PCIe", "refill", self._send_time, experts=len(self._refills))
        self.frames = self._returning.stop
        self._returning = range(0)
        self._refills = []
