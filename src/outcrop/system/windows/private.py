"""Makes files and folders that only their owner can open. Windows keeps that in an access list, not in a mode."""

import ctypes
import msvcrt
import os
import secrets
from ctypes import byref, c_int, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from functools import cache
from pathlib import Path

from outcrop.system.common import PARTIAL_PREFIX, PARTIAL_SUFFIX
from outcrop.system.windows import api
from outcrop.system.windows.api import check, declare

TOKEN_QUERY = 0x8
TOKEN_USER = 1
SDDL_REVISION = 1

CreateDirectory = declare("kernel32", "CreateDirectoryW", BOOL, LPCWSTR, LPVOID)
GetTokenInformation = declare("advapi32", "GetTokenInformation", BOOL, HANDLE, c_int, LPVOID, DWORD, LPVOID)
OpenProcessToken = declare("advapi32", "OpenProcessToken", BOOL, HANDLE, DWORD, LPVOID)
ParseDescriptor = declare(
    "advapi32", "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, LPVOID, LPVOID
)
SidToString = declare("advapi32", "ConvertSidToStringSidW", BOOL, LPVOID, LPVOID)


class SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", LPVOID), ("is_inherited", BOOL))


def _user() -> str:
    """The security identifier of the account that runs this process."""
    token = HANDLE()
    check(OpenProcessToken(api.THIS_PROCESS, TOKEN_QUERY, byref(token)))
    try:
        user = (LPVOID * 32)()  # It begins with a pointer to the identifier, which follows.
        check(GetTokenInformation(token, TOKEN_USER, user, sizeof(user), byref(DWORD())))
    finally:
        api.CloseHandle(token)
    text = LPWSTR()
    check(SidToString(user[0], byref(text)))
    return str(text.value)


@cache
def _only_for_user() -> SecurityAttributes:
    """Full access for the user, none taken over from the folder above, and the same for what a folder will hold.

    It names the account. "The owner" would mean the administrators if the process is elevated, and would lock the
    user out afterwards.
    """
    descriptor = LPVOID()
    check(ParseDescriptor(f"D:P(A;OICI;FA;;;{_user()})", SDDL_REVISION, byref(descriptor), None))
    return SecurityAttributes(sizeof(SecurityAttributes), descriptor, False)


def make_private_folder(path: Path) -> None:
    if path.is_dir():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if not CreateDirectory(str(path), byref(_only_for_user())):
        error = api.last_error(path)
        if not path.is_dir():  # Another process may have been quicker.
            raise error


def create_partial(folder: Path) -> tuple[int, Path]:
    path = folder / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    handle = api.open_handle(path, api.GENERIC_WRITE, api.CREATE_NEW, security=byref(_only_for_user()))
    try:
        return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT), path
    except OSError:
        api.CloseHandle(handle)
        path.unlink()
        raise
