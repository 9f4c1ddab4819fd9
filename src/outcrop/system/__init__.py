"""Everything that depends on the operating system. No other package calls it directly, and ruff checks that."""

import re
from contextlib import suppress
from pathlib import Path

from outcrop.system.linux import (
    DIRECT_ALIGNMENT,
    EXIT_BROKEN_PIPE,
    EXIT_INTERRUPTED,
    File,
    Watch,
    allocate,
    available_ram,
    bytes_read,
    discard_stdout,
    has_huge_pages,
    make_private_folder,
    nvidia_driver,
    on_terminate,
    open_direct,
    ram_limit,
    resident_bytes,
    set_modified,
    sync,
    usable_cores,
)
from outcrop.system.paths import home, user_path, write_atomically, writing_private

__all__ = [
    "DIRECT_ALIGNMENT",
    "EXIT_BROKEN_PIPE",
    "EXIT_INTERRUPTED",
    "File",
    "Watch",
    "allocate",
    "available_ram",
    "bytes_read",
    "discard_stdout",
    "has_huge_pages",
    "home",
    "make_private_folder",
    "nvidia_driver",
    "on_terminate",
    "open_direct",
    "ram_limit",
    "resident_bytes",
    "set_modified",
    "sync",
    "usable_cores",
    "user_path",
    "write_atomically",
    "writing_private",
]

MAX_TEXT_FILE = 1 << 20


def read_text(name: str | Path) -> str:
    """A small file that an editor may have saved with a byte order mark, in UTF-16, or with CRLF."""
    with user_path(name).open("rb") as file:
        data = file.read(MAX_TEXT_FILE + 1)
    if len(data) > MAX_TEXT_FILE:
        raise ValueError(f"it has over {MAX_TEXT_FILE:,} bytes")
    with suppress(UnicodeError):
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        if "\0" not in text:
            return re.sub("\r\n?", "\n", text)
    raise ValueError("it is not UTF-8 text")
