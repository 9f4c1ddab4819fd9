"""Copies between VRAM and RAM that is not pinned, through a small ring that is."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from outcrop.kernels import structs, table
from outcrop.kernels.args import record
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.table import Launch

HALF_BYTES = 8 << 20
MAX_BATCH_COPIES = 256
TEAMS_PER_THREAD = 2


class Copy(NamedTuple):
    target: int
    source: int
    size: int


class Ring:
    """Owns two halves of pinned RAM, which the pool's threads fill and empty. One thread at a time may call it.

    In each `Copy` that it is given, the target is in VRAM and the source in RAM. All are in multiples of 16 bytes.
    """

    def __init__(self, device: Device, pool: Pool) -> None:
        self._device = device
        self._pool = pool
        ram = device.allocate_shared(2 * HALF_BYTES).ctypes.data
        self._halves = [ram, ram + HALF_BYTES]  # No send is reading the first.
        self._count = np.zeros(1, np.int32)
        self._copies = np.zeros(MAX_BATCH_COPIES, structs.Copy.dtype)
        args = structs.Move(size=self._count.ctypes.data, copies=self._copies.ctypes.data)
        (self._program,) = pool.prepare([[Launch(table.MOVE, args, (TEAMS_PER_THREAD * pool.threads,))]])

    def send(self, copies: Iterable[Copy]) -> None:
        """One half is filled while the other crosses PCIe. All are complete after the device's `wait_for_sends`."""
        for batch in _batches(copies):
            half = self._halves[0]
            self._copy_in_ram([Copy(half + offset, copy.source, copy.size) for offset, copy in batch])
            self._device.wait_for_sends()
            self._halves.reverse()
            for offset, copy in batch:
                self._device.send(copy.target, half + offset, copy.size)

    def swap(self, copies: Iterable[Copy]) -> None:
        """Each source also receives what its target held. All are complete when it returns."""
        device = self._device
        inward, outward = self._halves
        device.wait_for_sends()
        for batch in _batches(copies):
            for offset, copy in batch:
                device.fetch(outward + offset, copy.target, copy.size)
            self._copy_in_ram([Copy(inward + offset, copy.source, copy.size) for offset, copy in batch])
            device.wait_for_fetches()
            for offset, copy in batch:
                device.send(copy.target, inward + offset, copy.size)
            self._copy_in_ram([Copy(copy.source, outward + offset, copy.size) for offset, copy in batch])
            device.wait_for_sends()

    def _copy_in_ram(self, copies: Sequence[Copy]) -> None:
        self._count[0] = len(copies)
        self._copies[: len(copies)] = [
            record(structs.Copy, source=copy.source, target=copy.target, bytes=copy.size) for copy in copies
        ]
        self._pool.run_prepared(self._program)


Batch = list[tuple[int, Copy]]
"""Copies, each with the number of bytes in those before it."""


def _batches(copies: Iterable[Copy]) -> Iterator[Batch]:
    """Each batch fits in a half of the ring. A copy may be cut between two."""
    batch: Batch = []
    filled = 0
    for copy in copies:
        done = 0
        while done < copy.size:
            size = min(copy.size - done, HALF_BYTES - filled)
            batch.append((filled, Copy(copy.target + done, copy.source + done, size)))
            done += size
            filled += size
            if filled == HALF_BYTES or len(batch) == MAX_BATCH_COPIES:
                yield batch
                batch = []
                filled = 0
    if batch:
        yield batch
