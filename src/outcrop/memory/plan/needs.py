"""The planner's inputs: what a model needs, and what a machine has. Sizes are in bytes."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from outcrop.config import Config
from outcrop.kernels.capabilities import Capabilities

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Needs:
    """What a model needs under one set of options.

    An expert slot is the room for one expert. Slots are numbered by dealing them to the layers in turn, so the last
    slots of all layers are adjacent, and a prompt can borrow them as one range.
    """

    weights: int
    """The dense weights, with those of the MTP head."""
    kv: int
    """The KV cache on the device."""
    state: int
    """All the buffers of recurrent state."""
    context: int
    """The tokens in the KV pool."""
    sequences: int
    expert_sizes: tuple[int, ...]
    """The size of one expert in each layer that has experts. If there is an MTP head, the last layer is its own."""
    experts: int
    """The number in each of those layers."""
    top_k: int
    residual: int
    """The size of one token's residual."""
    launches: int
    """The number of kernel launches in a step."""
    buffers: Callable[[int], int]
    """Gives the buffers on the device for a step of that many rows."""
    host_buffers: Callable[[int], int]
    """Gives the buffers in RAM for a step of that many rows."""
    under: Callable[[Config], "Needs"]
    """Gives the needs under other options, for advice. The buffers stay as large as they are."""
    far_kv: int = 0
    """The KV cache that lies in RAM, whatever the device."""
    head: int = 0
    """The MTP head's part of `weights`."""

    @cached_property
    def _layer_offsets(self) -> tuple[int, ...]:
        """Where each layer's slot starts within a round of the deal. The last entry is the size of a whole round."""
        return tuple(accumulate(self.expert_sizes, initial=0))

    @cached_property
    def layers(self) -> int:
        """The number of layers that have experts."""
        return len(self.expert_sizes)

    @property
    def all_slots(self) -> int:
        return self.experts * self.layers

    @cached_property
    def largest(self) -> int:
        """The largest expert that a prompt uses, which leaves out the MTP head's."""
        return max(self.expert_sizes[:-1] if self.head else self.expert_sizes, default=0)

    def share(self, slots: int, layer: int) -> int:
        """How many of the first `slots` are that layer's."""
        return (slots + self.layers - 1 - layer) // self.layers

    def slot_bytes(self, slots: int) -> int:
        """The size of the first `slots`, and so the offset of the next."""
        if not self.layers:
            return 0
        rounds, rest = divmod(slots, self.layers)
        return rounds * self._layer_offsets[-1] + self._layer_offsets[rest]

    def between(self, first: int, end: int) -> int:
        """The size of the slots from `first` up to `end`, or 0 if there are none."""
        return max(self.slot_bytes(end) - self.slot_bytes(first), 0)

    def slots_within(self, nbytes: int) -> int:
        """How many of the first slots fit in that many bytes."""
        if not self.layers:
            return 0
        rounds, rest = divmod(max(nbytes, 0), self._layer_offsets[-1])
        return min(rounds * self.layers + bisect_right(self._layer_offsets, rest) - 1, self.all_slots)


@dataclass(frozen=True)
class Hardware:
    device: Capabilities
    ram: int
    """What this process can still take."""
    threads: int
    """Those of the CPU's pool."""
    vram: int = 0
    """What is free, and what the driver already holds for this process."""
    driver: int = 0
    """The VRAM that the driver holds for this process."""
    imagined: bool = False
    """The plan is for a GPU that this machine does not have."""
    process: int = 0
    """The RAM that this process already holds."""
