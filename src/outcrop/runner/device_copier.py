"""Runs lists of copies on one device: within its memory, and between that and the prompt cache's RAM."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels import structs, table
from outcrop.kernels.device import Bytes, Device
from outcrop.kernels.table import Launch

COPIES_PER_LAUNCH = 16384
BYTES_PER_LAUNCH = 256 << 20  # Even a slow PCIe link carries this much well within a display's watchdog.
BOUNCE_BYTES = 16 << 20
COUNT_BYTES = 16  # The number of copies comes before them, in a field that keeps them aligned.
SOURCE, TARGET, SIZE = range(3)  # These are the columns of a list of copies.


class DeviceCopier:
    """Owns the program that copies. Only the engine's thread may call it, between steps."""

    def __init__(self, device: Device, ram: Bytes, largest_copy: int) -> None:
        self._device = device
        self._ram = range(ram.ctypes.data, ram.ctypes.data + len(ram))
        on_gpu = device.capabilities.has_vram
        pinned_at = device.pin(ram) if len(ram) and on_gpu else ram.ctypes.data
        self.reaches_ram = pinned_at is not None  # Whether kernels can use `ram`, at its `kernel_address`.
        self._pinning_shift = 0 if pinned_at is None else pinned_at - ram.ctypes.data
        self._bounce = 0  # If `ram` is not pinned, its copies pass through pinned RAM at this address.
        self._launch_bytes = BYTES_PER_LAUNCH
        if not self.reaches_ram:
            self._launch_bytes = max(BOUNCE_BYTES, largest_copy)
            self._bounce = device.allocate_shared(self._launch_bytes).ctypes.data
        shared = device.allocate_shared(COUNT_BYTES + COPIES_PER_LAUNCH * structs.Copy.dtype.itemsize)
        self._count = shared[:COUNT_BYTES].view(np.int32)
        self._copies = shared[COUNT_BYTES:].view(np.int64).reshape(COPIES_PER_LAUNCH, 3)
        args = structs.Move(size=self._count.ctypes.data, copies=self._copies.ctypes.data)
        processors = device.capabilities.processors
        grid = (2, 2 * processors) if on_gpu else (1, 4 * processors)
        (self._program,) = device.prepare([[Launch(table.MOVE, args, grid)]])

    def kernel_address(self, address: int) -> int:
        """Where kernels reach that address of the RAM, if they can."""
        return address + self._pinning_shift

    def run(self, copies: NDArray[np.int64]) -> None:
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
        return int(address) in self._ram


def _copy_in_ram(targets: NDArray[np.int64], sources: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
    for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)
