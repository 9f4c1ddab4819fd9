"""The start-up: opens the devices, plans the memory, and has each segment loaded."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from outcrop.config import Config
from outcrop.experts import profile
from outcrop.files.gguf import ModelFile
from outcrop.kernels.cpu.pool import Pool, best_instructions
from outcrop.kernels.device import Device
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.memory.layout import Layout
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import GIB
from outcrop.memory.plan.report import as_table
from outcrop.models.vision.tower import Tower
from outcrop.runner.audit import Audit
from outcrop.runner.devices import Gpu, close_gpus, open_gpus, pool_threads, survey
from outcrop.runner.fitting import Fitted, fit
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.recorder import declare
from outcrop.runner.segment import Segment
from outcrop.runner.segment_loader import SegmentLoader, allocate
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
        gpus = open_gpus(config)
        resources.callback(close_gpus, gpus)
        pool = Pool(pool_threads(config, beside_gpu=bool(gpus)), best_instructions(config.cpu_instructions))
        resources.callback(pool.close)  # It must close before the GPUs, whose shared RAM holds the mailboxes.

        fitted = fit(declared, survey(gpus, config), step_samples)
        _close_unused(gpus, fitted)
        devices: list[Device] = [gpu.device for gpu in gpus] or [pool]
        plans, arenas = zip(*map(allocate, fitted.segments, devices), strict=True)
        plan = ModelPlan.of(plans)
        _log_plan(plan, config)

        layout = fitted.whole.layout
        heat = profile.load(file, (len(layout.experts), layout.experts[0].count if layout.experts else 0))
        loader = SegmentLoader(pool, trace, resources, heat, _byte_counter(fitted, plan, progress))
        recorders = [each.recorder for each in fitted.segments]
        pinning_limits = _share_pinning(plan, devices, config)
        segments = list(map(loader.load_next, recorders, plan.segments, devices, arenas, pinning_limits))
        lanes = [segment.experts.cpu for segment in segments if segment.experts and segment.experts.cpu]
        if lanes:
            pool.serve({lane.mailbox.address: lane.programs for lane in lanes})

        return LoadedModel(
            config=config,
            limits=_limits(fitted, plan, segments),
            layout=layout,
            plan=plan,
            segments=segments,
            pool=pool,
            audit=Audit(plan.ram, segments),
            tower=recorders[-1].tower,
            resources=resources.pop_all(),
        )


def _close_unused(gpus: list[Gpu], fitted: Fitted) -> None:
    """Leaves in the list only the GPUs that have layers."""
    places = {segment.hardware.place for segment in fitted.segments}
    unused = [gpu for place, gpu in enumerate(gpus) if place not in places]
    for gpu in unused:
        log.info("Leaving out cuda:%d (%s), since it would not make this model faster.", gpu.card, gpu.device.name)
        gpus.remove(gpu)
        gpu.device.close()


def _share_pinning(plan: ModelPlan, devices: list[Device], config: Config) -> list[int]:
    """Returns the most RAM that each segment may pin. The driver's limit and the option's are for the whole process."""
    transit_bytes = sum(segment.transit_bytes for segment in plan.segments)  # Only the driver counts these.
    room = max(min(device.pinnable() for device in devices) - transit_bytes, 0)
    if config.pinned_budget_gib is not None:
        room = min(room, int(config.pinned_budget_gib * GIB))
    wanted = [segment.ram_experts + segment.prompt_cache for segment in plan.segments]
    return [room if sum(wanted) <= room else room * own // sum(wanted) for own in wanted]


def _log_plan(plan: ModelPlan, config: Config) -> None:
    if not config.quiet:
        log.info("%s", as_table(plan))
    for warning in plan.warnings:
        log.warning("%s", warning)


def _byte_counter(fitted: Fitted, plan: ModelPlan, progress: ReportProgress | None) -> Callable[[int], None]:
    """Returns a function that is told of each piece of the file that has been read."""
    dense = sum(tensor.nbytes for each in fitted.segments for tensor, _ in each.recorder.layout.copied)
    only_in_vram = sum(each.needs.frame_bytes(min(each.unbacked, each.cache_frames)) for each in plan.segments)
    total = dense + sum(each.ram_experts for each in plan.segments) + only_in_vram
    done = 0

    def count_bytes(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress("Loading", done, total)

    return count_bytes


def _limits(fitted: Fitted, plan: ModelPlan, segments: list[Segment]) -> Limits:
    layout = fitted.whole.layout
    last = fitted.segments[-1].recorder
    chunk = min(plan.chunk, plan.step_rows)
    buffers = range(layout.capacity.all_states)
    return Limits(
        context=layout.capacity.sequence_tokens,
        vocabulary=last.model.vocabulary,
        step_rows=plan.step_rows,
        step_samples=last.samples,
        chunk=chunk,
        window_tokens=plan.window_tokens,
        experts=layout.experts[0].count if layout.experts else 0,
        experts_per_token=layout.experts[0].top_k if layout.experts else 0,
        draft_depth=layout.max_draft,
        draft_rows=min(plan.step_rows, last.samples, SHORT_STEP_ROWS),
        mtp_sequences=layout.capacity.mtp_rows if last.model.draft_head else 0,
        state_buffers=[tuple(each.layout.state_address(buffer) for each in segments) for buffer in buffers],
        drafts_need_states=layout.state_bytes > 0 and not layout.capacity.only_rings,
        on_gpu=plan.has_vram,
        images=_image_limits(last.tower, layout, chunk) if last.tower else None,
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
