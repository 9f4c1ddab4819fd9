"""A long run of one prompt, taken through the model a layer at a time, so that each expert is brought only once.

Where several segments share the model, the run is cut into *parts*, so that each segment can work on another part.
Each part has the experts brought again.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, wait
from functools import reduce

from outcrop.kernels.memory import ceil_div
from outcrop.runner.leg import Leg
from outcrop.runner.pieces import cut
from outcrop.runner.work import BatchItem, Cost, Result, WindowCosts, WindowTurn

MAX_PARTS = 16
MIN_PART_TOKENS = 1024  # A part that is shorter than a chunk has at least these, or unpacking experts would dominate.


def choose_parts(item: BatchItem, chunk: int, costs: Sequence[WindowCosts]) -> list[range]:
    """Cuts the item's tokens so that they should leave the last segment soonest. `costs` are each segment's."""

    def seconds(parts: int) -> float:
        per_segment = [each.seconds(ceil_div(item.count, parts)) for each in costs]
        return sum(per_segment) + (parts - 1) * max(per_segment)

    most = min(item.count // min(chunk, MIN_PART_TOKENS), MAX_PARTS) if len(costs) > 1 else 1
    parts = min(range(1, max(most, 1) + 1), key=seconds)
    return cut(item, range(item.count), ceil_div(item.count, parts))


class Window:
    """Owns a leg for each segment. Only the runner's thread may call it, and between turns no leg is running.

    The sequence's committed state is untouched until the scheduler commits the whole window, so a window can be given
    up at any turn.
    """

    def __init__(self, legs: list[Leg], parts: int, layers: int, threads: Executor | None) -> None:
        """`layers` is the model's number of them. There must be a thread for each leg but the first."""
        self._legs = legs
        self._parts = parts
        self._layers = layers
        self._threads = threads

    def advance(self, turn: WindowTurn) -> Result:
        # A leg has work if the one before it has finished more parts.
        handed = [self._parts, *(leg.part for leg in self._legs)]
        ready = [leg for leg, parts in zip(self._legs, handed, strict=False) if leg.part < parts]
        for leg in self._legs:
            leg.deliveries.order()
        result = _finish_layer(ready[0], turn) if len(ready) == 1 else self._advance_together(ready, turn)
        if self._legs[-1].part == self._parts:
            return result
        progress = turn.item.memory.length + sum(leg.work_done for leg in self._legs) // self._layers
        return Result([], result.cost, window_progress=progress)

    def _advance_together(self, legs: list[Leg], turn: WindowTurn) -> Result:
        """The segments' layers take different times, so each goes on to its next without waiting for the others."""
        assert self._threads
        began = time.perf_counter()
        over = threading.Event()
        others = [self._threads.submit(_advance_beside_others, over, leg, turn) for leg in legs[1:]]
        try:
            cost = _advance_beside_others(over, legs[0], turn)
        finally:
            wait(others)
        cost = reduce(Cost.plus, (other.result() for other in others), cost)
        return Result([], cost._replace(busy_ns=int(1e9 * (time.perf_counter() - began))))


def _finish_layer(leg: Leg, turn: WindowTurn) -> Result:
    place = leg.part, leg.layer
    return _advance_until(leg, turn, lambda: (leg.part, leg.layer) != place)


def _advance_beside_others(over: threading.Event, leg: Leg, turn: WindowTurn) -> Cost:
    """The turn is over for all legs once its time is up, or one of them has ended its part, must wait, or fails."""
    part = leg.part
    try:
        return _advance_until(leg, turn, lambda: leg.part != part or over.is_set()).cost
    finally:
        over.set()


def _advance_until(leg: Leg, turn: WindowTurn, should_stop: Callable[[], bool]) -> Result:
    """Runs one chunk after another. It also stops when the turn's time is up, or a chunk's inputs are late."""
    deadline = time.perf_counter() + turn.seconds
    cost = Cost()
    while True:
        advanced, result = leg.advance(turn.item, min(turn.patience, turn.seconds))
        cost = cost.plus(result.cost)
        if not advanced or should_stop() or time.perf_counter() >= deadline:
            return Result(result.tokens, cost)
