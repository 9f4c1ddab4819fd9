"""A GPU in host memory, which runs the real CUDA sources thread by thread (see ptx.h), within Turing's limits."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.cuda import compiler
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.cuda.target import Target
from outcrop.kernels.device import Device, OutOfMemoryError, Vram
from outcrop.kernels.table import Requires
from support.emulator.addresses import AddressSpace
from support.llamacpp import CACHE

HERE = Path(__file__).parent
FLAGS = ["-O1", "-std=c++17", "-shared", "-fPIC", "-mf16c", "-w", "-fno-strict-aliasing", "-fvisibility=hidden"]
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
WATCHDOG_NS = 2 * 10**9
_entries = {}  # For each kernel's symbol: the `launch` of the library that has it, and its entry point.
_running = threading.Lock()  # All emulators share one set of fibers.


def build(kernels):
    """Loads these kernels. Those that no test has compiled from the present sources are compiled into one library."""
    wanted = {kernel.symbol: _definition(kernel) for kernel in kernels if kernel.symbol not in _entries}
    missing = [definition for definition in wanted.values() if not _library_of(definition).exists()]
    if missing:
        _compile(missing)
    for symbol, definition in wanted.items():
        library = ctypes.CDLL(str(_library_of(definition)))
        _entries[symbol] = library.launch, library[symbol]


def _definition(kernel):
    exported = 'extern "C" __attribute__((visibility("default")))'
    return f"{exported} void {kernel.symbol}(const {kernel.args_type}& args) {kernel.body}\n"


@functools.cache
def _folder():
    """It is named after the compiler, its flags and every header."""
    digest = hashlib.sha256(subprocess.check_output(["g++", "--version"]) + " ".join(FLAGS).encode())
    for folder in (HERE, compiler.SOURCES, compiler.SOURCES.with_name("common")):
        for path in sorted([*folder.glob("*.h"), *folder.glob("*.cu")]):
            digest.update(path.read_bytes())
    folder = CACHE / "emulator" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _library_of(definition):
    return _folder() / f"{hashlib.sha256(definition.encode()).hexdigest()[:16]}.so"


def _compile(definitions):
    """Each kernel gets a hard link to the library, which a process loads only once under all its names."""
    source = '#include "kernels.cu"\n' + "".join(definitions)
    with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
        library = Path(scratch, "library.so")
        command = ["g++", *FLAGS, f"-I{HERE}", f"-I{compiler.SOURCES}", "-xc++", "-", "-o", library]
        subprocess.run(command, input=source.encode(), check=True)
        for definition in definitions:
            with suppress(FileExistsError):  # Another process has compiled it meanwhile.
                _library_of(definition).hardlink_to(library)


class Emulator(Device):
    """Owns host memory that stands for VRAM. Launches and copies happen only when they are waited for.

    It refuses another emulator's VRAM, and RAM that is not pinned. `like_windows` gives pinned RAM a second address,
    and adds a display's watchdog. Past `pinnable` bytes it refuses to pin, without having announced a limit.
    """

    name = "emulated GPU"
    target = Target(75)
    backend = CudaBackend(cuda_capabilities(processors=1, shared_bytes=64 << 10, architecture=75))

    def __init__(self, vram=8 << 30, pinnable=1 << 40, like_windows=False):
        if like_windows:
            self.backend = replace(self.backend, capabilities=replace(self.capabilities, has_watchdog=True))
        self.vram = vram
        self.first_free = vram
        self.shared_limit = self.capabilities.shared_bytes  # A test of another card's launches may raise it.
        self.allocated = 0
        self.sent = 0
        self._like_windows = like_windows
        self._until_refusal = pinnable
        self._host = Pool(1)
        self._space = AddressSpace()
        self._started = []
        self._sends = []
        self._fetches = []

    def memory(self):
        return Vram(self.vram - self.allocated, 0)

    def _register(self, ram):
        self._until_refusal -= ram.nbytes
        return self._space.pin(ram, elsewhere=self._like_windows) if self._until_refusal >= 0 else None

    def allocate(self, size):
        if self.allocated + size > self.vram:
            raise OutOfMemoryError("The emulated GPU ran out of memory.")
        self.allocated += size
        address = self._host.allocate(size)
        self._space.add_vram(address, size)
        return address

    def allocate_shared(self, size):
        ram = self._host.allocate_shared(size)
        self._space.add_shared(ram)
        return ram

    def write(self, address, data):
        self._space.check_own(address)
        self._host.write(address, data)

    def read(self, address, out):
        self._space.check_own(address)
        self._host.read(address, out)

    def prepare(self, programs):
        on_gpu = [launch for launches in programs for launch in launches if launch.kernel.requires is not Requires.HOST]
        build(map(compiler.EntryPoint.of, on_gpu))
        return [list(launches) for launches in programs]

    def start(self, program):
        self._started += program

    def wait(self):
        launches = self._started
        self._started = []
        for launch in launches:
            if launch.kernel.requires is Requires.HOST:
                self._host.run_here(launch)
            else:
                self._run(launch)

    def _run(self, launch):
        assert launch.shared <= self.shared_limit and launch.threads % 32 == 0 and all(launch.grid)
        if self.capabilities.has_watchdog:
            assert getattr(launch.args, "timeout_ns", 0) < WATCHDOG_NS, "The watchdog would reset this kernel."
        run, entry = _entries[compiler.EntryPoint.of(launch).symbol]
        self._space.check_before(launch)
        with _running:
            run(entry, ctypes.byref(launch.args), *(*launch.grid, 1, 1)[:3], launch.threads, launch.shared)
        self._space.check_after(launch)

    def send(self, target, source, size):
        """It lands as late as it may, and until then its target is rubbish."""
        self._space.check_device(target, size)
        self._space.check_pinned(source, size)
        ctypes.memset(target, 0xFF, size)
        self._sends.append((target, source, size))

    def wait_for_sends(self):
        while self._sends:
            target, source, size = self._sends.pop()
            ctypes.memmove(target, source, size)
            self.sent += size

    def fetch(self, target, source, size):
        self._space.check_device(source, size)
        self._space.check_pinned(target, size)
        ctypes.memset(target, 0xFF, size)
        self._fetches.append((target, source, size))

    def wait_for_fetches(self):
        while self._fetches:
            ctypes.memmove(*self._fetches.pop())

    def close(self):
        self._space.close()
        self._host.close()
