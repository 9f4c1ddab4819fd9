"""Deals a model's layers to several GPUs, so that a token passes through all of them as fast as it can."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from operator import add, sub
from typing import NamedTuple

# A GPU's memory is about this fast for each of its multiprocessors, in bytes a second, from a Tesla P4 to an RTX 5090.
PROCESSOR_SPEED = 10e9
MISS_SPEED = 40e9  # PCIe and the CPU together take missing experts at this speed.
# With a share s of the experts in VRAM, (1 - s) to this power of the uses miss. That lies between the hit rates of
# Granite and of the synthetic Flash-Next in docs/performance.md.
MISS_EXPONENT = 4
OVERFLOW_SPEED = 1e9  # What must be in VRAM and has no room there counts as being read at this speed.
HAND_OVER_SECONDS = 2e-4  # Each further GPU costs a step about this much.
IMBALANCE_PENALTY = 0.01  # Among splits that decode equally fast, even ones keep more GPUs busy with a prompt.


class LayerSize(NamedTuple):
    """The bytes of one layer, or of several together. The last layer's include the output matrix and the MTP head."""

    weights: int  # These are the dense ones, all of which each token reads.
    caches: int  # This is the KV cache with the recurrent state.
    experts: int
    experts_per_token: int


class Room(NamedTuple):
    """What one GPU offers to layers."""

    vram: int
    processors: int


def token_seconds(size: LayerSize, room: Room) -> float:
    """Estimates the time that a token spends in such layers on that GPU. Only the order of estimates matters."""
    for_experts = room.vram - size.weights - size.caches
    cached_share = min(max(for_experts, 0) / size.experts, 1) if size.experts else 1
    missed = size.experts_per_token * (1 - cached_share) ** MISS_EXPONENT
    from_vram = size.weights + size.experts_per_token - missed
    seconds = from_vram / (PROCESSOR_SPEED * room.processors) + missed / MISS_SPEED
    return seconds + max(-for_experts, 0) / OVERFLOW_SPEED


def split_layers(layers: Sequence[LayerSize], rooms: Sequence[Room], may_leave_out: bool) -> list[range]:
    """Returns each GPU's layers, in the order of the GPUs. One that is left out has an empty range."""
    sums = list(accumulate(layers, lambda a, b: LayerSize._make(map(add, a, b)), initial=LayerSize(0, 0, 0, 0)))
    fewest = 0 if may_leave_out else 1

    def price(own: range, room: Room) -> float:
        if not own:
            return 0
        seconds = token_seconds(LayerSize._make(map(sub, sums[own.stop], sums[own.start])), room)
        return seconds * (1 + IMBALANCE_PENALTY * len(own) / len(layers)) + HAND_OVER_SECONDS

    @cache
    def best(gpu: int, first: int) -> tuple[float, list[range]]:
        """The lowest price of the layers from `first` on, on the GPUs from that one on, and the split that has it."""
        if gpu == len(rooms):
            return (0 if first == len(layers) else math.inf), []
        choices: list[tuple[float, list[range]]] = [(math.inf, [])]
        for end in range(len(layers), first + fewest - 1, -1):  # Of two GPUs that are as good, the first is taken.
            own = range(first, end)
            later_price, later = best(gpu + 1, end)
            choices.append((price(own, rooms[gpu]) + later_price, [own, *later]))
        return min(choices, key=lambda choice: choice[0])

    return best(0, 0)[1]
