"""The memory plan of one segment, and what follows from it. Sizes are in bytes.

The *arena* is one allocation on the device. Expert frames fill it from its start. A step's buffers lie at its end,
and below them a *stage*, which takes the experts that a layer lacks. Where those two overlap the last frames, the
frames are a *loan*. Unused KV pages and state buffers are *extra* frames, on which nothing in a plan relies.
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
    stage_frames: int = 0
    frames: int = 0
    """The expert frames that stay in service during such a step."""


@dataclass(frozen=True)
class WindowPlan:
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
    """RAM for experts on their way from the disk, in frames of the largest size. Outside a window, steps use it all."""

    frames: int = 0
    paused: int = 0
    """A window leaves this many of the first frames to the sequences that decode while it is paused."""
    areas: int = 0
    """A window divides the other frames into this many areas, each for one layer's experts."""
    in_parts: bool = False
    """A layer's experts do not all fit. A GPU's window brings them in batches, and the CPU computes them in rounds."""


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
        if isinstance(value, tuple):
            words.append(",".join(f"{each:g}" for each in value))
        elif value is not True:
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
    window: WindowPlan | None
    guest_window: int = 0
    """The longest window that another segment may open. One without windows keeps RAM for so many residuals."""
    may_grow: bool = False
    """No option limits the expert cache to the frames of the arena."""
    ram_budget: int = 0
    """The RAM that experts may take."""
    unbacked: int = 0
    """RAM holds all experts but this many: first those of VRAM's first frames, and then the coldest."""
    transit: Transit = Transit()
    prompt_cache: int = 0
    warnings: tuple[PlanWarning, ...] = ()

    @property
    def title(self) -> str:
        layers = self.needs.own_layers
        return f"cuda:{self.hardware.card} (layers {layers.start} to {layers.stop - 1})"

    @property
    def has_vram(self) -> bool:
        return self.hardware.device.has_vram

    @property
    def cache_frames(self) -> int:
        """The expert frames in VRAM while nothing is lent."""
        return self.buckets[0].frames

    @cached_property
    def extra_frames_per_layer(self) -> int:
        """The most that it can have. A layer never has more frames than experts."""
        if not self.may_grow or not self.needs.layers:
            return 0
        lacking = self.needs.experts - self.needs.frames_of_layer(self.cache_frames, 0)
        return min(lacking, self.needs.vacancies()) if lacking else 0

    @property
    def extra_frames(self) -> int:
        return self.extra_frames_per_layer * self.needs.layers

    @property
    def step_rows(self) -> int:
        """The most tokens in a step outside a window. A GPU needs all of such a step's experts in memory at once."""
        rows = self.buckets[-1].rows
        if self.has_vram and self.transit.in_parts:
            return min(rows, self.transit.frames // self.needs.top_k)
        return rows

    @property
    def window_tokens(self) -> int:
        return self.window.tokens if self.window else 0

    def window_frames(self, tokens: int) -> int:
        """The frames that stay in service during a window of that length."""
        return self.frames_beside(self.window.loan(self.needs, tokens) if self.window else 0)

    def frames_beside(self, loan: int) -> int:
        """The frames that stay in service while so many bytes are lent."""
        return min(self.cache_frames, self.needs.frames_within(self.arena - loan))

    @property
    def tower_in_ram(self) -> int:
        """The CPU reads the tiles for which the arena is too small."""
        return self.needs.tower if self.needs.tower > self.arena else 0

    @cached_property
    def kept_frames(self) -> int:
        """The frames that are never lent."""
        for_steps = min(bucket.frames for bucket in self.buckets)
        return min(self.window_frames(self.window_tokens), self.frames_beside(self.needs.tower), for_steps)

    @property
    def lend_frames(self) -> int:
        return self.cache_frames - self.kept_frames

    @property
    def lend_frames_in_ram(self) -> int:
        """How many of the lent frames' experts have a copy in RAM."""
        return max(self.cache_frames - max(self.unbacked, self.kept_frames), 0)

    @property
    def ssd_frames(self) -> int:
        """How many experts are in neither VRAM nor RAM."""
        return max(self.unbacked - self.cache_frames, 0)

    @property
    def ssd_bytes(self) -> int:
        return self.needs.bytes_between(self.cache_frames, self.unbacked)

    @property
    def ram_experts(self) -> int:
        """The size of the experts that RAM holds."""
        return self.needs.bytes_between(self.unbacked, self.needs.all_frames)

    @property
    def transit_bytes(self) -> int:
        return self.transit.frames * self.needs.largest_expert

    @property
    def window_rows_in_ram(self) -> int:
        """A window's residuals are in RAM if they wait there between its layers, or for the next segment."""
        if self.window:
            return self.window.tokens if self.window.in_ram or self.needs.has_next_segment else 0
        return self.guest_window

    @property
    def step_rows_in_ram(self) -> int:
        """A step's residuals have their own room, since steps run while a window is paused."""
        return self.buckets[-1].rows if self.needs.has_next_segment else 0

    @property
    def host_buffers(self) -> int:
        residuals = (self.window_rows_in_ram + self.step_rows_in_ram) * self.needs.residual
        return self.needs.host_buffers(self.buckets[-1].rows) + residuals + self.tower_in_ram

    @property
    def on_device(self) -> int:
        return self.needs.weights + self.needs.kv + self.needs.state + self.arena

    @property
    def vram(self) -> int:
        return self.hardware.driver + self.graphs + self.on_device if self.has_vram else 0

    @property
    def ram_besides_experts(self) -> int:
        on_cpu = 0 if self.has_vram else self.on_device
        return self.host_buffers + self.prompt_cache + self.needs.host_kv + on_cpu

    @property
    def ram_for_experts(self) -> int:
        return self.ram_experts + self.transit_bytes

    @property
    def ram_to_take(self) -> int:
        return self.ram_besides_experts + self.ram_for_experts

    @property
    def prompt(self) -> int:
        """The length of prompt that estimates are for."""
        return min(TYPICAL_PROMPT, self.needs.pool_tokens)

    @property
    def passes(self) -> int:
        """How often that prompt goes through all the layers."""
        return ceil_div(self.prompt, self.window_tokens or self.chunk)

    @property
    def disk_bytes_per_prompt(self) -> int:
        """An upper bound. A window reads all that memory lacks, and a chunk outside one only the experts it uses."""
        needs = self.needs
        per_pass = needs.bytes_between(self.kept_frames, self.unbacked)
        if not self.window:
            per_pass = min(per_pass, self.chunk * needs.top_k * needs.frame_bytes(needs.layers))
        return self.passes * per_pass
