"""Takes a step through several segments, in micro-batches where that keeps more of them busy."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from outcrop.errors import OutcropError
from outcrop.runner.micro_batches import Batch, MicroBatcher
from outcrop.runner.segment_runner import SegmentRunner
from outcrop.runner.work import Cost, Result, Step


class Pipeline:
    """Only the runner's thread may call it.

    A step goes in beats. In each, every micro-batch that has entered moves on by one segment:

        beat        0  1  2
        segment 0   A  B
        segment 1      A  B
    """

    def __init__(self, runners: Sequence[SegmentRunner]) -> None:
        self._runners = runners
        self._batcher = MicroBatcher([runner.segment for runner in runners])

    def run_step(self, step: Step, meanwhile: Callable[[], None]) -> Result:
        began = time.perf_counter()
        batches = self._batcher.split(step.items, window_is_open=self._runners[0].in_window)
        try:
            tokens, cost = self._run_beats(batches, step.may_refill, meanwhile)
        except BaseException:
            self._let_all_end()
            raise
        seconds = time.perf_counter() - began
        self._batcher.learn(seconds)
        return Result(tokens, cost._replace(busy_ns=int(1e9 * seconds)))

    def _run_beats(
        self, batches: list[Batch], may_refill: bool, meanwhile: Callable[[], None]
    ) -> tuple[list[int], Cost]:
        runners = self._runners
        first_rows = list(accumulate((sum(item.count for item in batch) for batch in batches), initial=0))
        tokens = []
        cost = Cost()
        runners[0].prepare_step(batches[0], may_refill)
        for beat in range(len(batches) + len(runners) - 1):
            busy = [(runner, beat - place) for place, runner in enumerate(runners) if 0 <= beat - place < len(batches)]
            for runner, batch in busy:
                if batch > 0:
                    runner.prepare_step(batches[batch], may_refill, first_rows[batch])
                runner.start_step()
            if beat + 1 < len(runners):  # The next segment to join is idle, so its first micro-batch is prepared now.
                runners[beat + 1].prepare_step(batches[0], may_refill)
            if beat == 0:
                meanwhile()
            for runner, _ in busy:
                result = runner.finish_step()
                tokens += result.tokens  # Only the last segment has any.
                cost = cost.plus(result.cost)
        return tokens, cost

    def _let_all_end(self) -> None:
        """One segment has failed, and others may still use memory that is about to be freed."""
        for runner in self._runners:
            with suppress(OutcropError):
                runner.segment.device.wait()
