"""The store's folder, which any number of models and servers share: a file for each manifest and for each blob."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock

from outcrop import system
from outcrop.cache.disk import manifest, record
from outcrop.cache.snapshot import CacheError, Key, Shape, Snapshot

OURS = re.compile(r"[0-9a-f]+-[0-9a-f]+\.(blob|manifest)|outcrop-\w+\.partial")  # nothing else is ever deleted
PATIENCE = 5  # seconds to wait for another process to finish writing

log = logging.getLogger("outcrop")


def location(cache_dir: str | None) -> Path:
    return system.user_path(cache_dir) if cache_dir else system.home() / "conversations"


def blob_name(shape: Shape, key: Key) -> str:
    return f"{shape.fingerprint[:16]}-{key.hex()}.blob"


def manifest_name(shape: Shape, snapshot: Snapshot) -> str:
    return f"{shape.fingerprint[:16]}-{hashlib.sha256(snapshot.tokens.tobytes()).hexdigest()[:32]}.manifest"


@dataclass(frozen=True, eq=False)
class Stored:
    """A snapshot in the folder, under its manifest's name."""

    name: str
    shape: Shape
    snapshot: Snapshot
    files: dict[str, int]  # the size of each that it needs, its manifest too

    @classmethod
    def of(cls, name: str, shape: Shape, snapshot: Snapshot, manifest_bytes: int) -> Self:
        sizes = manifest.blob_sizes(shape, snapshot)
        blobs = {blob_name(shape, key): record.stored_size(size) for key, size in sizes.items()}
        return cls(name, shape, snapshot, blobs | {name: manifest_bytes})


def files_of(entries: Iterable[Stored]) -> dict[str, int]:
    files: dict[str, int] = {}
    for entry in entries:
        files |= entry.files
    return files


class Folder:
    """Whoever adds or sweeps files holds the lock, so a file that no manifest names then is left from a crash."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"v{record.VERSION}"
        self.names: set[str] = set()
        self._parsed: dict[str, tuple[int, Stored | None]] = {}  # with the inode, which a rewrite changes
        self._newer: set[str] = set()

    def lock(self) -> BaseFileLock:
        for path in (self.path.parent, self.path):
            path.mkdir(0o700, parents=True, exist_ok=True)
        return FileLock(self.path / "lock", PATIENCE, 0o600)

    def scan(self) -> list[Stored]:
        """The snapshots whose files are all there, the latest used first. A manifest is parsed only once."""
        try:
            self.names = set(filter(OURS.fullmatch, os.listdir(self.path)))  # noqa: PTH208 (thousands of names)
        except OSError:
            self.names = set()
        found, before, self._parsed = [], self._parsed, {}
        for name in (name for name in self.names if name.endswith(".manifest")):
            with suppress(OSError):
                status = (self.path / name).lstat()
                inode, entry = before.get(name, (None, None))
                if inode != status.st_ino:
                    entry = self._parse(name)
                self._parsed[name] = status.st_ino, entry
                if entry and self.names.issuperset(entry.files):
                    found.append((status.st_mtime_ns, name, entry))
        return [entry for _, _, entry in sorted(found, reverse=True)]

    def _parse(self, name: str) -> Stored | None:
        try:
            with record.reading(self.path / name) as descriptor:
                return Stored.of(name, *manifest.read(descriptor))
        except (OSError, CacheError) as error:
            if isinstance(error, record.NewerError):
                self._newer.add(name)
            log.warning("Skipping %s in the prompt cache: %s.", self.path / name, record.reason(error))
            return None

    def add(self, name: str, key: Key, data: record.Bytes) -> None:
        """There is no fsync, which would only add wear: checksums catch what a power cut tears."""
        with record.writing(self.path / name) as file:
            record.write(file, key, data)
        self.names.add(name)
        self._parsed.pop(name, None)

    def sweep(self, keep: Collection[str]) -> None:
        """Deletes every other file that the last scan saw; manifests first, so that none ever names a lost blob."""
        for name in sorted(self.names.difference(keep, self._newer), key=lambda name: name.endswith(".blob")):
            (self.path / name).unlink(missing_ok=True)
            self.names.remove(name)

    def clear(self) -> list[Stored]:
        """Returns what there was. Running servers notice, and go on."""
        if not self.path.is_dir():
            return []
        try:
            with self.lock():
                entries = self.scan()
                self.sweep(())
                return entries
        except OSError as error:
            raise CacheError(f"Cannot clear {self.path}: {record.reason(error)}. Check who owns or uses it.") from error
