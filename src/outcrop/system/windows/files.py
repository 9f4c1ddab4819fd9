"""Reads, watches and renames files."""

import ctypes
import errno
import msvcrt
import os
import time
from collections.abc import Iterable
from ctypes import byref, c_char, c_int, c_int64, c_size_t, c_uint64, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from outcrop.system.common import BaseFile
from outcrop.system.windows import api
from outcrop.system.windows.api import CloseHandle, check, declare

OVERLAPPED = 0x40000000  # Without it, the threads that read through one handle would take turns.
NO_BUFFERING = 0x20000000
BACKUP_SEMANTICS = 0x02000000  # It lets a folder be opened.
OPEN_REPARSE_POINT = 0x00200000
WRITE_ATTRIBUTES = 0x100
FILE_TYPE_DISK = 1
DRIVE_REMOTE = 4
FSCTL_SET_SPARSE = 0x900C4
FILE_END_OF_FILE_INFO = 6
ERROR_HANDLE_EOF = 38
ERROR_IO_PENDING = 997

MAX_READ_BYTES = 16 << 20  # Windows locks a read's whole buffer in RAM, and refuses one that is too large.
REPLACE_PATIENCE_SECONDS = 2
REPLACE_RETRY_SECONDS = 0.02

CancelIoEx = declare("kernel32", "CancelIoEx", BOOL, HANDLE, LPVOID)
CreateEvent = declare("kernel32", "CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
DeviceIoControl = declare(
    "kernel32", "DeviceIoControl", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID
)
GetDriveType = declare("kernel32", "GetDriveTypeW", UINT, LPCWSTR)
GetFileType = declare("kernel32", "GetFileType", DWORD, HANDLE)
GetOverlappedResult = declare("kernel32", "GetOverlappedResult", BOOL, HANDLE, LPVOID, LPVOID, BOOL)
GetPreciseTime = declare("kernel32", "GetSystemTimePreciseAsFileTime", None, LPVOID)
ReadFile = declare("kernel32", "ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
ReOpenFile = declare("kernel32", "ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
SetFileInformation = declare("kernel32", "SetFileInformationByHandle", BOOL, HANDLE, c_int, LPVOID, DWORD)
SetFileTime = declare("kernel32", "SetFileTime", BOOL, HANDLE, LPVOID, LPVOID, LPVOID)


class Overlapped(ctypes.Structure):
    _fields_ = (("status", c_size_t), ("count", c_size_t), ("offset", c_uint64), ("event", HANDLE))


class File(BaseFile):
    @classmethod
    def open(cls, path: Path, follow_links: bool = True) -> Self:
        if not follow_links and path.is_symlink():
            raise OSError(errno.ELOOP, "It is a link", str(path))
        handle = api.open_handle(path, api.GENERIC_READ, api.OPEN_EXISTING, OVERLAPPED)
        if GetFileType(handle) != FILE_TYPE_DISK:  # A name such as CON is a device in every folder.
            CloseHandle(handle)
            raise OSError(errno.EINVAL, "It is a device, not a file", str(path))
        return cls._owning(handle)

    @classmethod
    def _owning(cls, handle: int) -> Self:
        try:
            descriptor = msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
        except OSError:
            CloseHandle(handle)
            raise
        return cls(descriptor)

    def direct(self) -> Self | None:
        handle = ReOpenFile(self.fileno(), api.GENERIC_READ, api.SHARE_ALL, OVERLAPPED | NO_BUFFERING)
        return None if handle == api.INVALID_HANDLE else self._owning(handle)

    def fileno(self) -> int:
        """The kernels have a C runtime of their own, so they take the system's handle. That fits in 32 bits."""
        return msvcrt.get_osfhandle(self._descriptor)

    def read(self, offset: int, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self._fill(offset, buffer)])

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        handle = self.fileno()
        target = byref(c_char.from_buffer(buffer))
        count = DWORD()
        read = Overlapped(offset=offset, event=CreateEvent(None, True, False, None))
        check(read.event)
        try:
            is_done = ReadFile(handle, target, min(len(buffer), MAX_READ_BYTES), None, byref(read))
            if is_done or ctypes.get_last_error() == ERROR_IO_PENDING:
                is_done = GetOverlappedResult(handle, byref(read), byref(count), True)
            check(is_done or ctypes.get_last_error() == ERROR_HANDLE_EOF)
        except KeyboardInterrupt:
            if CancelIoEx(handle, byref(read)):  # The system must be done with the buffer before that is freed.
                GetOverlappedResult(handle, byref(read), byref(count), True)
            raise
        finally:
            CloseHandle(read.event)
        return count.value


class Watch:
    """Keeps every program from writing to open files, which can still be touched, renamed and deleted.

    Windows refuses that for a file which is open for writing already. A new size or time of such a file counts as a
    write. It owns a handle on each of the others until `close`. One thread at a time may call it.
    """

    def __init__(self, files: Iterable[File]) -> None:
        self._guards: list[int] = []
        self._unguarded: list[File] = []
        self._written: File | None = None
        for file in files:
            guard = ReOpenFile(file.fileno(), api.GENERIC_READ, api.SHARE_READ | api.SHARE_DELETE, 0)
            if guard == api.INVALID_HANDLE:
                self._unguarded.append(file)
                continue
            self._guards.append(guard)
            if file.stamp() != file.stamp_when_opened:
                self._written = file

    def written(self) -> File | None:
        for file in self._unguarded:
            if not self._written and file.stamp() != file.stamp_when_opened:
                self._written = file
        return self._written

    def close(self) -> None:
        while self._guards:
            CloseHandle(self._guards.pop())


def write_direct(file: IO[bytes], data: NDArray[np.uint8]) -> int:
    """A handle cannot leave the system's cache once it is open, so this writes nothing."""
    return 0


def replace(source: Path, target: Path) -> None:
    """Windows refuses while either file is open, if only in a virus scanner, so this tries for a while."""
    deadline = time.monotonic() + REPLACE_PATIENCE_SECONDS
    while True:
        try:
            source.replace(target)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(REPLACE_RETRY_SECONDS)
        else:
            return


def touch(path: Path) -> None:
    """Python's own clock may tick only every 16 ms."""
    handle = api.open_handle(path, WRITE_ATTRIBUTES, api.OPEN_EXISTING, BACKUP_SEMANTICS | OPEN_REPARSE_POINT)
    try:
        now = c_uint64()
        GetPreciseTime(byref(now))
        check(SetFileTime(handle, None, byref(now), byref(now)), path)
    finally:
        CloseHandle(handle)


def extend_sparsely(file: IO[bytes], size: int) -> None:
    """`truncate` would write every one of the zeros."""
    file.flush()
    handle = msvcrt.get_osfhandle(file.fileno())
    check(DeviceIoControl(handle, FSCTL_SET_SPARSE, None, 0, None, 0, byref(DWORD()), None))
    end = c_int64(size)
    check(SetFileInformation(handle, FILE_END_OF_FILE_INFO, byref(end), sizeof(end)))


def disk_advice(folder: Path) -> list[str]:
    if GetDriveType(folder.anchor) == DRIVE_REMOTE:
        return ["It is on the network or inside WSL2, which is slow to read. Point HF_HOME at a folder on an SSD."]
    return []
