"""Keeps one model's conversations in the folder, from a thread of its own. Failing to write only costs a log line."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from outcrop.cache.disk import manifest, record
from outcrop.cache.disk.folder import Folder, Stored, blob_name, files_of, manifest_name
from outcrop.cache.misses import Losses
from outcrop.cache.policy import starts_with
from outcrop.cache.snapshot import Blobs, CacheError, Key, Shape, Snapshot

IDLE = 1.5  # seconds before a conversation is written, so that a quick run of turns is written once
BYTES_PER_HOUR = 16 << 30
LEAVE_FREE = 4 << 30  # or a twentieth of a small disk
OLD_CHECKPOINTS = 2  # of those that earlier turns wrote; they cost room, but no wear

log = logging.getLogger("outcrop")


@dataclass(eq=False)
class _Save:
    snapshot: Snapshot
    blobs: Blobs
    done: Callable[[], None]
    due: float


def _continues(longer: Snapshot, shorter: Snapshot) -> bool:
    return starts_with(longer.tokens, shorter.tokens)


class Store:
    def __init__(self, folder: Path, shape: Shape, limit_bytes: int) -> None:
        self._folder, self._shape, self._limit = Folder(folder), shape, limit_bytes
        self.losses = Losses()
        self._snapshots: list[Snapshot] = []
        self._seen: int | None = None  # when the folder had last changed, as of the last scan
        self._written: list[tuple[float, int]] = []  # when, and how many bytes
        self._complaint = ""
        self._scanning = threading.Lock()  # owns `_folder`
        self._reading = threading.Lock()  # nothing is swept from under a restore
        self._changed = threading.Condition()  # owns the three below
        self._pending: list[_Save] = []
        self._writing = self._closed = False
        self._scan()
        self._thread = threading.Thread(target=self._run, name="outcrop-cache-writer", daemon=True)
        self._thread.start()

    def snapshots(self) -> list[Snapshot]:
        """One `stat`, unless another process has changed the folder. It never waits for the writer."""
        if self._stamp() != self._seen and self._scanning.acquire(blocking=False):
            try:
                self._scan()
            finally:
                self._scanning.release()
        return list(self._snapshots)

    def save(self, snapshot: Snapshot, blobs: Blobs, done: Callable[[], None]) -> None:
        """`done` is called exactly once, from any thread, when `blobs` is no longer needed."""
        new = _Save(snapshot, blobs, done, time.monotonic() + IDLE)
        with self._changed:
            dropped = [new] if self._closed else [old for old in self._pending if _continues(snapshot, old.snapshot)]
            self._pending = [save for save in (*self._pending, new) if save not in dropped]
            self._changed.notify_all()
        for save in dropped:
            save.done()

    def hurry(self) -> None:
        """Returns when every pending save has been written or given up."""
        with self._changed:
            for save in self._pending:
                save.due = 0
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pending and not self._writing)

    def read(self, snapshot: Snapshot, into: Blobs) -> None:
        @contextmanager
        def find(key: Key) -> Iterator[tuple[int, int]]:
            with record.reading(self._folder.path / blob_name(self._shape, key)) as descriptor:
                yield descriptor, 0

        with self._reading:
            failures = record.read_all(into, find)
        if failures:
            paths = [self._folder.path / blob_name(self._shape, key) for key in failures]
            for path in paths:  # or the next save would take it for written
                with suppress(OSError):
                    path.unlink()
            self._snapshots = [
                kept for kept in self._snapshots if failures.keys().isdisjoint(manifest.blob_sizes(self._shape, kept))
            ]
            raise CacheError(f"Cannot read {paths[0]} in the prompt cache: {next(iter(failures.values()))}.")

    def touch(self, snapshot: Snapshot) -> None:
        """What was used longest ago is evicted first."""
        now = time.time_ns()  # finer than the file system's own clock
        with suppress(OSError):
            os.utime(self._folder.path / manifest_name(self._shape, snapshot), ns=(now, now), follow_symlinks=False)

    def forget(self, unwanted: Callable[[Snapshot], bool]) -> None:
        """Deletes these snapshots, those that are still to be written too."""
        self.hurry()
        if not (gone := {manifest_name(self._shape, each) for each in self.snapshots() if unwanted(each)}):
            return
        try:
            with self._folder.lock(), self._scanning:
                self._folder.sweep(files_of(entry for entry in self._scan() if entry.name not in gone))
                self._scan()
        except OSError as error:
            raise CacheError(f"Cannot delete from {self._folder.path}: {record.reason(error)}. Try again.") from error

    def close(self) -> None:
        with self._changed:
            self._closed = True
        self.hurry()
        self._thread.join()

    def _stamp(self) -> int | None:
        with suppress(OSError):
            return self._folder.path.stat().st_mtime_ns
        return None

    def _scan(self) -> list[Stored]:
        self._seen, entries = self._stamp(), self._folder.scan()
        self._snapshots = [entry.snapshot for entry in entries if manifest.same_shape(entry.shape, self._shape)]
        return entries

    def _next(self) -> _Save | None:
        with self._changed:
            self._writing = False
            self._changed.notify_all()
            while self._pending or not self._closed:
                wait = self._pending[0].due - time.monotonic() if self._pending else None
                if wait is not None and wait <= 0:
                    self._writing = True
                    return self._pending.pop(0)
                self._changed.wait(wait)
            return None

    def _run(self) -> None:
        while save := self._next():
            try:
                with self._folder.lock(), self._scanning:
                    self._write(save.snapshot, save.blobs)
                self._complaint = ""
            except Exception as error:  # whatever it is, `hurry` waits for this thread
                if (why := record.reason(error)) != self._complaint:
                    log.warning("The prompt cache cannot save to %s: %s.", self._folder.path, why.rstrip("."))
                self._complaint = why
            save.done()
            del save  # or its buffers would live until the next one

    def _thinned(self, snapshot: Snapshot, earlier: list[Stored]) -> Snapshot:
        """With the root, the newest checkpoint, and a few that are on disk already."""
        stored = {place: key for entry in earlier for place, key in entry.snapshot.checkpoints.items()}
        new = {snapshot.root, max(snapshot.checkpoints, default=0)} & snapshot.checkpoints.keys()
        old = sorted(stored.keys() - new - {snapshot.root})[-OLD_CHECKPOINTS:]
        known = stored | dict(snapshot.checkpoints)
        wanted = sorted({*new, *old, snapshot.root} & known.keys())
        return replace(snapshot, checkpoints={place: known[place] for place in wanted})

    def _write(self, whole: Snapshot, blobs: Blobs) -> None:
        shape, folder, entries = self._shape, self._folder, self._scan()
        earlier = [e for e in entries if manifest.same_shape(e.shape, shape) and _continues(whole, e.snapshot)]
        disk = shutil.disk_usage(folder.path)
        room = min(self._limit, sum(files_of(entries).values()) + disk.free - min(LEAVE_FREE, disk.total // 20))
        for inherited in (earlier, []):
            snapshot = self._thinned(whole, inherited)
            described = manifest.encode(shape, snapshot)
            entry = Stored.of(manifest_name(shape, snapshot), shape, snapshot, record.stored_size(described.size))
            if sum(entry.files.values()) <= room:
                break
        else:
            raise CacheError("a conversation is larger than --cache-spill-mib or the free space allows")
        if shape.state_bytes and not snapshot.checkpoints:
            return  # nothing could resume from it

        missing = [key for key in manifest.blob_sizes(shape, snapshot) if blob_name(shape, key) not in folder.names]
        self._spend(entry.files[entry.name] + sum(entry.files[blob_name(shape, key)] for key in missing))
        # Room is made first. The version that this one replaces stays, if it fits, until this one is whole.
        kept = _fitting(entry, entries, room)
        for each in entries:
            if each not in kept and each not in earlier and manifest.same_shape(each.shape, shape):
                self.losses.add(each.snapshot, "disk", len(whole.tokens))
        try:
            with self._reading:
                folder.sweep(files_of(kept))
            for key in missing:
                folder.add(blob_name(shape, key), key, blobs[key])
            folder.add(entry.name, b"", described)
            self.touch(snapshot)
            kept = [each for each in kept if each not in earlier]
        except BaseException:
            kept.remove(entry)  # a full disk gets its room back
            raise
        finally:
            with self._reading:
                folder.sweep(files_of(kept))
                self._scan()

    def _spend(self, size: int) -> None:
        now = time.monotonic()
        self._written = [(when, spent) for when, spent in self._written if when > now - 3600]
        if size + sum(spent for _, spent in self._written) > BYTES_PER_HOUR:
            raise CacheError(f"it writes at most {BYTES_PER_HOUR >> 30} GiB an hour, to spare the disk")
        self._written.append((now, size))


def _fitting(first: Stored, others: list[Stored], room: int) -> list[Stored]:
    """As many as fit, in order, with shared files counted once."""
    kept, files = [], set[str]()
    for entry in (first, *others):
        added = entry.files.keys() - files
        if (size := sum(entry.files[name] for name in added)) <= room:
            kept.append(entry)
            files |= added
            room -= size
    return kept
