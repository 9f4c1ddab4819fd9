"""What the engine asks of the CPU and of a GPU alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.kernels.backend import Backend
from outcrop.kernels.capabilities import Capabilities
from outcrop.kernels.table import Launch

Bytes = NDArray[np.uint8]


class OutOfMemoryError(OutcropError):
    """A device refused an allocation. It still works."""


class Vram(NamedTuple):
    free: int
    driver: int  # The driver holds these bytes for this process, before anything is allocated.


class Device(ABC):
    """Owns all that it allocates and prepares, until `close`.

    One thread at a time starts programs and waits for them. Any thread may read, write, send and fetch.
    """

    name: str
    backend: Backend
    first_free: int = 0  # This much VRAM was free when it was opened.

    @property
    def capabilities(self) -> Capabilities:
        return self.backend.capabilities

    @abstractmethod
    def memory(self) -> Vram:
        """Both numbers are 0 for a device without VRAM."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of zeroed memory on the device."""

    @abstractmethod
    def allocate_shared(self, size: int) -> Bytes:
        """Zeroed RAM that kernels reach at the same address."""

    @abstractmethod
    def pin(self, ram: Bytes) -> bool:
        """Lets kernels reach this RAM at its own address. Returns whether the system allowed that."""

    @abstractmethod
    def write(self, address: int, data: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, address: int, out: NDArray[Any]) -> None: ...

    @abstractmethod
    def send(self, target: int, source: int, size: int) -> None:
        """Starts a copy from RAM that may run beside any program. It is complete after `wait_for_sends`."""

    @abstractmethod
    def wait_for_sends(self) -> None: ...

    @abstractmethod
    def fetch(self, target: int, source: int, size: int) -> None:
        """Like `send`, but to RAM. It is complete after `wait_for_fetches`."""

    @abstractmethod
    def wait_for_fetches(self) -> None: ...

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
        (program,) = self.prepare([launches])
        self.start(program)
        self.wait()
