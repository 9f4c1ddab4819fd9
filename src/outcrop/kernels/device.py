"""What the engine asks of the CPU and of a GPU alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError

Bytes = NDArray[np.uint8]


class OutOfMemoryError(OutcropError):
    """A device refused an allocation. It still works."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    args: Any  # a struct of args.py
    grid: tuple[int, ...]  # teams
    threads: int = 256  # per team, on a GPU
    shared: int = 0  # bytes per team
    overlaps: bool = False  # on a GPU, it may start while the launch before it is ending


class Device(ABC):
    name: str

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of zeroed memory that lives until `close`."""

    @abstractmethod
    def allocate_shared(self, size: int) -> Bytes:
        """Zeroed RAM that kernels reach at the same address."""

    @abstractmethod
    def write(self, address: int, data: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, address: int, out: NDArray[Any]) -> None: ...

    @abstractmethod
    def prepare(self, programs: Sequence[Sequence[Launch]]) -> list[Any]:
        """Each list of launches in the form that `start` replays."""

    @abstractmethod
    def start(self, program: Any) -> None:
        """Returns at once. Programs run in the order of their starts, and are complete after `wait`."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def run(self, launches: Sequence[Launch]) -> None:
        self.start(self.prepare([launches])[0])
        self.wait()


class Gpu(Device):
    first_free: int  # bytes of VRAM, when it was opened
    processors: int
    shared_limit: int  # bytes of shared memory per block

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Bytes of VRAM that are free, and that the driver holds for this process."""

    @abstractmethod
    def pin(self, ram: Bytes) -> bool:
        """Lets kernels read this RAM at its own address, if the system allows."""

    @abstractmethod
    def send(self, target: int, source: int, size: int) -> None:
        """Starts a copy from RAM that runs beside any program. It is complete after `wait_for_sends`."""

    @abstractmethod
    def wait_for_sends(self) -> None: ...

    @abstractmethod
    def fetch(self, target: int, source: int, size: int) -> None:
        """Like `send`, but to RAM. It is complete after `wait_for_fetches`."""

    @abstractmethod
    def wait_for_fetches(self) -> None: ...
