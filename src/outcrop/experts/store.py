"""Every expert in RAM, as one blob each."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from outcrop import system
from outcrop.kernels.device import Bytes, Gpu
from outcrop.kernels.memory import SLACK, Region
from outcrop.layout.layout import Experts, Layout

log = logging.getLogger("outcrop")


class Store:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._ram = layout, list[Bytes]()
        self.regions = [Region() for _ in layout.experts]  # a layer is pinned whole or not at all
        self.pinned = [False] * len(layout.experts)

    def blob(self, layer: Experts, expert: int) -> Bytes:
        return self._ram[layer.index][expert * layer.nbytes : (expert + 1) * layer.nbytes]

    def load(self, readers: ThreadPoolExecutor, advance: Callable[[int], None]) -> None:
        for layer, region in zip(self._layout.experts, self.regions, strict=True):
            self._ram.append(system.allocate(layer.count * layer.nbytes + SLACK))
            region.base = self._ram[-1].ctypes.data

        def read(item: tuple[Experts, int]) -> int:
            layer, first = item
            experts = range(first, min(first + 16, layer.count))
            for tensor, offset in layer.sources:
                size = tensor.nbytes // layer.count
                for e in experts:
                    self._layout.file.read_into(tensor, e * size, self.blob(layer, e)[offset : offset + size])
            return len(experts) * sum(tensor.nbytes for tensor, _ in layer.sources) // layer.count

        for done in readers.map(
            read, [(layer, e) for layer in self._layout.experts for e in range(0, layer.count, 16)]
        ):
            advance(done)

    def pin(self, gpu: Gpu) -> None:
        """After `load`: pinning pages that are already filled is many times faster."""
        self.pinned = [gpu.pin(ram) for ram in self._ram]
        if loose := [ram.nbytes for ram, pinned in zip(self._ram, self.pinned, strict=True) if not pinned]:
            log.warning(
                "The system would not pin the RAM of %d of %d layers' experts (%.1f GiB). The CPU computes their "
                "misses, which is slower. The limit is on host memory, not VRAM: free some RAM, or raise the limit "
                "on locked memory.",
                len(loose), len(self._ram), sum(loose) / 2**30,
            )  # fmt: skip
