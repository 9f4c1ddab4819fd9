"""Copies KV pages and recurrent state within the device, and between it and the prompt cache's RAM."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.kernels import structs, table
from outcrop.kernels.device import Bytes, Device
from outcrop.kernels.table import Launch
from outcrop.memory.layout import Layout

log = logging.getLogger("outcrop")
BATCH, PIECE = 16384, 256 << 10  # copies per launch; bytes per copy of a state

Addresses = NDArray[np.int64]


class StateCopier:
    def __init__(self, layout: Layout, device: Device, ram_bytes: int) -> None:
        self.layout = layout
        self._device = device
        self.device_name = device.name
        self.on_gpu = device.capabilities.has_vram
        try:
            self.ram = system.allocate(ram_bytes)
        except (OSError, OverflowError):
            log.warning("The system refused the prompt cache's RAM, so only slots are reused. Lower --cache-ram.")
            self.ram = system.allocate(0)
        self.direct = not len(self.ram) or device.pin(self.ram)  # kernels can reach that RAM
        if not self.direct:
            log.warning("The prompt cache's RAM cannot be pinned, so it is slower. A lower --cache-ram may help.")
        self._bases = np.array([cache.address for cache, _ in layout.paged], np.int64)
        self._sizes = np.array([nbytes for _, nbytes in layout.paged], np.int64)
        shared = device.allocate_shared(16 + BATCH * structs.Copy.dtype.itemsize)
        self._count, self._copies = shared[:4].view(np.int32), shared[16:].view(np.int64).reshape(BATCH, 3)
        args = structs.Move(size=shared.ctypes.data, copies=self._copies.ctypes.data)
        processors = device.capabilities.processors
        grid = (2, 2 * processors) if self.on_gpu else (1, 4 * processors)
        (self._program,) = device.prepare([[Launch(table.MOVE, args, grid)]])

    def pages(self, pages: Sequence[int]) -> Addresses:
        """Where each layer's part of each page is on the device."""
        return self._bases + np.array(pages, np.int64)[:, None] * self._sizes

    def blobs(self, addresses: Sequence[int]) -> Addresses:
        """The same in RAM, where a page's parts are adjacent."""
        return np.array(addresses, np.int64)[:, None] + (np.cumsum(self._sizes) - self._sizes)

    def copy_pages(self, sources: Addresses, targets: Addresses) -> None:
        self._run(np.stack(np.broadcast_arrays(sources, targets, self._sizes), -1).reshape(-1, 3))

    def forget_hot(self) -> None:
        """After pages have been overwritten."""
        if (tags := self.layout.hot_tags).base:
            self._device.write(tags.base, np.zeros(tags.size, np.uint8))

    def copy_state(self, source: int, target: int) -> None:
        at = np.arange(0, size := self.layout.state_bytes, PIECE)
        self._run(np.stack([source + at, target + at, np.minimum(size - at, PIECE)], -1))

    def fetch_state(self, source: int, target: int) -> None:
        """To RAM. On a GPU it runs beside the next step, and is complete after `wait`."""
        if self.on_gpu and self.direct:
            self._device.fetch(target, source, self.layout.state_bytes)
        else:
            self.copy_state(source, target)

    def wait(self) -> None:
        self._device.wait_for_fetches()

    def _unpinned(self, address: int, size: int) -> Bytes | None:
        offset = address - self.ram.ctypes.data
        return self.ram[offset : offset + size] if not self.direct and 0 <= offset < len(self.ram) else None

    def _run(self, copies: Addresses) -> None:
        """Each is a source, a target and a size. They all go the same way."""
        if len(copies) and any(self._unpinned(int(end), 1) is not None for end in copies[0, :2]):
            for source, target, size in copies.tolist():
                if (ram := self._unpinned(source, size)) is not None:
                    self._device.write(target, ram)
                elif (ram := self._unpinned(target, size)) is not None:
                    self._device.read(source, ram)
            return
        for start in range(0, len(copies), BATCH):
            self._count[0] = len(batch := copies[start : start + BATCH])
            self._copies[: len(batch)] = batch
            self._device.start(self._program)
            self._device.wait()
