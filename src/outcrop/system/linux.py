"""Linux's calls. A module for another system provides the same public names."""

import ctypes
import mmap
import os
import re
import select
import signal
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
DIRECT_ALIGNMENT = 4096
HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
NO_MEMORY_LIMIT = 1 << 62  # Version 1 of cgroups writes "none" as a number above this.
M_ARENA_MAX = -8
MAX_HEAPS = 4  # The C library would make eight for each core.

# A shell reports a process that a signal ended as 128 plus the signal's number.
EXIT_INTERRUPTED = 128 + signal.SIGINT
EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
INOTIFY_EVENT = struct.Struct("iIII")  # The watch, the kind, a cookie, and the length of a name that files lack.
EVENT_DELAY_MS = 200  # The kernel changes a file's time just before it reports why.


# Files


@dataclass(frozen=True)
class Stamp:
    size: int
    modified_ns: int


class File:
    """A file that is open for reading, and stays the same file if its name is removed or given to another.

    It owns one descriptor until `close`. It has no position, so any number of threads may read at once.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.stamp_when_opened = self.stamp()

    @classmethod
    def open(cls, path: Path, follow_links: bool = True) -> Self:
        """Never waits, even if the path is a pipe."""
        flags = os.O_RDONLY | os.O_NONBLOCK
        if not follow_links:
            flags |= os.O_NOFOLLOW
        return cls(os.open(path, flags))

    def duplicate(self) -> "File":
        """Another handle, which stays open when this one is closed."""
        other = File(os.dup(self._descriptor))
        other.stamp_when_opened = self.stamp_when_opened
        return other

    def direct(self) -> "File | None":
        """Another handle that bypasses the page cache, if the file system allows that.

        The address, length and offset of each of its reads must be multiples of `DIRECT_ALIGNMENT`.
        """
        try:
            return File(os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_DIRECT))
        except OSError:
            return None

    def fileno(self) -> int:
        """The handle as the kernels take it."""
        return self._descriptor

    def stamp(self) -> Stamp:
        status = os.fstat(self._descriptor)
        return Stamp(status.st_size, status.st_mtime_ns)

    def size(self) -> int:
        return self.stamp().size

    def read(self, offset: int, count: int) -> bytes:
        """Returns fewer bytes only at the end of the file. `count` must be under 2 GiB."""
        return os.pread(self._descriptor, count, offset)

    def read_into(self, offset: int, out: NDArray[np.uint8]) -> int:
        """Fills the contiguous `out`, and returns the number of bytes, which is less only at the end of the file."""
        if not out.nbytes:
            return 0
        buffer = out.data.cast("B")
        done = 0
        while done < len(buffer):  # One call reads at most 2 GiB.
            count = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            if not count:
                break
            done += count
        return done

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Watch:
    """Notices writes to open files, and tells them from `touch`, `chmod` and renaming, which change no bytes.

    inotify reports writes and touches on this machine. A new size or time that no touch explains also counts as a
    write, which covers memory maps, other machines, and a system that has no watches left to give.

    It owns an inotify descriptor until `close`, but not the files. One thread at a time may call it.
    """

    def __init__(self, files: Iterable[File]) -> None:
        self._expected = {file: file.stamp_when_opened for file in files}
        self._written: File | None = None
        self._watched: dict[int, list[File]] = {}  # Handles of one file share a watch.
        self._poll = select.poll()
        libc = ctypes.CDLL(None)
        self._inotify: int = libc.inotify_init1(os.O_CLOEXEC)
        if self._inotify < 0:
            return
        self._poll.register(self._inotify, select.POLLIN)
        for file in self._expected:
            watch = libc.inotify_add_watch(self._inotify, b"/proc/self/fd/%d" % file.fileno(), IN_MODIFY | IN_ATTRIB)
            if watch >= 0:
                self._watched.setdefault(watch, []).append(file)

    def written(self) -> File | None:
        """A file that has been written to since it was opened. Once there is one, it stays the answer."""
        self._read_events(0)
        for file in self._expected:
            while not self._written and file.stamp() != self._expected[file]:
                if not self._read_events(EVENT_DELAY_MS):
                    self._written = file
        return self._written

    def _read_events(self, timeout_ms: int) -> bool:
        if not self._poll.poll(timeout_ms):
            return False
        events = os.read(self._inotify, 1024 * INOTIFY_EVENT.size)
        for watch, kind, _, _ in INOTIFY_EVENT.iter_unpack(events):
            for file in self._watched.get(watch, ()):
                if kind & IN_MODIFY:
                    self._written = self._written or file
                elif kind & IN_ATTRIB:
                    self._expected[file] = Stamp(self._expected[file].size, file.stamp().modified_ns)
        return True

    def close(self) -> None:
        if self._inotify >= 0:
            self._poll.unregister(self._inotify)
            os.close(self._inotify)
            self._inotify = -1


def sync(file: IO[bytes]) -> None:
    """Returns when what was written has reached the disk."""
    file.flush()
    os.fsync(file.fileno())


def make_private_folder(path: Path) -> None:
    """Makes it, unless it is there, so that only its owner can look inside. Parents are made as usual."""
    path.mkdir(0o700, parents=True, exist_ok=True)


def set_modified(path: Path, time_ns: int) -> None:
    """Never follows a link."""
    os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)


# Memory and processors


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed RAM that starts on a huge page, and costs nothing until it is touched."""
    area = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE and HUGE_PAGE_SETTINGS.exists():
        area.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(area)) % HUGE_PAGE
    return np.frombuffer(area, np.uint8, size, start)


def limit_heaps() -> None:
    """Has new threads share a few heaps. Each heap keeps megabytes at its end, which are never given back."""
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, MAX_HEAPS)


def release_free_memory() -> None:
    """Gives the system the freed pages that the C library would otherwise keep between those still in use."""
    ctypes.CDLL(None).malloc_trim(0)


def has_huge_pages() -> bool:
    return bool(re.search(r"\[(always|madvise)]", _text(HUGE_PAGE_SETTINGS / "enabled")))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within this process's affinity mask and its container's CPU quota."""
    cpus = root / "sys/devices/system/cpu"
    cores = len({_text(cpus / f"cpu{i}/topology/thread_siblings_list") or i for i in os.sched_getaffinity(0)})
    for group in _control_groups(root, "cpu"):
        limit = _text(group / "cpu.max").split()
        quota, period = limit or (_text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def available_ram(root: Path = Path("/")) -> int:
    """Bytes that this process could still take: the tightest limit, with reclaimable file pages counted as free."""
    free = _numbers(root / "proc/meminfo")["MemAvailable"] * 1024
    for group, limit in _memory_limits(root).items():
        used = int(_text(group / "memory.current") or _text(group / "memory.usage_in_bytes") or 0)
        statistics = _numbers(group / "memory.stat")
        reclaimable = statistics.get("active_file", 0) + statistics.get("inactive_file", 0)
        free = min(free, limit - used + reclaimable)
    return free


def ram_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit that a control group sets."""
    return min(_memory_limits(root).values(), default=None)


def nvidia_driver(root: Path = Path("/")) -> str:
    """Its version, which is empty under WSL."""
    return _text(root / "sys/module/nvidia/version")


def _memory_limits(root: Path) -> dict[Path, int]:
    limits = {}
    for group in _control_groups(root, "memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < NO_MEMORY_LIMIT:
            limits[group] = int(limit)
    return limits


def _control_groups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup folders and their ancestors, for both cgroup versions."""
    found = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            found += [root / "sys/fs/cgroup" / controllers / part for part in (relative, *relative.parents)]
    return found


def _text(path: Path) -> str:
    """Empty if the file cannot be read."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _numbers(path: Path) -> dict[str, int]:
    """The lines of a file that give a name and then a number."""
    return {name: int(number) for name, number in re.findall(r"^(\w+):?[ \t]+(\d+)", _text(path), re.MULTILINE)}


# This process


def resident_bytes() -> int:
    return 1024 * _numbers(Path("/proc/self/status")).get("VmRSS", 0)


def bytes_read() -> int:
    """What this process has made the disks read."""
    return _numbers(Path("/proc/self/io")).get("read_bytes", 0)


def on_terminate(handler: Callable[[], None]) -> None:
    """Has the main thread call `handler` when a supervisor asks the process to end. It replaces the last handler."""
    signal.signal(signal.SIGTERM, lambda *_: handler())


def discard_stdout() -> None:
    """After a write has failed, this keeps Python's last flush from complaining again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
