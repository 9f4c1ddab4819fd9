"""The plans of a model's segments, taken together. Sizes are in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Plan, PlanWarning


@dataclass(frozen=True)
class ModelPlan:
    segments: tuple[Plan, ...]
    """They are in the order of their layers. There is only one, unless several GPUs share the model."""

    @classmethod
    def of(cls, plans: Sequence[Plan]) -> Self:
        """Each plan has left room to take part in the longest window. Now it is known how long windows will be."""
        tokens = cls(tuple(plans)).window_tokens
        return cls(tuple(replace(plan, guest_window=min(plan.guest_window, tokens)) for plan in plans))

    @property
    def has_vram(self) -> bool:
        return self.segments[0].has_vram

    @property
    def pool_tokens(self) -> int:
        return self.segments[0].needs.pool_tokens

    @property
    def step_rows(self) -> int:
        return min(plan.step_rows for plan in self.segments)

    @property
    def chunk(self) -> int:
        return min(plan.chunk for plan in self.segments)

    @property
    def window_tokens(self) -> int:
        """A segment that needs no windows takes part in the others' with its ordinary steps."""
        return min((plan.window_tokens for plan in self.segments if plan.window), default=0)

    @property
    def all_frames(self) -> int:
        return sum(plan.needs.all_frames for plan in self.segments)

    @property
    def cache_frames(self) -> int:
        return sum(plan.cache_frames for plan in self.segments)

    @property
    def extra_frames(self) -> int:
        return sum(plan.extra_frames for plan in self.segments)

    @property
    def ssd_bytes(self) -> int:
        return sum(plan.ssd_bytes for plan in self.segments)

    @property
    def prompt_cache(self) -> int:
        """Each segment pays for a part of it."""
        return round(sum(plan.prompt_cache for plan in self.segments) / MIB) * MIB

    @property
    def vram(self) -> int:
        return sum(plan.vram for plan in self.segments)

    @property
    def ram(self) -> int:
        """All that the process will hold."""
        return self.segments[0].hardware.process + sum(plan.ram_to_take for plan in self.segments)

    @property
    def warnings(self) -> tuple[PlanWarning, ...]:
        """Among several segments, each warning names its GPU."""
        if len(self.segments) == 1:
            return self.segments[0].warnings
        return tuple(
            replace(warning, cause=f"On {plan.title}: {warning.cause}")
            for plan in self.segments
            for warning in plan.warnings
        )
