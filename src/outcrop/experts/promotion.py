"""Brings hot experts into VRAM beside steps, if the GPU cannot pull them because their RAM is not pinned."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.pinning import Transfer
from outcrop.experts.tiers import ARRIVING, NOWHERE, Places, Tiers
from outcrop.trace import Trace

# MAX_ROUND_STEPS and BACKLOG_SHARE were tuned on the synthetic Flash-Next, with a fifth of its experts in VRAM.
# The GPU stands still while a round is chosen. So a round lasts this many steps times the share that is pinned.
MAX_ROUND_STEPS = 8
BACKLOG_SHARE = 0.9  # If a round finds an expert in this share of the layers, the next follows as soon as it is sent.
# If nothing is pinned, a step sends this much even if that delays it, or the cache would lag behind.
MIN_STEP_BYTES = 32 << 20
MIN_LEAD = 1.0  # An expert must be this much hotter than the one that it replaces. A use adds 1 to its heat.


class Promotion(NamedTuple):
    layer: int
    expert: int
    frame: int  # It is counted within the layer.
    victim: int  # The expert in that frame, or NOWHERE.
    ram_frame: int  # The newcomer's.


class Promoter:
    """Only the runner's thread may call it. While a window is open, it may only `interrupt`.

    A step has `prepare` before it, and `send` while it runs. A round takes a few steps. It begins by evicting the
    victims and marking the newcomers as arriving. The dispatch kernel leaves a marked expert's frames alone, in VRAM
    and in RAM. The next round publishes them, so the tables cross PCIe only once for each round. Until then they count
    as misses. A loan or a window may remove their marks, and so must `interrupt` the round.
    """

    def __init__(self, tiers: Tiers, trace: Trace) -> None:
        self._tiers = tiers
        self._trace = trace
        self._pinned_frames = np.array(tiers.ram.pinned_frames, np.int32)
        pinned_share = sum(tiers.ram.pinned_frames) / sum(tiers.ram.frames)
        self._min_step_bytes = MIN_STEP_BYTES * (1 - pinned_share)
        self._round_steps = round(MAX_ROUND_STEPS * pinned_share)
        self._marked: list[Promotion] = []
        self._sent = 0  # So many of the marked experts are in their frames.
        self._steps_left = 0  # The round lasts at least so much longer.
        self._interrupted = False
        self._swapped_bytes = 0

    def interrupt(self) -> None:
        self._interrupted = True

    def prepare(self, frames_in_service: int) -> None:
        self._steps_left -= 1
        if self._interrupted or (self._steps_left <= 0 and self._sent == len(self._marked)):
            self._interrupted = False
            self._begin_round(frames_in_service)

    def _begin_round(self, frames_in_service: int) -> None:
        tiers = self._tiers
        places = tiers.places_with_arrivals(frames_in_service)
        self._publish(places.vram)
        promotions = best_promotions(places, tiers.frames_by_layer(frames_in_service), self._pinned_frames)
        swaps = []
        for promotion in promotions:
            layer, expert, frame, victim, _ = promotion
            if victim != NOWHERE and places.ram[layer, victim] == NOWHERE:
                swaps.append(promotion)
                continue
            if victim != NOWHERE:
                places.vram[layer, victim] = NOWHERE
            places.vram[layer, expert] = ARRIVING - frame
            self._marked.append(promotion)
        most_swaps = max(MIN_STEP_BYTES // tiers.plan.needs.largest_expert, 1)
        has_backlog = len(promotions) >= BACKLOG_SHARE * len(tiers.layers) or len(swaps) > most_swaps
        self._steps_left = 0 if has_backlog else self._round_steps
        if swaps:
            self._swap(swaps[:most_swaps], places)
        else:
            tiers.set_vram_frames(places.vram)

    def _publish(self, frame_of: NDArray[np.int32]) -> None:
        """The frames of those that were not sent stay empty."""
        for number, (layer, expert, frame, _, _) in enumerate(self._marked):
            if frame_of[layer, expert] == ARRIVING - frame:
                frame_of[layer, expert] = frame if number < self._sent else NOWHERE
        self._marked = []
        self._sent = 0

    def _swap(self, promotions: list[Promotion], places: Places) -> None:
        """A victim without a copy in RAM takes the newcomer's frame there. A step could use neither meanwhile."""
        with self._trace.span("PCIe", "swap", experts=len(promotions)):
            self._tiers.ram.swap(map(self._as_transfer, promotions))
        for layer, expert, frame, victim, ram_frame in promotions:
            places.vram[layer, expert] = frame
            places.vram[layer, victim] = NOWHERE
            places.ram[layer, victim] = ram_frame
            places.ram[layer, expert] = NOWHERE
            self._swapped_bytes += self._tiers.layers[layer].nbytes
        self._tiers.set_places(places)

    def _as_transfer(self, promotion: Promotion) -> Transfer:
        layer = self._tiers.layers[promotion.layer]
        return Transfer(layer, promotion.ram_frame, self._tiers.vram_address(layer, promotion.frame))

    def send(self) -> int:
        """Copies marked experts until the step ends. Returns the bytes that have moved since the last call.

        The runner's thread does the copying, since it would only wait for the step.
        """
        tiers = self._tiers
        began = time.perf_counter()
        first = self._sent
        nbytes = 0
        while self._sent < len(self._marked) and (nbytes < self._min_step_bytes or tiers.device.is_running()):
            transfer = self._as_transfer(self._marked[self._sent])
            tiers.ram.send(tiers.ram.pack([transfer]), beside_step=True)
            self._sent += 1
            nbytes += transfer.layer.nbytes
        if nbytes:
            tiers.device.wait_for_sends()  # The next step may borrow these frames.
            self._trace.add("PCIe", "promotion", began, experts=self._sent - first)
        nbytes += self._swapped_bytes
        self._swapped_bytes = 0
        return nbytes


def best_promotions(places: Places, frames: NDArray[np.int32], pinned_frames: NDArray[np.int32]) -> list[Promotion]:
    """Pairs each layer's hottest unpinned expert with its coldest frame. Returns the pairs that gain, the best first.

    `frames` and `pinned_frames` are each layer's frames in service in VRAM, and its pinned ones in RAM. The GPU stands
    still meanwhile, so this makes few passes over the tables.
    """
    layers = np.arange(len(frames))
    waiting = (places.vram == NOWHERE) & (places.ram >= pinned_frames[:, None])
    waiting_heat = places.heat * waiting  # Multiplying by a mask is faster than np.where, if the mask is irregular.
    hottest = waiting_heat.argmax(1)

    held = places.vram >= 0
    held_heat = places.heat + ~held * np.finfo(np.float32).max  # An expert that is not held is never the coldest.
    victims = held_heat.argmin(1)
    targets = places.vram[layers, victims]
    heat_to_beat = held_heat[layers, victims] + MIN_LEAD
    with_room = np.flatnonzero(held.sum(1, np.int32) < frames)
    if len(with_room):
        victims[with_room] = NOWHERE
        targets[with_room] = _first_empty_frames(places.vram[with_room])
        heat_to_beat[with_room] = 0  # Any expert that has been used is better than none.

    gains = waiting_heat[layers, hottest] - heat_to_beat
    best_first = np.argsort(-gains)[: np.count_nonzero(gains > 0)]
    fields = np.stack([layers, hottest, targets, victims, places.ram[layers, hottest]], 1)
    return list(map(Promotion._make, fields[best_first].tolist()))


def _first_empty_frames(frame_of: NDArray[np.int32]) -> NDArray[np.intp]:
    layers, experts = frame_of.shape
    taken = np.zeros((layers, experts + 1), bool)  # The entries that are NOWHERE land in the last column.
    np.put_along_axis(taken, frame_of, True, axis=1)
    first_empty: NDArray[np.intp] = taken.argmin(1)
    return first_empty
