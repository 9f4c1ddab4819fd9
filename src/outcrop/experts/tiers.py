"""The experts in VRAM and in RAM. Python fills both and their tables; then the dispatch kernel keeps them."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.experts.disk import Disk, Reads
from outcrop.kernels.args import record, struct
from outcrop.kernels.device import Bytes, Device, Gpu
from outcrop.kernels.memory import SLACK, Array, Region
from outcrop.kernels.ops import THIN_ROWS
from outcrop.memory.layout import Experts
from outcrop.memory.plan.plan import Plan

log = logging.getLogger("outcrop")
PCIE_GUESS, CORE_GUESS = 25.0, 3.0  # bytes per nanosecond, until the lanes have been timed
COST_ROWS = 1, 2, THIN_ROWS + 1  # the lanes are timed apart for steps of at least these sizes


@dataclass(frozen=True)
class Places:
    """The tables at one moment, [layer, expert]. A place is -1 for none."""

    slot: NDArray[np.int32]
    ram: NDArray[np.int32]
    heat: NDArray[np.float32]


class Tiers:
    def __init__(self, layers: list[Experts], plan: Plan, device: Device, arena: int, deterministic: bool) -> None:
        self.layers, self.plan, self.device, self.arena = layers, plan, device, arena
        self.shape, self._deterministic = (len(layers), layers[0].count), deterministic
        tables = Region()
        self._table_bytes = 4 * len(layers) * layers[0].count
        self._places, self.lanes = tables.take(3 * self._table_bytes), tables.take(record("Lanes").itemsize)
        self._costs = tables.take(len(COST_ROWS) * len(layers) * record("Cost").itemsize)
        tables.base = device.allocate(tables.size)
        self.transit = device.allocate_shared(plan.transit_bytes + SLACK).ctypes.data
        self.ram_slots = [layer.count - plan.needs.share(plan.unbacked, layer.index) for layer in layers]
        self._ram = [system.allocate(n * layer.nbytes + SLACK) for n, layer in zip(self.ram_slots, layers, strict=True)]
        self.pinned = [False] * len(layers)

    def cached(self, layer: Experts) -> bool:
        """Whether the GPU computes any of this layer's experts. To be deterministic, it computes all or none."""
        return self.pinned[layer.index] or (isinstance(self.device, Gpu) and not self._deterministic)

    def slot_address(self, layer: Experts, slot: int) -> int:
        return self.arena + self.plan.needs.slot_bytes(slot * len(self.layers) + layer.index)

    def ram_address(self, layer: Experts, slot: int) -> int:
        return self._ram[layer.index].ctypes.data + slot * layer.nbytes

    def cost(self, layer: Experts, rows: int) -> Array:
        kind = bisect_right(COST_ROWS, rows) - 1
        return self._costs.at((kind * len(self.layers) + layer.index) * record("Cost").itemsize)

    def struct(self, layer: Experts, transit_slots: int, **fields: object) -> Any:
        row = self._places.at(4 * layer.index * layer.count)
        return struct(
            "Tiers", slots=self.slot_address(layer, 0), slot_stride=self.plan.needs.slot_bytes(len(self.layers)),
            ram=self.ram_address(layer, 0), ram_slots=self.ram_slots[layer.index], transit=self.transit,
            transit_slots=transit_slots, slot_of=row, ram_of=row.at(self._table_bytes),
            heat=row.at(2 * self._table_bytes), bytes=layer.nbytes, layer=layer.index, layers=len(self.layers),
            cached=self.cached(layer), pinned=self.pinned[layer.index], **fields,
        )  # fmt: skip

    def places(self, slots: int) -> Places:
        """Between steps, with only the first `slots` in service."""
        self.device.read(self._places.address, raw := np.empty((3, *self.shape), np.int32))
        raw[0][raw[0] * len(self.layers) + np.arange(len(self.layers))[:, None] >= slots] = -1
        return Places(raw[0], raw[1], raw[2].view(np.float32))

    def set_slots(self, slot_of: NDArray[np.int32]) -> None:
        self.device.write(self._places.address, slot_of)

    def fill(self, disk: Disk, heat: NDArray[np.float32], advance: Callable[[int], None]) -> None:
        """Hottest first: VRAM's slots, those that get lent last; then RAM. `advance` is told of bytes read."""
        plan, share = self.plan, self.plan.needs.share
        slot_of, ram_of = np.full((2, *self.shape), -1, np.int32)
        keep = not plan.transit.slots  # a model that fits starts from the page cache next time
        for layer in self.layers:
            order, i = np.argsort(-heat[layer.index], kind="stable"), layer.index
            slot_of[i, order[: share(plan.cache_slots, i)]] = range(share(plan.cache_slots, i))
            first = share(min(plan.unbacked, plan.cache_slots), i)
            in_ram = np.sort(order[first : first + self.ram_slots[i]])
            ram_of[i, in_ram] = range(len(in_ram))
            reads = [(self.ram_address(layer, r), e) for r, e in enumerate(in_ram.tolist())]
            for done in disk.in_parallel(partial(disk.read, layer, keep=keep), reads):
                advance(len(done) * layer.nbytes)
            reads = [(self.slot_address(layer, s), e) for s, e in enumerate(order[:first].tolist())]
            for done in disk.in_parallel(partial(self._read_to_vram, disk, layer, keep), reads):
                advance(len(done) * layer.nbytes)
        if isinstance(gpu := self.device, Gpu):
            self._pin(gpu)
            for layer, slots, rams in zip(self.layers, slot_of, ram_of, strict=True):
                for e in np.flatnonzero((slots >= 0) & (rams >= 0)):
                    gpu.send(
                        self.slot_address(layer, int(slots[e])), self.ram_address(layer, int(rams[e])), layer.nbytes
                    )
            gpu.wait_for_sends()
        self.device.write(self._places.address, np.stack([slot_of, ram_of, heat.view(np.int32)]))
        costs = [(each.nbytes / PCIE_GUESS, each.nbytes / CORE_GUESS / plan.hardware.threads) for each in self.layers]
        self.device.write(self._costs.address, np.array(costs * len(COST_ROWS), record("Cost")))

    def _read_to_vram(self, disk: Disk, layer: Experts, keep: bool, reads: Reads) -> Reads:
        blob: Bytes = np.zeros(layer.nbytes, np.uint8)
        for address, expert in reads:
            disk.read(layer, [(blob.ctypes.data, expert)], keep=keep)
            self.device.write(address, blob)
        return reads

    def _pin(self, gpu: Gpu) -> None:
        """After reading: pages that are already filled pin many times faster."""
        self.pinned = [gpu.pin(ram) for ram in self._ram]
        if not (loose := [ram.nbytes for ram, pinned in zip(self._ram, self.pinned, strict=True) if not pinned]):
            return
        problem = (
            f"The system would not pin the RAM of {len(loose)} of {len(self._ram)} layers' experts "
            f"({sum(loose) / 2**30:.1f} GiB). The limit is on host memory, not VRAM."
        )
        if self._deterministic and self.plan.unbacked:
            raise OutcropError(f"{problem} --deterministic then needs every expert in RAM: try --resident-experts.")
        log.warning("%s The CPU computes their misses, which is slower. Try a lower --resident-budget-gib.", problem)
