"""Keeps one model's conversations in the folder, from a thread of its own. Failing to write only costs a log line."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from outcrop.cache.disk import record
from outcrop.cache.disk.catalog import SPARED_DAYS, Catalog
from outcrop.cache.disk.folder import Folder, Stored, blob_name, manifest_name
from outcrop.cache.disk.writer import TOO_LARGE, Writer
from outcrop.cache.index import PrefixIndex
from outcrop.cache.misses import Losses
from outcrop.cache.policy import superseded
from outcrop.cache.snapshot import Blobs, CacheError, Key, Shape, Snapshot
from outcrop.system import File

IDLE_SECONDS = 1.5  # A conversation waits so long to be written, so that a quick run of turns is written once.
LOCK_RETRY_SECONDS = 0.05
# How long another process may have had the folder's lock before the engine, or its closing, goes on without the disk.
ENGINE_PATIENCE_SECONDS = 0.1
CLOSE_PATIENCE_SECONDS = 3
# A folder with more files than this is read again by the store's thread, since a request would feel it.
MAX_FILES_READ_INLINE = 4096
LOCKED = "another process holds its lock"

log = logging.getLogger("outcrop")


@dataclass(eq=False)
class _Save:
    snapshot: Snapshot
    blobs: Blobs
    done: Callable[[], None]
    due: float
    skipped_turns: set[int] = field(default_factory=set)
    """The checkpoints of the pending saves that this one has replaced."""


class Store:
    """Owns the queue of saves, the thread that writes them, and the catalog of the folder.

    Only that thread ever waits for the folder's lock, so another process can delay saves but not the engine. Any
    thread may call it.
    """

    def __init__(self, parent: Path, shape: Shape, budget: int, index: PrefixIndex, losses: Losses) -> None:
        self._folder = Folder(parent)
        self._shape = shape
        self._budget = budget
        self._catalog = Catalog(self._folder, shape, budget, index)
        self._writer = Writer(self._folder, self._catalog, shape, budget, losses)
        self._complaint = ""
        self._cataloguing = threading.Lock()  # It guards the catalog and the folder, and is taken before `_changed`.
        self._changed = threading.Condition()  # It guards the fields below.
        self._pending: list[_Save] = []
        self._writing = False
        self._closed = False
        self._refresh_wanted = False
        self._locked_out_since: float | None = None
        self._last_refusal = 0.0
        self.refresh()
        self._announce_spared()
        self._thread = threading.Thread(target=self._run, name="outcrop-cache-writer", daemon=True)
        self._thread.start()

    def _announce_spared(self) -> None:
        spared = self._catalog.needed.nbytes - self._catalog.charged.nbytes
        if spared and self._catalog.needed.nbytes > self._budget:
            log.warning(
                "%s holds %d MiB that were stored under a larger --cache-spill-mib. They do not count against this "
                "one until they have been unused for %d days. `outcrop cache clear` deletes them now.",
                self._folder.path,
                spared >> 20,
                SPARED_DAYS,
            )

    # Reading

    def refresh(self) -> None:
        """Brings the index up to date. That is one `stat`, unless another process has changed the folder."""
        if self._writing or not self._catalog.stale:
            return
        if len(self._folder.names) > MAX_FILES_READ_INLINE:
            with self._changed:
                self._refresh_wanted = True
                self._changed.notify_all()
        elif self._cataloguing.acquire(blocking=False):
            try:
                with suppress(OSError):  # The catalog stays stale, so the next call tries again.
                    self._catalog.refresh()
            finally:
                self._cataloguing.release()

    def has(self, key: Key) -> bool:
        return blob_name(self._shape, key) in self._folder.names

    def read(self, into: Blobs) -> None:
        """Fills the blobs, or raises `CacheError`. A damaged one is deleted, so that the next save writes it again."""

        def path_of(key: Key) -> Path:
            return self._folder.path / blob_name(self._shape, key)

        @contextmanager
        def open_record(key: Key) -> Iterator[tuple[File, int]]:
            with record.open_plain(path_of(key)) as file:
                yield file, 0

        with self._writer.deleting:
            failures = record.read_all(into, open_record)
        for key, error in failures.items():
            if isinstance(error, CacheError):
                with suppress(OSError):
                    path_of(key).unlink()
            if isinstance(error, CacheError | FileNotFoundError):
                self._catalog.doubt()
        if failures:
            key, error = next(iter(failures.items()))
            raise CacheError(f"Cannot read {path_of(key)} in the prompt cache: {record.reason(error)}.")

    def touch(self, snapshot: Snapshot) -> None:
        """Records a use, since what was used longest ago is evicted first."""
        self._folder.touch(manifest_name(self._shape, snapshot))

    # Saving

    def could_hold(self, snapshot: Snapshot) -> bool:
        """Whether the budget has room for its pages and one checkpoint. If not, that is logged."""
        fits = len(snapshot.pages) * self._shape.page_bytes + self._shape.state_bytes < self._budget
        if not fits:
            self._complain(TOO_LARGE)
        return fits

    def save(
        self,
        snapshot: Snapshot,
        blobs: Blobs,
        done: Callable[[], None],
        urgent: bool = False,
        since: float | None = None,
    ) -> None:
        """`done` is called exactly once, from any thread, when `blobs` is no longer needed.

        `blobs` may lack those that are stored already. `since` is when its request ended, if that was not just now.
        """
        ended = time.monotonic() if since is None else since
        new = _Save(snapshot, blobs, done, 0 if urgent else ended + IDLE_SECONDS)
        is_complete = all(key in blobs for key in snapshot.keys)
        with self._changed:
            if self._closed:
                done()
                return
            replaced = superseded(snapshot, [save.snapshot for save in self._pending]) if is_complete else []
            for old in self._withdraw(lambda each: each in replaced):
                new.skipped_turns |= {*old.skipped_turns, old.snapshot.last_turn, len(old.snapshot.tokens)}
            if urgent:
                self._make_all_due()
            self._pending.append(new)
            self._changed.notify_all()

    def _withdraw(self, unwanted: Callable[[Snapshot], bool]) -> list[_Save]:
        """Ends these pending saves without writing them."""
        with self._changed:
            withdrawn = [save for save in self._pending if unwanted(save.snapshot)]
            self._pending = [save for save in self._pending if save not in withdrawn]
            for save in withdrawn:
                save.done()
            self._changed.notify_all()
        return withdrawn

    def _make_all_due(self) -> None:
        for save in self._pending:
            save.due = 0

    def hurry(self, patience_seconds: float = ENGINE_PATIENCE_SECONDS) -> bool:
        """Returns True when no save is left, or False when another process has had the lock for so long."""
        with self._changed:
            began = time.monotonic()
            self._make_all_due()
            self._changed.notify_all()
            while self._pending or self._writing:
                since = self._locked_out_since
                if since is not None and self._last_refusal > max(began, since + patience_seconds):
                    return False
                self._changed.wait()
            return True

    def give_up(self, snapshot: Snapshot) -> None:
        """Withdraws its save after `hurry` has failed, or else waits for it if it has just begun."""
        with self._changed:
            if self._withdraw(lambda each: each is snapshot):
                self._complain(LOCKED)
            else:
                self._changed.wait_for(lambda: not self._writing)

    def wait_for_a_save(self, seconds: float) -> None:
        with self._changed:
            if self._pending or self._writing:
                self._changed.wait(seconds)

    def stored(self) -> list[Stored]:
        """What the folder holds now, of every model. Raises `CacheError` if it cannot be read."""
        try:
            with self._cataloguing:
                self._catalog.refresh()
                return list(self._catalog.entries.values())
        except OSError as error:
            raise CacheError(f"Cannot read {self._folder.path}: {record.reason(error)}. Try again.") from error

    def erase(self, unwanted: Callable[[Snapshot], bool], every_model: bool = False) -> None:
        """Deletes these snapshots, and those that are still to be written.

        It does without the folder's lock. At worst, a snapshot that another process is writing loses a blob that it
        shares with these, and is skipped.
        """
        catalog = self._catalog
        try:
            with self._cataloguing:
                self._withdraw(unwanted)
                catalog.refresh()
                entries = [entry for entry in catalog.entries.values() if every_model or entry.shape == self._shape]
                catalog.delete([entry for entry in entries if unwanted(entry.snapshot)])
        except OSError as error:
            catalog.doubt()
            raise CacheError(f"Cannot delete from {self._folder.path}: {record.reason(error)}. Try again.") from error

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if not self.hurry(CLOSE_PATIENCE_SECONDS):
                self._withdraw(lambda _: True)
                self._complain(LOCKED)
        self._thread.join()

    # The store's thread

    def _run(self) -> None:
        while self._wait_for_work():
            if self._refresh_wanted:
                self._refresh_wanted = False
                with self._cataloguing, suppress(OSError):
                    self._catalog.refresh()
            else:
                self._write_next()

    def _wait_for_work(self) -> bool:
        """Returns False when the store is closed and nothing is pending."""
        with self._changed:
            while self._pending or not self._closed:
                wait = self._pending[0].due - time.monotonic() if self._pending else None
                if self._refresh_wanted or (wait is not None and wait <= 0):
                    return True
                self._changed.wait(wait)
            return False

    def _write_next(self) -> None:
        save = None
        try:
            with self._folder.lock(), self._cataloguing:
                save = self._begin_next()
                if save:
                    self._writer.write(save.snapshot, save.blobs, save.skipped_turns)
                    self._complaint = ""
        except Timeout:
            self._wait_for_the_lock()
        except Exception as error:  # Whatever it is, this thread must go on, since `hurry` waits for it.
            save = save or self._begin_next()
            self._complain(record.reason(error))
        if save:
            with self._changed:
                save.done()
                self._writing = False
                self._changed.notify_all()

    def _begin_next(self) -> _Save | None:
        with self._changed:
            self._locked_out_since = None
            if not self._pending:
                return None
            self._writing = True
            return self._pending.pop(0)

    def _wait_for_the_lock(self) -> None:
        with self._changed:
            self._last_refusal = time.monotonic()
            if self._locked_out_since is None:
                self._locked_out_since = self._last_refusal
            self._changed.notify_all()
            self._changed.wait(LOCK_RETRY_SECONDS)

    def _complain(self, why: str) -> None:
        """Logs a reason once, until another comes or a save succeeds."""
        if why != self._complaint:
            log.warning("The prompt cache cannot save to %s: %s.", self._folder.path, why.rstrip("."))
        self._complaint = why
