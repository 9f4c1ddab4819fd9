"""A long run of one prompt, taken through the model a layer at a time, so that each expert is brought only once."""

import time
from bisect import bisect_right
from concurrent.futures import Executor
from dataclasses import replace

from outcrop.memory.pools import SequenceMemory
from outcrop.runner.deliveries import Deliveries
from outcrop.runner.launcher import Launcher
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.work import BatchItem, Cost, Result, WindowCosts, WindowTurn


def _chunk_ends(item: BatchItem, chunk: int) -> list[int]:
    """They are counted from the item's first token."""
    ends = []
    done = 0
    while done < item.count:
        done += item.images.whole_count(item.memory.length + done, min(chunk, item.count - done))
        ends.append(done)
    return ends


class Window:
    """Owns the place that it has reached, the parked residuals, and the deliveries of experts that are under way.

    The sequence's committed state is untouched until the scheduler commits the whole window, so a window can be given
    up at any turn. Its loan must have been made before it opens. Only the runner's thread may call it.
    """

    def __init__(
        self, loaded: LoadedModel, launcher: Launcher, feeder: Executor, item: BatchItem, frames_in_service: int
    ) -> None:
        plan = loaded.plan
        tokens = item.count
        assert plan.window and tokens <= plan.window.tokens
        self.deliveries = Deliveries(loaded, feeder, frames_in_service)
        self._loaded = loaded
        self._launcher = launcher
        self._tokens = tokens
        self._chunk_ends = _chunk_ends(item, plan.chunk)
        self._layer = 0
        self._done = 0  # tokens that have passed through the current layer
        self._computing_ns = 0

        if loaded.parked_residuals is None:
            loan = plan.window.base + plan.window.stages * plan.window.stage_bytes + tokens * plan.needs.residual
            self._parked = loaded.arena + plan.arena - loan
        else:
            self._parked = loaded.parked_residuals.ctypes.data

    @property
    def costs(self) -> WindowCosts:
        """What it has measured. That is complete after its last turn."""
        return WindowCosts(self.deliveries.seconds, self._computing_ns / 1e9 / self._tokens)

    def advance(self, turn: WindowTurn) -> Result:
        began = time.perf_counter()
        item = turn.item
        layers = self._loaded.layers
        has_experts = layers[self._layer].experts is not None
        self.deliveries.order()
        result = Result([], Cost())
        cost = Cost()
        while self._done < item.count:
            arrived, waiting = self._await_inputs(item, has_experts, min(turn.patience, turn.seconds))
            cost = cost.plus(waiting)
            if not arrived:
                break
            if has_experts and not self._done:
                cost = cost.plus(self._take_experts())
            result = self._run_chunk(item)
            cost = cost.plus(result.cost)
            self._computing_ns += result.cost.busy_ns
            if time.perf_counter() - began >= turn.seconds:
                break
        if self._done == item.count:
            self._layer += 1
            self._done = 0
            if has_experts:
                self.deliveries.release()
        if self._layer == len(layers):
            return Result(result.tokens, cost)
        progress = item.memory.length + (item.count * self._layer + self._done) // len(layers)
        return Result([], cost, window_progress=progress)

    def _await_inputs(self, item: BatchItem, has_experts: bool, patience: float) -> tuple[bool, Cost]:
        """Waits for the next chunk's experts and rows. Returns whether they have arrived, and what that cost."""
        began = time.perf_counter()
        arrived = not has_experts or self.deliveries.wait(patience)
        if arrived and item.read_ahead and self._loaded.layers[self._layer].program.recording.tables:
            end = item.memory.length + min(self._done + self._loaded.plan.chunk, item.count)
            arrived = item.read_ahead.wait(end, patience)
        return arrived, Cost.of_waiting(time.perf_counter() - began)

    def _take_experts(self) -> Cost:
        delivery = self.deliveries.first()
        self._loaded.step_buffers.write_staged_experts(delivery.addresses)
        return Cost(pull_bytes=delivery.pcie_bytes, disk_bytes=delivery.disk_bytes)

    def _run_chunk(self, item: BatchItem) -> Result:
        plan = self._loaded.plan
        program = self._loaded.layers[self._layer].program
        number = bisect_right(self._chunk_ends, self._done)
        count = self._chunk_ends[number] - self._done
        later_chunks = len(self._chunk_ends) - number - 1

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
        chunk = replace(item, memory=memory, count=count, samples=samples)
        # The last chunk may keep staged experts for the answer, since the window is then done with this layer.
        frozen = self.deliveries.frozen if later_chunks else range(0)
        self._launcher.start(program, [chunk], f"layer {self._layer}", frozen)
        self._done += count
        return self._launcher.finish()
