"""A model loaded on a device, with its step recorded once for each bucket of row counts."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop import models, system
from outcrop.config import Config
from outcrop.engine.devices import open_gpu, open_pool
from outcrop.engine.exchange import Exchange, Part
from outcrop.errors import OutcropError
from outcrop.experts import profile
from outcrop.experts.cache import Cache
from outcrop.experts.lanes import CpuLane, Lanes
from outcrop.experts.store import Store
from outcrop.files.gguf import ModelFile
from outcrop.kernels.args import record
from outcrop.kernels.cpu.ops import CpuOps
from outcrop.kernels.cuda.ops import CudaOps
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Array, Region
from outcrop.kernels.ops import Ops
from outcrop.layout.layout import Layout
from outcrop.layout.load import load
from outcrop.models.step import Step
from outcrop.plan.planner import Bucket, Hardware, Needs, make_plan

log = logging.getLogger("outcrop")


class Runner:
    def __init__(
        self,
        file: ModelFile,
        config: Config,
        progress: Callable[[str, int, int], None] | None = None,
        outputs: int | None = None,
    ) -> None:
        """A step draws up to `outputs` tokens: by default, one per sequence."""
        build = models.builder(file)
        self.config, self.layout = config, Layout(file, config)
        self.model, self.store = build(self.layout), Store(self.layout)
        self.exchange = Exchange(self.layout, self.model.vocabulary, 1, outputs or config.parallel)
        self._cpu_lane: CpuLane | None = None
        self.totals: Any = np.zeros(1, record("Lanes"))[0]  # as of the last step
        with ExitStack() as opened:
            self.gpu = open_gpu(config)
            if self.gpu:
                opened.callback(self.gpu.close)
            self.pool = open_pool(config, bool(self.gpu))
            opened.callback(self.pool.close)  # first, since it reads the mailbox in the GPU's shared RAM
            self.device: Device = self.gpu or self.pool
            self.cache = (
                Cache(self.layout, self.store, config.deterministic) if self.gpu and self.layout.experts else None
            )
            hardware = Hardware(system.available_ram(), *(self.gpu.memory() if self.gpu else ()))
            self.plan = make_plan(self._needs(), hardware, config)
            for warning in self.plan.warnings:
                log.warning("%s", warning)
            self._load(progress or (lambda *_: None))
            self._opened = opened.pop_all()

    def _needs(self) -> Needs:
        @cache
        def buffers(rows: int) -> int:
            self._record(Bucket(rows, 0), region := Region())
            return region.size

        layout, layers = self.layout, self.layout.experts
        return Needs(
            layout.weights.size, layout.kv.size, layout.state.size, layout.context,
            tuple(layer.nbytes for layer in layers), layers[0].count if layers else 0, layers[0].top_k if layers else 0,
            len(self._record(Bucket(1, 0), Region())[0].launches), buffers,
        )  # fmt: skip

    def _load(self, progress: Callable[[str, int, int], None]) -> None:
        layout, plan, rows = self.layout, self.plan, self.plan.buckets[-1].rows
        tensors = [tensor for tensor, _ in layout.copied] + [t for layer in layout.experts for t, _ in layer.sources]
        done, total = 0, sum(tensor.nbytes for tensor in tensors)

        def advance(nbytes: int) -> None:
            nonlocal done
            progress("Loading", done := done + nbytes, total)

        readers = ThreadPoolExecutor(max(system.usable_cores(), 4))
        try:
            load(layout, self.device, readers, advance)
            self.store.load(readers, advance)
        finally:
            readers.shutdown(cancel_futures=True)
        self.exchange = Exchange(layout, self.model.vocabulary, rows, self.exchange.outputs)
        self.exchange.allocate(self.device, self.pool)
        self.arena = self.device.allocate(plan.arena)
        if self.gpu and self.cache:
            self._cpu_lane = CpuLane(self.gpu, self.pool, layout.experts[0], rows, self.config.deterministic)
            self._cpu_lane.reserve(layout.experts, rows)
            self.store.pin(self.gpu)
            self.cache.arena.base, self.cache.tables.base = self.arena, self.gpu.allocate(self.cache.tables.size)
            self.cache.fill(self.gpu, plan.cache_slots, profile.load(layout.file, self.cache.shape), self.pool.threads)
        recorded = [self._record(bucket, Region(self.arena + plan.arena - bucket.buffers)) for bucket in plan.buckets]
        self.launches = [ops.launches for ops, _ in recorded]
        programs = zip(self.device.prepare(self.launches), recorded, strict=True)
        self._steps = [(ops.rows, program, logits) for program, (ops, logits) in programs]
        if self._cpu_lane:
            self.pool.serve(self._cpu_lane.mailbox.address, self._cpu_lane.programs)

    def _record(self, bucket: Bucket, buffers: Region) -> tuple[Ops, Array]:
        exchange, shared = (
            self.exchange,
            (bucket.rows, Array(buffers, 0), buffers, self.layout.constants, self.config.deterministic),
        )
        ops: Ops = CpuOps(*shared, threads=self.pool.threads)
        if self.gpu:
            ops = CudaOps(*shared, processors=self.gpu.processors, shared_limit=self.gpu.shared_limit)
        largest = max((layer.nbytes for layer in self.layout.experts), default=0)
        stage = Array(buffers, -bucket.stage_slots * largest)
        lanes = Lanes(
            ops, self.store, self.cache, self._cpu_lane, bucket.slots, bucket.stage_slots, stage, self.config.pcie_frac
        )
        outputs, wanted = exchange.upload(ops)
        step = Step(ops, lanes, exchange.rows_of)
        self.model.run(step, x := self.model.embed(step))
        head = replace(ops, rows=min(bucket.rows, exchange.outputs), size=outputs)  # it shares the list of launches
        logits = self.model.logits(head, head.gather(x, wanted))
        head.sample(logits, **{name: exchange.at[name] for name in ("samplers", "adjustments", "tokens")})
        if self.cache:
            ops.copy(self.cache.lanes, exchange.at["lanes"], record("Lanes").itemsize)
        return ops, logits

    def start(self, parts: Sequence[Part]) -> None:
        rows, self._outputs = self.exchange.write(parts)
        _, program, self._logits = next(step for step in self._steps if step[0] >= rows)
        self.pool.expect_requests(bool(self._cpu_lane))
        self.device.start(program)

    def finish(self) -> list[int]:
        """The tokens drawn, in the order of the parts. Nothing is committed."""
        try:
            self.device.wait()
        finally:
            self.pool.expect_requests(False)
        self.totals = self.exchange["lanes"][0].copy()
        if self.totals["timed_out"]:
            raise OutcropError(
                "The CPU stopped answering the GPU. Check that the machine is not swapping, and restart."
            )
        tokens: list[int] = self.exchange["tokens"][: self._outputs].tolist()
        return tokens

    def logits(self, output: int) -> NDArray[np.float32]:
        """Valid until the next step starts."""
        self.device.read(
            self._logits.address + 4 * output * self._logits.stride, row := np.empty(self._logits.cols, np.float32)
        )
        return row

    def save_profile(self) -> None:
        if self.cache:
            profile.save(self.layout.file, self.cache.profile(self.device))

    def close(self) -> None:
        self._opened.close()
