"""This process: what it has used, its console, and how it is asked to end."""

import _thread
import ctypes
import errno
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID
from functools import cache
from queue import Empty, SimpleQueue
from typing import TypeVar

from outcrop.system.windows.api import THIS_PROCESS, check, declare

T = TypeVar("T")

CPU_LIBRARY = "outcrop_cpu.dll"
END_OF_INPUT_KEYS = "Ctrl-Z and Enter"
NULL_DEVICE = "NUL"
EXIT_BROKEN_PIPE = 141  # Windows has no such convention, so this is the status that Linux's shells show.

INTERRUPT_SECONDS = 0.1
CTRL_CLOSE_EVENT = 2
CLOSING_SECONDS = 5  # Windows waits so long for a process whose console has been closed.

ConsoleHandler = ctypes.WINFUNCTYPE(BOOL, DWORD)
GetProcessIoCounters = declare("kernel32", "GetProcessIoCounters", BOOL, HANDLE, LPVOID)
GetProcessMemoryInfo = declare("kernel32", "K32GetProcessMemoryInfo", BOOL, HANDLE, LPVOID, DWORD)
SetConsoleCtrlHandler = declare("kernel32", "SetConsoleCtrlHandler", BOOL, ConsoleHandler, BOOL)


class MemoryCounters(ctypes.Structure):
    _fields_ = (
        ("size", DWORD),
        ("page_faults", DWORD),
        ("peak_working_set", c_size_t),
        ("working_set", c_size_t),
        ("quotas", c_size_t * 6),
    )


class IoCounters(ctypes.Structure):
    _fields_ = (("operations", c_uint64 * 3), ("read", c_uint64), ("written", c_uint64), ("other", c_uint64))


def resident_bytes() -> int:
    counters = MemoryCounters()
    check(GetProcessMemoryInfo(THIS_PROCESS, byref(counters), sizeof(counters)))
    return int(counters.working_set)


def bytes_read() -> int:
    """Windows also counts the reads that its cache has served."""
    counters = IoCounters()
    check(GetProcessIoCounters(THIS_PROCESS, byref(counters)))
    return int(counters.read)


def on_terminate(handler: Callable[[], None]) -> None:
    """Here the requests to end are Ctrl-Break and the closing of the console."""
    signal.signal(signal.SIGBREAK, lambda *_: handler())
    _outlive_console()


@cache
def _outlive_console() -> object:
    """The cache keeps the callback alive."""
    callback = ConsoleHandler(_on_console_event)
    SetConsoleCtrlHandler(callback, True)
    return callback


def _on_console_event(event: int) -> bool:
    """It runs on a thread of its own. After a closing, Windows ends the process as soon as this returns."""
    if event != CTRL_CLOSE_EVENT:
        return False
    _thread.interrupt_main(signal.SIGBREAK)
    time.sleep(CLOSING_SECONDS)
    return True


def take(queue: SimpleQueue[T]) -> T:
    """Ctrl-C does not end a wait on Windows, and is noticed only between two."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=INTERRUPT_SECONDS)


def is_broken_pipe(error: OSError) -> bool:
    """The C runtime reports a pipe that is being closed as an invalid argument."""
    return error.errno == errno.EPIPE or (error.errno == errno.EINVAL and not error.filename and not error.winerror)
