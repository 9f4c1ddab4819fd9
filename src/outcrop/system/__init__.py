"""Everything that depends on the operating system."""

import ctypes
import math
import mmap
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

HUGE_PAGE, MAX_TEXT_FILE = 2 << 20, 1 << 20


def user_path(text: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it takes an unknown `~name` as text."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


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


def home() -> Path:
    """The cache folder: converted models, compiled kernels and expert profiles."""
    return user_path(os.environ.get("OUTCROP_HOME") or platformdirs.user_cache_dir("outcrop"))


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_bytes(data)
        draft.replace(path)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _control_groups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup folders and their ancestors, for both cgroup versions."""
    found = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, names, group = line.split(":", 2)
        if not names or controller in names.split(","):
            relative = Path(group.lstrip("/"))
            found += [root / "sys/fs/cgroup" / names / part for part in (relative, *relative.parents)]
    return found


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within this process's affinity mask and its container's CPU quota."""
    cpus = root / "sys/devices/system/cpu"
    cores = len({_read(cpus / f"cpu{i}/topology/thread_siblings_list") or i for i in os.sched_getaffinity(0)})
    for group in _control_groups(root, "cpu"):
        limit = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(part.isdigit() for part in limit):
            cores = min(cores, math.floor(int(limit[0]) / int(limit[1])))
    return max(cores, 1)


def available_ram(root: Path = Path("/")) -> int:
    """Bytes this process could still take: the tightest limit, with reclaimable file pages counted as free."""

    def table(path: Path) -> dict[str, int]:
        return {line.split()[0]: int(line.split()[1]) for line in _read(path).splitlines()}

    free = table(root / "proc/meminfo")["MemAvailable:"] * 1024
    for group in _control_groups(root, "memory"):
        for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            if _read(group / limit).isdigit():
                stat = table(group / "memory.stat")
                files = stat.get("active_file", 0) + stat.get("inactive_file", 0)
                free = min(free, int(_read(group / limit)) - int(_read(group / used) or 0) + files)
    return free


def ram_limit(root: Path = Path("/")) -> int | None:
    """The tightest that a control group sets. Version 1 writes "none" as a huge number."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = [_read(group / name) for group in _control_groups(root, "memory") for name in names]
    return min((int(limit) for limit in limits if limit.isdigit() and int(limit) < 1 << 62), default=None)


def has_huge_pages() -> bool:
    return bool(re.search(r"\[(always|madvise)]", _read(Path("/sys/kernel/mm/transparent_hugepage/enabled"))))


def nvidia_driver(root: Path = Path("/")) -> str:
    """Its version, or nothing, as under WSL."""
    return _read(root / "sys/module/nvidia/version")


def _status(name: str, key: str) -> int:
    found = [line.split()[1] for line in _read(Path("/proc/self", name)).splitlines() if line.startswith(key)]
    return int(found[0]) if found else 0


def resident_bytes() -> int:
    return 1024 * _status("status", "VmRSS:")


def bytes_read() -> int:
    """What this process has made the disks read."""
    return _status("io", "read_bytes:")


def open_direct(descriptor: int) -> int:
    """Another descriptor of the same file that bypasses the page cache, or -1 if its file system cannot."""
    try:
        return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
    except OSError:
        return -1


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed RAM that starts on a huge page, and costs nothing until it is touched."""
    area = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE and Path("/sys/kernel/mm/transparent_hugepage").exists():
        area.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(area)) % HUGE_PAGE
    return np.frombuffer(area, np.uint8, size, start)
