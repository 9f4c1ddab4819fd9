"""Declares functions of the Windows API."""

import ctypes
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import Any

THIS_PROCESS = HANDLE(-1)
INVALID_HANDLE = HANDLE(-1).value
SEARCH_SYSTEM_FOLDER = 0x800  # A library of the same name in the working folder is never loaded.

GENERIC_READ = 0x80000000
GENERIC_WRITE = 0x40000000
SHARE_READ = 0x1
SHARE_WRITE = 0x2
SHARE_DELETE = 0x4
SHARE_ALL = SHARE_READ | SHARE_WRITE | SHARE_DELETE
CREATE_NEW = 1
OPEN_EXISTING = 3


def declare(library: str, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    function = ctypes.WinDLL(library, use_last_error=True, winmode=SEARCH_SYSTEM_FOLDER)[name]
    function.restype = result
    function.argtypes = arguments
    return function


def last_error(path: Path | None = None) -> OSError:
    """Why this thread's last call has failed. As in Python's own errors, the text has no full stop."""
    code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(code).rstrip(". "), path and str(path), code)


def check(succeeded: object, path: Path | None = None) -> None:
    if not succeeded:
        raise last_error(path)


CloseHandle = declare("kernel32", "CloseHandle", BOOL, HANDLE)
CreateFile = declare("kernel32", "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)


def open_handle(path: Path, access: int, disposition: int, flags: int = 0, security: object = None) -> int:
    """Unlike Python's own files, this one can be renamed and deleted while it is open."""
    if "\0" in str(path):  # Windows would take the name to end there.
        raise ValueError("embedded null character")
    handle: int = CreateFile(str(path), access, SHARE_ALL, security, disposition, flags, None)
    check(handle != INVALID_HANDLE, path)
    return handle
