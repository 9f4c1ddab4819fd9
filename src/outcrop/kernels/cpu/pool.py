"""The CPU as a device: the native pool of pool.cpp."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import cache
from importlib.resources import files
from itertools import count, takewhile
from typing import Any

from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.kernels.capabilities import cpu_capabilities
from outcrop.kernels.cpu.backend import CpuBackend
from outcrop.kernels.device import Bytes, Device, OutOfMemoryError, Vram
from outcrop.kernels.table import Launch

# The instruction sets from the oldest to the newest, by their names in the option `cpu_instructions`.
OPTION_NAMES = {"portable": "portable", "avx2": "AVX2", "avx-vnni": "AVX-VNNI", "avx512": "AVX-512 VNNI"}
INSTRUCTIONS = tuple(OPTION_NAMES.values())


class Op(ctypes.Structure):
    """This and `Program` mirror the structs of pool.cpp. A test compares their layouts."""

    _fields_ = (("kernel", c_void_p), ("args", c_void_p), ("width", c_int), ("height", c_int), ("shared", c_int64))


class Program(ctypes.Structure):
    _fields_ = (("ops", ctypes.POINTER(Op)), ("count", c_int))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(files("outcrop.kernels.cpu") / system.CPU_LIBRARY))
    except OSError as error:
        raise OutcropError(f"Outcrop's CPU kernels do not load ({error}). Install it again with pip.") from error
    library.find_kernel.argtypes = (c_int, c_char_p)
    library.find_kernel.restype = c_void_p
    library.pool_start.restype = c_void_p
    library.pool_thread.restype = c_void_p
    return library


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, with the best last."""
    return tuple(name for number, name in enumerate(INSTRUCTIONS) if _library().can_run(number))


def best_instructions(limit: str = "auto") -> str:
    """The best instruction set that this CPU runs and that is no newer than `limit`, a value of `cpu_instructions`."""
    allowed = INSTRUCTIONS if limit == "auto" else INSTRUCTIONS[: INSTRUCTIONS.index(OPTION_NAMES[limit]) + 1]
    return [name for name in instruction_sets() if name in allowed][-1]


@cache
def _kernel(instructions: str, name: str) -> int:
    address = _library().find_kernel(INSTRUCTIONS.index(instructions), name.encode())
    if not address:
        raise OutcropError(f"Outcrop's CPU library lacks the kernel {name}. Install Outcrop again with pip.")
    return int(address)


def _op(launch: Launch, instructions: str) -> Op:
    width, height = (*launch.grid, 1)[:2]
    return Op(
        kernel=_kernel(instructions, launch.function),
        args=ctypes.addressof(launch.args),
        width=width,
        height=height,
        shared=launch.shared,
    )


def as_callback(launch: Launch) -> tuple[c_void_p, Op]:
    """A native function that runs the launch when it is given the Op's address. The launch must outlive both."""
    return ctypes.cast(_library().run_here, c_void_p), _op(launch, best_instructions())


class Pool(Device):
    """Owns the native worker threads, and keeps alive whatever they have pointers into.

    Beside GPUs it also serves their requests. Any thread may start a program and wait for it.
    """

    def __init__(self, threads: int, instructions: str | None = None) -> None:
        self.threads = threads
        self.instructions = instructions or best_instructions()
        self.backend = CpuBackend(cpu_capabilities(threads))
        self.name = f"CPU ({self.instructions})"
        self._pool: c_void_p | None = c_void_p(_library().pool_start(threads))
        self._held: list[object] = []
        self._started: list[Program] = []
        self._waiting = threading.Lock()
        system.run_at_full_speed()
        self._place_workers()

    def _place_workers(self) -> None:
        handles = (_library().pool_thread(self._pool, number) for number in count())
        system.place_workers(list(takewhile(bool, handles)))

    def memory(self) -> Vram:
        return Vram(free=0, driver=0)

    def allocate(self, size: int) -> int:
        return self.allocate_shared(size).ctypes.data

    def allocate_shared(self, size: int) -> Bytes:
        try:
            ram = system.allocate(size)
        except (OSError, OverflowError):
            raise OutOfMemoryError(f"The system refused {size / 2**30:.1f} GiB of RAM.") from None
        self._held.append(ram)
        return ram

    def _register(self, ram: Bytes) -> int:
        return ram.ctypes.data

    def write(self, address: int, data: NDArray[Any]) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self, address: int, out: NDArray[Any]) -> None:
        ctypes.memmove(out.ctypes.data, address, out.nbytes)

    def send(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def wait_for_sends(self) -> None:
        """A send is complete when it returns."""

    def fetch(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def wait_for_fetches(self) -> None:
        """A fetch is complete when it returns."""

    def run_here(self, launch: Launch) -> None:
        """Runs the launch on the calling thread, whatever the pool is doing."""
        _library().run_here(ctypes.byref(_op(launch, self.instructions)))

    def prepare(self, programs: Sequence[Sequence[Launch]]) -> list[Any]:
        prepared = []
        for launches in programs:
            ops = (Op * len(launches))(*(_op(launch, self.instructions) for launch in launches))
            prepared.append(Program(ops=ops, count=len(launches)))
        self._held.append((programs, prepared))
        return prepared

    def start(self, program: Any) -> None:
        self._started.append(program)  # It runs in `wait`, since the thread that waits is one of the workers.

    def wait(self) -> None:
        with self._waiting:
            while self._started:
                self.run_prepared(self._started.pop(0))

    def run_prepared(self, program: Any) -> None:
        """Returns when it has ended. It does not wait for programs that have only been started."""
        _library().pool_run(self._pool, ctypes.byref(program))

    def serve(self, programs_by_mailbox: Mapping[int, Sequence[Sequence[Launch]]]) -> None:
        """From now on, runs the programs that GPUs name in their mailboxes, as long as requests are expected."""
        for mailbox, programs in programs_by_mailbox.items():
            table = (Program * len(programs))(*self.prepare(programs))
            _library().pool_add_client(self._pool, c_void_p(mailbox), table, len(programs))
        _library().pool_serve(self._pool)
        self._place_workers()

    def expect_requests(self, expected: bool) -> None:
        """It is called with True before each step of a GPU, and with False after it."""
        _library().pool_add_busy(self._pool, 1 if expected else -1)

    def finish_exchanges(self, mailbox: int | None = None) -> None:
        """Waits until experts are in the frames of RAM that answered requests gave them: one GPU's, or those of all."""
        _library().pool_finish_exchanges(self._pool, c_void_p(mailbox))

    def close(self) -> None:
        if self._pool:
            _library().pool_stop(self._pool)
        self._pool = None
        self._held.clear()
