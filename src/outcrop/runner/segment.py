"""A segment in memory: one device, with a run of the model's layers and their recorded steps.

A model has one segment, unless several GPUs share it. Each is then a small model of its own, with its own layout, plan
and expert cache. All that passes from one to the next is the residuals, through RAM.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from outcrop.experts.disk import Disk
from outcrop.experts.extra_frames import ExtraFrames
from outcrop.experts.lanes import ExpertRuntime
from outcrop.experts.loans import Loans
from outcrop.experts.promotion import Promoter
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.memory.layout import Experts, Layout
from outcrop.memory.plan.plan import Plan
from outcrop.runner.recorder import Recording
from outcrop.runner.step_buffers import StepBuffers
from outcrop.runner.tables import TableReader
from outcrop.trace import Trace


@dataclass(frozen=True)
class Program:
    """A recording, and the form of it that its device replays."""

    prepared: Any
    recording: Recording
    resampling: Any = None  # `Recording.resampling`, prepared. Only a GPU's steps that sample have it.


@dataclass(frozen=True)
class LayerProgram:
    """One layer of the model as a window runs it."""

    program: Program
    experts: Experts | None  # None for a dense layer


class Residuals(NamedTuple):
    """The addresses of room for residuals, in RAM that every GPU reaches. The plan says how many rows each has."""

    of_step: int = 0
    of_window: int = 0


@dataclass(eq=False)
class Segment:
    """No field changes until `let_go`. Any thread may read `layout` and `plan`, and one at a time may use the rest."""

    number: int
    layout: Layout
    plan: Plan
    device: Device  # a GPU, or else the pool
    pool: Pool  # All segments have the same one, and the same trace.
    trace: Trace
    disk: Disk
    arena: int  # the address of the expert frames, at whose far end lie the steps' buffers
    step_buffers: StepBuffers
    inbox: Residuals  # the outbox of the segment before it
    outbox: Residuals  # A window's residuals also wait here between its layers, if the arena has no room for them.
    experts: ExpertRuntime | None  # None if its layers are dense
    loans: Loans | None  # None unless a GPU caches experts
    extra: ExtraFrames | None  # None unless the plan has extra frames
    promoter: Promoter | None  # None unless a GPU caches experts that it cannot pull
    steps: list[Program]  # one for each of the plan's buckets
    layers: list[LayerProgram]  # empty if the plan has no windows
    drafts: list[Program]  # the MTP head for one sequence, and then for several; empty if it has no head

    @property
    def table_readers(self) -> list[TableReader]:
        """Those of the tables that its steps look up."""
        return [self.step_buffers.readers[table] for table in self.steps[0].recording.tables]

    def let_go(self) -> None:
        """The experts' RAM goes back to the system now, even though others still refer to this object.

        So nothing else may keep the tiers, or anything that refers to them.
        """
        self.experts = None
        self.loans = None
        self.extra = None
        self.promoter = None
