"""The start-up: opens the devices, plans the memory, reads the weights and records the steps."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.experts import profile
from outcrop.experts.disk import Disk
from outcrop.experts.lanes import ExpertRuntime
from outcrop.experts.loans import Loans
from outcrop.experts.tiers import Tiers
from outcrop.files.gguf import ModelFile
from outcrop.kernels.cpu.pool import Pool, best_instructions
from outcrop.kernels.device import Device, OutOfMemoryError
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.kernels.memory import Region
from outcrop.memory import load as weights
from outcrop.memory.layout import Experts, Layout
from outcrop.memory.plan.needs import GIB, MIB, Hardware
from outcrop.memory.plan.plan import Bucket, Plan
from outcrop.memory.plan.planner import make_plan
from outcrop.memory.plan.report import as_table
from outcrop.models.vision.tower import Tower
from outcrop.runner.audit import Audit
from outcrop.runner.devices import open_gpu, pool_threads, survey
from outcrop.runner.loaded import LayerProgram, LoadedModel, Program
from outcrop.runner.recorder import Recorder, Recording, declare, fitted_recorder
from outcrop.runner.step_buffers import StepBuffers
from outcrop.runner.work import ImageLimits, Limits
from outcrop.system import user_path
from outcrop.trace import Trace

log = logging.getLogger("outcrop")

ReportProgress = Callable[[str, int, int], None]  # a label, the bytes done, and all the bytes


def load(
    file: ModelFile, config: Config, progress: ReportProgress | None = None, step_samples: int | None = None
) -> LoadedModel:
    """Loads a model as its memory plan says. If that fails, all that it had taken is given back.

    By default a step can sample one token for each sequence and each draft token. `step_samples` sets another number.
    """
    declared = declare(file, config)
    with ExitStack() as resources:
        trace = Trace(user_path(config.trace) if config.trace else None)
        resources.callback(trace.close)
        gpu = open_gpu(config)
        if gpu:
            resources.callback(gpu.close)
        pool = Pool(pool_threads(config, beside_gpu=gpu is not None), best_instructions(config.cpu_instructions))
        resources.callback(pool.close)  # It must close before the GPU, whose shared RAM holds the mailbox.
        device = gpu or pool

        hardware = survey(device.capabilities, device.memory(), pool.threads)
        recorder = fitted_recorder(declared, device.backend, hardware, step_samples)
        layout = recorder.layout
        disk = Disk(layout, pool)
        resources.callback(disk.close)
        plan, arena = _allocate(recorder, hardware, device)
        _log_plan(plan, config)

        count_bytes = _byte_counter(layout, plan, progress)
        weights.load(layout, device, disk.readers, count_bytes)
        rows = plan.buckets[-1].rows
        step_buffers = recorder.step_buffers(rows)
        resources.callback(step_buffers.close)
        step_buffers.allocate(device, pool)
        parked_residuals = None
        if plan.window and plan.window.in_ram:
            parked_residuals = device.allocate_shared(plan.window.tokens * plan.needs.residual)

        if config.pinned_budget_gib is not None:
            device.limit_pinning(int(config.pinned_budget_gib * GIB))
        experts = None
        loans = None
        if layout.experts:
            tiers = Tiers(layout.experts, plan, device, arena, config.deterministic)
            resources.callback(tiers.close)
            experts = ExpertRuntime(tiers, disk, recorder.cpu_lane(rows), config.pcie_frac)
            if experts.cpu:
                experts.cpu.allocate(device, pool)
                loans = Loans(tiers, trace, pulls_misses=config.pcie_frac != 0)
            tiers.fill(disk, profile.load(file, tiers.shape), count_bytes)

        steps, layers, drafts = _record(recorder, plan, arena, step_buffers, experts, device)
        if experts and experts.cpu:
            pool.serve({experts.cpu.mailbox.address: experts.cpu.programs})

        return LoadedModel(
            config=config,
            limits=_limits(recorder, plan),
            layout=layout,
            plan=plan,
            device=device,
            pool=pool,
            disk=disk,
            trace=trace,
            audit=Audit(plan, device),
            arena=arena,
            step_buffers=step_buffers,
            parked_residuals=parked_residuals,
            experts=experts,
            loans=loans,
            steps=steps,
            layers=layers,
            drafts=drafts,
            tower=recorder.tower,
            resources=resources.pop_all(),
        )


def _allocate(recorder: Recorder, hardware: Hardware, device: Device) -> tuple[Plan, int]:
    """Returns the plan and the address of its arena. If the GPU refuses the arena, it plans again for less VRAM."""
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


def _log_plan(plan: Plan, config: Config) -> None:
    if not config.quiet:
        log.info("%s", as_table(plan))
    for warning in plan.warnings:
        log.warning("%s", warning)


def _byte_counter(layout: Layout, plan: Plan, progress: ReportProgress | None) -> Callable[[int], None]:
    """Returns a function that is told of each piece of the file that has been read."""
    dense = sum(tensor.nbytes for tensor, _ in layout.copied)
    only_in_vram = plan.needs.frame_bytes(min(plan.unbacked, plan.cache_frames))
    total = dense + plan.ram_experts + only_in_vram
    done = 0

    def count_bytes(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress("Loading", done, total)

    return count_bytes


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
    window_layers = len(recorder.model.layers) if plan.window else 0
    for layer in range(window_layers):
        recordings.append(recorder.record_window_layer(layer, largest.rows, scratch(largest), step_buffers, experts))
    for rows in recorder.draft_rows:
        recordings.append(recorder.record_draft(rows, scratch(plan.buckets[0]), step_buffers, experts))

    # One call prepares them all, so that a GPU compiles their kernels in parallel.
    prepared = device.prepare([recording.launches for recording in recordings])
    programs = [Program(*pair) for pair in zip(prepared, recordings, strict=True)]

    steps = programs[: len(plan.buckets)]
    first_draft = len(steps) + window_layers
    experts_of = {_layer_number(each): each for each in recorder.layout.experts}
    layers = [LayerProgram(programs[len(steps) + layer], experts_of.get(layer)) for layer in range(window_layers)]
    return steps, layers, programs[first_draft:]


def _layer_number(experts: Experts) -> int:
    """GGUF names a layer's tensors `blk.N.…`. `experts.index` is another number, since it skips dense layers."""
    tensor, _ = experts.sources[0]
    return int(tensor.name.split(".")[1])


def _limits(recorder: Recorder, plan: Plan) -> Limits:
    layout = recorder.layout
    step_rows = plan.step_rows
    return Limits(
        context=layout.capacity.sequence_tokens,
        vocabulary=recorder.model.vocabulary,
        step_rows=step_rows,
        step_samples=recorder.samples,
        chunk=min(plan.chunk, step_rows),
        window_tokens=plan.window_tokens,
        experts=plan.needs.experts,
        experts_per_token=plan.needs.top_k,
        draft_depth=layout.max_draft,
        draft_rows=min(step_rows, recorder.samples, SHORT_STEP_ROWS),
        mtp_sequences=layout.capacity.mtp_rows if recorder.model.draft_head else 0,
        state_base=layout.state_address(0),
        state_bytes=layout.state_bytes,
        on_gpu=plan.has_vram,
        images=_image_limits(recorder.tower, layout, min(plan.chunk, step_rows)) if recorder.tower else None,
    )


def _image_limits(tower: Tower, layout: Layout, chunk: int) -> ImageLimits:
    """An image that a step must take whole has to fit beside the sequences that are decoding."""
    room = max(chunk - layout.capacity.sequences, 1)
    return ImageLimits(
        tokens=min(tower.max_tokens, room) if tower.two_way else tower.max_tokens,
        width=tower.spec.output_width,
        placeholder=layout.file.metadata["tokenizer.ggml.tokens"].index(tower.placeholder),
        two_way=tower.two_way,
    )
