"""Linux's calls, which serve WSL2 too. The package `windows` provides the same public names."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import select
import signal
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from outcrop.system.common import (
    DIRECT_ALIGNMENT,
    HUGE_PAGE,
    PARTIAL_PREFIX,
    PARTIAL_SUFFIX,
    BaseFile,
    Stamp,
    left_to_pin,
)

assert sys.platform == "linux"

T = TypeVar("T")

CPU_LIBRARY = "liboutcrop_cpu.so"
END_OF_INPUT_KEYS = "Ctrl-D"
# A disk serves a read only after the writes that it has been given, and a step may be waiting for that read. So the
# disk gets no more than this at a time.
DIRECT_WRITE_BYTES = 512 << 10
EVENT_LOOP = "auto"  # The server's, as uvicorn names it.
NULL_DEVICE = "/dev/null"
HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
NO_MEMORY_LIMIT = 1 << 62  # Version 1 of cgroups writes "none" as a number above this.
M_ARENA_MAX = -8
MAX_HEAPS = 4  # The C library would make eight for each core.

EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE  # A shell reports a process that a signal ended as 128 plus its number.

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
INOTIFY_EVENT = struct.Struct("iIII")  # The watch, the kind, a cookie, and the length of a name that files lack.
EVENT_DELAY_MS = 200  # The kernel changes a file's time just before it reports why.


# Files


class File(BaseFile):
    @classmethod
    def open(cls, path: Path, follow_links: bool = True) -> Self:
        """Never waits, even if the path is a pipe."""
        flags = os.O_RDONLY | os.O_NONBLOCK
        if not follow_links:
            flags |= os.O_NOFOLLOW
        return cls(os.open(path, flags))

    def direct(self) -> Self | None:
        try:
            return type(self)(os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_DIRECT))
        except OSError:
            return None

    def fileno(self) -> int:
        return self._descriptor

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self._descriptor, [buffer], offset)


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


def make_private_folder(path: Path) -> None:
    """Makes it, unless it is there, so that only its owner can look inside. Parents are made as usual."""
    path.mkdir(0o700, parents=True, exist_ok=True)


def create_partial(folder: Path) -> tuple[int, Path]:
    """A new file named `outcrop-*.partial` that only its owner can read, and its descriptor for writing."""
    descriptor, name = tempfile.mkstemp(PARTIAL_SUFFIX, PARTIAL_PREFIX, folder)
    return descriptor, Path(name)


def write_direct(file: IO[bytes], data: NDArray[np.uint8]) -> int:
    """Writes whole blocks of `data` past the page cache, as far as that is allowed. Returns the bytes written.

    It raises nothing if that fails. The caller writes the rest as usual, and then meets any fault such as a full disk.
    """
    file.flush()
    start = file.tell()
    if start % DIRECT_ALIGNMENT or data.ctypes.data % DIRECT_ALIGNMENT:
        return 0
    descriptor = file.fileno()
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    blocks = data[: data.size // DIRECT_ALIGNMENT * DIRECT_ALIGNMENT]
    done = 0
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        for first in range(0, blocks.size, DIRECT_WRITE_BYTES):
            piece = blocks[first : first + DIRECT_WRITE_BYTES]
            done += os.pwrite(descriptor, piece.data, start + first)
            if done < first + piece.size:
                break
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    file.seek(start + done)
    return done


def replace(source: Path, target: Path) -> None:
    """Renames a closed file, in one step even if the name is taken."""
    source.replace(target)


def touch(path: Path) -> None:
    """Sets its time of change from a finer clock than the file system's own. It never follows a link."""
    now = time.time_ns()
    os.utime(path, ns=(now, now), follow_symlinks=False)


def extend_sparsely(file: IO[bytes], size: int) -> None:
    """Lengthens a file with zeros that take no room on the disk."""
    file.truncate(size)


def disk_advice(folder: Path, root: Path = Path("/")) -> list[str]:
    """What would make models in this folder faster to read, in sentences."""
    mounts = [line.split() for line in _text(root / "proc/self/mounts").splitlines()]
    kinds = {Path(place): kind for _, place, kind, *_ in mounts}
    kind = next((kinds[each] for each in (folder, *folder.parents) if each in kinds), None)
    if has_wddm(root) and kind in ("9p", "virtiofs"):
        return ["It is a drive of Windows, which WSL2 reads slowly. Point HF_HOME at a folder in Linux, such as ~/hub."]
    return []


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


def memory_advice(root: Path = Path("/")) -> list[str]:
    """What would give models more RAM, or faster RAM, in sentences."""
    advice = []
    if not re.search(r"\[(always|madvise)]", _text(root / HUGE_PAGE_SETTINGS.relative_to("/") / "enabled")):
        advice.append("Transparent huge pages are off. Set them to madvise.")
    if has_wddm(root):
        advice.append(
            "WSL2 gets half of the PC's RAM unless told otherwise. Set memory= under [wsl2] in "
            "%UserProfile%\\.wslconfig, and run `wsl --shutdown`."
        )
    return advice


def run_at_full_speed() -> None:
    """Linux throttles no process for being in the background."""


def place_workers(threads: Sequence[int]) -> None:
    """Linux moves busy threads to the fastest cores by itself."""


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


# The GPU's driver


def nvidia_driver(root: Path = Path("/")) -> str:
    """Its version, which is empty under WSL2."""
    return _text(root / "sys/module/nvidia/version")


def has_wddm(root: Path = Path("/")) -> bool:
    """Whether GPUs are behind the display driver model of Windows, as they are under WSL2."""
    return (root / "dev/dxg").exists()


def pinning_budget(luid: bytes, root: Path = Path("/")) -> int | None:
    """The bytes of RAM that may be pinned for an adapter, or None if the driver sets no limit.

    Windows allows half of the PC's RAM, and WSL2 sees no more than all of that. This estimate does not know what is
    pinned already, so ask before pinning anything.
    """
    if not has_wddm(root):
        return None
    return left_to_pin(_numbers(root / "proc/meminfo")["MemTotal"] * 1024 // 2)


def vram_budget(luid: bytes) -> int | None:
    """The VRAM that can still be taken before the driver pages some out. Linux has no such figure."""
    return None


# This process


def resident_bytes() -> int:
    return 1024 * _numbers(Path("/proc/self/status")).get("VmRSS", 0)


def bytes_read() -> int:
    """What this process has made the disks read."""
    return _numbers(Path("/proc/self/io")).get("read_bytes", 0)


def on_terminate(handler: Callable[[], None]) -> None:
    """Has the main thread call `handler` when a supervisor asks the process to end. It replaces the last handler."""
    signal.signal(signal.SIGTERM, lambda *_: handler())


def take(queue: SimpleQueue[T]) -> T:
    """Waits for the next item. Ctrl-C ends the wait."""
    return queue.get()


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write has failed because the reader has gone."""
    return error.errno == errno.EPIPE
