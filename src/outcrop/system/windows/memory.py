"""RAM, and the commit limit: Windows charges every allocation, touched or not, against RAM plus the page file."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_uint8, c_uint64, sizeof
from ctypes.wintypes import BOOL, DWORD, LPVOID

import numpy as np
from numpy.typing import NDArray

from outcrop.system.common import GIB, HUGE_PAGE
from outcrop.system.windows.api import check, declare

MEM_COMMIT = 0x1000
MEM_RESERVE = 0x2000
MEM_RELEASE = 0x8000
PAGE_READWRITE = 0x4
ADVISED_PAGE_FILE = 32 * GIB  # The driver charges what a process holds in VRAM too, and few cards have more.

GlobalMemoryStatus = declare("kernel32", "GlobalMemoryStatusEx", BOOL, LPVOID)
VirtualAlloc = declare("kernel32", "VirtualAlloc", LPVOID, LPVOID, c_size_t, DWORD, DWORD)
VirtualFree = declare("kernel32", "VirtualFree", BOOL, LPVOID, c_size_t, DWORD)


class MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("size", DWORD),
        ("load", DWORD),
        ("total_ram", c_uint64),
        ("free_ram", c_uint64),
        ("commit_limit", c_uint64),
        ("free_commit", c_uint64),
        ("address_space", c_uint64 * 3),
    )


def _status() -> MemoryStatus:
    status = MemoryStatus(sizeof(MemoryStatus))
    check(GlobalMemoryStatus(byref(status)))
    return status


def allocate(size: int) -> NDArray[np.uint8]:
    """Its pages are small, since large ones need a privilege that ordinary accounts lack."""
    padded = size + 2 * HUGE_PAGE
    area_type = c_uint8 * padded  # This refuses a size that would wrap around in the call.
    address = VirtualAlloc(None, padded, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE)
    check(address)
    area = area_type.from_address(address)
    release = weakref.finalize(area, VirtualFree, address, 0, MEM_RELEASE)
    release.atexit = False  # Threads may still use it then.
    return np.frombuffer(memoryview(area), np.uint8, size, -address % HUGE_PAGE)


def total_ram() -> int:
    return int(_status().total_ram)


def available_ram() -> int:
    status = _status()
    return int(min(status.free_ram, status.free_commit))


def ram_limit() -> int | None:
    """Windows has no control groups. A job's limit shows in `available_ram`, as a lower commit limit."""
    return None


def memory_advice() -> list[str]:
    status = _status()
    page_file = max(status.commit_limit - status.total_ram, 0)
    if page_file >= ADVISED_PAGE_FILE:
        return []
    return [
        f"The page file has {page_file / GIB:.1f} GiB. Windows counts the VRAM in use against it, so make it at least "
        "as large as your VRAM: SystemPropertiesPerformance, Advanced, Virtual memory."
    ]


def limit_heaps() -> None:
    """All threads share one heap already."""


def release_free_memory() -> None:
    """The heap gives freed pages back by itself."""
