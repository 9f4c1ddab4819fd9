"""Runs one segment's share of the work, and decides when its expert frames are lent."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.tiers import Places
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.memory.plan.cost import window_seconds
from outcrop.memory.vacancies import Unit
from outcrop.runner.audit import Audit
from outcrop.runner.launcher import Launcher
from outcrop.runner.leg import Leg
from outcrop.runner.segment import Segment
from outcrop.runner.work import BatchItem, Cost, Result, Step, WindowCosts
from outcrop.threads import fixed_pool


class SegmentRunner:
    """Owns the segment's launcher, its leg of the open window, and the thread that brings that leg's experts.

    A step is `prepare_step`, `start_step` and `finish_step`, with no other call between them. Only the runner's thread
    may call it, but any may read `frames_in_service`.
    """

    def __init__(self, segment: Segment, audit: Audit) -> None:
        self.segment = segment
        self.window_costs = WindowCosts(*window_seconds(segment.plan))  # The plan's guess, until a window has run.
        self._audit = audit
        self._launcher = Launcher(segment)
        self._bucket_rows = [bucket.rows for bucket in segment.plan.buckets]
        self._has_neighbours = not (segment.layout.starts_model and segment.layout.ends_model)
        self._leg: Leg | None = None
        # One thread brings a window's experts, so that the layers arrive in order.
        self._feeder = fixed_pool(1, "outcrop-feeder")
        # The rest describes the step that is under way.
        self._lent_bytes = 0
        self._promoted_bytes = 0
        self._refills = False

    def run_step(self, step: Step, meanwhile: Callable[[], None]) -> Result:
        """Is for a segment that has the whole model."""
        self.prepare_step(step.items, step.may_refill)
        self.start_step()
        meanwhile()
        return self.finish_step()

    def prepare_step(self, items: Sequence[BatchItem], may_refill: bool, first_row: int = 0) -> None:
        """Does all that need not wait for the segment before. In its inbox and outbox the rows start at `first_row`."""
        segment = self.segment
        loans = segment.loans
        rows = sum([item.count for item in items])
        size = bisect_left(self._bucket_rows, rows)
        program = segment.steps[size]
        if loans:
            self._take_extra_frames()
            kept_frames = segment.plan.buckets[size].frames
            self._lent_bytes = self.lend_all_but(kept_frames)
            # A step that borrows frames itself would overwrite what a refill puts there.
            self._refills = (
                may_refill and loans.outstanding and not self._leg and kept_frames == segment.plan.cache_frames
            )
            if self._refills:
                loans.choose(beside_step=True)
        self._promoted_bytes = self._promote_before(rows)
        if self._has_neighbours:
            own_rows = range(first_row, first_row + rows)
            residual = program.recording.residual
            segment.step_buffers.write_parking(segment.inbox.of_step, residual, segment.outbox.of_step, own_rows)
        self._launcher.describe(program, items, "step", self._freeze_for_window())

    def _promote_before(self, rows: int) -> int:
        """Returns the bytes that it has brought into VRAM for a step of so many rows."""
        promoter = self.segment.promoter
        if not promoter:
            return 0
        promoted_bytes = 0
        # A long step uses nearly every expert, whichever are in VRAM.
        if rows <= SHORT_STEP_ROWS and not self._leg:
            promoted_bytes = promoter.promote_if_due(self.frames_in_service)
        promoter.count(rows)
        return promoted_bytes

    def _freeze_for_window(self) -> range:
        """Returns the layers whose experts the coming step must leave in their places."""
        return self._leg.deliveries.make_way() if self._leg else range(0)

    def start_step(self) -> None:
        self._launcher.start()
        if self._refills and self.segment.loans:
            self.segment.loans.send()

    def finish_step(self) -> Result:
        result = self._launcher.finish()
        if self._promoted_bytes:
            result.cost = result.cost.plus(Cost(pull_bytes=self._promoted_bytes))
        if self._refills and self.segment.loans:
            self.segment.loans.publish()
        if self._lent_bytes:
            result.cost = result.cost._replace(lent_bytes=self._lent_bytes)
        return result

    def run_draft_step(self, items: Sequence[BatchItem]) -> Result:
        drafts = self.segment.drafts
        program = drafts[0] if len(items) == 1 else drafts[-1]
        self._launcher.describe(program, items, "draft", self._freeze_for_window())
        self.segment.step_buffers.write_anchors(items)
        self._launcher.start()
        result = self._launcher.finish()
        result.confidences = self.segment.step_buffers.confidences(len(result.tokens))
        return result

    def logits(self, sample: int) -> NDArray[np.float32]:
        return self._launcher.logits(sample)

    @property
    def in_window(self) -> bool:
        return self._leg is not None

    def lend_for_window(self, tokens: int) -> int:
        plan = self.segment.plan
        self._take_extra_frames()
        return self.lend_all_but(plan.window_frames(tokens) if plan.window else plan.buckets[-1].frames)

    def open_leg(self, item: BatchItem, parts: list[range]) -> Leg:
        if self.segment.promoter:
            self.segment.promoter.count(item.count)
        self._leg = Leg(self.segment, self._launcher, self._feeder, item, parts)
        return self._leg

    def close_leg(self, completed: bool) -> None:
        leg = self._leg
        self._leg = None
        if leg:
            leg.deliveries.close()
        if leg and completed:
            self.window_costs = leg.costs

    def lend_all_but(self, kept_frames: int) -> int:
        """Returns the size of the expert frames that this takes out of service."""
        loans = self.segment.loans
        if not loans or kept_frames >= loans.frames:
            return 0
        lent_bytes = self.segment.plan.needs.bytes_between(kept_frames, loans.frames)
        loans.lend(kept_frames)
        self._audit.check_vram("At a loan")
        return lent_bytes

    def _take_extra_frames(self) -> None:
        extra = self.segment.extra
        loans = self.segment.loans
        if extra and extra.available and loans and not self._leg:
            extra.take_available()
            loans.extra_may_be_empty = True

    def mark_used(self, unit: Unit, numbers: Collection[int]) -> None:
        """Gives back the extra frames that lie there. An open window then finds their experts in RAM."""
        extra = self.segment.extra
        needed = extra.mark_used(unit, numbers) if extra else []
        if extra and needed:
            extra.give_back(needed)
            if self._leg:
                self._leg.deliveries.make_way()

    def start_refill(self) -> None:
        """Is for when no step runs. The next call must be `finish_refill`."""
        loans = self.segment.loans
        assert loans
        self._take_extra_frames()
        loans.choose(beside_step=False)
        loans.send()

    def finish_refill(self) -> None:
        assert self.segment.loans
        self.segment.loans.publish()

    @property
    def frames_in_service(self) -> int:
        """How many of the arena's expert frames are not lent."""
        loans = self.segment.loans
        return loans.frames if loans else 0

    @property
    def can_refill(self) -> bool:
        """Whether some expert frames are lent or may be empty, and no window is open."""
        loans = self.segment.loans
        extra = self.segment.extra
        if not loans or self._leg:
            return False
        return loans.outstanding or loans.extra_may_be_empty or bool(extra and extra.available)

    def expert_places(self) -> Places | None:
        experts = self.segment.experts
        return experts.tiers.places(self.frames_in_service) if experts else None

    def close(self) -> None:
        self._feeder.shutdown()
