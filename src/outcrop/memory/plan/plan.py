"""A memory plan, and what follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from outcrop.kernels.memory import SLACK
from outcrop.memory.plan.needs import Hardware, Needs

TYPICAL_PROMPT = 32768


@dataclass(frozen=True)
class Bucket:
    """Steps of up to `rows`. The arena holds slots from its start, and a stage and the buffers at its end."""

    rows: int
    buffers: int
    stage_slots: int = 0
    slots: int = 0


@dataclass(frozen=True)
class Window:
    """Below the `base` bytes at the arena's end lie its stages, and below those its residuals unless RAM has them."""

    tokens: int
    base: int
    stages: int  # with two, the next layer's experts arrive while this one runs
    stage_bytes: int
    in_ram: bool

    def loan(self, needs: Needs, tokens: int) -> int:
        return self.base + self.stages * self.stage_bytes + (0 if self.in_ram else tokens * needs.residual) + SLACK


@dataclass(frozen=True)
class Transit:
    """RAM for experts on their way from the disk. Steps use all of it, unless a window has its `areas`."""

    slots: int = 0  # of the largest size
    paused: int = 0  # the first ones, which a window leaves to other sequences
    areas: int = 0


@dataclass(frozen=True)
class Caution:
    kind: str
    cause: str
    advice: tuple[Mapping[str, object], ...]  # each a change of options that helps by itself
    remedy: str  # what helps besides options

    def __str__(self) -> str:
        def flags(change: Mapping[str, object]) -> str:
            return " ".join(f"--{k.replace('_', '-')}" + f" {v}" * (v is not True) for k, v in change.items())

        options = f"Try {', or '.join(map(flags, self.advice))}." * bool(self.advice)
        return " ".join(filter(None, (self.cause, options, self.remedy)))


@dataclass(frozen=True)
class Plan:
    needs: Needs
    hardware: Hardware
    vram_budget: int
    graphs: int
    chunk: int
    arena: int
    buckets: tuple[Bucket, ...]
    window: Window | None
    ram_budget: int = 0  # for experts
    unbacked: int = 0  # RAM holds all experts but this many: those of VRAM's first slots, and then the coldest
    transit: Transit = Transit()
    prompt_cache: int = 0
    warnings: tuple[Caution, ...] = ()

    @property
    def cache_slots(self) -> int:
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
        """Those that are never lent."""
        return min(self.window_slots(self.window_tokens), *(bucket.slots for bucket in self.buckets))

    @property
    def lend_slots(self) -> int:
        return self.cache_slots - self.kept_slots

    @property
    def lend_slots_in_ram(self) -> int:
        return max(self.cache_slots - max(self.unbacked, self.kept_slots), 0)

    @property
    def ssd_slots(self) -> int:
        return max(self.unbacked - self.cache_slots, 0)

    @property
    def ram_experts(self) -> int:
        return self.needs.between(self.unbacked, self.needs.all_slots)

    @property
    def transit_bytes(self) -> int:
        return self.transit.slots * self.needs.largest

    @property
    def host_buffers(self) -> int:
        parked = self.window.tokens * self.needs.residual if self.window and self.window.in_ram else 0
        return self.needs.host_buffers(self.buckets[-1].rows) + parked

    @property
    def on_device(self) -> int:
        return self.needs.weights + self.needs.kv + self.needs.state + self.arena

    @property
    def vram(self) -> int:
        return 0 if self.hardware.vram is None else self.hardware.driver + self.graphs + self.on_device

    @property
    def ram_besides_experts(self) -> int:
        on_cpu = self.on_device if self.hardware.vram is None else 0
        return self.host_buffers + self.prompt_cache + self.needs.far_kv + on_cpu

    @property
    def ram_for_experts(self) -> int:
        return self.ram_experts + self.transit_bytes

    @property
    def ram_to_take(self) -> int:
        return self.ram_besides_experts + self.ram_for_experts

    @property
    def ram(self) -> int:
        return self.hardware.process + self.ram_to_take

    @property
    def prompt(self) -> int:
        """The length of prompt that estimates are for."""
        return min(TYPICAL_PROMPT, self.needs.context)

    @property
    def passes(self) -> int:
        """How often that prompt goes through all the layers."""
        return -(-self.prompt // (self.window_tokens or self.chunk))

    @property
    def disk_bytes_per_prompt(self) -> int:
        """At most. A window reads all that memory lacks, and a chunk outside one only the experts that it uses."""
        needs, absent = self.needs, self.needs.between(self.kept_slots, self.unbacked)
        used = self.chunk * needs.top_k * needs.slot_bytes(needs.layers)
        return self.passes * (absent if self.window else min(absent, used))
