"""A long run of one prompt, taken through the model a layer at a time, so that each expert is brought only once."""

import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from outcrop.experts.prefetch import Delivery, Feed
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.runner import Runner
from outcrop.runner.step_buffers import BatchItem


class Window:
    """Until it ends, its sequence's own state is untouched, and other steps must be `paused` ones."""

    def __init__(self, runner: Runner, part: BatchItem) -> None:
        plan, window = runner.plan, runner.plan.window
        assert window and runner.homes and part.count <= window.tokens
        self.runner, self.part, self.layer = runner, part, 0
        runner.lend(plan.window_slots(part.count))
        places = runner.homes.tiers.places(runner.loans.slots if runner.loans else 0)
        self._feed = Feed(runner.homes.tiers, runner.disk, window, places, runner.trace)
        self._feeder, self._coming = ThreadPoolExecutor(1, "outcrop-feeder"), list[Future[Delivery]]()
        self._ahead, self._done = window.stages, 0  # tokens of this layer
        below = window.base + window.stages * window.stage_bytes + part.count * plan.needs.residual
        self._parked = runner.arena + plan.arena - below if runner.parking is None else runner.parking.ctypes.data
        self._order()

    @property
    def progress(self) -> int:
        """The work done on its sequence, in tokens."""
        return self.part.holding.length + (self.part.count * self.layer + self._done) // len(self.runner.layers)

    def _order(self) -> None:
        """A layer's experts may set out once the layer whose stage they take is done."""
        for layer in self.runner.layout.experts[
            len(self._coming) : min(self.layer + self._ahead, len(self.runner.layers))
        ]:
            self._coming.append(self._feeder.submit(self._feed, layer))

    def advance(self, seconds: float = math.inf) -> list[int] | None:
        """Runs one layer, or as much of it as starts within that time. After the last, returns the tokens drawn."""
        runner, coming, began = self.runner, self._coming[self.layer], time.perf_counter()
        arrived = wait([coming], min(seconds, threading.TIMEOUT_MAX)).done
        waited = int(1e9 * (time.perf_counter() - began))
        runner.totals.update(transfer_ns=waited, busy_ns=waited)
        if not arrived:
            return None
        if not self._done:
            runner.totals.update(pull_bytes=coming.result().pcie_bytes, disk_bytes=coming.result().disk_bytes)
        runner.exchange["given"][:] = coming.result().given
        tokens = self._run_chunk()
        while self._done < self.part.count and time.perf_counter() - began < seconds:
            tokens = self._run_chunk()
        if self._done == self.part.count:
            self.layer, self._done = self.layer + 1, 0
            self._order()
        return tokens if self.layer == len(runner.layers) else None

    def _run_chunk(self) -> list[int]:
        runner, part, first, program = self.runner, self.part, self._done, self.runner.layers[self.layer]
        count, left = min(runner.plan.chunk, part.count - first), (part.count - first - 1) // runner.plan.chunk
        # The state goes back and forth between two slots, and ends in the one that a commit expects.
        turns = part.holding.slots[1], runner.layout.state_slots - 1
        slots = [turns[1 - left % 2] if first else part.holding.slots[0], turns[left % 2]]
        holding = SequenceMemory(slots, part.holding.pages, part.holding.length + first)
        x, parked = program[1].residual, self._parked + first * runner.plan.needs.residual
        nbytes = 4 * x.stride * count
        runner.exchange["parking"][:] = [(parked, x.address, nbytes), (x.address, parked, nbytes)]
        piece = BatchItem(part.tokens, holding, count, () if left else part.draws, part.marks)
        runner.launch(program, [piece], True, f"layer {self.layer}")
        self._done += count
        return runner.finish()

    def close(self) -> None:
        """Waits for copies in flight, since they land in slots that are about to return to service."""
        self._feeder.shutdown(cancel_futures=True)
