"""Whether only its owner can open a file or a folder."""

import ctypes
import re
import sys

DACL = 0x4
LOCAL_SYSTEM = "SY"  # It is Windows' root, and Wine adds it to every list.


def is_private(path):
    if sys.platform != "win32":
        return path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    api = ctypes.WinDLL("advapi32")
    descriptor = ctypes.create_string_buffer(4096)
    assert api.GetFileSecurityW(str(path), DACL, descriptor, len(descriptor), ctypes.byref(ctypes.c_ulong()))
    text = ctypes.c_wchar_p()
    assert api.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, DACL, ctypes.byref(text), None)
    allowed = set(re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value)) - {LOCAL_SYSTEM}
    return len(allowed) == 1 and allowed.pop().startswith("S-1-5-21-")  # Only accounts have such a name.
