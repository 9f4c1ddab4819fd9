"""Finds the fast cores, and keeps the workers on them at full speed."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint8, c_uint64, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, UINT, ULONG, WORD
from functools import cache

from outcrop.system.cores import Processor, affinities, fast_cores
from outcrop.system.windows.api import THIS_PROCESS, check, declare

CPU_SET_INFORMATION = 0
PROCESS_POWER_THROTTLING = 4
THROTTLING_VERSION = 1
THROTTLE_SPEED = 0x1
THROTTLE_TIMERS = 0x4

GetProcessAffinityMask = declare("kernel32", "GetProcessAffinityMask", BOOL, HANDLE, LPVOID, LPVOID)
GetCpuSets = declare("kernel32", "GetSystemCpuSetInformation", BOOL, LPVOID, ULONG, LPVOID, HANDLE, ULONG)
SetProcessInformation = declare("kernel32", "SetProcessInformation", BOOL, HANDLE, c_int, LPVOID, DWORD)
SetThreadGroupAffinity = declare("kernel32", "SetThreadGroupAffinity", BOOL, HANDLE, LPVOID, LPVOID)
timeBeginPeriod = declare("winmm", "timeBeginPeriod", UINT, UINT)


class CpuSet(ctypes.Structure):
    """The start of SYSTEM_CPU_SET_INFORMATION, which describes one logical processor."""

    _fields_ = (
        ("size", DWORD),
        ("kind", DWORD),
        ("id", DWORD),
        ("group", WORD),
        ("number", c_uint8),
        ("core", c_uint8),
        ("last_level_cache", c_uint8),
        ("numa_node", c_uint8),
        ("efficiency_class", c_uint8),
    )


class GroupAffinity(ctypes.Structure):
    _fields_ = (("mask", c_uint64), ("group", WORD), ("reserved", WORD * 3))


class Throttling(ctypes.Structure):
    _fields_ = (("version", ULONG), ("controlled", ULONG), ("enabled", ULONG))


def _all_processors() -> list[Processor]:
    size = ULONG()
    GetCpuSets(None, 0, byref(size), THIS_PROCESS, 0)  # This fails, and tells the size.
    records = ctypes.create_string_buffer(size.value)
    check(GetCpuSets(records, size, byref(size), THIS_PROCESS, 0))
    processors = []
    offset = 0
    while offset < size.value:
        each = CpuSet.from_buffer(records, offset)
        if each.kind == CPU_SET_INFORMATION:
            processors.append(Processor(each.group, each.number, each.core, speed=each.efficiency_class))
        offset += each.size
    return processors


def _allowed_processors() -> list[Processor]:
    """An affinity mask describes one group, so it is heeded where there is only one."""
    processors = _all_processors()
    if any(each.group for each in processors):
        return processors
    mask = c_size_t()
    check(GetProcessAffinityMask(THIS_PROCESS, byref(mask), byref(c_size_t())))
    return [each for each in processors if mask.value >> each.number & 1]


def usable_cores() -> int:
    """Physical cores within this process's affinity mask, without the efficiency cores."""
    return max(len(fast_cores(_allowed_processors())), 1)


def place_workers(threads: Sequence[int]) -> None:
    """Takes the handles of a pool's threads. One that cannot be placed stays where Windows puts it."""
    for thread, affinity in zip(threads, affinities(_allowed_processors()), strict=False):
        SetThreadGroupAffinity(thread, byref(GroupAffinity(affinity.mask, affinity.group)), None)


@cache
def run_at_full_speed() -> None:
    """Windows would move a process without a visible window to efficiency cores, and end its waits 16 ms late."""
    # Windows 10 knows only the first, and refuses a request that has both.
    for controlled in (THROTTLE_SPEED, THROTTLE_SPEED | THROTTLE_TIMERS):
        throttling = Throttling(THROTTLING_VERSION, controlled, enabled=0)
        SetProcessInformation(THIS_PROCESS, PROCESS_POWER_THROTTLING, byref(throttling), sizeof(throttling))
    timeBeginPeriod(1)
