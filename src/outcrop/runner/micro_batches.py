"""Decides whether a step passes through several segments whole, or as micro-batches that follow each other."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from outcrop.kernels.memory import ceil_div
from outcrop.runner.pieces import cut, piece
from outcrop.runner.segment import Segment
from outcrop.runner.work import BatchItem

MIN_PIECE_ROWS = 512  # With fewer rows, unpacking the weights once more would cost what the overlap gains.
PIECES_PER_SEGMENT = 4
TRIAL_INTERVAL = 64  # Once in so many steps, the way that has been slower is timed again.
NEW_TIME_WEIGHT = 0.25

Batch = Sequence[BatchItem]


@dataclass
class Race:
    """Finds out which is faster for one size of step: taking it whole, or split among its sequences.

    Each micro-batch reads all the dense weights, so a split pays only if most of the time goes to experts or attention.
    """

    row_seconds: dict[bool, float] = field(default_factory=dict)  # The key is whether the step was split.
    steps: int = 0

    def should_split(self) -> bool:
        self.steps += 1
        if len(self.row_seconds) < 2:
            return False in self.row_seconds
        split_is_faster = self.row_seconds[True] < self.row_seconds[False]
        return split_is_faster != (self.steps % TRIAL_INTERVAL == 0)

    def learn(self, was_split: bool, row_seconds: float) -> None:
        """A step can be held up, but never be faster than its way allows. So good news counts at once."""
        known = self.row_seconds.get(was_split, math.inf)
        if row_seconds > known:
            row_seconds = known + NEW_TIME_WEIGHT * (row_seconds - known)
        self.row_seconds[was_split] = row_seconds


class MicroBatcher:
    """Owns the times of earlier steps. Each `split` is followed by `learn`, unless the step fails."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = len(segments)
        self._spare_state = segments[0].layout.capacity.spare_state
        # Otherwise each piece of a prompt would bring the missing experts over PCIe again.
        self._cuts_prompts = all(each.plan.buckets[-1].frames == each.plan.needs.all_frames for each in segments)
        self._races: defaultdict[tuple[int, int], Race] = defaultdict(Race)
        self._timed: tuple[Race, bool, int] | None = None

    def split(self, items: Batch, window_is_open: bool) -> list[Batch]:
        """The micro-batches sample in the order of the items. All whose logits are wanted are in the last."""
        self._timed = None
        longest = max(items, key=lambda item: item.count)
        is_long_prompt = longest.count >= 2 * MIN_PIECE_ROWS and len(longest.samples) <= 1
        if is_long_prompt and self._cuts_prompts and not window_is_open:  # A window uses the spare state buffer.
            return self._with_prompt_in_pieces(items, longest)
        if len(items) == 1 or any(item.wants_logits for item in items):
            return [items]
        rows = sum(item.count for item in items)
        race = self._races[len(items).bit_length(), rows.bit_length()]
        splits = race.should_split()
        self._timed = race, splits, rows
        return self._by_sequence(items) if splits else [items]

    def learn(self, seconds: float) -> None:
        if self._timed:
            race, was_split, rows = self._timed
            race.learn(was_split, seconds / rows)

    def _with_prompt_in_pieces(self, items: Batch, prompt: BatchItem) -> list[Batch]:
        count = min(prompt.count // MIN_PIECE_ROWS, PIECES_PER_SEGMENT * self._segments)
        runs = cut(prompt, range(prompt.count), ceil_div(prompt.count, count))
        *earlier, last = (piece(prompt, runs, number, self._spare_state) for number in range(len(runs)))
        return [*([each] for each in earlier), [last if item is prompt else item for item in items]]

    def _by_sequence(self, items: Batch) -> list[Batch]:
        count = min(self._segments, len(items))
        bounds = [len(items) * number // count for number in range(count + 1)]
        return [items[first:end] for first, end in pairwise(bounds)]
