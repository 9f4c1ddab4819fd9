"""The store's folder, which any number of models and servers share: a file for each manifest and for each blob."""

import errno
import hashlib
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock

from outcrop import system
from outcrop.cache.disk import manifest, record
from outcrop.cache.disk.manifest import Manifest
from outcrop.cache.keys import salt
from outcrop.cache.snapshot import CacheError, Key, Shape, Snapshot

# No file with another name is ever deleted.
OURS = re.compile(r"[0-9a-f]+-[0-9a-f]+\.(blob|manifest)|outcrop-\w+\.partial")
CLEAR_PATIENCE_SECONDS = 5
# These errors say that the process is short of something, and nothing about the file.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

log = logging.getLogger("outcrop")


def location(cache_dir: str | None) -> Path:
    return system.user_path(cache_dir) if cache_dir else system.home() / "conversations"


def blob_name(shape: Shape, key: Key) -> str:
    return f"{shape.fingerprint[:16]}-{key.hex()}.blob"


def manifest_name(shape: Shape, snapshot: Snapshot) -> str:
    digest = hashlib.sha256(salt(snapshot.namespace) + snapshot.tokens.tobytes())
    return f"{shape.fingerprint[:16]}-{digest.hexdigest()[:32]}.manifest"


@dataclass(frozen=True, eq=False)
class Stored:
    """A snapshot in the folder, under its manifest's name."""

    name: str
    shape: Shape
    snapshot: Snapshot
    budget: int | None
    files: dict[str, int]
    """The size of each file that it needs, its manifest too."""

    @classmethod
    def of(cls, name: str, described: Manifest, manifest_bytes: int) -> Self:
        shape = described.shape
        sizes = manifest.blob_sizes(shape, described.snapshot)
        blobs = {blob_name(shape, key): record.stored_size(size) for key, size in sizes.items()}
        return cls(name, shape, described.snapshot, described.budget, blobs | {name: manifest_bytes})


def files_of(entries: Iterable[Stored]) -> dict[str, int]:
    files: dict[str, int] = {}
    for entry in entries:
        files |= entry.files
    return files


class Folder:
    """Knows the names of the files as of its last `read`, with its own changes since.

    Whoever adds files holds the lock, so a file that no manifest names while the lock is held is left from a crash.
    One thread may call it at a time, but any may call `stamp`, `touch` and `last_used`, and look into `names`.
    """

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"v{record.VERSION}"
        self.names: set[str] = set()
        self.newer: set[str] = set()  # A later release wrote these manifests.
        self.unreadable: set[str] = set()  # The system refused to read these, and they may well be sound.
        # Each manifest is parsed once. Rewriting it changes its inode, and a damaged one is None.
        self._parsed: dict[str, tuple[int, Stored | None]] = {}

    def lock(self, patience_seconds: float = 0) -> BaseFileLock:
        system.make_private_folder(self.path.parent)
        system.make_private_folder(self.path)
        return FileLock(self.path / "lock", patience_seconds, 0o600)

    def stamp(self) -> int | None:
        """This changes when a file is added or deleted."""
        with suppress(OSError):
            return self.path.stat().st_mtime_ns
        return None

    def restamp(self) -> int | None:
        """Sets a stamp that the next change cannot share, although the file system's own clock is coarse."""
        with suppress(OSError):
            system.touch(self.path)
        return self.stamp()

    def touch(self, name: str) -> None:
        with suppress(OSError):
            system.touch(self.path / name)

    def last_used(self, name: str) -> int:
        """In nanoseconds, or 0 if the manifest has gone."""
        with suppress(OSError):
            return (self.path / name).lstat().st_mtime_ns
        return 0

    def read(self) -> dict[str, Stored]:
        """The snapshots whose files are all there. Raises `OSError` if that cannot be told now."""
        try:
            with os.scandir(self.path) as listing:
                inodes = {each.name: each.inode() for each in listing if OURS.fullmatch(each.name)}
        except (FileNotFoundError, NotADirectoryError):
            inodes = {}
        self._parsed = {name: known for name, known in self._parsed.items() if inodes.get(name) == known[0]}
        self.unreadable.intersection_update(inodes)
        for name, inode in inodes.items():
            if name.endswith(".manifest") and name not in self._parsed:
                self._parse(name, inode)
        self.names = set(inodes)
        entries = (entry for _, entry in self._parsed.values() if entry)
        return {entry.name: entry for entry in entries if self.names.issuperset(entry.files)}

    def _parse(self, name: str, inode: int) -> None:
        try:
            with record.open_plain(self.path / name) as file:
                self._parsed[name] = inode, Stored.of(name, *manifest.read(file))
            self.unreadable.discard(name)
        except FileNotFoundError:
            pass  # Another process has just deleted it.
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            if name not in self.unreadable:
                self._warn(name, error)
            self.unreadable.add(name)
        except CacheError as error:
            self._warn(name, error)
            self._parsed[name] = inode, None
            if isinstance(error, record.NewerError):
                self.newer.add(name)

    def _warn(self, name: str, error: Exception) -> None:
        log.warning("Skipping %s in the prompt cache: %s.", self.path / name, record.reason(error))

    def scan(self) -> list[Stored]:
        """What `read` finds, the latest used first."""
        try:
            entries = self.read().values()
        except OSError as error:
            raise CacheError(f"Cannot read {self.path}: {record.reason(error)}. Check who owns it.") from error
        return sorted(entries, key=lambda entry: (self.last_used(entry.name), entry.name), reverse=True)

    def add(self, name: str, key: Key, data: record.Bytes) -> None:
        """The file is not synced, which would only add wear: checksums catch what a power cut tears."""
        with system.writing_private(self.path / name) as file:
            record.write(file, key, data)
        self.names.add(name)

    def add_manifest(self, entry: Stored, data: record.Bytes) -> None:
        self.add(entry.name, b"", data)
        self.touch(entry.name)
        self._parsed[entry.name] = (self.path / entry.name).lstat().st_ino, entry

    def delete(self, names: Iterable[str]) -> None:
        """Manifests go first, so that none ever names a lost blob."""
        for name in sorted(names, key=lambda name: name.endswith(".blob")):
            (self.path / name).unlink(missing_ok=True)
            self.names.discard(name)
            self._parsed.pop(name, None)

    def clear(self) -> list[Stored]:
        """Returns what there was. Running servers notice, and go on."""
        if not self.path.is_dir():
            return []
        try:
            with self.lock(CLEAR_PATIENCE_SECONDS):
                entries = self.scan()
                self.delete(self.names - self.newer)
                return entries
        except OSError as error:
            raise CacheError(f"Cannot clear {self.path}: {record.reason(error)}. Check who owns or uses it.") from error
