"""Runs work on a loaded model."""

import time
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.experts import profile
from outcrop.experts.tiers import Places
from outcrop.memory.vacancies import Unit
from outcrop.models.vision.tower import Tile
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.pipeline import Pipeline
from outcrop.runner.read_ahead import BackgroundReads
from outcrop.runner.segment_runner import SegmentRunner
from outcrop.runner.tower import TowerRunner
from outcrop.runner.window import Window, choose_parts
from outcrop.runner.work import (
    AwaitRows,
    BatchItem,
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


def _samples_next_token(item: BatchItem) -> bool:
    """A prompt's chunk does not if it samples nothing, or if it samples only to score the prompt."""
    return 1 <= len(item.samples) <= 1 + len(item.drafts)


def _next_runs(items: Sequence[BatchItem], tokens: list[int], lookback: int) -> list[list[int]]:
    """For each item, the last of its sampled tokens that stands, preceded by the `lookback` earlier ones."""
    runs = []
    first = 0
    for item in items:
        sampled = tokens[first : first + len(item.samples)]
        first += len(sampled)
        accepted = item.accepted_drafts(sampled)
        ids = item.ids(lookback)
        end = len(ids) - (len(sampled) - 1 - accepted)
        runs.append([*ids[end - lookback : end], sampled[accepted]])
    return runs


class Runner:
    """Is given work, and returns its result. It knows nothing of requests, and commits nothing.

    It owns a runner for each segment, and the open window if there is one. It is the `Tenant` of unused KV pages and
    state buffers. One thread at a time may call it, but any may read `limits`, `total_cost`, `changes` and
    `frames_in_service`.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self.limits = loaded.limits
        self.total_cost = Cost()  # of all the work since loading
        self.changes = 0  # It counts the calls that may have moved experts.
        self._loaded = loaded
        self._runners = [SegmentRunner(segment, loaded.audit) for segment in loaded.segments]
        self._last = self._runners[-1]  # It samples, and it has the MTP head and the vision tower.
        self._steps = Pipeline(self._runners) if len(self._runners) > 1 else self._last
        self._readers = [reader for segment in loaded.segments for reader in segment.table_readers]
        self._window: Window | None = None
        self._tower = TowerRunner(loaded.tower, self._last.segment, loaded.config) if loaded.tower else None
        others = len(self._runners) - 1
        self._leg_threads = fixed_pool(others, "outcrop-leg") if others else None
        self._read_ahead = fixed_pool(READ_AHEAD_THREADS, "outcrop-read-ahead")

    def run(self, work: Work, meanwhile: Callable[[], None] = _nothing) -> Result:
        """`meanwhile` is called once before the wait for the device, and must neither raise nor use the device.

        A `DraftStep` is too short to hide other work, and does not call it. If the model's file has been written to,
        there is no result, and that is the error whatever else went wrong.
        """
        try:
            if isinstance(work, Step):
                for item in work.items:
                    if item.read_ahead:
                        item.read_ahead.give_way(item.memory.length + item.count)
                result = self._steps.run_step(work, meanwhile)
                self._start_next_rows(work.items, result.tokens)
            elif isinstance(work, DraftStep):
                result = self._last.run_draft_step(work.items)
                self._start_next_rows(work.items, result.tokens)
            elif isinstance(work, WindowTurn):
                result = self._run_window_turn(work, meanwhile)
            elif isinstance(work, AwaitRows):
                result = self._await_rows(work, meanwhile)
            elif isinstance(work, Encode):
                result = self._encode(work, meanwhile)
            else:
                result = self._refill(meanwhile)
        finally:
            if self._tower and not isinstance(work, Encode):
                self._tower.forget_weights()
            self._loaded.layout.file.check_unchanged()
        self.total_cost = self.total_cost.plus(result.cost)
        self.changes += 1
        return result

    def _start_next_rows(self, items: Sequence[BatchItem], tokens: list[int]) -> None:
        """The disk can look for the rows of sampled or guessed tokens while the next step is being prepared."""
        if not all(map(_samples_next_token, items)):
            return
        for reader in self._readers:
            if len(items) <= reader.max_started_tokens:
                reader.start(_next_runs(items, tokens, reader.table.lookback))

    def _encode(self, work: Encode, meanwhile: Callable[[], None]) -> Result:
        assert self._tower and not self._window
        meanwhile()
        began = time.perf_counter()
        segment = self._last.segment
        tile = Tile(work.span.rows, work.span.cols)
        lent_bytes = self._last.lend_all_but(segment.plan.frames_beside(self._tower.loan(tile)))
        embeddings = self._tower.encode(tile, work.pixels)
        segment.trace.add("steps", "image", began, rows=tile.tokens)
        cost = Cost(busy_ns=int(1e9 * (time.perf_counter() - began)), lent_bytes=lent_bytes)
        return Result([], cost, embeddings=embeddings)

    def _await_rows(self, work: AwaitRows, meanwhile: Callable[[], None]) -> Result:
        meanwhile()
        began = time.perf_counter()
        work.read_ahead.wait(work.end, work.patience)
        return Result([], Cost.of_waiting(time.perf_counter() - began))

    def _run_window_turn(self, turn: WindowTurn, meanwhile: Callable[[], None]) -> Result:
        lent_bytes = 0
        if not self._window:
            lent_bytes = sum(runner.lend_for_window(turn.item.count) for runner in self._runners)
            self._window = self._open_window(turn.item)
        meanwhile()
        result = self._window.advance(turn)
        result.cost = result.cost._replace(lent_bytes=lent_bytes)
        if result.window_progress is None:
            self.close_window(completed=True)
        return result

    def _open_window(self, item: BatchItem) -> Window:
        parts = choose_parts(item, self._loaded.plan.chunk, [runner.window_costs for runner in self._runners])
        legs = [runner.open_leg(item, parts) for runner in self._runners]
        return Window(legs, len(parts), self._loaded.layout.layers, self._leg_threads)

    def close_window(self, completed: bool = False) -> None:
        """Closes the open window, if there is one. Its sequence's memory is as it was before the window."""
        self._window = None
        for runner in self._runners:
            runner.close_leg(completed)

    @property
    def window_costs(self) -> WindowCosts:
        """Those of a window that passes through the segments in one part."""
        return WindowCosts._make(map(sum, zip(*(runner.window_costs for runner in self._runners), strict=True)))

    @property
    def frames_in_service(self) -> list[int]:
        """How many of the expert frames in each segment's arena are not lent."""
        return [runner.frames_in_service for runner in self._runners]

    @property
    def can_refill(self) -> bool:
        """Whether some expert frames are lent or may be empty, and no window is open."""
        return any(runner.can_refill for runner in self._runners)

    def _refill(self, meanwhile: Callable[[], None]) -> Result:
        meanwhile()
        runners = [runner for runner in self._runners if runner.can_refill]
        for runner in runners:
            runner.start_refill()
        for runner in runners:
            runner.finish_refill()
        return Result([], Cost())

    @property
    def wants_room(self) -> bool:
        return any(segment.extra.wants_room for segment in self._loaded.segments if segment.extra)

    def mark_unused(self, unit: Unit, numbers: Collection[int]) -> None:
        for segment in self._loaded.segments:
            if segment.extra:
                segment.extra.mark_unused(unit, numbers)

    def mark_used(self, unit: Unit, numbers: Collection[int]) -> None:
        for runner in self._runners:
            runner.mark_used(unit, numbers)
        self.changes += 1

    def logits(self, sample: int) -> NDArray[np.float32]:
        """Returns the logits from which the last result's token of that index was sampled. Its item must want them."""
        return self._last.logits(sample)

    def read_ahead(self, tokens: Sequence[int], start: int) -> ReadAhead:
        """Returns the means to read these tokens' rows of the tables in the background, from that position on."""
        return BackgroundReads(self._readers, self._read_ahead, tokens, start)

    def expert_places(self) -> Places | None:
        """Returns where each expert is now, or None for a dense model."""
        parts = [places for runner in self._runners if (places := runner.expert_places())]
        if not parts:
            return None
        return Places(
            vram=np.concatenate([part.vram for part in parts]),
            ram=np.concatenate([part.ram for part in parts]),
            heat=np.concatenate([part.heat for part in parts]),
        )

    def save_profile(self) -> None:
        """Stores how hot each expert is, so that the next start begins with the hottest."""
        places = self.expert_places()
        if places:
            profile.save(self._loaded.layout.file, places.heat)

    def close(self) -> None:
        """Ends its threads. The loaded model may be closed after that."""
        self.close_window()
        for runner in self._runners:
            runner.close()
        if self._leg_threads:
            self._leg_threads.shutdown()
        self._read_ahead.shutdown(cancel_futures=True)
