"""Allocates a segment's memory, reads its weights and records its steps."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.experts.disk import Disk
from outcrop.experts.extra_frames import ExtraFrames
from outcrop.experts.lanes import ExpertRuntime
from outcrop.experts.loans import Loans
from outcrop.experts.promotion import Promoter
from outcrop.experts.tiers import Tiers
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device, OutOfMemoryError
from outcrop.kernels.memory import Region
from outcrop.memory import load as weights
from outcrop.memory.layout import Experts
from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Bucket, Plan
from outcrop.memory.plan.planner import make_plan
from outcrop.memory.vacancies import vacancies
from outcrop.runner.fitting import FittedSegment
from outcrop.runner.recorder import Recorder, Recording
from outcrop.runner.segment import LayerProgram, Program, Residuals, Segment
from outcrop.runner.step_buffers import StepBuffers
from outcrop.trace import Trace

log = logging.getLogger("outcrop")


def allocate(fitted: FittedSegment, device: Device) -> tuple[Plan, int]:
    """Returns the plan and the address of its arena. If the GPU refuses the arena, it plans again for less VRAM."""
    recorder, hardware = fitted
    needs = recorder.needs
    first_plan = make_plan(needs, hardware, recorder.config)
    plan = first_plan
    try:
        weights.allocate(recorder.layout, device)
        arena = _try_arena(plan, device)
        while arena is None:
            less_vram = max(plan.vram - max(plan.arena // 8, MIB), MIB)
            smaller = make_plan(needs, replace(hardware, vram=less_vram), replace(recorder.config, vram_reserve_mib=0))
            if not plan.has_vram or smaller.arena >= plan.arena:
                raise OutOfMemoryError(f"{device.name} has too little free memory for this model.")
            plan = smaller
            arena = _try_arena(plan, device)
    except OutOfMemoryError as error:
        raise OutcropError(" ".join(map(str, (error, *plan.warnings)))) from None
    if plan is not first_plan:
        log.warning(
            "The GPU ran out of memory, so the cache has %d slots and chunks %d tokens, not %d and %d.",
            plan.cache_frames,
            plan.chunk,
            first_plan.cache_frames,
            first_plan.chunk,
        )
    return plan, arena


def _try_arena(plan: Plan, device: Device) -> int | None:
    """Returns None if there is no room for the arena, or none would be left for the graphs."""
    try:
        if plan.has_vram and device.memory().free < plan.arena + plan.graphs:
            return None
        return device.allocate(plan.arena)
    except OutOfMemoryError:
        return None


class SegmentLoader:
    """Loads a model's segments in their order, and links each to the one before. It is for the loading thread."""

    def __init__(
        self,
        pool: Pool,
        trace: Trace,
        resources: ExitStack,
        heat: NDArray[np.float32],
        count_bytes: Callable[[int], None],
    ) -> None:
        """`resources` gets all that must be closed. `heat` is that of the whole model's experts: [layer, expert]."""
        self._pool = pool
        self._trace = trace
        self._resources = resources
        self._heat = heat  # Each segment takes its layers off the front.
        self._count_bytes = count_bytes
        self._loaded = 0
        self._outbox = Residuals()  # of the latest segment

    def load_next(self, recorder: Recorder, plan: Plan, device: Device, arena: int, pinning_limit: int) -> Segment:
        layout = recorder.layout
        config = recorder.config
        number = self._loaded
        self._loaded += 1
        disk = Disk(layout, self._pool)
        self._resources.callback(disk.close)
        weights.load(layout, device, disk.readers, self._count_bytes)
        step_buffers = recorder.step_buffers(plan.buckets[-1].rows)
        self._resources.callback(step_buffers.close)
        step_buffers.allocate(device, self._pool, number)
        inbox = self._outbox
        self._outbox = _allocate_outbox(plan, device)

        device.limit_pinning(pinning_limit)
        experts = self._load_experts(recorder, plan, device, arena, disk) if layout.experts else None
        loans = None
        if experts and experts.cpu:
            loans = Loans(experts.tiers, self._trace, pulls_misses=config.pcie_frac != 0)
        extra = None
        if experts and plan.extra_frames_per_layer:
            extra = ExtraFrames(experts.tiers, vacancies(layout), plan.extra_frames_per_layer)
        promoter = None
        if experts and experts.tiers.needs_promotion():
            promoter = Promoter(experts.tiers, self._trace)

        steps, layers, drafts = _record(recorder, plan, arena, step_buffers, experts, device)
        return Segment(
            number=number,
            layout=layout,
            plan=plan,
            device=device,
            pool=self._pool,
            trace=self._trace,
            disk=disk,
            arena=arena,
            step_buffers=step_buffers,
            inbox=inbox,
            outbox=self._outbox,
            experts=experts,
            loans=loans,
            extra=extra,
            promoter=promoter,
            steps=steps,
            layers=layers,
            drafts=drafts,
        )

    def _load_experts(self, recorder: Recorder, plan: Plan, device: Device, arena: int, disk: Disk) -> ExpertRuntime:
        layers = recorder.layout.experts
        tiers = Tiers(layers, plan, device, self._pool, arena, recorder.config.deterministic)
        self._resources.callback(tiers.close)
        experts = ExpertRuntime(tiers, disk, recorder.cpu_lane(plan.buckets[-1].rows), recorder.config.pcie_frac)
        if experts.cpu:
            experts.cpu.allocate(device, self._pool)
        heat, self._heat = np.split(self._heat, [len(layers)])
        tiers.fill(disk, heat, self._count_bytes)
        return experts


def _allocate_outbox(plan: Plan, device: Device) -> Residuals:
    step_bytes = plan.step_rows_in_ram * plan.needs.residual
    window_bytes = plan.window_rows_in_ram * plan.needs.residual
    if not step_bytes + window_bytes:
        return Residuals()
    start = device.allocate_shared(step_bytes + window_bytes).ctypes.data
    return Residuals(of_step=start, of_window=start + step_bytes)


def _record(
    recorder: Recorder, plan: Plan, arena: int, step_buffers: StepBuffers, experts: ExpertRuntime | None, device: Device
) -> tuple[list[Program], list[LayerProgram], list[Program]]:
    """Returns the programs of the buckets, of a window's layers, and of the MTP head."""

    def scratch(bucket: Bucket) -> Region:
        return Region(arena + plan.arena - bucket.buffers)

    recordings: list[Recording] = []
    for bucket in plan.buckets:
        recordings.append(
            recorder.record_step(bucket.rows, scratch(bucket), step_buffers, experts, bucket.stage_frames)
        )
    largest = plan.buckets[-1]
    window_layers = recorder.layout.own_layers if plan.window else range(0)
    for layer in window_layers:
        recordings.append(recorder.record_window_layer(layer, largest.rows, scratch(largest), step_buffers, experts))
    for rows in recorder.draft_rows:
        recordings.append(recorder.record_draft(rows, scratch(plan.buckets[0]), step_buffers, experts))

    # One call prepares them all, so that a GPU compiles their kernels in parallel.
    prepared = device.prepare([recording.launches for recording in recordings])
    programs = (Program(*pair) for pair in zip(prepared, recordings, strict=True))

    steps = [next(programs) for _ in plan.buckets]
    if recorder.samples and plan.has_vram:
        resamplings = device.prepare([step.recording.resampling(step_buffers) for step in steps])
        steps = [replace(step, resampling=each) for step, each in zip(steps, resamplings, strict=True)]
    experts_of = {_layer_number(each): each for each in recorder.layout.experts}
    layers = [LayerProgram(next(programs), experts_of.get(layer)) for layer in window_layers]
    return steps, layers, list(programs)


def _layer_number(experts: Experts) -> int:
    """GGUF names a layer's tensors `blk.N.…`. `experts.index` is another number, since it skips dense layers."""
    tensor, _ = experts.sources[0]
    return int(tensor.name.split(".")[1])
