"""Records a model's steps as launches. Before anything is allocated, the same recording tells the planner its needs."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.experts.cpu_lane import CpuLane
from outcrop.experts.lanes import ExpertRuntime, Lanes
from outcrop.files.gguf import ModelFile
from outcrop.kernels import structs
from outcrop.kernels.backend import Backend
from outcrop.kernels.emitter import FLOAT_BYTES
from outcrop.kernels.memory import ALIGNMENT, Array, Region, round_up
from outcrop.kernels.table import Launch
from outcrop.memory.capacity import MAX_CONTEXT
from outcrop.memory.layout import Layout, Table
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.context import costs_little, longer_contexts
from outcrop.memory.plan.needs import Hardware, Needs
from outcrop.memory.plan.thrift import economize, exceeds_vram
from outcrop.models import registry
from outcrop.models.registry import Model
from outcrop.models.step import Step
from outcrop.models.vision.registry import build_tower
from outcrop.runner.step_buffers import StepBuffers, Uploaded
from outcrop.runner.tables import cache_bytes
from outcrop.runner.tower_recorder import bucket_tokens, device_bytes, staging_bytes

log = logging.getLogger("outcrop")

MIN_SPARE_SAMPLES = 4  # Even without drafts, a prompt whose tokens are all scored advances this many in a step.
MAX_PARKING_TEAMS = 512


@dataclass(frozen=True)
class Declared:
    """A model as its file and the options describe it, whatever the device."""

    config: Config
    layout: Layout
    model: Model


def declare(file: ModelFile, config: Config) -> Declared:
    """A faulty MTP head is left out with a warning, unless the user chose it."""
    registry.check_architecture(file)
    layout = Layout(file, config)
    try:
        return Declared(config, layout, registry.build(layout))
    except ModelError as error:
        if not layout.has_mtp_head or config.mtp:
            raise
        layout = Layout(file, config, mtp_head=False)
        model = registry.build(layout)  # This raises again, unless the fault was the head's.
        log.warning("Drafts do without the MTP head, since with it %s", error)
        return Declared(config, layout, model)


@dataclass(frozen=True)
class Recording:
    launches: list[Launch]
    tables: set[Table]  # Their rows must be in the step buffers before it runs.
    residual: Array
    logits: Array | None


class Recorder:
    """Records one model for one backend. It does not change after it is made, and the loading thread uses it.

    Each recording takes its scratch memory from the region that it is given. Without `experts` it cannot run, but it
    leaves that region as large as the real one must be.
    """

    def __init__(self, declared: Declared, backend: Backend, pool_threads: int, samples: int | None = None) -> None:
        """A step samples up to `samples` tokens. The default is one for each sequence and each draft token."""
        self.config = declared.config
        self.layout = declared.layout
        self.model = declared.model
        tower_file = self.layout.file.tower
        self.tower = build_tower(tower_file, self.config) if tower_file else None
        self.samples = samples or self.layout.capacity.sequences + max(self.layout.max_draft, MIN_SPARE_SAMPLES)
        self._backend = backend
        self._pool_threads = pool_threads

    def step_buffers(self, rows: int) -> StepBuffers:
        image_width = self.tower.spec.output_width if self.tower else 0
        return StepBuffers(self.layout, self.model.vocabulary, rows, self.samples, image_width)

    def cpu_lane(self, rows: int) -> CpuLane | None:
        """There is none unless the CPU computes experts beside another device."""
        if not self._backend.capabilities.has_vram or not self.layout.experts:
            return None
        return CpuLane(self.layout.experts, rows, self._pool_threads, self.config.deterministic)

    def record_step(
        self, rows: int, scratch: Region, buffers: StepBuffers, experts: ExpertRuntime | None, stage_frames: int = 0
    ) -> Recording:
        """A whole step, from the tokens' embeddings to the sampled tokens."""
        uploaded = self._upload(rows, scratch, buffers)
        lanes = Lanes(uploaded.ops, uploaded.cache_state, experts, stage_frames, repeatable=True)
        step = Step(uploaded.ops, lanes, buffers.rows_of, buffers.image_rows)
        x = self.model.embedding(step)
        self.model.run(step, x, self.model.layers)
        logits = self._sample(step, x, uploaded, buffers)
        return self._finish(step, buffers, x, logits)

    def record_window_layer(
        self, layer: int, rows: int, scratch: Region, buffers: StepBuffers, experts: ExpertRuntime | None
    ) -> Recording:
        """One layer of a window. Between the layers, the residuals are parked outside the step's scratch memory."""
        uploaded = self._upload(rows, scratch, buffers)
        ops = uploaded.ops
        lanes = Lanes(ops, uploaded.cache_state, experts, prefetched=buffers.prefetched)
        step = Step(ops, lanes, buffers.rows_of, buffers.image_rows)
        teams = min(rows, MAX_PARKING_TEAMS)
        if layer == 0:
            x = self.model.embedding(step)
        else:
            x = ops.new(self.model.residual_cols)
            ops.emitter.move(uploaded.one, uploaded.unpark, teams_per_copy=teams, at_once=1)
        self.model.run(step, x, [self.model.layers[layer]])
        logits = None
        if layer == len(self.model.layers) - 1:
            logits = self._sample(step, x, uploaded, buffers)
        else:
            ops.emitter.move(uploaded.one, uploaded.park, teams_per_copy=teams, at_once=1)
        return self._finish(step, buffers, x, logits)

    @property
    def draft_rows(self) -> list[int]:
        """The sizes for which the draft head is recorded. One sequence alone has faster kernels than several."""
        return sorted({1, self.layout.capacity.mtp_rows}) if self.model.draft_head else []

    def record_draft(
        self, rows: int, scratch: Region, buffers: StepBuffers, experts: ExpertRuntime | None
    ) -> Recording:
        """One token of the draft head for each sequence, with its probability."""
        assert self.model.draft_head, "This model has no draft head."
        uploaded = self._upload(rows, scratch, buffers)
        step = Step(uploaded.ops, Lanes(uploaded.ops, uploaded.cache_state, experts), buffers.rows_of)
        logits = self.model.draft_head.draft(step)
        step.ops.sample(logits, buffers.for_sampling(with_probabilities=True))
        return self._finish(step, buffers, logits, logits)

    def _upload(self, rows: int, scratch: Region, buffers: StepBuffers) -> Uploaded:
        return buffers.upload(self._backend.emitter(rows, scratch, self.layout.constants, self.config.deterministic))

    def _sample(self, step: Step, x: Array, uploaded: Uploaded, buffers: StepBuffers) -> Array:
        """Records all that follows the last layer, and returns the logits. Only the rows that are sampled get any."""
        if self.model.draft_head:
            self.model.draft_head.follow(step, x)
        ops = step.ops.with_rows(min(step.ops.emitter.rows, self.samples), uploaded.sample_count)
        logits = self.model.logits(ops, ops.gather(x, uploaded.sampled_rows))
        ops.sample(logits, buffers.for_sampling(with_probabilities=False))
        return logits

    def _finish(self, step: Step, buffers: StepBuffers, residual: Array, logits: Array | None) -> Recording:
        emitter = step.ops.emitter
        experts = step.experts.runtime
        if experts:
            emitter.copy(experts.tiers.lane_totals, buffers.lanes, structs.Lanes.dtype.itemsize)
        return Recording(emitter.launches, step.used_tables, residual, logits)

    @cached_property
    def needs(self) -> Needs:
        buffers = self.step_buffers(1)
        launches = self.record_step(1, Region(), buffers, None).launches
        row_caches = sum(cache_bytes(self.layout, table) for table in self.layout.tables)
        tower_bytes = 0
        tower_staging = 0
        if self.tower:
            buckets = bucket_tokens(self.tower)
            tower_bytes = max(device_bytes(self.tower, n, self._backend, self.config.deterministic) for n in buckets)
            tower_staging = staging_bytes(self.tower)
        draft_bytes = 0
        for rows in self.draft_rows:
            draft_scratch = Region()
            self.record_draft(rows, draft_scratch, buffers, None)
            draft_bytes = max(draft_bytes, draft_scratch.size)

        @cache
        def scratch_bytes(rows: int) -> int:
            scratch = Region()
            self.record_step(rows, scratch, buffers, None)
            return max(scratch.size, draft_bytes)

        @cache
        def host_bytes(rows: int) -> int:
            lane = self.cpu_lane(rows)
            return self.step_buffers(rows).region.size + row_caches + tower_staging + (lane.nbytes if lane else 0)

        def under(config: Config) -> Needs:
            layout = Layout(self.layout.file, config, self.layout.has_mtp_head, self.layout.tiers_dense_networks)
            return needs_of(layout, registry.build(layout))

        def needs_of(layout: Layout, model: Model) -> Needs:
            kv_bytes = layout.kv.size
            if self._backend.capabilities.has_vram:
                kv_bytes += layout.kv_mirror.size + layout.mirror_tags.size
            return Needs(
                weights=layout.weights.size,
                kv=kv_bytes,
                state=layout.state.size,
                pool_tokens=layout.capacity.pool_tokens,
                sequences=layout.capacity.sequences,
                expert_sizes=tuple(layer.nbytes for layer in layout.experts),
                experts=layout.experts[0].count if layout.experts else 0,
                top_k=layout.experts[0].top_k if layout.experts else 0,
                residual=round_up(FLOAT_BYTES * model.residual_cols, ALIGNMENT),
                launches=len(launches),
                buffers=scratch_bytes,
                host_buffers=host_bytes,
                under=under,
                sliding_kv=layout.sliding_bytes * layout.capacity.all_states,
                host_kv=layout.host_kv.size,
                mtp_weights=model.draft_head.weight_bytes if model.draft_head else 0,
                adapter_weights=layout.adapters.dense_bytes,
                tower=tower_bytes,
                attention_flops=_attention_flops(launches),
            )

        return needs_of(self.layout, self.model)


def _attention_flops(launches: list[Launch]) -> int:
    attentions = [launch.args for launch in launches if isinstance(launch.args, structs.Attend)]
    dense = [each for each in attentions if not each.budget and not each.window.tokens]
    return max((2 * each.heads * (each.dim + each.value_dim) for each in dense), default=0)


def fitted_recorder(declared: Declared, backend: Backend, hardware: Hardware, samples: int | None = None) -> Recorder:
    """A recorder for the model as it is to be loaded, with the options that were left open fitted to the machine.

    If a dense model does not fit even with thrifty ones, its layers' networks become experts, and RAM holds the rest.
    """
    first = Recorder(declared, backend, hardware.threads, samples)

    def redeclared(config: Config, tiers_dense_networks: bool) -> Recorder:
        layout = Layout(first.layout.file, config, first.layout.has_mtp_head, tiers_dense_networks)
        return Recorder(Declared(config, layout, registry.build(layout)), backend, hardware.threads, samples)

    config = economize(first.needs, hardware, declared.config)
    recorder = first if config == declared.config else redeclared(config, tiers_dense_networks=False)
    if not recorder.layout.experts and exceeds_vram(recorder.needs, hardware, config):
        recorder = redeclared(config, tiers_dense_networks=True)
    longest = recorder.layout.settings.count("context_length", most=MAX_CONTEXT)
    if config.max_context is not None or recorder.layout.capacity.pool_tokens >= longest:
        return recorder

    base = arrange(recorder.needs, hardware, config)
    for longer in longer_contexts(base, config, longest):
        with suppress(ModelError):  # A model whose sliding window is not applied refuses a longer context.
            # The first test leaves the buffers as they are, and so saves recording the steps for most contexts.
            if costs_little(base, recorder.needs.under(longer), hardware, longer):
                candidate = redeclared(longer, recorder.layout.tiers_dense_networks)
                if costs_little(base, candidate.needs, hardware, longer):
                    return candidate
    return recorder
