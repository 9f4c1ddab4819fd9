"""Records a model's steps as launches. Before anything is allocated, the same recording tells the planner its needs."""

import logging
from dataclasses import dataclass, replace
from functools import cache

from outcrop import models
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.experts.lanes import CpuLane, ExpertRuntime, Lanes
from outcrop.files.gguf import ModelFile
from outcrop.kernels.args import record, struct
from outcrop.kernels.cpu.ops import CpuOps
from outcrop.kernels.cuda.ops import CudaOps
from outcrop.kernels.device import Launch
from outcrop.kernels.memory import Array, Region, round_up
from outcrop.kernels.ops import Ops
from outcrop.memory.layout import Layout, Table
from outcrop.memory.plan.needs import Needs
from outcrop.models.step import Step
from outcrop.runner.step_buffers import StepBuffers

log = logging.getLogger("outcrop")
SAMPLING = "samplers", "adjustments", "masks", "tokens"
SCORED = 4  # further outputs, at least, for a prompt whose tokens are all scored


@dataclass(frozen=True)
class Recording:
    launches: list[Launch]
    tables: set[Table]  # whose rows it needs
    residual: Array
    logits: Array | None


class Recorder:
    def __init__(self, file: ModelFile, config: Config, outputs: int | None = None) -> None:
        """A step draws up to `outputs` tokens: by default, one per sequence and draft."""
        self._build = models.builder(file)
        self.config, self.layout = config, Layout(file, config)
        try:
            self.model = self._build(self.layout)
        except ModelError as error:
            if not self.layout.has_head or config.mtp:
                raise
            self.layout = Layout(file, config, head=False)
            self.model = self._build(self.layout)  # raises again, unless the fault was the head's
            log.warning("Drafts do without the MTP head, since with it %s", error)
        self.outputs = outputs or config.parallel + max(self.layout.depth, SCORED)
        self.residual_cols = self.model.width * self.model.final.streams
        self.threads, self.card = 1, dict[str, int]()  # the fields that `CudaOps` adds, or none for the CPU

    def exchange(self, rows: int) -> StepBuffers:
        return StepBuffers(self.layout, self.model.vocabulary, rows, self.outputs)

    def cpu_lane(self, rows: int) -> CpuLane | None:
        layers = self.layout.experts
        return CpuLane(layers, rows, self.threads, self.config.deterministic) if self.card and layers else None

    def needs(self) -> Needs:
        exchange, drafting = self.exchange(1), Region()
        if self.model.head:
            self.record_draft(drafting, exchange)

        @cache
        def buffers(rows: int) -> int:
            self.record(rows, region := Region(), exchange)
            return max(region.size, drafting.size)

        @cache
        def host_buffers(rows: int) -> int:
            lane = self.cpu_lane(rows)
            return self.exchange(rows).region.size + (lane.shared.size + lane.own.size if lane else 0)

        def under(config: Config) -> Needs:
            layout = Layout(self.layout.file, config, self.layout.has_head)
            return sized(layout, self._build(layout).head_bytes)

        def sized(layout: Layout, head: int) -> Needs:
            hot, layers = (layout.hot_kv.size + layout.hot_tags.size) * bool(self.card), layout.experts
            return Needs(
                weights=layout.weights.size, kv=layout.kv.size + hot, state=layout.state.size, context=layout.context,
                sequences=layout.sequences, expert_sizes=tuple(layer.nbytes for layer in layers),
                experts=layers[0].count if layers else 0, top_k=layers[0].top_k if layers else 0,
                residual=4 * round_up(self.residual_cols, 64), launches=launches, buffers=buffers,
                host_buffers=host_buffers, under=under, far_kv=layout.far_kv.size, head=head,
            )  # fmt: skip

        launches = len(self.record(1, Region(), exchange).launches)
        return sized(self.layout, self.model.head_bytes)

    def _ops(self, rows: int, buffers: Region) -> Ops:
        common = rows, Array(buffers, 0), buffers, self.layout.constants, self.config.deterministic
        if self.card:
            return CudaOps(*common, processors=self.card["processors"], shared_limit=self.card["shared_limit"])
        return CpuOps(*common, threads=self.threads)

    def record_draft(self, buffers: Region, exchange: StepBuffers, homes: ExpertRuntime | None = None) -> Recording:
        ops = self._ops(self.layout.head_rows, buffers)
        step = Step(ops, Lanes(ops, exchange.upload(ops)["terms"], homes), exchange.rows_of)
        logits = self.model.draft(step)
        ops.sample(logits, **{name: exchange.at[name] for name in (*SAMPLING, "chances")})
        return self._recording(step, exchange, logits, logits)

    def _recording(self, step: Step, exchange: StepBuffers, residual: Array, logits: Array | None) -> Recording:
        if homes := step.experts.homes:
            step.ops.copy(homes.tiers.lanes, exchange.at["lanes"], record("Lanes").itemsize)
        return Recording(step.ops.launches, step.tables, residual, logits)

    def record(
        self,
        rows: int,
        buffers: Region,
        exchange: StepBuffers,
        homes: ExpertRuntime | None = None,
        stage_slots: int = 0,
        layer: int | None = None,
    ) -> Recording:
        """A whole step, or with `layer` one of a window's, which fetches and parks its residuals."""
        model, ops = self.model, self._ops(rows, buffers)
        layers, near = range(len(model.layers)), exchange.upload(ops)
        first, last, given = (0, layers[-1], None) if layer is None else (layer, layer, exchange.at["given"])
        step, logits = Step(ops, Lanes(ops, near["terms"], homes, stage_slots, given), exchange.rows_of), None

        def park(which: int) -> None:
            copies = near["parking"].at(which * record("Copy").itemsize)
            ops.emit("move", struct("Move", size=near["one"], copies=copies), (min(rows, 512), 1), 512)

        x = model.embed(step) if first == 0 else ops.new(self.residual_cols)
        if first > 0:
            park(0)
        model.run(step, x, model.layers[first : last + 1])
        if last < layers[-1]:
            park(1)
        else:
            model.follow(step, x)
            head = replace(ops, rows=min(rows, exchange.outputs), size=near["outputs"])  # with the same launches
            logits = model.logits(head, head.gather(x, near["wanted"]))
            head.sample(logits, **{name: exchange.at[name] for name in SAMPLING})
        return self._recording(step, exchange, x, logits)
