"""A long run of one prompt, taken through the model a layer at a time, so that each expert is brought only once."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from outcrop.engine.exchange import Part
from outcrop.engine.runner import Runner
from outcrop.experts.feed import Delivery, Feed
from outcrop.layout.pools import Holding


class Window:
    """Until it ends, its sequence's own state is untouched, and other steps must be `paused` ones."""

    def __init__(self, runner: Runner, part: Part) -> None:
        plan, window = runner.plan, runner.plan.window
        assert window and runner.homes and part.count <= window.tokens
        self.runner, self.part, self.layer = runner, part, 0
        runner.lend(plan.window_slots(part.count))
        places = runner.homes.tiers.places(runner.loans.slots if runner.loans else 0)
        self._feed = Feed(runner.homes.tiers, runner.disk, window, places, runner.trace)
        self._feeder, self._coming = ThreadPoolExecutor(1, "outcrop-feeder"), list[Future[Delivery]]()
        self._ahead = window.stages
        below = window.base + window.stages * window.stage_bytes + part.count * plan.needs.residual
        self._parked = runner.arena + plan.arena - below if runner.parking is None else runner.parking.ctypes.data
        self._order()

    @property
    def progress(self) -> int:
        """The work done on its sequence, in tokens."""
        return self.part.holding.length + self.part.count * self.layer // len(self.runner.layers)

    def _order(self) -> None:
        """A layer's experts may set out once the layer whose stage they take is done."""
        for layer in self.runner.layout.experts[len(self._coming) : self.layer + self._ahead]:
            self._coming.append(self._feeder.submit(self._feed, layer))

    def advance(self) -> list[int] | None:
        """Runs one layer. After the last, returns the tokens drawn."""
        runner, part, began = self.runner, self.part, time.perf_counter()
        delivery, chunk = self._coming[self.layer].result(), runner.plan.chunk
        waited = int(1e9 * (time.perf_counter() - began))
        runner.totals.update(
            pull_bytes=delivery.pcie_bytes, disk_bytes=delivery.disk_bytes, transfer_ns=waited, busy_ns=waited
        )
        runner.exchange["given"][:] = delivery.given
        program, starts, state = runner.layers[self.layer], range(0, part.count, chunk), part.holding.slots[0]
        for left, first in zip(reversed(range(len(starts))), starts, strict=True):
            # The state goes back and forth between two slots, and ends in the one that a commit expects.
            slots = [state, state := runner.layout.state_slots - 1 if left % 2 else part.holding.slots[1]]
            count, holding = (
                min(chunk, part.count - first),
                Holding(slots, part.holding.pages, part.holding.length + first),
            )
            x, parked = program[1].residual, self._parked + first * runner.plan.needs.residual
            runner.exchange["parking"][:] = [
                (parked, x.address, 4 * x.stride * count),
                (x.address, parked, 4 * x.stride * count),
            ]
            piece = Part(part.tokens, holding, count, () if left else part.draws, part.marks)
            runner.launch(program, [piece], True, f"layer {self.layer}")
            tokens = runner.finish()
        self.layer += 1
        self._order()
        return tokens if self.layer == len(runner.layers) else None

    def close(self) -> None:
        """Waits for copies in flight, since they land in slots that are about to return to service."""
        self._feeder.shutdown(cancel_futures=True)
