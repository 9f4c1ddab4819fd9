"""A model in memory, with its steps recorded."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from outcrop.config import Config
from outcrop.experts.disk import Disk
from outcrop.experts.lanes import ExpertRuntime
from outcrop.experts.loans import Loans
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Bytes, Device
from outcrop.memory.layout import Experts, Layout
from outcrop.memory.plan.plan import Plan
from outcrop.models.vision.tower import Tower
from outcrop.runner.audit import Audit
from outcrop.runner.recorder import Recording
from outcrop.runner.step_buffers import StepBuffers
from outcrop.runner.work import Limits
from outcrop.trace import Trace


@dataclass(frozen=True)
class Program:
    """A recording, and the form of it that its device replays."""

    prepared: Any
    recording: Recording


@dataclass(frozen=True)
class LayerProgram:
    """One layer of the model as a window runs it."""

    program: Program
    experts: Experts | None  # None for a dense layer


@dataclass(eq=False)
class LoadedModel:
    """Owns the devices and all the memory that the plan describes.

    No field changes until `close`. Any thread may read `config`, `limits`, `layout`, `plan` and `tower`, even after
    that. The rest is for one thread at a time, which runs the steps.
    """

    config: Config
    limits: Limits
    layout: Layout
    plan: Plan
    device: Device  # the GPU if there is one, and otherwise the pool
    pool: Pool
    disk: Disk
    trace: Trace
    audit: Audit
    arena: int  # the address of the expert frames, at whose far end lie the steps' buffers
    step_buffers: StepBuffers
    parked_residuals: Bytes | None  # a window's residuals between its layers, if the arena has no room for them
    experts: ExpertRuntime | None  # None for a dense model
    loans: Loans | None  # None unless a GPU caches experts
    steps: list[Program]  # one for each of the plan's buckets
    layers: list[LayerProgram]  # empty if the plan has no windows
    drafts: list[Program]  # the MTP head for one sequence, and then for several; empty if there is no head
    tower: Tower | None
    resources: ExitStack

    @property
    def threads(self) -> int:
        """Beside a GPU, one more thread launches the steps."""
        return self.pool.threads + 1 if self.plan.has_vram else self.pool.threads

    @property
    def summary(self) -> str:
        summary = f"{self.device.name}, {self.threads} threads, context {self.limits.context:,}"
        pool_tokens = self.layout.capacity.pool_tokens
        if pool_tokens > self.limits.context:
            summary += f" (as trained) in a pool of {pool_tokens:,}"
        if self.plan.has_vram and self.plan.needs.all_frames:
            summary += f", {self.plan.cache_frames:,} of {self.plan.needs.all_frames:,} experts in VRAM"
        return summary

    def close(self) -> None:
        """The RAM goes back to the system now, even though others still refer to this object."""
        try:
            self.resources.close()
        finally:
            self.experts = None
            self.loans = None
            self.parked_residuals = None
