"""A window's way through one segment: a part at a time, and each part a layer at a time."""

import time
from concurrent.futures import Executor

from outcrop.runner.deliveries import Deliveries
from outcrop.runner.launcher import Launcher
from outcrop.runner.pieces import cut, piece
from outcrop.runner.segment import LayerProgram, Segment
from outcrop.runner.work import BatchItem, Cost, Result, WindowCosts


class Leg:
    """Owns the place that it has reached, the parked residuals, and the deliveries of experts that are under way.

    A segment whose plan has no windows takes each chunk through an ordinary step, as if that were its only layer. The
    loan must have been made before the leg opens. One thread at a time may call it.
    """

    def __init__(
        self, segment: Segment, launcher: Launcher, feeder: Executor, item: BatchItem, parts: list[range]
    ) -> None:
        plan = segment.plan
        assert not plan.window or item.count <= plan.window.tokens
        self.part = 0  # So many parts have left the segment.
        self.layer = 0
        self.deliveries = Deliveries(segment, feeder)
        self._segment = segment
        self._launcher = launcher
        self._layers = segment.layers or [LayerProgram(segment.steps[-1], experts=None)]
        self._parts = parts
        chunk = plan.chunk if plan.window else min(plan.chunk, plan.step_rows)
        self._chunks = [run for part in parts for run in cut(item, part, chunk)]
        self._next_chunk = 0
        self._first_chunk = 0  # of the part
        self._token_layers = 0  # Each token counts once for every layer that it has passed.
        self._computing_ns = 0

        self._parked = segment.outbox.of_window
        if plan.window and not plan.window.in_ram:
            loan = plan.window.base + plan.window.stages * plan.window.stage_bytes + item.count * plan.needs.residual
            self._parked = segment.arena + plan.arena - loan

    @property
    def work_done(self) -> int:
        """The tokens that have passed through each of the segment's layers, added up."""
        return self._token_layers * len(self._segment.layout.own_layers) // len(self._layers)

    @property
    def costs(self) -> WindowCosts:
        """What it has measured. That is complete after its last chunk."""
        tokens = self._parts[-1].stop
        return WindowCosts(self.deliveries.seconds / len(self._parts), self._computing_ns / 1e9 / tokens)

    def advance(self, item: BatchItem, patience: float) -> tuple[bool, Result]:
        """Takes the next chunk through the current layer, if its inputs arrive in time. Returns whether they did."""
        layer = self._layers[self.layer]
        self.deliveries.order()
        arrived, cost = self._await_inputs(item, layer, patience)
        if not arrived:
            return False, Result([], cost)
        if layer.experts and self._next_chunk == self._first_chunk:
            cost = cost.plus(self._take_experts())
        result = self._run_chunk(item, layer)
        self._computing_ns += result.cost.busy_ns
        result.cost = result.cost.plus(cost)
        self._move_on(layer)
        return True, result

    def _await_inputs(self, item: BatchItem, layer: LayerProgram, patience: float) -> tuple[bool, Cost]:
        """Waits for the next chunk's experts and rows. Returns whether they have arrived, and what that cost."""
        began = time.perf_counter()
        arrived = not layer.experts or self.deliveries.wait(patience)
        # The rows of all tables are read ahead together, so what the first segment has waited for serves the others.
        if arrived and item.read_ahead and layer.program.recording.tables and self._segment.layout.starts_model:
            arrived = item.read_ahead.wait(item.memory.length + self._chunks[self._next_chunk].stop, patience)
        return arrived, Cost.of_waiting(time.perf_counter() - began)

    def _take_experts(self) -> Cost:
        delivery = self.deliveries.first()
        self._segment.step_buffers.write_staged_experts(delivery.addresses)
        return Cost(pull_bytes=delivery.pcie_bytes, disk_bytes=delivery.disk_bytes)

    def _run_chunk(self, item: BatchItem, layer: LayerProgram) -> Result:
        segment = self._segment
        source = segment.inbox.of_window if self.layer == 0 else self._parked
        target = segment.outbox.of_window if layer is self._layers[-1] else self._parked
        rows = self._chunks[self._next_chunk]
        segment.step_buffers.write_parking(source, layer.program.recording.residual, target, rows)

        chunk = piece(item, self._chunks, self._next_chunk, segment.layout.capacity.spare_state)
        # The last chunk may keep staged experts for the answer, since the window is then done with this layer.
        frozen = range(0) if rows is self._chunks[-1] else self.deliveries.frozen
        self._launcher.describe(layer.program, [chunk], f"layer {segment.layout.own_layers[self.layer]}", frozen)
        self._launcher.start()
        return self._launcher.finish()

    def _move_on(self, layer: LayerProgram) -> None:
        rows = self._chunks[self._next_chunk]
        self._token_layers += len(rows)
        self._next_chunk += 1
        if rows.stop < self._parts[self.part].stop:
            return
        if layer.experts:
            self.deliveries.release()
        if layer is not self._layers[-1]:
            self.layer += 1
            self._next_chunk = self._first_chunk
            return
        self.part += 1
        self.layer = 0
        self._first_chunk = self._next_chunk
        if self.part < len(self._parts):
            self.deliveries.start_again()
