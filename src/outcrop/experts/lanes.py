"""Records a layer's routed experts: on the CPU alone, or as hits, PCIe pulls and CPU misses at once."""

from dataclasses import dataclass
from typing import Any

from outcrop.experts.disk import Disk
from outcrop.experts.tiers import Tiers
from outcrop.kernels.args import offset_of, record, struct
from outcrop.kernels.cpu.ops import CpuOps
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Gpu, Launch
from outcrop.kernels.memory import Array, Region
from outcrop.kernels.ops import Constants, Ops, Routed
from outcrop.memory.layout import Experts

PATIENCE = 60 * 10**9  # nanoseconds that the GPU waits for the CPU before the step fails


class Lists:
    """What the dispatch kernel writes for one device."""

    def __init__(self, region: Region, layer: Experts, rows: int, tile: int) -> None:
        pairs, self.sizes = rows * layer.top_k, region.take(12)
        self.jobs = region.take((layer.count + pairs // tile) * record("Job").itemsize)
        self.order, self.weights = region.take(4 * pairs), region.take(4 * pairs)
        self.reads, self.read_count = region.take(layer.count * record("Read").itemsize), self.sizes.at(8)

    @property
    def routes(self) -> Any:
        return struct("Routes", sizes=self.sizes, jobs=self.jobs, order=self.order, weights=self.weights)

    def read(self, disk: Disk, layer: Experts, threads: int) -> Launch:
        return disk.launch(layer, threads, reads=self.reads, size=self.read_count)

    def gate_up(self, ops: Ops, layer: Experts, x: Array) -> Array:
        """Gate and up of each listed pair's expert, into that pair's row."""
        return ops.matmul(x, layer.inner, routed=Routed(self.routes, layer.count, layer.top_k, per_token=True))

    def down(self, ops: Ops, layer: Experts, hidden: Array) -> Array:
        routed = Routed(self.routes, layer.count, layer.top_k, per_token=False)
        return ops.matmul(hidden, layer.outer, swiglu=True, routed=routed)


class CpuLane:
    """The CPU's side of the mailbox: the RAM that both devices use, and a program for each dispatch."""

    def __init__(self, layers: list[Experts], rows: int, threads: int, deterministic: bool) -> None:
        self.threads, self.deterministic, self.programs = threads, deterministic, list[list[Launch]]()
        self.shared, self.own = Region(), Region()
        self.mailbox, self.lists = (
            self.shared.take(record("Mailbox").itemsize),
            Lists(self.shared, layers[0], rows, rows),
        )
        self.x, self.out = (self.shared.rows(rows, layers[0].outer[0].rows) for _ in range(2))
        self.constants = Constants(self.own)
        for layer in layers:
            self.record(layer, rows, None)  # only to size the buffers
        self.programs.clear()

    def allocate(self, gpu: Gpu, pool: Pool) -> None:
        self.shared.base, self.own.base = (
            gpu.allocate_shared(self.shared.size).ctypes.data,
            pool.allocate(self.own.size),
        )
        self.constants.upload(pool)

    def record(self, layer: Experts, rows: int, disk: Disk | None) -> int:
        size = self.mailbox.at(offset_of("Mailbox", "rows"))
        ops = CpuOps(rows, size, self.own, self.constants, self.deterministic, threads=self.threads)
        if disk:
            ops.launches.append(self.lists.read(disk, layer, self.threads))
            ops.emit("announce_reads", struct("AwaitExperts", mailbox=self.mailbox), (1,))
        with self.own.scope():
            y = self.lists.down(ops, layer, self.lists.gate_up(ops, layer, self.x))
            ops.combine(self.out, weights=self.lists.weights, y=y, top_k=layer.top_k)
        self.programs.append(ops.launches)
        return len(self.programs) - 1


@dataclass(frozen=True)
class ExpertRuntime:
    """Everything that the lanes work with, once the model is loaded."""

    tiers: Tiers
    disk: Disk
    cpu: CpuLane | None
    pull_share: float | None


@dataclass(frozen=True)
class Work:
    layer: Experts
    x: Array
    lists: Lists
    args: Any

    @property
    def waiting(self) -> dict[str, object]:
        """The arguments of a kernel that waits for the CPU."""
        return {"lanes": self.args.lanes, "mailbox": self.args.mailbox, "timeout_ns": PATIENCE}


@dataclass(frozen=True)
class Lanes:
    ops: Ops
    terms: Array
    homes: ExpertRuntime | None  # None only counts the buffers
    stage_slots: int = 0  # just below the buffers
    given: Array | None = None  # in a window

    def dispatch(self, layer: Experts, x: Array, logits: Array) -> Work:
        ops, take = self.ops, self.ops.buffers.take
        lists, ids = Lists(ops.buffers, layer, ops.rows, ops.job_tokens), take(4 * ops.rows * layer.top_k)
        route = struct(
            "Route",
            size=ops.size,
            logits=logits,
            ids=ids,
            weights=lists.weights,
            experts=layer.count,
            top_k=layer.top_k,
        )
        if not ops.thin:
            ops.emit("route", route, (1, ops.rows), 32)
        pulls, keeps = (take(layer.count * record("Copy").itemsize) for _ in range(2))
        args = struct(
            "Dispatch", route=route, local=lists.routes, x=x, cache_state=self.terms, pulls=pulls, keeps=keeps,
            moves=take(8), short_step=ops.thin, job_tokens=ops.job_tokens, cols=x.cols, **self._homes(layer, lists),
        )  # fmt: skip
        ops.emit("dispatch", args, (1,), 512 if ops.thin else 1024, 64 + 52 * layer.count)
        return Work(layer, x, lists, args)

    def _homes(self, layer: Experts, lists: Lists) -> dict[str, object]:
        if not (homes := self.homes):
            return {}
        tiers, cpu, passing = homes.tiers, homes.cpu, homes.tiers.plan.transit_bytes // layer.nbytes
        stage = self.ops.buffers.base - self.stage_slots * tiers.plan.needs.largest
        readers, share = cpu.lists if cpu else lists, 1 if self.ops.deterministic else homes.pull_share
        fields = {
            "tiers": tiers.struct(layer, passing, stage=stage, stage_slots=self.stage_slots, prefetched=self.given),
            "cost": tiers.cost(layer, self.ops.rows),
            "lanes": tiers.lanes,
            "reads": readers.reads,
            "read_count": readers.read_count,
            "pull_share": -1 if share is None else share,
        }
        if cpu:
            program = cpu.record(layer, self.ops.rows, self._disk)
            fields |= {"cpu": cpu.lists.routes, "cpu_x": cpu.x, "mailbox": cpu.mailbox, "program": program}
        return fields

    @property
    def _disk(self) -> Disk | None:
        """None if no step can find an expert there. A window brings its own."""
        return self.homes.disk if self.homes and self.homes.tiers.plan.transit.slots and not self.given else None

    def start(self, work: Work) -> Array:
        """Brings the experts that this device computes, and returns their gate and up."""
        ops, args = self.ops, work.args
        if self._disk:
            if isinstance(ops, CpuOps):
                ops.launches.append(work.lists.read(self._disk, work.layer, ops.threads))
            ops.emit("await_experts", struct("AwaitExperts", **work.waiting), (1,), 32)
        if self.stage_slots:
            ops.emit("move", struct("Move", size=args.moves, copies=args.pulls), (16, 8), 512)
            ops.emit("await_experts", struct("AwaitExperts", **work.waiting), (1,), 32)
        return work.lists.gate_up(ops, work.layer, work.x)

    def finish(
        self, work: Work, hidden: Array, out: Array, shared: Array | None = None, gate: Array | None = None
    ) -> None:
        ops, cpu = self.ops, self.homes and self.homes.cpu
        y = work.lists.down(ops, work.layer, hidden)
        if self.stage_slots:
            ops.emit("move", struct("Move", size=work.args.moves + 4, copies=work.args.keeps), (16, 16), 512)
        ops.combine(
            out, weights=work.lists.weights, y=y, top_k=work.layer.top_k, shared=shared, shared_gate=gate,
            cost=work.args.cost, cpu_out=cpu and cpu.out, **work.waiting,
        )  # fmt: skip
