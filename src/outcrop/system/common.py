"""What the systems' modules share."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

GIB = 1 << 30
HUGE_PAGE = 2 << 20
DIRECT_ALIGNMENT = 4096
PARTIAL_PREFIX = "outcrop-"
PARTIAL_SUFFIX = ".partial"


@dataclass(frozen=True)
class Stamp:
    size: int
    modified_ns: int


class BaseFile(ABC):
    """A file that is open for reading, and stays the same file if its name is removed or given to another.

    It owns one descriptor until `close`. It has no position, so any number of threads may read at once.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.stamp_when_opened = self.stamp()

    def duplicate(self) -> Self:
        """Another handle, which stays open when this one is closed."""
        other = type(self)(os.dup(self._descriptor))
        other.stamp_when_opened = self.stamp_when_opened
        return other

    @abstractmethod
    def direct(self) -> Self | None:
        """Another handle that bypasses the page cache, if the file system allows that.

        The address, length and offset of each of its reads must be multiples of `DIRECT_ALIGNMENT`.
        """

    @abstractmethod
    def fileno(self) -> int:
        """The handle as the kernels take it."""

    def stamp(self) -> Stamp:
        status = os.fstat(self._descriptor)
        return Stamp(status.st_size, status.st_mtime_ns)

    def size(self) -> int:
        return self.stamp().size

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Returns fewer bytes only at the end of the file. `count` must be under 2 GiB."""

    @abstractmethod
    def _read_some(self, offset: int, buffer: memoryview) -> int:
        """One call to the system, which may fill only a part of a large buffer. It gives 0 at the end of the file."""

    def read_into(self, offset: int, out: NDArray[np.uint8]) -> int:
        """Fills the contiguous `out`, and returns the number of bytes, which is less only at the end of the file."""
        return self._fill(offset, out.data.cast("B")) if out.nbytes else 0

    def _fill(self, offset: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer):
            count = self._read_some(offset + done, buffer[done:])
            if not count:
                break
            done += count
        return done

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def left_to_pin(budget: int, used: int = 0) -> int:
    """What may still be pinned of WDDM's budget of shared GPU memory.

    Once that budget is full, allocations of VRAM fail too. So an eighth stays free, and from 1 to 4 GiB.
    """
    margin = min(max(budget // 8, GIB), 4 * GIB)
    return max(budget - used - margin, 0)
