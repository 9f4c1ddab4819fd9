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
ENDLESS_RAM = 1 << 50
MAX_PREDICTED_ROWS = 8  # A step of more rows has far more misses than PCIe can carry early.


@dataclass(frozen=True)
class Needs:
    """What a model, or one segment of it, needs under one set of options.

    A *frame* is the room for one expert. Frames are numbered by dealing them to the layers in turn, so the last
    frames of all layers are adjacent, and a prompt can borrow them as one range.
    """

    weights: int
    """The dense weights, with those of the MTP head."""
    kv: int
    """The KV cache on the device."""
    state: int
    """All the buffers of recurrent state."""
    pool_tokens: int
    """The tokens in the KV pool."""
    sequences: int
    expert_sizes: tuple[int, ...]
    """The size of one expert in each layer that has experts."""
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
    host_kv: int = 0
    """The KV cache that lies in RAM, whatever the device."""
    sliding_kv: int = 0
    """The part of `state` that is the KV of layers with a sliding window."""
    mtp_weights: int = 0
    """The MTP head's part of `weights`."""
    has_mtp_experts: bool = False
    """The last of the layers that have experts is then the MTP head's."""
    adapter_weights: int = 0
    """The LoRA adapters' part of `weights`. What they add to experts is part of those."""
    tower: int = 0
    """The vision tower's weights and buffers, which it borrows from the arena while it reads the largest tile."""
    attention_flops: int = 0
    """The arithmetic for one token and one key, in the heaviest layer that attends to all keys."""
    predicts: bool = False
    """Steps of up to `MAX_PREDICTED_ROWS` predict their experts, and have buffers and branches for that."""
    own_layers: range = range(0)
    """The layers that these are the needs of."""
    has_next_segment: bool = False
    """The residuals then wait for that segment in RAM."""
    vacancies: Callable[[], int] = lambda: 0
    """Counts the frames for each layer that fit in the KV cache and the recurrent state, while all that is unused."""

    @cached_property
    def _layer_offsets(self) -> tuple[int, ...]:
        """Where each layer's frame starts within a round of the deal. The last entry is the size of a whole round."""
        return tuple(accumulate(self.expert_sizes, initial=0))

    @cached_property
    def layers(self) -> int:
        """The number of layers that have experts."""
        return len(self.expert_sizes)

    @property
    def all_frames(self) -> int:
        return self.experts * self.layers

    @cached_property
    def largest_expert(self) -> int:
        """The largest expert that a prompt uses, which leaves out the MTP head's."""
        return max(self.expert_sizes[:-1] if self.has_mtp_experts else self.expert_sizes, default=0)

    def frames_of_layer(self, frames: int, layer: int) -> int:
        """How many of the first `frames` are that layer's."""
        return (frames + self.layers - 1 - layer) // self.layers

    def frame_bytes(self, frames: int) -> int:
        """The size of the first `frames`, and so the offset of the next."""
        if not self.layers:
            return 0
        rounds, rest = divmod(frames, self.layers)
        return rounds * self._layer_offsets[-1] + self._layer_offsets[rest]

    def bytes_between(self, first: int, end: int) -> int:
        """The size of the frames from `first` up to `end`, or 0 if there are none."""
        return max(self.frame_bytes(end) - self.frame_bytes(first), 0)

    def frames_within(self, nbytes: int) -> int:
        """How many of the first frames fit in that many bytes."""
        if not self.layers:
            return 0
        rounds, rest = divmod(max(nbytes, 0), self._layer_offsets[-1])
        return min(rounds * self.layers + bisect_right(self._layer_offsets, rest) - 1, self.all_frames)


@dataclass(frozen=True)
class Hardware:
    """The machine, as one segment sees it."""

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
    imagined_ram: bool = False
    """The plan is for a PC with other RAM than this machine's."""
    card: int = 0
    """The GPU's number in `--device`."""
    name: str = ""
    place: int = 0
    """Its place among the GPUs that were opened, and so in a list of budgets."""
    ram_share: float = 1
    """The part of `ram` that falls to this segment."""
    budget_share: float = 1
    """Its part of `--resident-budget-gib`."""
    expert_share: float = 1
    """Its part of the model's experts, and so of `--expert-cache`."""

    @property
    def is_only_segment(self) -> bool:
        return self.ram_share == 1

    @property
    def own_ram(self) -> int:
        return int(self.ram * self.ram_share)

    def asked_vram(self, config: Config) -> int | None:
        """This segment's `--vram-budget-gib` in bytes, or None for `auto`."""
        gib = config.vram_budget_of(self.place)
        return None if gib is None else int(gib * GIB)

    def asked_ram(self, config: Config) -> int | None:
        """This segment's part of `--resident-budget-gib` in bytes, or None for `auto`."""
        gib = config.resident_budget_gib
        return None if gib is None else int(gib * GIB * self.budget_share)

    def asked_frames(self, config: Config) -> int | None:
        """This segment's part of `--expert-cache`, or None for `auto`."""
        return None if config.expert_cache is None else int(config.expert_cache * self.expert_share)
