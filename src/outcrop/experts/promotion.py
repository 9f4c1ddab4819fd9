"""Brings hot experts into VRAM beside steps, if the GPU cannot pull them because their RAM is not pinned."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.pinning import Transfer
from outcrop.experts.tiers import ARRIVING, NOWHERE, Places, Tiers
from outcrop.trace import Trace

# These two suit the synthetic Flash-Next's routes, with a fifth of the experts in VRAM.
MIN_STEP_BYTES = 32 << 20  # A step may always promote this much, or the cache would lag behind.
MIN_LEAD = 1.0  # An expert must be this much hotter than the one that it replaces. A use adds 1 to its heat.
STEP_SHARE = 0.85  # Beyond MIN_STEP_BYTES, the copies should take no more than this share of a step's time.


class Promotion(NamedTuple):
    layer: int
    expert: int
    frame: int  # It is counted within the layer.
    victim: int  # The expert in that frame, or NOWHERE.
    ram_frame: int  # The newcomer's.


class Promoter:
    """Only the runner's thread may call it, and not while a window is open.

    A step has `choose` before it, `send` while it runs, and `adjust_pace` after it. `choose` evicts the victims and
    marks the newcomers as arriving. The dispatch kernel leaves a marked expert's frames alone, in VRAM and in RAM.
    The next `choose` publishes them, so the tables cross PCIe only once for each step. Whatever runs in between takes
    them for misses, and may remove their marks.
    """

    def __init__(self, tiers: Tiers, trace: Trace) -> None:
        self._tiers = tiers
        self._trace = trace
        self._pinned_frames = np.array(tiers.ram.pinned_frames, np.int32)
        self._step_bytes = MIN_STEP_BYTES
        self._marked: list[Promotion] = []
        self._sent = False  # Whether the marked experts are in their frames.
        self._send_began = 0.0
        self._speed = 0.0  # bytes per second

    def choose(self, frames_in_service: int) -> int:
        """Returns the bytes that it has chosen to send to VRAM."""
        tiers = self._tiers
        places = tiers.places_with_arrivals(frames_in_service)
        self._publish(places.vram)
        frames = tiers.frames_by_layer(frames_in_service)
        swaps = []
        nbytes = 0
        for promotion in best_promotions(places, frames, self._pinned_frames):
            layer, expert, frame, victim, _ = promotion
            must_swap = victim != NOWHERE and places.ram[layer, victim] == NOWHERE
            if nbytes >= (MIN_STEP_BYTES if must_swap else self._step_bytes):
                break
            nbytes += tiers.layers[layer].nbytes
            if must_swap:
                swaps.append(promotion)
                continue
            if victim != NOWHERE:
                places.vram[layer, victim] = NOWHERE
            places.vram[layer, expert] = ARRIVING - frame
            self._marked.append(promotion)
        if swaps:
            self._swap(swaps, places)
        else:
            tiers.set_vram_frames(places.vram)
        return nbytes

    def _publish(self, frame_of: NDArray[np.int32]) -> None:
        """If a step failed before they were sent, their frames stay empty."""
        for layer, expert, frame, _, _ in self._marked:
            if frame_of[layer, expert] == ARRIVING - frame:
                frame_of[layer, expert] = frame if self._sent else NOWHERE
        self._marked = []
        self._sent = False

    def _swap(self, promotions: list[Promotion], places: Places) -> None:
        """A victim without a copy in RAM takes the newcomer's frame there. A step could use neither meanwhile."""
        with self._trace.span("PCIe", "swap", experts=len(promotions)):
            self._tiers.ram.swap(map(self._as_transfer, promotions))
        for layer, expert, frame, victim, ram_frame in promotions:
            places.vram[layer, expert] = frame
            places.vram[layer, victim] = NOWHERE
            places.ram[layer, victim] = ram_frame
            places.ram[layer, expert] = NOWHERE
        self._tiers.set_places(places)

    def _as_transfer(self, promotion: Promotion) -> Transfer:
        layer = self._tiers.layers[promotion.layer]
        return Transfer(layer, promotion.ram_frame, self._tiers.vram_address(layer, promotion.frame))

    def send(self) -> None:
        """The runner's thread does the copying, since it would only wait for the step."""
        if not self._marked:
            return
        ram = self._tiers.ram
        self._send_began = time.perf_counter()
        ram.send(ram.pack(map(self._as_transfer, self._marked)), beside_step=True)
        self._tiers.device.wait_for_sends()
        self._sent = True
        self._trace.add("PCIe", "promotion", self._send_began, experts=len(self._marked))
        sent_bytes = sum(self._tiers.layers[promotion.layer].nbytes for promotion in self._marked)
        self._speed = sent_bytes / (time.perf_counter() - self._send_began)

    def adjust_pace(self) -> None:
        """Lets the next step have as many bytes as this one had time for."""
        if not self._marked:
            return
        step_seconds = time.perf_counter() - self._send_began
        self._step_bytes = max(int(STEP_SHARE * step_seconds * self._speed), MIN_STEP_BYTES)


def best_promotions(places: Places, frames: NDArray[np.int32], pinned_frames: NDArray[np.int32]) -> list[Promotion]:
    """Pairs each layer's hottest unpinned expert with its coldest frame. Returns the pairs that gain, the best first.

    `frames` and `pinned_frames` are each layer's frames in service in VRAM, and its pinned ones in RAM. The GPU stands
    still meanwhile, so this makes few passes over the tables.
    """
    layers = np.arange(len(frames))
    waiting = (places.vram == NOWHERE) & (places.ram >= pinned_frames[:, None])
    waiting_heat = places.heat * waiting
    hottest = waiting_heat.argmax(1)

    held = places.vram >= 0
    held_heat = places.heat + ~held * np.finfo(np.float32).max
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
    row_starts = np.arange(0, taken.size, experts + 1)[:, None]
    taken.ravel()[row_starts + frame_of] = True
    first_empty: NDArray[np.intp] = taken.argmin(1)
    return first_empty
