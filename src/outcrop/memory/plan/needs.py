"""The planner's inputs: what a model needs, and what a machine has."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from outcrop.config import Config

MIB, GIB = 1 << 20, 1 << 30


@dataclass(frozen=True)
class Needs:
    """Sizes are bytes. Slots are dealt to the layers in turn, so that the last ones of all layers are adjacent."""

    weights: int
    kv: int
    state: int
    context: int
    sequences: int
    expert_sizes: tuple[int, ...]  # one per layer that has experts
    experts: int  # per layer
    top_k: int
    residual: int  # per token
    launches: int  # per step
    buffers: Callable[[int], int]  # on the device, for a step of that many rows
    host_buffers: Callable[[int], int]
    under: Callable[[Config], "Needs"]  # other options, for advice. The buffers stay as large as they are
    far_kv: int = 0  # in RAM, whatever the device
    head: int = 0  # of the weights, a draft head's. If there is one, the last experts are its own

    @cached_property
    def _ends(self) -> tuple[int, ...]:
        return tuple(accumulate(self.expert_sizes, initial=0))

    @cached_property
    def layers(self) -> int:
        return len(self.expert_sizes)

    @property
    def all_slots(self) -> int:
        return self.experts * self.layers

    @cached_property
    def largest(self) -> int:
        """Of the experts that a prompt uses."""
        return max(self.expert_sizes[: self.layers - bool(self.head)], default=0)

    def share(self, slots: int, layer: int) -> int:
        """How many of the first `slots` are that layer's."""
        return (slots + self.layers - 1 - layer) // self.layers

    def slot_bytes(self, slots: int) -> int:
        """The size of the first `slots`, and so the offset of the next."""
        ranks, rest = divmod(slots, self.layers or 1)
        return ranks * self._ends[-1] + self._ends[rest]

    def between(self, first: int, end: int) -> int:
        return max(self.slot_bytes(end) - self.slot_bytes(first), 0)

    def slots_within(self, nbytes: int) -> int:
        ranks, rest = divmod(max(nbytes, 0), self._ends[-1] or 1)
        return min(ranks * self.layers + bisect_right(self._ends, rest) - 1, self.all_slots)


@dataclass(frozen=True)
class Hardware:
    ram: int  # that this process can still take
    threads: int
    vram: int | None = None  # free, with what the driver holds for this process; None for the CPU alone
    driver: int = 0  # what it holds
    imagined: bool = False  # there is no such card here
    process: int = 0  # RAM that this process holds already
