"""Starts one recorded program on the device, waits for it, and measures it."""

import operator
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.kernels.args import constant
from outcrop.runner.segment import Program, Segment
from outcrop.runner.work import BatchItem, Cost, Result

TIMED_OUT = constant("LANES_TIMED_OUT")
MAX_REPEATS = 60


class Launcher:
    """Has at most one program in hand, for which one thread calls `describe`, `start` and `finish`."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._buffers = segment.step_buffers
        self._lane_totals = self._buffers.lane_totals()
        self._adapter_scales: tuple[float, ...] = ()
        self._track = segment.trace.open_track(f"steps of segment {segment.number}") if segment.number else "steps"
        # The rest describes the latest program.
        self._program = segment.steps[0]
        self._name = ""
        self._rows = 0
        self._samples = 0
        self._began = 0.0
        self._host_seconds = 0.0

    def describe(self, program: Program, items: Sequence[BatchItem], name: str, frozen: range) -> None:
        """`name` labels it in the trace. No expert changes its place in the `frozen` layers."""
        loans = self._segment.loans
        experts = self._segment.experts
        self._program = program
        self._name = name
        began = time.perf_counter()
        if items[0].adapter_scales != self._adapter_scales:
            self._set_adapter_scales(items[0].adapter_scales)
        self._rows, self._samples = self._buffers.write_batch(items, program.recording.tables)
        extra_frames = len(experts.tiers.vacancies) if experts else 0
        self._buffers.write_cache_state(loans.frames if loans else 0, extra_frames, frozen)
        self._host_seconds = time.perf_counter() - began

    def start(self) -> None:
        segment = self._segment
        self._began = time.perf_counter() - self._host_seconds  # The wait for another segment does not count.
        if segment.loans:
            segment.pool.expect_requests(True)
        self._launch()

    def _launch(self) -> None:
        """The program may read any frame of RAM, so the exchanges that the last one asked for must be complete."""
        segment = self._segment
        if segment.experts and segment.experts.cpu:
            segment.pool.finish_exchanges(segment.experts.cpu.mailbox.address)
        segment.device.start(self._program.prepared)

    def _set_adapter_scales(self, scales: tuple[float, ...]) -> None:
        segment = self._segment
        segment.layout.constants.set_adapter_scales(segment.device, scales)
        if segment.experts and segment.experts.cpu:
            segment.experts.cpu.set_adapter_scales(segment.pool, scales)
        self._adapter_scales = scales

    def finish(self) -> Result:
        segment = self._segment
        try:
            has_late_masks = self._buffers.write_late_masks()
            self._complete(has_late_masks)
            self._repeat_while_late(has_late_masks)
        finally:
            if segment.loans:
                segment.pool.expect_requests(False)
        busy_ns = int(1e9 * (time.perf_counter() - self._began))
        host_ns = int(1e9 * self._host_seconds)
        segment.trace.add(self._track, self._name, self._began, rows=self._rows)
        segment.disk.check()
        if self._buffers.failure():
            raise OutcropError("Experts did not reach the GPU in time. Check the disk, and that RAM is not swapping.")
        before = self._lane_totals
        self._lane_totals = self._buffers.lane_totals()
        cost = Cost._make([*map(operator.sub, self._lane_totals, before), host_ns, busy_ns, 0])
        return Result(self._buffers.tokens(self._samples), cost)

    def _complete(self, has_late_masks: bool) -> None:
        """Waits for the program. If it has sampled without its masks, the sampler runs once more."""
        device = self._segment.device
        if has_late_masks:
            device.start(self._program.resampling)
        device.wait()

    def _repeat_while_late(self, has_late_masks: bool) -> None:
        """Under a display's watchdog, a kernel soon gives up waiting for the CPU. The step then runs again."""
        segment = self._segment
        experts = segment.experts
        if not experts or not experts.cpu or not segment.device.capabilities.has_watchdog:
            return
        for _ in range(MAX_REPEATS):
            if self._buffers.failure() != TIMED_OUT or not experts.cpu.catch_up(segment.pool):
                return
            experts.tiers.forget_failure()
            self._launch()
            self._complete(has_late_masks)

    def logits(self, sample: int) -> NDArray[np.float32]:
        """They are valid until the next program starts."""
        logits = self._program.recording.logits
        assert logits, "The latest program sampled nothing."
        row = np.empty(logits.cols, np.float32)
        self._segment.device.read(logits.address + row.itemsize * sample * logits.stride, row)
        return row
