"""Records a model's steps as launches. Before anything is allocated, the same recording tells the planner its needs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, cast

from outcrop.config import Config
from outcrop.errors import ModelError, UnrunnableModelError
from outcrop.experts.cpu_lane import CpuLane
from outcrop.experts.lanes import ExpertRuntime, Lanes
from outcrop.experts.prediction import Predictor
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import head_does_not_suit
from outcrop.kernels import structs
from outcrop.kernels.backend import Backend
from outcrop.kernels.emitter import FLOAT_BYTES
from outcrop.kernels.memory import ALIGNMENT, Array, Region, round_up
from outcrop.kernels.table import SAMPLE, Launch
from outcrop.memory.layout import Layout, Table
from outcrop.memory.plan.needs import MAX_PREDICTED_ROWS, Needs
from outcrop.memory.vacancies import vacancies
from outcrop.models import registry
from outcrop.models.decoder import Layer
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
    """A model, or a run of its layers, as its file and the options describe it, whatever the device."""

    config: Config
    layout: Layout
    model: Model

    @property
    def step_samples(self) -> int:
        """A step of the whole model may sample one token for each sequence and each draft token."""
        return self.layout.capacity.sequences + max(self.layout.max_draft, MIN_SPARE_SAMPLES)

    def under(self, config: Config) -> "Declared":
        return self._again(config, self.layout.tiers_dense_networks, self.layout.own_layers)

    def with_tiered_networks(self) -> "Declared":
        return self._again(self.config, True, self.layout.own_layers)

    def part(self, layers: range) -> "Declared":
        if layers == self.layout.own_layers:
            return self
        return self._again(self.config, self.layout.tiers_dense_networks, layers)

    def _again(self, config: Config, tiers_dense_networks: bool, layers: range) -> "Declared":
        layout = Layout(self.layout.file, config, self.layout.has_mtp_head, tiers_dense_networks, layers)
        return Declared(config, layout, registry.build(layout))


def declare(file: ModelFile, config: Config) -> Declared:
    """A faulty MTP head is left out with a warning, unless the user chose it."""
    registry.check_architecture(file)
    layout = Layout(file, config)
    try:
        return Declared(config, layout, registry.build(layout))
    except ModelError as error:
        if not layout.has_mtp_head:
            raise
        layout = Layout(file, config, mtp_head=False)
        model = registry.build(layout)  # This raises again, unless the fault was the head's.
        if config.mtp:
            problem = error.problem if isinstance(error, UnrunnableModelError) else str(error).rstrip(".")
            raise head_does_not_suit(config.mtp, file.path, problem) from error
        log.warning("Drafts do without the MTP head, since with it %s", error)
        return Declared(config, layout, model)


@dataclass(frozen=True)
class Recording:
    launches: list[Launch]
    tables: set[Table]  # Their rows must be in the step buffers before it runs.
    residual: Array
    logits: Array | None

    def resampling(self, buffers: StepBuffers) -> list[Launch]:
        """A program that samples again from the logits that this one has left, now with the late masks."""
        (launch,) = (each for each in self.launches if each.kernel == SAMPLE)
        args = cast(structs.Sample, launch.args).clone()
        args.samplers = buffers.late_samplers
        return [replace(launch, args=args)]


class Recorder:
    """Records one segment for one backend. It does not change after it is made, and the loading thread uses it.

    Each recording takes its scratch memory from the region that it is given. Without `experts` it cannot run, but it
    leaves that region as large as the real one must be.
    """

    def __init__(self, declared: Declared, backend: Backend, pool_threads: int, samples: int) -> None:
        """A step samples up to `samples` tokens, if it ends in this segment."""
        self.config = declared.config
        self.layout = declared.layout
        self.model = declared.model
        tower_file = self.layout.file.tower
        self.tower = build_tower(tower_file, self.config) if tower_file else None
        self.samples = samples if self.layout.ends_model else 0
        self.backend = backend
        self._declared = declared
        self._pool_threads = pool_threads

    def step_buffers(self, rows: int) -> StepBuffers:
        image_width = self.tower.spec.output_width if self.tower else 0
        return StepBuffers(self.layout, self.model.vocabulary, rows, self.samples, image_width)

    def cpu_lane(self, rows: int) -> CpuLane | None:
        """There is none unless the CPU computes experts beside another device."""
        if not self.backend.capabilities.has_vram or not self.layout.experts:
            return None
        return CpuLane(self.layout.experts, rows, self._pool_threads, self.config.deterministic)

    @property
    def _predicts(self) -> bool:
        """Whether the shortest steps predict routes. A fixed share of pulls leaves no choice of what to pull."""
        layers = self.layout.experts
        has_routers = len(layers) > 1 and layers[0].count > 1
        return has_routers and self.backend.capabilities.has_vram and self.config.pcie_frac is None

    def record_step(
        self, rows: int, scratch: Region, buffers: StepBuffers, experts: ExpertRuntime | None, stage_frames: int = 0
    ) -> Recording:
        """A step through all the segment's layers."""
        uploaded = self._upload(rows, scratch, buffers)
        lanes = Lanes(uploaded.ops, uploaded.cache_state, experts, stage_frames, repeatable=True)
        if self._predicts and rows <= MAX_PREDICTED_ROWS:
            lanes.predictor = Predictor(uploaded.ops, uploaded.cache_state, self.layout.experts)
        return self._record_layers(self.layout.own_layers, uploaded, lanes, buffers)

    def record_window_layer(
        self, layer: int, rows: int, scratch: Region, buffers: StepBuffers, experts: ExpertRuntime | None
    ) -> Recording:
        uploaded = self._upload(rows, scratch, buffers)
        lanes = Lanes(uploaded.ops, uploaded.cache_state, experts, prefetched=buffers.prefetched)
        return self._record_layers(range(layer, layer + 1), uploaded, lanes, buffers)

    def _record_layers(self, layers: range, uploaded: Uploaded, lanes: Lanes, buffers: StepBuffers) -> Recording:
        """The model begins with the tokens' embeddings, and ends with the sampled tokens.

        Anywhere between, the residuals are parked outside the step's scratch memory: for a window's next layer, or for
        the next segment.
        """
        ops = uploaded.ops
        step = Step(ops, lanes, buffers.rows_of, buffers.image_rows)
        teams = min(ops.emitter.rows, MAX_PARKING_TEAMS)
        if layers.start == 0:
            x = self.model.embedding(step)
        else:
            x = ops.new(self.model.residual_cols)
            ops.emitter.move(uploaded.one, uploaded.unpark, teams_per_copy=teams, at_once=1)
        first = self.layout.own_layers.start
        to_run = self.model.layers[layers.start - first : layers.stop - first]
        logits = None
        if layers.stop == self.layout.layers:
            logits = self._run_and_sample(step, x, to_run, uploaded, buffers)
        else:
            self.model.run(step, x, to_run)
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
        lanes = Lanes(uploaded.ops, uploaded.cache_state, experts)
        step = Step(uploaded.ops, lanes, buffers.rows_of, anchors=uploaded.anchors)
        logits = self.model.draft_head.draft(step)
        step.ops.sample(logits, buffers.for_sampling(with_probabilities=True))
        return self._finish(step, buffers, logits, logits)

    def _upload(self, rows: int, scratch: Region, buffers: StepBuffers) -> Uploaded:
        return buffers.upload(self.backend.emitter(rows, scratch, self.layout.constants, self.config.deterministic))

    def _run_and_sample(
        self, step: Step, x: Array, layers: Sequence[Layer[Any]], uploaded: Uploaded, buffers: StepBuffers
    ) -> Array:
        """Records the model's last layers and all that follows, and returns the logits.

        Only the rows that are sampled get logits. On the CPU, the others also skip the last feed-forward network where
        they can. On a GPU they do not, since its expert cache learns from a prompt what the answer will need.
        """
        model = self.model
        rows = step.ops.emitter.rows
        skips_last_part = model.can_skip_last_part and rows > self.samples and not self.backend.capabilities.has_vram
        if skips_last_part:
            layers = [*layers[:-1], layers[-1][:-1]]
        model.run(step, x, layers)
        if model.draft_head:
            model.draft_head.follow(step, x)
        ops = step.ops.with_rows(min(rows, self.samples), uploaded.sample_count)
        sampled = ops.gather(x, uploaded.sampled_rows)
        if skips_last_part:
            lanes = replace(step.experts, ops=ops)
            model.run_last_part(Step(ops, lanes, table_rows={}), sampled)
        logits = model.logits(ops, sampled)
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
        if self.tower and self.layout.ends_model:
            buckets = bucket_tokens(self.tower)
            tower_bytes = max(device_bytes(self.tower, n, self.backend, self.config.deterministic) for n in buckets)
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
            declared = self._declared.under(config)
            return needs_of(declared.layout, declared.model)

        def needs_of(layout: Layout, model: Model) -> Needs:
            kv_bytes = layout.kv.size
            if self.backend.capabilities.has_vram:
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
                has_mtp_experts=layout.has_mtp_experts,
                adapter_weights=layout.adapters.dense_bytes,
                tower=tower_bytes,
                attention_flops=_attention_flops(launches),
                predicts=self._predicts,
                own_layers=layout.own_layers,
                has_next_segment=not layout.ends_model,
                vacancies=cache(lambda: len(vacancies(layout))),
            )

        return needs_of(self.layout, self.model)


def _attention_flops(launches: list[Launch]) -> int:
    attentions = [launch.args for launch in launches if isinstance(launch.args, structs.Attend)]
    dense = [each for each in attentions if not each.budget and not each.window.tokens]
    return max((2 * each.heads * (each.dim + each.value_dim) for each in dense), default=0)
