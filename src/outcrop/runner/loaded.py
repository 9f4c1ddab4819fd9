"""A model in memory, with its steps recorded."""

from contextlib import ExitStack
from dataclasses import dataclass

from outcrop.config import Config
from outcrop.kernels.cpu.pool import Pool
from outcrop.memory.layout import Layout
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.models.vision.tower import Tower
from outcrop.runner.audit import Audit
from outcrop.runner.segment import Segment
from outcrop.runner.work import Limits


@dataclass(eq=False)
class LoadedModel:
    """Owns the devices and all the memory that the plan describes.

    Any thread may read `config`, `limits`, `layout`, `plan` and `tower`, even after `close`. The rest is for one thread
    at a time, which runs the steps.
    """

    config: Config
    limits: Limits
    layout: Layout  # It is that of the whole model. Only the segments' own layouts are sure to have addresses.
    plan: ModelPlan
    segments: list[Segment]
    pool: Pool
    audit: Audit
    tower: Tower | None  # It runs on the last segment.
    resources: ExitStack

    @property
    def threads(self) -> int:
        """Beside a GPU, one more thread launches the steps."""
        return self.pool.threads + 1 if self.plan.has_vram else self.pool.threads

    @property
    def device_names(self) -> str:
        return " + ".join(segment.device.name for segment in self.segments)

    @property
    def summary(self) -> str:
        plan = self.plan
        summary = f"{self.device_names}, {self.threads} threads, context {self.limits.context:,}"
        if plan.pool_tokens > self.limits.context:
            summary += f" (as trained) in a pool of {plan.pool_tokens:,}"
        if plan.has_vram and plan.all_frames:
            most = f" to {plan.cache_frames + plan.extra_frames:,}" if plan.extra_frames else ""
            summary += f", {plan.cache_frames:,}{most} of {plan.all_frames:,} experts in VRAM"
        return summary

    def close(self) -> None:
        try:
            self.resources.close()
        finally:
            for segment in self.segments:
                segment.let_go()
