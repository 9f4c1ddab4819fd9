"""The memory budgets that the display driver model, WDDM, gives this process on each adapter."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import POINTER, byref, c_int, c_uint64, c_void_p
from ctypes.wintypes import UINT, ULONG
from typing import Any
from uuid import UUID

from outcrop.system.common import left_to_pin
from outcrop.system.windows.api import declare
from outcrop.system.windows.memory import total_ram

FACTORY_4 = UUID("1bc6ea02-ef36-464f-bf0c-21ca39e5168a").bytes_le
ADAPTER_3 = UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le
# These are places in the interfaces' tables of methods.
RELEASE = 2
ENUM_ADAPTER_BY_LUID = 26
QUERY_VIDEO_MEMORY_INFO = 14
# An adapter's own memory is local. The RAM that is pinned for it, its "shared GPU memory", is not.
LOCAL = 0
NON_LOCAL = 1


class MemoryInfo(ctypes.Structure):
    _fields_ = (("budget", c_uint64), ("used", c_uint64), ("reservable", c_uint64), ("reserved", c_uint64))


def _method(instance: c_void_p, place: int, result: Any, *arguments: Any) -> Callable[..., Any]:
    methods = ctypes.cast(instance, POINTER(POINTER(c_void_p)))[0]
    return ctypes.WINFUNCTYPE(result, c_void_p, *arguments)(methods[place])


def _release(instance: c_void_p) -> None:
    _method(instance, RELEASE, ULONG)(instance)


def _memory_info(luid: bytes, segment: int) -> MemoryInfo | None:
    """None if DXGI does not know the adapter, as with a Tesla whose driver is in TCC mode."""
    factory = c_void_p()
    adapter = c_void_p()
    info = MemoryInfo()
    try:
        with ExitStack() as held:
            declare("dxgi", "CreateDXGIFactory1", ctypes.HRESULT, c_void_p, c_void_p)(FACTORY_4, byref(factory))
            held.callback(_release, factory)
            find = _method(factory, ENUM_ADAPTER_BY_LUID, ctypes.HRESULT, c_uint64, c_void_p, c_void_p)
            find(factory, int.from_bytes(luid, "little"), ADAPTER_3, byref(adapter))
            held.callback(_release, adapter)
            query = _method(adapter, QUERY_VIDEO_MEMORY_INFO, ctypes.HRESULT, UINT, c_int, c_void_p)
            query(adapter, 0, segment, byref(info))
    except OSError:
        return None
    return info


def has_wddm() -> bool:
    return True


def pinning_budget(luid: bytes) -> int | None:
    """Without DXGI's word, it takes the usual budget, which is half of the RAM."""
    info = _memory_info(luid, NON_LOCAL)
    return left_to_pin(info.budget, info.used) if info else left_to_pin(total_ram() // 2)


def vram_budget(luid: bytes) -> int | None:
    info = _memory_info(luid, LOCAL)
    return max(int(info.budget - info.used), 0) if info else None


def nvidia_driver() -> str:
    """As under WSL2, no file tells its version."""
    return ""
