"""Copies KV pages and recurrent state within the device, and between it and the prompt cache's RAM."""

import ctypes
import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.kernels import structs, table
from outcrop.kernels.device import Device
from outcrop.kernels.table import Launch
from outcrop.memory.layout import Layout

COPIES_PER_LAUNCH = 16384
STATE_PIECE_BYTES = 256 << 10  # A state is copied in pieces, so that many teams can share the work.
BYTES_PER_LAUNCH = 256 << 20  # Even a slow PCIe link carries this much well within a display's watchdog.
BOUNCE_BYTES = 16 << 20
COUNT_BYTES = 16  # The number of copies comes before them, in a field that keeps them aligned.
SOURCE, TARGET, SIZE = range(3)  # These are the columns of a list of copies.

log = logging.getLogger("outcrop")

Addresses = NDArray[np.int64]
"""[page, layer]: where each layer's part of each page is."""


class StateCopier:
    """Owns the prompt cache's RAM, and the program that copies.

    Every copy but `fetch_state`'s is complete when its call returns. Only the engine's thread may call it, between
    steps.
    """

    def __init__(self, layout: Layout, device: Device, ram_bytes: int) -> None:
        self.layout = layout
        self.device_name = device.name
        self.on_gpu = device.capabilities.has_vram
        self._device = device
        try:
            self.ram = system.allocate(ram_bytes)
        except (OSError, OverflowError):
            log.warning("The system refused the prompt cache's RAM, so only slots are reused. Lower --cache-ram.")
            self.ram = system.allocate(0)
        pinned_at = device.pin(self.ram) if len(self.ram) and self.on_gpu else self.ram.ctypes.data
        self.reaches_ram = pinned_at is not None  # Whether kernels can use `ram`, at its `kernel_address`.
        self._pinning_shift = 0 if pinned_at is None else pinned_at - self.ram.ctypes.data
        self._cache_addresses = np.array([cache.address for cache, _ in layout.paged], np.int64)
        self._part_sizes = np.array([nbytes for _, nbytes in layout.paged], np.int64)
        self._part_offsets = np.cumsum(self._part_sizes) - self._part_sizes
        self._bounce = 0  # If `ram` is not pinned, its copies pass through pinned RAM at this address.
        self._launch_bytes = BYTES_PER_LAUNCH
        if not self.reaches_ram:
            self._launch_bytes = max([BOUNCE_BYTES, STATE_PIECE_BYTES, *self._part_sizes.tolist()])
            self._bounce = device.allocate_shared(self._launch_bytes).ctypes.data
        shared = device.allocate_shared(COUNT_BYTES + COPIES_PER_LAUNCH * structs.Copy.dtype.itemsize)
        self._count = shared[:COUNT_BYTES].view(np.int32)
        self._copies = shared[COUNT_BYTES:].view(np.int64).reshape(COPIES_PER_LAUNCH, 3)
        args = structs.Move(size=self._count.ctypes.data, copies=self._copies.ctypes.data)
        processors = device.capabilities.processors
        grid = (2, 2 * processors) if self.on_gpu else (1, 4 * processors)
        (self._program,) = device.prepare([[Launch(table.MOVE, args, grid)]])

    def kernel_address(self, address: int) -> int:
        """Where kernels reach that address of `ram`, if they can."""
        return address + self._pinning_shift

    def allocate_pinned_state(self) -> int:
        """Returns the address of room for one state that kernels can write, outside VRAM."""
        return self._device.allocate_shared(self.layout.state_bytes).ctypes.data

    def on_device(self, pages: Sequence[int]) -> Addresses:
        return self._cache_addresses + np.array(pages, np.int64)[:, None] * self._part_sizes

    def in_ram(self, blob_addresses: Sequence[int]) -> Addresses:
        """In a blob, a page's parts are adjacent."""
        return np.array(blob_addresses, np.int64)[:, None] + self._part_offsets

    def copy_pages(self, sources: Addresses, targets: Addresses) -> None:
        self._run(np.stack(np.broadcast_arrays(sources, targets, self._part_sizes), -1).reshape(-1, 3))

    def load_pages(self, sources: Addresses, pages: Sequence[int]) -> None:
        """Overwrites these pages on the device. A GPU's mirror of the KV is emptied, since it may hold their past."""
        if not pages:
            return
        self.copy_pages(sources, self.on_device(pages))
        tags = self.layout.mirror_tags
        if tags.base:
            self._device.write(tags.base, np.zeros(tags.size, np.uint8))

    def copy_state(self, source: int, target: int) -> None:
        size = self.layout.state_bytes
        starts = np.arange(0, size, STATE_PIECE_BYTES)
        self._run(np.stack([source + starts, target + starts, np.minimum(size - starts, STATE_PIECE_BYTES)], -1))

    def fetch_state(self, source: int, target: int) -> None:
        """Copies a state to RAM. On a GPU that runs beside the next step, and is complete after `wait`."""
        if self.on_gpu and self.reaches_ram:
            self._device.fetch(target, source, self.layout.state_bytes)
        else:
            self.copy_state(source, target)

    def wait(self) -> None:
        self._device.wait_for_fetches()

    def free(self) -> None:
        """Lets go of the RAM. The device, which may have pinned it, must be closed."""
        self.ram = np.zeros(0, np.uint8)

    def _run(self, copies: NDArray[np.int64]) -> None:
        """Each row is a source, a target and a size. All go the same way, between the same two kinds of memory."""
        if not len(copies):
            return
        largest = int(copies[:, SIZE].max())
        per_launch = min(max(self._launch_bytes // largest, 1), COPIES_PER_LAUNCH)
        for start in range(0, len(copies), per_launch):
            self._run_batch(copies[start : start + per_launch])

    def _run_batch(self, copies: NDArray[np.int64]) -> None:
        listed = self._copies[: len(copies)]
        listed[:] = copies
        side = next((each for each in (SOURCE, TARGET) if self._is_in_ram(copies[0, each])), None)
        if side is None:
            self._launch(len(copies))
        elif self.reaches_ram:
            listed[:, side] += self._pinning_shift
            self._launch(len(copies))
        else:
            sizes = copies[:, SIZE]
            listed[:, side] = self._bounce + np.cumsum(sizes) - sizes
            if side == SOURCE:
                _copy_in_ram(listed[:, side], copies[:, side], sizes)
            self._launch(len(copies))
            if side == TARGET:
                _copy_in_ram(copies[:, side], listed[:, side], sizes)

    def _launch(self, count: int) -> None:
        self._count[0] = count
        self._device.start(self._program)
        self._device.wait()

    def _is_in_ram(self, address: int) -> bool:
        return bool(0 <= address - self.ram.ctypes.data < len(self.ram))


def _copy_in_ram(targets: NDArray[np.int64], sources: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
    for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)
