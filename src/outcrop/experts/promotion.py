"""Brings hot experts into VRAM between steps, where the GPU cannot pull them all because too little RAM is pinned."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.pinning import Transfer
from outcrop.experts.tiers import NOWHERE, Places, Tiers
from outcrop.trace import Trace

# These were chosen by replaying the synthetic Flash-Next's routes, with a quarter of its experts in VRAM.
ROUND_TOKENS = 64  # A round is due after this many tokens, in which heat halves.
MIN_LEAD = 2.0  # An expert must be this much hotter than the one that it replaces. A use adds 1 to its heat.
MAX_ROUND_BYTES = 512 << 20  # The GPU stands still during a round. What exceeds this waits for the next step.


class Promotion(NamedTuple):
    layer: int
    expert: int
    frame: int  # It is counted within the layer.
    victim: int  # The expert in that frame, or NOWHERE.
    ram_frame: int  # The newcomer's.


class Promoter:
    """Only the runner's thread may call it, and no window may be open during a round.

    While decoding, pulls and exchanges of pinned frames keep up with the conversation. Rounds catch up with a prompt,
    and serve the layers that have few pinned frames or none.
    """

    def __init__(self, tiers: Tiers, trace: Trace) -> None:
        self._tiers = tiers
        self._trace = trace
        self._tokens = 0  # since the last round that left nothing to do

    def count(self, tokens: int) -> None:
        self._tokens += tokens

    def promote_if_due(self, frames_in_service: int) -> int:
        """Returns the bytes that it has brought into VRAM."""
        if self._tokens < ROUND_TOKENS:
            return 0
        tiers = self._tiers
        places = tiers.places(frames_in_service)
        limit = max(MAX_ROUND_BYTES // tiers.plan.needs.largest_expert, 1)
        promotions = best_promotions(places, tiers.frames_by_layer(frames_in_service), limit)
        if len(promotions) < limit:
            self._tokens = 0
        if promotions:
            with self._trace.span("PCIe", "promotion", experts=len(promotions)):
                self._promote(promotions, places)
        return sum(tiers.layers[promotion.layer].nbytes for promotion in promotions)

    def _promote(self, promotions: list[Promotion], places: Places) -> None:
        """A victim without a copy in RAM takes the newcomer's frame there."""
        tiers = self._tiers
        sends: list[Transfer] = []
        swaps: list[Transfer] = []
        for layer, expert, frame, victim, ram_frame in promotions:
            transfer = Transfer(tiers.layers[layer], ram_frame, tiers.vram_address(tiers.layers[layer], frame))
            places.vram[layer, expert] = frame
            if victim != NOWHERE:
                places.vram[layer, victim] = NOWHERE
            if victim != NOWHERE and places.ram[layer, victim] == NOWHERE:
                places.ram[layer, victim] = ram_frame
                places.ram[layer, expert] = NOWHERE
                swaps.append(transfer)
            else:
                sends.append(transfer)
        tiers.ram.swap(swaps)
        tiers.ram.send(tiers.ram.pack(sends))
        tiers.device.wait_for_sends()
        tiers.set_places(places)


def best_promotions(places: Places, frames: NDArray[np.int32], limit: int) -> list[Promotion]:
    """Pairs each layer's hottest experts in RAM with its coldest frames. Returns the pairs that gain, the best first.

    `frames` are each layer's frames in service.
    """
    width = min(int(frames.max()), places.vram.shape[1])
    owners = np.full((len(frames), width), NOWHERE)
    heat_to_beat = np.where(np.arange(width) < frames[:, None], 0, np.inf)  # Any use is enough for an empty frame.
    layers, held = np.nonzero(places.vram != NOWHERE)
    held_frames = places.vram[layers, held]
    owners[layers, held_frames] = held
    heat_to_beat[layers, held_frames] = places.heat[layers, held] + MIN_LEAD

    waiting_heat = places.heat * ((places.vram == NOWHERE) & (places.ram != NOWHERE))
    hottest = np.argsort(-waiting_heat)[:, :width]
    coldest = np.argsort(heat_to_beat)
    gains = np.take_along_axis(waiting_heat, hottest, 1) - np.take_along_axis(heat_to_beat, coldest, 1)

    gaining = np.argwhere(gains > 0)
    layers, ranks = gaining[np.argsort(-gains[gains > 0])[:limit]].T
    experts = hottest[layers, ranks]
    targets = coldest[layers, ranks]
    fields = np.stack([layers, experts, targets, owners[layers, targets], places.ram[layers, experts]], 1)
    return list(map(Promotion._make, fields.tolist()))
