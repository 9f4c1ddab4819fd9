"""Brings hot experts into VRAM between steps, if the GPU cannot pull them because their RAM is not pinned."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.pinning import Transfer
from outcrop.experts.tiers import NOWHERE, Places, Tiers
from outcrop.trace import Trace

ROWS_PER_ROUND = 4  # A round has a fixed cost, so it waits until steps have taken this many rows.
# These two were chosen by simulating the synthetic Flash-Next's routes, with a fifth of the experts in VRAM.
ROUND_BYTES = 192 << 20  # The GPU stands still during a round. With a third of this, the cache lags behind.
MIN_LEAD = 1.0  # An expert must be this much hotter than the one that it replaces. A use adds 1 to its heat.


class Promotion(NamedTuple):
    layer: int
    expert: int
    frame: int  # It is counted within the layer.
    victim: int  # The expert in that frame, or NOWHERE.


class Promoter:
    """Only the runner's thread may call it, between steps, and while no window or refill is under way."""

    def __init__(self, tiers: Tiers, trace: Trace) -> None:
        self._tiers = tiers
        self._trace = trace
        self._rows = 0  # Steps have taken this many since the last round.
        self._per_round = max(ROUND_BYTES // tiers.plan.needs.largest_expert, 1)

    def after_step(self, rows: int, frames_in_service: int) -> int:
        """Returns the bytes that it has sent to VRAM."""
        self._rows += rows
        if self._rows < ROWS_PER_ROUND:
            return 0
        self._rows = 0
        began = time.perf_counter()
        tiers = self._tiers
        places = tiers.places(frames_in_service)
        needs = tiers.plan.needs
        frames = [needs.frames_of_layer(frames_in_service, each.index) * tiers.cached(each) for each in tiers.layers]
        promotions = choose(places, np.array(frames), np.array(tiers.ram.pinned_frames), self._per_round)
        if not promotions:
            return 0
        self._move(promotions, places)
        self._trace.add("PCIe", "promotion", began, experts=len(promotions))
        return sum(tiers.layers[promotion.layer].nbytes for promotion in promotions)

    def _move(self, promotions: list[Promotion], places: Places) -> None:
        """As in the dispatch kernel, a victim without a copy in RAM takes the newcomer's frame there."""
        tiers = self._tiers
        sends = []
        swaps = []
        for index, expert, frame, victim in promotions:
            layer = tiers.layers[index]
            ram_frame = int(places.ram[index, expert])
            transfer = Transfer(layer, ram_frame, tiers.vram_address(layer, frame))
            places.vram[index, expert] = frame
            if victim != NOWHERE:
                places.vram[index, victim] = NOWHERE
            if victim != NOWHERE and places.ram[index, victim] == NOWHERE:
                places.ram[index, victim] = ram_frame
                places.ram[index, expert] = NOWHERE
                swaps.append(transfer)
            else:
                sends.append(transfer)
        tiers.ram.swap(swaps)
        tiers.ram.send(sends)
        tiers.device.wait_for_sends()
        tiers.set_places(places)


def choose(places: Places, frames: NDArray[np.int64], pinned_frames: NDArray[np.int64], most: int) -> list[Promotion]:
    """Pairs each layer's hottest unpinned experts with its coldest frames, and returns the pairs that gain the most.

    `frames` and `pinned_frames` are each layer's frames in service in VRAM, and its pinned ones in RAM.
    """
    width = int(frames.max())
    depth = min(most, width)
    layers, experts = np.nonzero(places.vram != NOWHERE)
    occupied = layers, places.vram[layers, experts]
    in_service = occupied[1] < frames[layers]
    owners = np.full((len(frames), width), NOWHERE)
    owners[layers[in_service], occupied[1][in_service]] = experts[in_service]

    # An empty frame counts as holding an expert that is never used.
    frame_heat = np.where(owners == NOWHERE, 0, np.take_along_axis(places.heat, owners, 1))
    frame_heat[np.arange(width) >= frames[:, None]] = np.inf
    waiting = (places.vram == NOWHERE) & (places.ram >= pinned_frames[:, None])
    heat = np.where(waiting, places.heat, 0)

    hottest = np.argsort(-heat, 1)[:, :depth]
    coldest = np.argsort(frame_heat, 1)[:, :depth]
    leads = np.take_along_axis(heat, hottest, 1) - np.take_along_axis(frame_heat, coldest, 1)
    worthy = np.argwhere(leads > MIN_LEAD)
    best_first = worthy[np.argsort(-leads[leads > MIN_LEAD])]
    promotions = []
    for layer, rank in best_first[:most].tolist():
        frame = int(coldest[layer, rank])
        promotions.append(Promotion(layer, int(hottest[layer, rank]), frame, int(owners[layer, frame])))
    return promotions
