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
NO_LIMIT = 1 << 60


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
    _pinning_room: int = NO_LIMIT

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

    def pinnable(self) -> int:
        """The bytes that `pin` may still take. The system can refuse sooner."""
        return self._pinning_room

    def limit_pinning(self, nbytes: int) -> None:
        """From now on, `pin` takes at most that much more."""
        self._pinning_room = min(self._pinning_room, nbytes)

    def pin(self, ram: Bytes) -> int | None:
        """Returns the address at which kernels reach this RAM, or None if it cannot be pinned.

        That address may differ from the host's, which is still the one for `send` and `fetch`.
        """
        if ram.nbytes > self.pinnable():
            return None
        address = self._register(ram)
        if address is None:
            self._pinning_room = 0  # On Windows, asking again after a refusal can spoil later allocations.
        else:
            self._pinning_room -= ram.nbytes
        return address

    @abstractmethod
    def _register(self, ram: Bytes) -> int | None:
        """Does the work of `pin`, whatever the limit."""

    @abstractmethod
    def write(self, address: int, data: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, address: int, out: NDArray[Any]) -> None: ...

    def zero(self, spans: Sequence[range]) -> None:
        """Zeroes those ranges of addresses. Like `write`, it is complete on return."""
        for span in spans:
            self.write(span.start, np.zeros(len(span), np.uint8))

    @abstractmethod
    def send(self, target: int, source: int, size: int) -> None:
        """Starts a copy from pinned or shared RAM, which may run beside a program and ends by `wait_for_sends`."""

    @abstractmethod
    def wait_for_sends(self) -> None: ...

    @abstractmethod
    def fetch(self, target: int, source: int, size: int) -> None:
        """Like `send`, but to RAM. It is complete after `wait_for_fetches`."""

    @abstractmethod
    def wait_for_fetches(self) -> None: ...

    @abstractmethod
    def prepare(self, programs: Sequence[Sequence[Launch]]) -> list[Any]:
        """Each list of launches in the form that `start` replays. A GPU stands still during a kernel of the host."""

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
