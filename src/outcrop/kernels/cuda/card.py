"""An NVIDIA card as a device, through the driver's API. A program is a CUDA graph."""

import ctypes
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
from outcrop.kernels.cuda import compiler
from outcrop.kernels.device import Bytes, Gpu, Launch, OutOfMemoryError

CONTEXT_LIMIT = 768 << 20  # VRAM in use beyond this, before anything is allocated, is taken to be other programs'


class NoCardError(OutcropError):
    """There is no card that Outcrop can use."""


class Card(Gpu):
    def __init__(self) -> None:
        self._thread = threading.local()
        self._functions: dict[compiler.Kernel, Any] = {}
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise NoCardError("No NVIDIA driver is installed.") from error
        if status:
            raise NoCardError(f"The NVIDIA driver finds no card ({status.name}).")
        self._card, attributes = driver.cuDeviceGet(0)[1], driver.CUdevice_attribute

        def attribute(name: str) -> int:
            return int(driver.cuDeviceGetAttribute(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), self._card)[1])

        self.name = driver.cuDeviceGetName(128, self._card)[1].split(b"\0")[0].decode()
        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_limit = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._can_pin = attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")
        if self.architecture < 75 or driver.cuDriverGetVersion()[1] < 13000:
            raise OutcropError(
                f"Outcrop needs a Turing card or later and NVIDIA driver 580 or later, and found {self.name}. "
                "Upgrade the driver, or use --device cpu."
            )
        driver.cuDevicePrimaryCtxSetFlags(self._card, driver.CUctx_flags.CU_CTX_SCHED_YIELD)
        status, self._context = driver.cuDevicePrimaryCtxRetain(self._card)
        self._check("cuDevicePrimaryCtxRetain", status)
        with ExitStack() as self._cleanup:  # a context that stayed open would hold its VRAM
            self._cleanup.callback(driver.cuDevicePrimaryCtxRelease, self._card)
            # The driver sets a stack aside for every thread that the card can hold, and grows it for a larger need.
            self.call("cuCtxSetLimit", driver.CUlimit.CU_LIMIT_STACK_SIZE, 128)
            self._stream = self._make("cuStreamCreate", "cuStreamDestroy", 0)
            self._sends = self._make("cuStreamCreate", "cuStreamDestroy", 1)  # 1: it never waits for the others
            self._fetches = self._make("cuStreamCreate", "cuStreamDestroy", 1)
            free, total = self.call("cuMemGetInfo")
            self._cleanup = self._cleanup.pop_all()
        self.first_free, self._context_bytes = free, min(total - free, CONTEXT_LIMIT)

    def call(self, function: str, *args: object) -> list[Any]:
        if not hasattr(self._thread, "bound"):
            self._thread.bound = driver.cuCtxSetCurrent(self._context)
        status, *results = getattr(driver, function)(*args)
        self._check(function, status)
        return list(results)

    def _check(self, function: str, status: Any) -> None:
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            remedy = "use --device cpu" if function.startswith("cuDevice") else "lower --vram-budget-gib"
            raise OutOfMemoryError(
                f"{self.name} ran out of memory in {function}. Close other programs that use it, or {remedy}."
            )
        if status:
            raise OutcropError(f"{self.name} failed in {function} with {status.name}. Restart, or use --device cpu.")

    def _make(self, create: str, destroy: str, *args: object) -> Any:
        (handle,) = self.call(create, *args)
        self._cleanup.callback(getattr(driver, destroy), handle)
        return handle

    def memory(self) -> tuple[int, int]:
        return self.call("cuMemGetInfo")[0], self._context_bytes

    def allocate(self, size: int) -> int:
        address = self._make("cuMemAlloc", "cuMemFree", size or 1)
        self.call("cuMemsetD8", address, 0, size)
        self.call("cuStreamSynchronize", 0)
        return int(address)

    def allocate_shared(self, size: int) -> Bytes:
        address = self._make("cuMemHostAlloc", "cuMemFreeHost", size or 1, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        ram: Bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))
        ram[:] = 0
        return ram

    def pin(self, ram: Bytes) -> bool:
        self.wait()  # binds this thread
        flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
        if not self._can_pin or driver.cuMemHostRegister(ram.ctypes.data, ram.nbytes, flags)[0]:
            return False
        self._cleanup.callback(lambda: driver.cuMemHostUnregister(ram.ctypes.data))
        return True

    def write(self, address: int, data: NDArray[Any]) -> None:
        self.call("cuMemcpyHtoD", address, data.ctypes.data, data.nbytes)
        self.call("cuStreamSynchronize", 0)  # from pageable RAM, that call returns before the copy ends

    def read(self, address: int, out: NDArray[Any]) -> None:
        self.call("cuMemcpyDtoH", out.ctypes.data, address, out.nbytes)

    def prepare(self, programs: Sequence[Sequence[Launch]]) -> list[Any]:
        wanted = {compiler.Kernel.of(launch) for launches in programs for launch in launches} - self._functions.keys()
        with ThreadPoolExecutor(system.usable_cores()) as pool:
            codes = list(pool.map(lambda kernel: compiler.cached(kernel, self.architecture), wanted))
        attributes = driver.CUfunction_attribute
        for kernel, code in zip(wanted, codes, strict=True):
            module = self._make("cuModuleLoadData", "cuModuleUnload", code)
            (function,) = self.call("cuModuleGetFunction", module, kernel.symbol.encode())
            (fixed,) = self.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("cuFuncSetAttribute", function, limit, self.shared_limit - fixed)
            self._functions[kernel] = function
        return [self._capture(launches) for launches in programs]

    def _capture(self, launches: Sequence[Launch]) -> Any:
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.hStream, config.attrs, config.blockDimY, config.blockDimZ = self._stream, [overlap], 1, 1
        self.call("cuStreamBeginCapture", self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        for i, launch in enumerate(launches):
            config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
            config.blockDimX, config.sharedMemBytes = launch.threads, launch.shared
            config.numAttrs = int(i > 0 and launch.overlaps and self.architecture >= 90)
            parameters = ctypes.c_void_p(ctypes.addressof(launch.args))
            function = self._functions[compiler.Kernel.of(launch)]
            self.call("cuLaunchKernelEx", config, function, ctypes.addressof(parameters), 0)
        (graph,) = self.call("cuStreamEndCapture", self._stream)
        program = self._make("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        self.call("cuGraphDestroy", graph)
        self.call("cuGraphUpload", program, self._stream)
        return program

    def start(self, program: Any) -> None:
        self.call("cuGraphLaunch", program, self._stream)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self._stream)

    def send(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyHtoDAsync", target, source, size, self._sends)

    def wait_for_sends(self) -> None:
        self.call("cuStreamSynchronize", self._sends)

    def fetch(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoHAsync", target, source, size, self._fetches)

    def wait_for_fetches(self) -> None:
        self.call("cuStreamSynchronize", self._fetches)

    def close(self) -> None:
        driver.cuCtxSetCurrent(self._context)
        self._cleanup.close()
