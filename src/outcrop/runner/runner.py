"""Runs work on a loaded model."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.experts import profile
from outcrop.experts.promotion import Promoter
from outcrop.experts.tiers import Places
from outcrop.memory.plan.cost import window_seconds
from outcrop.models.vision.tower import Tile
from outcrop.runner.launcher import Launcher
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.read_ahead import BackgroundReads
from outcrop.runner.tower import TowerRunner
from outcrop.runner.window import Window
from outcrop.runner.work import (
    AwaitRows,
    Cost,
    DraftStep,
    Encode,
    ReadAhead,
    Result,
    Step,
    WindowCosts,
    WindowTurn,
    Work,
)
from outcrop.threads import fixed_pool

READ_AHEAD_THREADS = 8  # Each keeps 32 reads in flight.


def _nothing() -> None:
    pass


class Runner:
    """Is given work, and returns its result. It knows nothing of requests, and commits nothing.

    It owns the open window, if there is one, and decides when expert frames are lent. One thread at a time may call
    it, but any may read `limits`, `total_cost` and `frames_in_service`.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self.limits = loaded.limits
        self.total_cost = Cost()  # of all the work since loading
        self.window_costs = WindowCosts(*window_seconds(loaded.plan))  # The plan's guess, until a window has run.
        self._loaded = loaded
        self._launcher = Launcher(loaded)
        self._bucket_rows = [bucket.rows for bucket in loaded.plan.buckets]
        self._window: Window | None = None
        self._tower = TowerRunner(loaded.tower, loaded) if loaded.tower else None
        has_unpinned = loaded.experts and loaded.loans and not loaded.experts.tiers.ram.all_pinned
        self._promoter = Promoter(loaded.experts.tiers, loaded.trace) if loaded.experts and has_unpinned else None
        # One thread brings a window's experts, so that the layers arrive in order.
        self._feeder = fixed_pool(1, "outcrop-feeder")
        self._read_ahead = fixed_pool(READ_AHEAD_THREADS, "outcrop-read-ahead")

    def run(self, work: Work, meanwhile: Callable[[], None] = _nothing) -> Result:
        """`meanwhile` is called once before the wait for the device, and must neither raise nor use the device.

        A `DraftStep` is too short to hide other work, and does not call it. If the model's file has been written to,
        there is no result, and that is the error whatever else went wrong.
        """
        try:
            if isinstance(work, Encode):
                result = self._encode(work, meanwhile)
            elif isinstance(work, Step):
                result = self._run_step(work, meanwhile)
            elif isinstance(work, DraftStep):
                result = self._run_draft_step(work)
            elif isinstance(work, WindowTurn):
                result = self._run_window_turn(work, meanwhile)
            elif isinstance(work, AwaitRows):
                result = self._await_rows(work, meanwhile)
            else:
                result = self._refill(meanwhile)
        finally:
            if self._tower and not isinstance(work, Encode):
                self._tower.forget_weights()
            self._loaded.layout.file.check_unchanged()
        self.total_cost = self.total_cost.plus(result.cost)
        return result

    def _run_step(self, step: Step, meanwhile: Callable[[], None]) -> Result:
        plan = self._loaded.plan
        rows = sum([item.count for item in step.items])
        size = bisect_left(self._bucket_rows, rows)
        kept_frames = plan.buckets[size].frames
        lent_bytes = self._lend_all_but(kept_frames)
        # A step that borrows frames itself would overwrite what a refill puts there.
        refills = step.may_refill and self.can_refill and kept_frames == plan.cache_frames
        loans = self._loaded.loans if refills else None
        if loans:
            loans.choose(beside_step=True)
        for item in step.items:
            if item.read_ahead:
                item.read_ahead.give_way(item.memory.length + item.count)
        self._launcher.start(self._loaded.steps[size], step.items, "step", self._freeze_for_window())
        if loans:
            loans.send()
        meanwhile()
        result = self._launcher.finish()
        if loans:
            loans.publish()
        if lent_bytes:
            result.cost = result.cost._replace(lent_bytes=lent_bytes)
        if self._promoter and not self._window:
            result.cost = result.cost.plus(Cost(pull_bytes=self._promoter.after_step(rows, self.frames_in_service)))
        return result

    def _encode(self, work: Encode, meanwhile: Callable[[], None]) -> Result:
        assert self._tower and not self._window
        meanwhile()
        began = time.perf_counter()
        tile = Tile(work.span.rows, work.span.cols)
        lent_bytes = self._lend_all_but(self._loaded.plan.frames_beside(self._tower.loan(tile)))
        embeddings = self._tower.encode(tile, work.pixels)
        self._loaded.trace.add("steps", "image", began, rows=tile.tokens)
        cost = Cost(busy_ns=int(1e9 * (time.perf_counter() - began)), lent_bytes=lent_bytes)
        return Result([], cost, embeddings=embeddings)

    def _run_draft_step(self, step: DraftStep) -> Result:
        drafts = self._loaded.drafts
        program = drafts[0] if len(step.items) == 1 else drafts[-1]
        self._launcher.start(program, step.items, "draft", self._freeze_for_window())
        result = self._launcher.finish()
        result.confidences = self._loaded.step_buffers.confidences(len(result.tokens))
        return result

    def _freeze_for_window(self) -> range:
        """Returns the layers whose experts the coming step must leave in their places."""
        if not self._window:
            return range(0)
        self._window.deliveries.forget_places()
        return self._window.deliveries.frozen

    def _await_rows(self, work: AwaitRows, meanwhile: Callable[[], None]) -> Result:
        meanwhile()
        began = time.perf_counter()
        work.read_ahead.wait(work.end, work.patience)
        return Result([], Cost.of_waiting(time.perf_counter() - began))

    def _run_window_turn(self, turn: WindowTurn, meanwhile: Callable[[], None]) -> Result:
        lent_bytes = 0
        if not self._window:
            lent_bytes = self._lend_all_but(self._loaded.plan.window_frames(turn.item.count))
            self._window = Window(self._loaded, self._launcher, self._feeder, turn.item, self.frames_in_service)
        meanwhile()
        result = self._window.advance(turn)
        result.cost = result.cost._replace(lent_bytes=lent_bytes)
        if result.window_progress is None:
            self.window_costs = self._window.costs
            self.close_window()
        return result

    def close_window(self) -> None:
        """Gives up the open window, if there is one. Its sequence's memory is as it was before the window."""
        window = self._window
        self._window = None
        if window:
            window.deliveries.close()

    def _lend_all_but(self, kept_frames: int) -> int:
        """Returns the size of the expert frames that this takes out of service."""
        loans = self._loaded.loans
        if not loans or kept_frames >= loans.frames:
            return 0
        lent_bytes = self._loaded.plan.needs.bytes_between(kept_frames, loans.frames)
        loans.lend(kept_frames)
        self._loaded.audit.check_vram("At a loan")
        return lent_bytes

    @property
    def frames_in_service(self) -> int:
        """How many of the GPU's expert frames are not lent."""
        loans = self._loaded.loans
        return loans.frames if loans else 0

    @property
    def can_refill(self) -> bool:
        """Whether some expert frames are lent, and no window is using them."""
        loans = self._loaded.loans
        return loans is not None and loans.outstanding and self._window is None

    def _refill(self, meanwhile: Callable[[], None]) -> Result:
        meanwhile()
        loans = self._loaded.loans
        if loans and self.can_refill:
            loans.choose(beside_step=False)
            loans.send()
            loans.publish()
        return Result([], Cost())

    def logits(self, sample: int) -> NDArray[np.float32]:
        """Returns the logits from which the last result's token of that index was sampled."""
        return self._launcher.logits(sample)

    def read_ahead(self, tokens: Sequence[int], start: int) -> ReadAhead:
        """Returns the means to read these tokens' rows of the tables in the background, from that position on."""
        return BackgroundReads(self._loaded.step_buffers.readers.values(), self._read_ahead, tokens, start)

    def expert_places(self) -> Places | None:
        """Returns where each expert is now, or None for a dense model."""
        experts = self._loaded.experts
        return experts.tiers.places(self.frames_in_service) if experts else None

    def save_profile(self) -> None:
        """Stores how hot each expert is, so that the next start begins with the hottest."""
        places = self.expert_places()
        if places:
            profile.save(self._loaded.layout.file, places.heat)

    def close(self) -> None:
        """Ends its threads. The loaded model may be closed after that."""
        self.close_window()
        self._feeder.shutdown()
        self._read_ahead.shutdown(cancel_futures=True)
