"""A CUDA driver with two cards that runs nothing, and notes each call. It must be loaded before the real one is."""

import ctypes
import itertools
import subprocess
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from cuda.bindings import driver

SOURCE = """
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* result) {
    if (result) *result = 0;
    *function = __builtin_strcmp(name, "cuGetProcAddress") ? resolve(name) : (void*)cuGetProcAddress_v2;
    return 0;
}
"""
Function = ctypes.CFUNCTYPE(c_int, *[c_uint64] * 6)
Attribute = driver.CUdevice_attribute
ATTRIBUTES = {
    Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
    Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: 40,
    Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: 99 << 10,
    Attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT: 1,
}
GIVE_HANDLES = (
    "cuStreamCreate",
    "cuEventCreate",
    "cuMemAlloc",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuGraphInstantiateWithFlags",
)
FIRST_CONTEXT = 0x100
PINNED_SHIFT = 1 << 40
VRAM = 8 << 30


class Call(NamedTuple):
    name: str
    card: int | None  # It is the one whose context was current.
    args: tuple


class Driver:
    def __init__(self, folder):
        self.calls = []
        self.name = "Stand-in"
        self.attributes = dict(ATTRIBUTES)
        self.launch_attributes = []  # For each kernel, it has their number.
        self._current = None
        self._registered = set()
        self._handles = itertools.count(0x1000, 0x100)
        self._functions = {}
        self._buffers = []
        path = folder / "libcuda.so.1"
        command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input=SOURCE.encode(), check=True)
        self._resolver = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._resolve)
        c_void_p.in_dll(ctypes.CDLL(str(path)), "resolve").value = ctypes.cast(self._resolver, c_void_p).value

    def _resolve(self, symbol):
        name = symbol.decode()
        function = self._functions.setdefault(name, Function(lambda *args: self._answer(name, args)))
        return ctypes.cast(function, c_void_p).value

    def _answer(self, name, args):
        self.calls.append(Call(name, self._current, args))
        first, second = args[:2]
        match name:
            case "cuDeviceGetCount":
                c_int.from_address(first).value = 2
            case "cuDeviceGet":
                c_int.from_address(first).value = c_int(second).value
            case "cuDeviceGetName":
                ctypes.memmove(first, self.name.encode() + b"\0", len(self.name) + 1)
            case "cuDeviceGetLuid":
                ctypes.memmove(first, b"\1\0\2\0\3\0\4\0", 8)
            case "cuDriverGetVersion":
                c_int.from_address(first).value = 13000
            case "cuDeviceGetAttribute":
                c_int.from_address(first).value = self.attributes.get(c_uint(second).value, 0)
            case "cuDevicePrimaryCtxRetain":
                c_void_p.from_address(first).value = FIRST_CONTEXT + c_int(second).value
            case "cuCtxSetCurrent":
                self._current = first - FIRST_CONTEXT
            case "cuMemGetInfo":
                c_size_t.from_address(first).value = VRAM
                c_size_t.from_address(second).value = VRAM
            case "cuMemHostAlloc":
                self._buffers.append(ctypes.create_string_buffer(second))
                c_void_p.from_address(first).value = ctypes.addressof(self._buffers[-1])
            case "cuMemHostRegister":
                if first in self._registered:
                    return driver.CUresult.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                self._registered.add(first)
            case "cuMemHostGetDevicePointer":
                c_void_p.from_address(first).value = second + PINNED_SHIFT
            case "cuLaunchKernelEx":
                self.launch_attributes.append(driver.CUlaunchConfig(_ptr=first).numAttrs)
            case "cuStreamQuery":
                return driver.CUresult.CUDA_ERROR_NOT_READY
            case _ if name in GIVE_HANDLES:
                c_void_p.from_address(first).value = next(self._handles)
        return 0

    def take(self, *names):
        """Returns the calls of those names since the last time."""
        calls = [call for call in self.calls if call.name in names]
        self.calls.clear()
        return calls
