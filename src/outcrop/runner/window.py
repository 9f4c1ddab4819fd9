"""A long run of one prompt, taken through the model a layer at a time, so that each expert is brought only once."""

import logging
import time
from collections import deque
from concurrent.futures import Executor, Future, wait

from outcrop.errors import OutcropError
from outcrop.experts.prefetch import Delivery, Prefetcher
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.launcher import Launcher
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.work import BatchItem, Cost, Result

log = logging.getLogger("outcrop")
MAX_DELIVERY_SECONDS = 300  # If one layer's experts take longer than this, the disk or the GPU has hung.


class Window:
    """Owns the place that it has reached, the parked residuals, and the deliveries of experts that are under way.

    The sequence's committed state is untouched until the scheduler commits the whole window, so a window can be given
    up at any turn. Its loan must have been made before it opens. Only the runner's thread may call it.
    """

    def __init__(
        self, loaded: LoadedModel, launcher: Launcher, feeder: Executor, tokens: int, frames_in_service: int
    ) -> None:
        plan = loaded.plan
        assert plan.window and loaded.experts and tokens <= plan.window.tokens
        self._loaded = loaded
        self._launcher = launcher
        self._feeder = feeder
        self._layer = 0
        self._done = 0  # tokens that have passed through the current layer
        self._waited_seconds = 0.0  # for the current layer's experts

        tiers = loaded.experts.tiers
        self._prefetch = Prefetcher(tiers, loaded.disk, plan.window, tiers.places(frames_in_service), loaded.trace)
        self._stages = plan.window.stages
        self._unordered = deque(layer.experts for layer in loaded.layers if layer.experts)
        self._deliveries: deque[Future[Delivery]] = deque()  # The first is for the next layer that has experts.

        if loaded.parked_residuals is None:
            loan = plan.window.base + self._stages * plan.window.stage_bytes + tokens * plan.needs.residual
            self._parked = loaded.arena + plan.arena - loan
        else:
            self._parked = loaded.parked_residuals.ctypes.data
        self._order_experts()

    def _order_experts(self) -> None:
        """Each delivery occupies a stage, from the time that it sets out until its layer is done."""
        while self._unordered and len(self._deliveries) < self._stages:
            self._deliveries.append(self._feeder.submit(self._prefetch, self._unordered.popleft()))

    def advance(self, item: BatchItem, seconds: float) -> Result:
        """Runs the rest of one layer, or as much of it as starts within that time."""
        began = time.perf_counter()
        has_experts = self._loaded.layers[self._layer].experts is not None
        cost = Cost()
        if has_experts:
            arrived, cost = self._receive_experts(seconds)
            if not arrived:
                return Result([], cost, window_progress=self._progress(item))
        while True:
            result = self._run_chunk(item)
            cost = cost.plus(result.cost)
            if self._done == item.count or time.perf_counter() - began >= seconds:
                break
        if self._done == item.count:
            self._layer += 1
            self._done = 0
            if has_experts:
                self._deliveries.popleft()
                self._order_experts()
        if self._layer == len(self._loaded.layers):
            return Result(result.tokens, cost)
        return Result([], cost, window_progress=self._progress(item))

    def _progress(self, item: BatchItem) -> int:
        return item.memory.length + (item.count * self._layer + self._done) // len(self._loaded.layers)

    def _receive_experts(self, seconds: float) -> tuple[bool, Cost]:
        """Waits for the current layer's experts. Returns whether they have arrived, and what that cost."""
        began = time.perf_counter()
        coming = self._deliveries[0]
        timeout = min(seconds, MAX_DELIVERY_SECONDS)
        arrived = bool(wait([coming], timeout).done)
        waited_ns = int(1e9 * (time.perf_counter() - began))
        cost = Cost(transfer_ns=waited_ns, busy_ns=waited_ns)
        if arrived:
            self._waited_seconds = 0.0
            delivery = coming.result()
            self._loaded.step_buffers.write_staged_experts(delivery.addresses)
            if not self._done:
                cost = cost._replace(pull_bytes=delivery.pcie_bytes, disk_bytes=delivery.disk_bytes)
        else:
            # The clock is not used, since it also runs while the process is suspended.
            self._waited_seconds += timeout
            if self._waited_seconds >= MAX_DELIVERY_SECONDS:
                raise OutcropError("A layer's experts did not arrive. Check the disk, and that RAM is not swapping.")
        return arrived, cost

    def _run_chunk(self, item: BatchItem) -> Result:
        plan = self._loaded.plan
        program = self._loaded.layers[self._layer].program
        count = min(plan.chunk, item.count - self._done)
        later_chunks = (item.count - self._done - 1) // plan.chunk

        # The recurrent state alternates between two buffers, and must end in the one that a commit expects.
        committed, final = item.memory.slots
        spare = self._loaded.layout.capacity.running_states - 1
        source, target = (final, spare) if later_chunks % 2 else (spare, final)
        if not self._done:
            source = committed
        memory = SequenceMemory([source, target], item.memory.pages, item.memory.length + self._done)

        residual = program.recording.residual
        parked = self._parked + self._done * plan.needs.residual
        self._loaded.step_buffers.write_parking(parked, residual.address, 4 * residual.stride * count)
        samples = () if later_chunks else item.samples
        chunk = BatchItem(item.tokens, memory, count, samples, item.marks)
        self._launcher.start(program, [chunk], f"layer {self._layer}", freeze_experts=True)
        self._done += count
        return self._launcher.finish()

    def close(self) -> None:
        """Waits for the copies in flight, since they land in frames that are about to return to service."""
        under_way = [delivery for delivery in reversed(self._deliveries) if not delivery.cancel()]
        for delivery in under_way:
            error = delivery.exception()
            if error:
                log.warning("Experts for a prompt that was given up could not be brought: %s", error)
        self._deliveries.clear()
