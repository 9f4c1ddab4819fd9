"""A model loaded as its plan says, with its step recorded once for each bucket of row counts."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.experts import profile
from outcrop.experts.disk import Disk
from outcrop.experts.lanes import ExpertRuntime
from outcrop.experts.loans import Loans
from outcrop.experts.tiers import Tiers
from outcrop.files.gguf import ModelFile
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device, OutOfMemoryError
from outcrop.kernels.memory import Region
from outcrop.memory.load import allocate, load
from outcrop.memory.plan.needs import Hardware
from outcrop.memory.plan.plan import Bucket
from outcrop.memory.plan.planner import make_plan
from outcrop.memory.plan.report import as_table
from outcrop.runner.audit import Audit
from outcrop.runner.devices import open_gpu, survey
from outcrop.runner.recorder import Recorder, Recording
from outcrop.runner.step_buffers import BatchItem
from outcrop.system import user_path
from outcrop.trace import Trace

log = logging.getLogger("outcrop")
METERED = ("hits", "pulls", "misses", "hit_bytes", "pull_bytes", "miss_bytes", "disk_bytes", "transfer_ns", "cpu_ns")

Program = tuple[Any, Recording]


class Runner:
    def __init__(
        self,
        file: ModelFile,
        config: Config,
        progress: Callable[[str, int, int], None] | None = None,
        outputs: int | None = None,
    ) -> None:
        recorder = Recorder(file, config, outputs)
        self.config, self.layout, self.model = config, recorder.layout, recorder.model
        self.homes: ExpertRuntime | None = None
        self.loans: Loans | None = None
        self.head: Program | None = None  # one draft token for each sequence
        self.totals = Counter[str]()  # of METERED since loading; a window adds what it brings itself
        self._kernel_totals = dict.fromkeys(METERED, 0)
        with ExitStack() as opened:
            self.trace = Trace(user_path(config.trace) if config.trace else None)
            opened.callback(self.trace.close)
            self.gpu = open_gpu(config)
            if self.gpu:
                opened.callback(self.gpu.close)
            hardware = survey(recorder, self.gpu)
            self.pool = Pool(hardware.threads)
            opened.callback(self.pool.close)  # before the GPU, whose shared RAM holds the mailbox
            self.disk = Disk(self.layout, self.pool)
            opened.callback(self.disk.close)
            self.device: Device = self.gpu or self.pool
            self._allocate(recorder, hardware)
            self._load(recorder, progress or (lambda *_: None))
            self._record(recorder)
            self.audit = Audit(self.plan, self.gpu)
            self._opened = opened.pop_all()

    def _allocate(self, recorder: Recorder, hardware: Hardware) -> None:
        """If the arena is refused, it plans again for less."""
        needs = recorder.needs()
        self.plan = plan = make_plan(needs, hardware, self.config)
        try:
            allocate(self.layout, self.device)
            while not (arena := self._try_arena()):
                smaller = max(self.plan.vram - max(self.plan.arena // 8, 1 << 20), 1 << 20)
                shrunk = make_plan(needs, replace(hardware, vram=smaller), replace(self.config, vram_reserve_mib=0))
                if not self.gpu or shrunk.arena >= self.plan.arena:
                    raise OutOfMemoryError(f"{self.device.name} has too little free memory for this model.")
                self.plan = shrunk
        except OutOfMemoryError as error:
            raise OutcropError(" ".join(map(str, (error, *self.plan.warnings)))) from None
        self.arena = arena
        if self.plan is not plan:
            log.warning(
                "The card ran out of memory, so the cache has %d slots and chunks %d tokens, not %d and %d.",
                self.plan.cache_slots, self.plan.chunk, plan.cache_slots, plan.chunk,
            )  # fmt: skip
        if not self.config.quiet:
            log.info("%s", as_table(self.plan))
        for warning in self.plan.warnings:
            log.warning("%s", warning)

    def _try_arena(self) -> int | None:
        try:
            fits = not self.gpu or self.gpu.memory()[0] >= self.plan.arena + self.plan.graphs
            return self.device.allocate(self.plan.arena) if fits else None
        except OutOfMemoryError:
            return None

    def _load(self, recorder: Recorder, progress: Callable[[str, int, int], None]) -> None:
        layout, plan, rows = self.layout, self.plan, self.plan.buckets[-1].rows
        done, total = 0, sum(tensor.nbytes for tensor, _ in layout.copied)
        total += plan.ram_experts + plan.needs.slot_bytes(min(plan.unbacked, plan.cache_slots))

        def advance(nbytes: int) -> None:
            nonlocal done
            progress("Loading", done := done + nbytes, total)

        load(layout, self.device, self.disk.readers, advance)
        self.exchange = recorder.exchange(rows)
        self.exchange.allocate(self.device, self.pool)
        window = plan.window
        self.parking = (
            self.device.allocate_shared(window.tokens * plan.needs.residual) if window and window.in_ram else None
        )
        if not layout.experts:
            return
        tiers = Tiers(layout.experts, plan, self.device, self.arena, self.config.deterministic)
        self.homes = ExpertRuntime(tiers, self.disk, recorder.cpu_lane(rows), self.config.pcie_frac)
        if self.gpu and self.homes.cpu:
            self.homes.cpu.allocate(self.gpu, self.pool)
            self.loans = Loans(tiers, self.gpu, self.trace)
        tiers.fill(self.disk, profile.load(layout.file, tiers.shape), advance)

    def _record(self, recorder: Recorder) -> None:
        plan = self.plan

        def record(bucket: Bucket, stage_slots: int, layer: int | None = None) -> Recording:
            buffers = Region(self.arena + plan.arena - bucket.buffers)
            return recorder.record(bucket.rows, buffers, self.exchange, self.homes, stage_slots, layer)

        recordings = [record(bucket, bucket.stage_slots) for bucket in plan.buckets]
        recordings += [record(plan.buckets[-1], 0, layer) for layer in range(len(self.model.layers)) if plan.window]
        if self.model.head:
            thin = Region(self.arena + plan.arena - plan.buckets[0].buffers)
            recordings.append(recorder.record_draft(thin, self.exchange, self.homes))
        programs = list(zip(self.device.prepare([each.launches for each in recordings]), recordings, strict=True))
        self.head = programs.pop() if self.model.head else None
        self.steps, self.layers = programs[: len(plan.buckets)], programs[len(plan.buckets) :]
        if self.homes and self.homes.cpu:
            self.pool.serve(self.homes.cpu.mailbox.address, self.homes.cpu.programs)

    def start(self, parts: Sequence[BatchItem], paused: bool = False, refill: bool = False) -> None:
        """`paused` says that a window is open. With `refill`, lent slots may return beside this step."""
        rows = sum(part.count for part in parts)
        bucket, program = next(each for each in zip(self.plan.buckets, self.steps, strict=True) if each[0].rows >= rows)
        self.lend(bucket.slots)
        loans = self.loans if refill and self.owes and bucket.slots == self.plan.cache_slots else None
        if loans:
            loans.choose()
        self.launch(program, parts, paused, "step")
        if loans:
            loans.send()

    def lend(self, kept: int) -> None:
        if self.loans and kept < self.loans.slots:
            self.loans.lend(kept)
            self.audit.check_vram("At a loan")

    @property
    def owes(self) -> bool:
        return bool(self.loans and self.loans.outstanding)

    def refill(self) -> None:
        """Returns a few lent slots to service, with no step beside them."""
        if self.loans:
            self.loans.choose()
            self.loans.send()
            self.loans.publish()

    def launch(self, program: Program, parts: Sequence[BatchItem], frozen: bool, name: str) -> None:
        began, (runnable, self._recording) = time.perf_counter(), program
        rows, self._outputs = self.exchange.write(parts, self._recording.tables)
        self.exchange["terms"][0] = self.loans.slots if self.loans else 0, frozen
        self._launched = name, began, rows
        self.totals["host_ns"] += int(1e9 * (time.perf_counter() - began))
        self.pool.expect_requests(bool(self.loans))
        self.device.start(runnable)

    def finish(self) -> list[int]:
        """The tokens drawn, in the order of the parts. Nothing is committed."""
        try:
            self.device.wait()
        finally:
            self.pool.expect_requests(False)
        name, began, rows = self._launched
        self.trace.add("steps", name, began, rows=rows)
        self.totals["busy_ns"] += int(1e9 * (time.perf_counter() - began))
        self.disk.check()
        lanes = self.exchange["lanes"][0]
        if lanes["failed"]:
            raise OutcropError("Experts did not reach the GPU in time. Check the disk, and that RAM is not swapping.")
        for key, total in zip(METERED, lanes.item(), strict=False):  # they are its first fields
            self.totals[key] += total - self._kernel_totals[key]
            self._kernel_totals[key] = total
        if self.loans:
            self.loans.publish()
        tokens: list[int] = self.exchange["tokens"][: self._outputs].tolist()
        return tokens

    def logits(self, output: int) -> NDArray[np.float32]:
        """Valid until the next step starts."""
        logits = self._recording.logits
        assert logits
        self.device.read(logits.address + 4 * output * logits.stride, row := np.empty(logits.cols, np.float32))
        return row

    def save_profile(self) -> None:
        if self.homes:
            profile.save(self.layout.file, self.homes.tiers.places(0).heat)

    def close(self) -> None:
        self._opened.close()
        self.homes = self.loans = self.parking = None  # their RAM goes back now, not when the runner is collected
