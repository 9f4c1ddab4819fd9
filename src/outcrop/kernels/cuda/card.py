"""An NVIDIA card as a device, through the driver's API. A program is a CUDA graph."""

import ctypes
import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.cpu.pool import Op, as_callback
from outcrop.kernels.cuda import compiler, nvrtc12
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.cuda.target import OLDEST_ARCHITECTURE, Target
from outcrop.kernels.device import NO_LIMIT, Bytes, Device, OutOfMemoryError, Vram
from outcrop.kernels.table import Branch, Launch, Requires

OLDEST_DRIVER_API = 13000
# If more VRAM than this is in use before anything is allocated, the rest is taken to be other programs'.
MAX_CONTEXT_BYTES = 768 << 20
# The driver sets a stack aside for every thread that the card can hold, and grows it for a kernel that needs more.
STACK_BYTES = 128
NON_BLOCKING_STREAM = 1  # Such a stream never waits for the others.
DIRECT_CALL_API = 10000  # Functions that are called without the bindings have the arguments of this version.
LUID_BYTES = 8
MAX_CARVEOUT_PERCENT = 100  # The carveout is the part of a processor's L1 that serves as shared memory.

_serials = itertools.count()
_thread = threading.local()  # Its `serial` is that of the Card whose context the driver has current on this thread.


class NoCardError(OutcropError):
    """There is no card that Outcrop can use."""


def card_count() -> int:
    """Starts the driver, and returns the number of cards that it lists, which is at least 1."""
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise NoCardError("No NVIDIA driver is installed.") from error
    if status:
        raise NoCardError(f"The NVIDIA driver finds no card ({status.name}).")
    return int(driver.cuDeviceGetCount()[1])


class Card(Device):
    """Holds the primary context of one card, and owns every handle that it makes there.

    Programs run on one stream, and sends and fetches on two others. A fourth serves only to record a program's
    branches. A thread may use several cards in turn.
    """

    def __init__(self, index: int = 0, gpu_kernels: str = "auto") -> None:
        """`gpu_kernels` is the option of that name."""
        count = card_count()
        if index >= count:
            raise OutcropError(f"There is no card cuda:{index}. The NVIDIA driver lists {count}, counted from 0.")
        self.index = index
        self._serial = next(_serials)
        self._functions: dict[compiler.EntryPoint, Any] = {}
        self._callbacks: list[tuple[Launch, Op]] = []  # The graphs point into these.
        self._launch_config = _launch_config()
        self._batches_launches = system.has_wddm()
        self._card = driver.cuDeviceGet(index)[1]
        self.name = driver.cuDeviceGetName(128, self._card)[1].split(b"\0")[0].decode()
        self.target = self._choose_target(gpu_kernels)
        if self.target.as_ptx:
            self.name += " as Pascal"  # Its results are rounded differently, and stored conversations go by the name.
        capabilities = cuda_capabilities(
            processors=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            architecture=self.target.architecture,
            has_watchdog=bool(self._attribute("KERNEL_EXEC_TIMEOUT")),
        )
        self.backend = CudaBackend(self.target.limit(capabilities, self.name))
        self._luid = self._read_luid() if system.has_wddm() else bytes(LUID_BYTES)
        budget = system.pinning_budget(self._luid)
        # Shared RAM counts against the driver's limit, but not against that of `limit_pinning`.
        self._driver_room = NO_LIMIT if budget is None else budget
        self._open_context()

    def _choose_target(self, gpu_kernels: str) -> Target:
        """Refuses a card that could not run, before anything is loaded for it."""
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        architecture = 10 * major + self._attribute("COMPUTE_CAPABILITY_MINOR")
        if architecture < OLDEST_ARCHITECTURE:
            raise OutcropError(f"{self.name} is too old: Outcrop needs a Pascal card or later. Use --device cpu.")
        if driver.cuDriverGetVersion()[1] < OLDEST_DRIVER_API:
            raise OutcropError(
                f"Outcrop needs NVIDIA driver 580 or later for {self.name}. Upgrade the driver, or use --device cpu."
            )
        target = Target.of_card(architecture, gpu_kernels)
        if compiler.needs_nvrtc12(target.architecture):
            nvrtc12.version()
        return target

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.cuDeviceGetAttribute(attribute, self._card)[1])

    def _read_luid(self) -> bytes:
        """Windows' name for the card, or zeroes. The bindings would cut it at its first zero byte."""
        luid = ctypes.create_string_buffer(LUID_BYTES)
        _call_directly("cuDeviceGetLuid", luid, ctypes.byref(ctypes.c_uint()), int(self._card))
        return luid.raw

    def _open_context(self) -> None:
        """If this fails half way it releases the context, which would otherwise hold its VRAM."""
        driver.cuDevicePrimaryCtxSetFlags(self._card, driver.CUctx_flags.CU_CTX_SCHED_YIELD)
        status, self._context = driver.cuDevicePrimaryCtxRetain(self._card)
        self._check("cuDevicePrimaryCtxRetain", status)
        with ExitStack() as self._cleanup:
            self._cleanup.callback(driver.cuDevicePrimaryCtxRelease, self._card)
            self.call("cuCtxSetLimit", driver.CUlimit.CU_LIMIT_STACK_SIZE, STACK_BYTES)
            self._stream = self.open_program_stream()
            self._branch = self.open_program_stream()
            self._event = self._make("cuEventCreate", "cuEventDestroy", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._sends = self._make("cuStreamCreate", "cuStreamDestroy", NON_BLOCKING_STREAM)
            self._fetches = self._make("cuStreamCreate", "cuStreamDestroy", NON_BLOCKING_STREAM)
            free, total = self.call("cuMemGetInfo")
            self._context_bytes = min(total - free, MAX_CONTEXT_BYTES)
            self.first_free = self.memory().free
            self._cleanup = self._cleanup.pop_all()

    def open_program_stream(self) -> Any:
        return self._make("cuStreamCreate", "cuStreamDestroy", 0)

    def call(self, function: str, *args: object) -> list[Any]:
        """Calls a function of the driver, and returns its results."""
        self._bind()
        status, *results = getattr(driver, function)(*args)
        self._check(function, status)
        return list(results)

    def _bind(self) -> None:
        if getattr(_thread, "serial", None) != self._serial:
            driver.cuCtxSetCurrent(self._context)
            _thread.serial = self._serial

    def _flush(self, stream: Any) -> None:
        """Windows' driver holds work back until it is entered again, so it would not overlap with Python's."""
        if self._batches_launches:
            driver.cuStreamQuery(stream)

    def _check(self, function: str, status: Any) -> None:
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            remedy = "use --device cpu" if function.startswith("cuDevice") else "lower --vram-budget-gib"
            raise OutOfMemoryError(
                f"{self.name} ran out of memory in {function}. Close other programs that use it, or {remedy}."
            )
        if status:
            raise OutcropError(f"{self.name} failed in {function} with {status.name}. Restart, or use --device cpu.")

    def _make(self, create: str, destroy: str, *args: object) -> Any:
        """Makes a handle that `close` destroys."""
        (handle,) = self.call(create, *args)
        self._cleanup.callback(getattr(driver, destroy), handle)
        return handle

    def memory(self) -> Vram:
        """Past the system's budget, Windows moves VRAM to RAM without a word, and steps take many times longer."""
        free, _ = self.call("cuMemGetInfo")
        budget = system.vram_budget(self._luid)
        return Vram(free if budget is None else min(free, budget), self._context_bytes)

    def allocate(self, size: int) -> int:
        address = self._make("cuMemAlloc", "cuMemFree", size or 1)
        self.call("cuMemsetD8", address, 0, size)
        self.call("cuStreamSynchronize", 0)
        return int(address)

    def allocate_shared(self, size: int) -> Bytes:
        flags = driver.CU_MEMHOSTALLOC_DEVICEMAP | driver.CU_MEMHOSTALLOC_PORTABLE
        try:
            address = self._make("cuMemHostAlloc", "cuMemFreeHost", size or 1, flags)
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"The system refused to pin {size / 2**30:.2f} GiB of RAM for {self.name}. "
                "Close other programs, or lower --max-context or --pinned-budget-gib."
            ) from None
        self._driver_room -= size
        ram: Bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))
        ram[:] = 0
        return ram

    def pinnable(self) -> int:
        """Other programs draw on the system's budget too, so it is asked each time."""
        budget = system.pinning_budget(self._luid)
        room = min(super().pinnable(), max(self._driver_room, 0))
        return room if budget is None else min(room, budget)

    def _register(self, ram: Bytes) -> int | None:
        """Several cards may pin the same RAM. It stays pinned until the first of them is closed."""
        self._bind()
        flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP | driver.CU_MEMHOSTREGISTER_PORTABLE
        (status,) = driver.cuMemHostRegister(ram.ctypes.data, ram.nbytes, flags)
        if not status:
            self._cleanup.callback(lambda: driver.cuMemHostUnregister(ram.ctypes.data))  # This keeps `ram` alive.
        elif status != driver.CUresult.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
            return None
        self._driver_room -= ram.nbytes
        status, address = driver.cuMemHostGetDevicePointer(ram.ctypes.data, 0)
        return None if status else int(address)

    def write(self, address: int, data: NDArray[Any]) -> None:
        self.call("cuMemcpyHtoD", address, data.ctypes.data, data.nbytes)
        self.call("cuStreamSynchronize", 0)  # From pageable RAM, the call above returns before the copy ends.

    def read(self, address: int, out: NDArray[Any]) -> None:
        self.call("cuMemcpyDtoH", out.ctypes.data, address, out.nbytes)

    def zero(self, spans: Sequence[range]) -> None:
        for span in spans:
            self.call("cuMemsetD8", span.start, 0, len(span))
        self.call("cuStreamSynchronize", 0)

    def prepare(self, programs: Sequence[Sequence[Launch]]) -> list[Any]:
        used = {compiler.EntryPoint.of(each) for launches in programs for each in launches if not _on_host(each)}
        missing = list(used - self._functions.keys())
        with ThreadPoolExecutor(system.usable_cores()) as compilers:
            codes = list(compilers.map(lambda entry: compiler.cached(entry, *self.target), missing))
        for entry, code in zip(missing, codes, strict=True):
            self._functions[entry] = self._load_function(entry, code)
        return [self._capture(launches) for launches in programs]

    def _load_function(self, entry: compiler.EntryPoint, code: bytes) -> Any:
        """The function may use all the shared memory that its own variables leave."""
        attributes = driver.CUfunction_attribute
        module = self._make("cuModuleLoadData", "cuModuleUnload", code)
        (function,) = self.call("cuModuleGetFunction", module, entry.symbol.encode())
        (static_bytes,) = self.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, limit, self.capabilities.shared_bytes - static_bytes)
        if entry.kernel.prefers_shared_memory:
            carveout = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self.call("cuFuncSetAttribute", function, carveout, MAX_CARVEOUT_PERCENT)
        return function

    def _capture(self, launches: Sequence[Launch]) -> Any:
        self.call("cuStreamBeginCapture", self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        after_kernel = False  # The main stream's latest launch is a kernel.
        branch_is_open = False
        for is_beside, run in itertools.groupby(launches, lambda launch: launch.kernel.branch is Branch.BESIDE):
            if is_beside:
                self._follow(self._branch, self._stream)
                branch_is_open = True
                for launch in run:
                    self._capture_kernel(launch, self._branch, overlaps=False)
                continue
            for launch in run:
                if _on_host(launch):
                    self._capture_on_host(launch)
                else:
                    self._capture_kernel(launch, self._stream, overlaps=after_kernel and launch.overlaps)
                after_kernel = not _on_host(launch)
                if launch.kernel.branch is Branch.ENDS:
                    self._follow(self._stream, self._branch)
                    branch_is_open = False
        if branch_is_open:
            self._follow(self._stream, self._branch)
        (graph,) = self.call("cuStreamEndCapture", self._stream)
        program = self._make("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        self.call("cuGraphDestroy", graph)
        self.call("cuGraphUpload", program, self._stream)
        return program

    def _capture_kernel(self, launch: Launch, stream: Any, overlaps: bool) -> None:
        config = self._launch_config
        config.hStream = stream
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX = launch.threads
        config.sharedMemBytes = launch.shared
        config.numAttrs = 1 if overlaps and self.capabilities.overlaps_launches else 0
        parameters = ctypes.c_void_p(ctypes.addressof(launch.args))
        function = self._functions[compiler.EntryPoint.of(launch)]
        self.call("cuLaunchKernelEx", config, function, ctypes.addressof(parameters), 0)

    def _follow(self, stream: Any, other: Any) -> None:
        """What `stream` gets next waits for all that `other` has now."""
        self.call("cuEventRecord", self._event, other)
        self.call("cuStreamWaitEvent", stream, self._event, 0)

    def _capture_on_host(self, launch: Launch) -> None:
        """The bindings' own cuLaunchHostFunc takes the GIL and can run only once, so this calls the driver's."""
        function, op = as_callback(launch)
        self._callbacks.append((launch, op))
        status = _call_directly("cuLaunchHostFunc", ctypes.c_void_p(int(self._stream)), function, ctypes.byref(op))
        self._check("cuLaunchHostFunc", status)

    def start(self, program: Any) -> None:
        self.call("cuGraphLaunch", program, self._stream)
        self._flush(self._stream)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self._stream)

    def send(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyHtoDAsync", target, source, size, self._sends)
        self._flush(self._sends)

    def wait_for_sends(self) -> None:
        self.call("cuStreamSynchronize", self._sends)

    def fetch(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoHAsync", target, source, size, self._fetches)
        self._flush(self._fetches)

    def wait_for_fetches(self) -> None:
        self.call("cuStreamSynchronize", self._fetches)

    def close(self) -> None:
        self._bind()
        self._cleanup.close()


def _launch_config() -> Any:
    """Its one attribute lets a kernel start while the one before it is ending."""
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.attrs = [overlap]
    config.blockDimY = 1
    config.blockDimZ = 1
    return config


def _call_directly(function: str, *args: object) -> Any:
    """Calls the driver without the bindings, and returns its status."""
    status, address, _ = driver.cuGetProcAddress(function.encode(), DIRECT_CALL_API, 0)
    if status or not address:
        return driver.CUresult.CUDA_ERROR_NOT_FOUND
    return driver.CUresult(ctypes.CFUNCTYPE(ctypes.c_int)(int(address))(*args))


def _on_host(launch: Launch) -> bool:
    return launch.kernel.requires is Requires.HOST
