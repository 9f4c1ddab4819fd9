"""Records a layer's routed experts: on the CPU alone, or as hits, PCIe pulls and CPU misses at once."""

from dataclasses import dataclass, field
from typing import Any

from outcrop.experts.cache import Cache
from outcrop.experts.store import Store
from outcrop.kernels.args import offset_of, record, struct
from outcrop.kernels.cpu.ops import CpuOps
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Gpu, Launch
from outcrop.kernels.memory import Array, Region
from outcrop.kernels.ops import Constants, Ops, Routed
from outcrop.layout.layout import Experts

PATIENCE = 60 * 10**9  # nanoseconds that the GPU waits for the CPU before the step fails


def _routes(region: Region, layer: Experts, rows: int, tile: int) -> Any:
    pairs = rows * layer.top_k
    jobs = region.take((layer.count + pairs // tile) * record("Job").itemsize)
    return struct(
        "Routes", sizes=region.take(8), jobs=jobs, order=region.take(4 * pairs), weights=region.take(4 * pairs)
    )


def _run(ops: Ops, layer: Experts, routes: Any, x: Array) -> Array:
    """Each listed pair's expert, into that pair's row."""
    hidden = ops.product(x, layer.inner, routed=Routed(routes, layer.count, layer.top_k, per_token=True))
    return ops.product(hidden, layer.outer, swiglu=True, routed=Routed(routes, layer.count, layer.top_k, False))


class CpuLane:
    """The CPU's side of the mailbox: the RAM that both devices use, and a program per layer and bucket."""

    def __init__(self, gpu: Gpu, pool: Pool, layer: Experts, rows: int, deterministic: bool) -> None:
        self.pool, self.deterministic, self.programs = pool, deterministic, list[list[Launch]]()
        shared, own, self.buffers = Region(), Region(), Region()
        self.mailbox = shared.take(record("Mailbox").itemsize)
        self.x, self.out = (shared.rows(rows, layer.outer[0].rows) for _ in range(2))
        sizing = Region(used=shared.used)
        _routes(sizing, layer, rows, rows)
        shared.base = gpu.allocate_shared(sizing.size).ctypes.data
        self.routes, self.constants = _routes(shared, layer, rows, rows), Constants(own)
        own.base = pool.allocate(own.size)
        self.constants.upload(pool)

    def reserve(self, layers: list[Experts], rows: int) -> None:
        for layer in layers:
            self.record(layer, rows)
        self.programs.clear()
        self.buffers.base = self.pool.allocate(self.buffers.size)

    def record(self, layer: Experts, rows: int) -> int:
        size = self.mailbox.at(offset_of("Mailbox", "rows"))
        ops = CpuOps(rows, size, self.buffers, self.constants, self.deterministic, threads=self.pool.threads)
        with self.buffers.scope():
            ops.combine(
                self.out, weights=self.routes.weights, y=_run(ops, layer, self.routes, self.x), top_k=layer.top_k
            )
        self.programs.append(ops.launches)
        return len(self.programs) - 1


@dataclass(frozen=True)
class Work:
    layer: Experts
    x: Array
    args: Any


@dataclass
class Lanes:
    ops: Ops
    store: Store
    cache: Cache | None = None
    cpu: CpuLane | None = None
    slots: int = 0
    stage_slots: int = 0
    stage: Array = field(default_factory=lambda: Array(Region(), 0))
    pull_share: float | None = None

    def dispatch(self, layer: Experts, x: Array, logits: Array) -> Work:
        ops, take = self.ops, self.ops.buffers.take
        here = _routes(ops.buffers, layer, ops.rows, ops.job_tokens)
        ids = take(4 * ops.rows * layer.top_k)
        route = {"size": ops.size, "ids": ids, "weights": here.weights, "experts": layer.count, "top_k": layer.top_k}
        if not ops.thin:
            ops.emit("route", struct("Route", logits=logits, **route), (1, ops.rows), 32)
        fields: dict[str, object] = {}
        if cache := self.cache:
            row = 4 * layer.index * layer.count
            fields |= {
                "slots": cache.arena.base + cache.offsets[layer.index],
                "slot_stride": cache.stride,
                "live": cache.live(layer, self.slots),
                "slot_of": cache.slot_of.at(row),
                "heat": cache.heat.at(row),
                "cost": cache.costs.at(layer.index * record("Cost").itemsize),
                "lanes": cache.lanes,
                "pinned": self.store.pinned[layer.index],
                "pull_share": 1 if ops.deterministic else -1 if self.pull_share is None else self.pull_share,
            }
            pulls, keeps = (take(layer.count * record("Copy").itemsize) for _ in range(2))
            fields |= {"pulls": pulls, "keeps": keeps, "moves": take(8)}
            if self.stage_slots:
                fields |= {"stage": self.stage, "stage_slots": self.stage_slots}
        if cpu := self.cpu:
            fields |= {
                "cpu": cpu.routes,
                "cpu_x": cpu.x,
                "mailbox": cpu.mailbox,
                "program": cpu.record(layer, ops.rows),
            }
        args = struct(
            "Dispatch", route=struct("Route", logits=logits if ops.thin else None, **route), here=here, x=x, cols=x.cols,
            ram=self.store.regions[layer.index].base, bytes=layer.nbytes, tile=ops.job_tokens, **fields,
        )  # fmt: skip
        ops.emit("dispatch", args, (1,), 512 if ops.thin else 1024, 64 + 44 * layer.count)
        return Work(layer, x, args)

    def compute(self, work: Work, out: Array, shared: Array | None = None, gate: Array | None = None) -> None:
        ops, args = self.ops, work.args
        if self.stage_slots:
            ops.emit("move", struct("Move", size=args.moves, copies=args.pulls), (16, 8), 512)
        y = _run(ops, work.layer, args.here, work.x)
        if self.stage_slots:
            ops.emit("move", struct("Move", size=args.moves + 4, copies=args.keeps), (16, 16), 512)
        ops.combine(
            out, weights=args.here.weights, y=y, top_k=work.layer.top_k, shared=shared, shared_gate=gate, cost=args.cost,
            lanes=args.lanes, mailbox=args.mailbox, cpu_out=self.cpu and self.cpu.out, patience=PATIENCE,
        )  # fmt: skip
