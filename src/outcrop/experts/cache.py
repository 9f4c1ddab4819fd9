"""The experts in VRAM. Python fills the slots and their tables; from then on the dispatch kernel keeps them."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from outcrop.experts.store import Store
from outcrop.kernels.args import record
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Region
from outcrop.layout.layout import Experts, Layout

PCIE_GUESS, CORE_GUESS = 25.0, 3.0  # bytes per nanosecond, until the lanes have been timed


class Cache:
    def __init__(self, layout: Layout, store: Store, deterministic: bool) -> None:
        self.layers, self.store, self.deterministic = layout.experts, store, deterministic
        self.shape = len(self.layers), self.layers[0].count
        *self.offsets, self.stride = accumulate((layer.nbytes for layer in self.layers), initial=0)
        self.arena, self.tables = Region(), Region()
        self.slot_of, self.heat = (self.tables.take(4 * self.shape[0] * self.shape[1]) for _ in range(2))
        self.costs = self.tables.take(self.shape[0] * record("Cost").itemsize)
        self.lanes = self.tables.take(record("Lanes").itemsize)

    def live(self, layer: Experts, slots: int) -> int:
        """The layer's share of that many slots."""
        if self.deterministic and not self.store.pinned[layer.index]:
            return 0  # the CPU computes its misses, and so must compute them all
        return slots // len(self.layers) + (layer.index < slots % len(self.layers))

    def fill(self, device: Device, slots: int, heat: NDArray[np.float32], threads: int) -> None:
        """The hottest experts go first, furthest from the slots that are lent."""
        slot_of = np.full(self.shape, -1, np.int32)
        for layer in self.layers:
            hottest = np.argsort(-heat[layer.index], kind="stable")[: self.live(layer, slots)]
            slot_of[layer.index, hottest] = np.arange(len(hottest))
            for slot, expert in enumerate(hottest.tolist()):
                address = self.arena.base + slot * self.stride + self.offsets[layer.index]
                device.write(address, self.store.blob(layer, expert))
        costs = [(layer.nbytes / PCIE_GUESS, layer.nbytes / CORE_GUESS / threads) for layer in self.layers]
        device.write(self.slot_of.address, slot_of)
        device.write(self.heat.address, heat)
        device.write(self.costs.address, np.array(costs, record("Cost")))

    def profile(self, device: Device) -> NDArray[np.float32]:
        device.read(self.heat.address, heat := np.empty(self.shape, np.float32))
        return heat
