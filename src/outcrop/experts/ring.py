"""Copies between VRAM and RAM that is not pinned, through a small ring that is."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from outcrop.kernels.device import Device
from outcrop.kernels.memory import ceil_div
from outcrop.threads import fixed_pool

HALF_BYTES = 8 << 20
COPIERS = 4  # One core copies about 10 GB/s, which is less than PCIe carries.


class Copy(NamedTuple):
    target: int
    source: int
    size: int


class Ring:
    """Owns two halves of pinned RAM, and the threads that copy to and from them. One thread at a time may call it.

    In each `Copy` that it is given, the target is in VRAM and the source in RAM.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        ram = device.allocate_shared(2 * HALF_BYTES).ctypes.data
        self._halves = [ram, ram + HALF_BYTES]  # No send is reading the first.
        self._copiers = fixed_pool(COPIERS, "outcrop-ring")

    def send(self, copies: Iterable[Copy], beside_step: bool = False) -> None:
        """One half is filled while the other crosses PCIe. All are complete after the device's `wait_for_sends`.

        Beside a step the caller fills the halves alone, since the step's workers need the other cores.
        """
        fill = _memmove if beside_step else self._copy_in_ram
        for batch in _batches(copies):
            half = self._halves[0]
            fill([Copy(half + offset, copy.source, copy.size) for offset, copy in batch])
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
        share = ceil_div(sum(copy.size for copy in copies), COPIERS)
        shares = ([copy for _, copy in batch] for batch in _batches(copies, share))
        list(self._copiers.map(_memmove, shares))

    def close(self) -> None:
        self._copiers.shutdown()


Batch = list[tuple[int, Copy]]
"""Copies, each with the number of bytes in those before it."""


def _batches(copies: Iterable[Copy], nbytes: int | None = None) -> Iterator[Batch]:
    """Every batch but the last has that many bytes, by default half the ring's. A copy may be cut between two."""
    nbytes = nbytes or HALF_BYTES
    batch: Batch = []
    filled = 0
    for copy in copies:
        done = 0
        while done < copy.size:
            size = min(copy.size - done, nbytes - filled)
            batch.append((filled, Copy(copy.target + done, copy.source + done, size)))
            done += size
            filled += size
            if filled == nbytes:
                yield batch
                batch = []
                filled = 0
    if batch:
        yield batch


def _memmove(copies: Sequence[Copy]) -> None:
    for copy in copies:
        ctypes.memmove(copy.target, copy.source, copy.size)
