"""A memory plan, and what follows from it. Sizes are in bytes.

The *arena* is one allocation on the device. Expert slots fill it from its start. A step's buffers lie at its end, and
below them a *stage*, which takes the experts that a layer lacks. Where those overlap the last slots, they are a *loan*.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from outcrop.kernels.memory import SLACK, ceil_div
from outcrop.memory.plan.needs import Hardware, Needs

TYPICAL_PROMPT = 32768


@dataclass(frozen=True)
class Bucket:
    """How steps of up to `rows` rows divide the arena."""

    rows: int
    buffers: int
    stage_slots: int = 0
    slots: int = 0
    """The expert slots that stay in service during such a step."""


@dataclass(frozen=True)
class Window:
    """How a prefill window divides the arena. From the end down lie `base` bytes, the stages and the residuals."""

    tokens: int
    base: int
    """The room for its own steps' buffers, or for the loan of the steps that run while it is paused."""
    stages: int
    """With two, the next layer's experts arrive while this layer runs."""
    stage_bytes: int
    in_ram: bool
    """The residuals wait in RAM, and not in the arena."""

    def loan(self, needs: Needs, tokens: int) -> int:
        residuals = 0 if self.in_ram else tokens * needs.residual
        return self.base + self.stages * self.stage_bytes + residuals + SLACK


@dataclass(frozen=True)
class Transit:
    """RAM for experts on their way from the disk, in slots of the largest size. Outside a window, steps use it all."""

    slots: int = 0
    paused: int = 0
    """A window leaves this many of the first slots to the sequences that decode while it is paused."""
    areas: int = 0
    """A window divides the other slots into this many areas, each for one layer's experts."""


@dataclass(frozen=True)
class PlanWarning:
    kind: str
    cause: str
    advice: tuple[Mapping[str, object], ...]
    """Changes of options, each of which helps by itself."""
    remedy: str
    """What helps besides options. It may be empty."""

    def __str__(self) -> str:
        sentences = [self.cause]
        if self.advice:
            sentences.append(f"Try {', or '.join(map(_as_flags, self.advice))}.")
        if self.remedy:
            sentences.append(self.remedy)
        return " ".join(sentences)


def _as_flags(change: Mapping[str, object]) -> str:
    words = []
    for option, value in change.items():
        words.append(f"--{option.replace('_', '-')}")
        if value is not True:
            words.append(str(value))
    return " ".join(words)


@dataclass(frozen=True)
class Plan:
    needs: Needs
    hardware: Hardware
    vram_budget: int
    graphs: int
    """The VRAM for kernels and recorded steps."""
    chunk: int
    """The most prompt tokens in a step."""
    arena: int
    buckets: tuple[Bucket, ...]
    """They are in order of their rows."""
    window: Window | None
    ram_budget: int = 0
    """The RAM that experts may take."""
    unbacked: int = 0
    """RAM holds all experts but this many: first those of VRAM's first slots, and then the coldest."""
    transit: Transit = Transit()
    prompt_cache: int = 0
    warnings: tuple[PlanWarning, ...] = ()

    @property
    def has_vram(self) -> bool:
        return self.hardware.device.has_vram

    @property
    def cache_slots(self) -> int:
        """The expert slots in VRAM while nothing is lent."""
        return self.buckets[0].slots

    @property
    def window_tokens(self) -> int:
        return self.window.tokens if self.window else 0

    def window_slots(self, tokens: int) -> int:
        """The slots that stay in service during a window of that length."""
        loan = self.window.loan(self.needs, tokens) if self.window else 0
        return min(self.cache_slots, self.needs.slots_within(self.arena - loan))

    @cached_property
    def kept_slots(self) -> int:
        """The slots that are never lent."""
        return min(self.window_slots(self.window_tokens), *(bucket.slots for bucket in self.buckets))

    @property
    def lend_slots(self) -> int:
        return self.cache_slots - self.kept_slots

    @property
    def lend_slots_in_ram(self) -> int:
        """How many of the lent slots' experts have a copy in RAM."""
        return max(self.cache_slots - max(self.unbacked, self.kept_slots), 0)

    @property
    def ssd_slots(self) -> int:
        """How many experts are in neither VRAM nor RAM."""
        return max(self.unbacked - self.cache_slots, 0)

    @property
    def ssd_bytes(self) -> int:
        return self.needs.between(self.cache_slots, self.unbacked)

    @property
    def ram_experts(self) -> int:
        """The size of the experts that RAM holds."""
        return self.needs.between(self.unbacked, self.needs.all_slots)

    @property
    def transit_bytes(self) -> int:
        return self.transit.slots * self.needs.largest

    @property
    def host_buffers(self) -> int:
        residuals = self.window.tokens * self.needs.residual if self.window and self.window.in_ram else 0
        return self.needs.host_buffers(self.buckets[-1].rows) + residuals

    @property
    def on_device(self) -> int:
        return self.needs.weights + self.needs.kv + self.needs.state + self.arena

    @property
    def vram(self) -> int:
        return self.hardware.driver + self.graphs + self.on_device if self.has_vram else 0

    @property
    def ram_besides_experts(self) -> int:
        on_cpu = 0 if self.has_vram else self.on_device
        return self.host_buffers + self.prompt_cache + self.needs.far_kv + on_cpu

    @property
    def ram_for_experts(self) -> int:
        return self.ram_experts + self.transit_bytes

    @property
    def ram_to_take(self) -> int:
        return self.ram_besides_experts + self.ram_for_experts

    @property
    def ram(self) -> int:
        """All that the process will hold."""
        return self.hardware.process + self.ram_to_take

    @property
    def prompt(self) -> int:
        """The length of prompt that estimates are for."""
        return min(TYPICAL_PROMPT, self.needs.context)

    @property
    def passes(self) -> int:
        """How often that prompt goes through all the layers."""
        return ceil_div(self.prompt, self.window_tokens or self.chunk)

    @property
    def disk_bytes_per_prompt(self) -> int:
        """An upper bound. A window reads all that memory lacks, and a chunk outside one only the experts it uses."""
        needs = self.needs
        per_pass = needs.between(self.kept_slots, self.unbacked)
        if not self.window:
            per_pass = min(per_pass, self.chunk * needs.top_k * needs.slot_bytes(needs.layers))
        return self.passes * per_pass
