"""Writes one snapshot into the store's folder, within its budget and the disk's free space."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace

from outcrop.cache.disk import manifest, record
from outcrop.cache.disk.catalog import Catalog
from outcrop.cache.disk.folder import Folder, Stored, blob_name, manifest_name
from outcrop.cache.disk.manifest import Manifest
from outcrop.cache.identity import common
from outcrop.cache.misses import Losses
from outcrop.cache.policy import stored_checkpoints, superseded
from outcrop.cache.snapshot import Blobs, CacheError, Key, Shape, Snapshot

MAX_BYTES_PER_HOUR = 16 << 30
LEAVE_FREE_BYTES = 4 << 30
LEAVE_FREE_SHARE = 1 / 20  # On a small disk, this is less.
TOO_LARGE = "a conversation is larger than --cache-spill-mib or the free space allows"


class Writer:
    """Owns the count of what was written in the last hour. It is for the store's thread, with the folder locked."""

    def __init__(self, folder: Folder, catalog: Catalog, shape: Shape, budget: int, losses: Losses) -> None:
        self.deleting = threading.Lock()  # A reader holds this, so that no blob is deleted from under it.
        self._folder = folder
        self._catalog = catalog
        self._shape = shape
        self._budget = budget
        self._losses = losses
        self._written = deque[tuple[float, int]]()  # The time and size of each save.
        self._written_bytes = 0

    def write(self, snapshot: Snapshot, blobs: Blobs, skipped_turns: Collection[int]) -> None:
        """`blobs` may lack what is stored already. `skipped_turns` are checkpoints of turns that were never written."""
        with self.deleting:
            self._catalog.begin_writing()
        try:
            self._write(snapshot, blobs, skipped_turns)
        finally:
            self._catalog.end_writing()

    def _write(self, snapshot: Snapshot, blobs: Blobs, skipped_turns: Collection[int]) -> None:
        catalog = self._catalog
        earlier = {entry.snapshot: entry for entry in catalog.earlier_turns(snapshot)}
        inherited = {position: key for position, key in snapshot.checkpoints.items() if position in skipped_turns}
        inherited |= _checkpoints_on(snapshot, earlier)
        room = self._room()
        entry, description = self._describe(snapshot, inherited, room)
        sizes = manifest.blob_sizes(self._shape, entry.snapshot)
        missing = [key for key in sizes if not (self._folder.path / blob_name(self._shape, key)).exists()]
        if any(key not in blobs for key in missing):
            catalog.doubt()
            raise CacheError("an earlier part of a conversation has gone from the folder")
        self._spend(entry.files[entry.name] + sum(record.stored_size(sizes[key]) for key in missing))
        replaced = [earlier[old] for old in superseded(snapshot, earlier)]
        catalog.reserve(entry)
        try:
            self._make_room(room, entry, replaced)
            for key in missing:
                data = manifest.as_stored(self._shape, snapshot, key, blobs[key])
                self._folder.add(blob_name(self._shape, key), key, data)
            self._folder.add_manifest(entry, description)
            # What it replaces has stayed until now, in case this one could not be written.
            with self.deleting:
                catalog.add(entry)
                catalog.delete([old for old in replaced if catalog.entries.get(old.name) is old])
        finally:
            catalog.unreserve(entry)  # After a failure, this gives a full disk its room back.

    def _room(self) -> int:
        """The bytes that the charged entries may take together."""
        disk = shutil.disk_usage(self._folder.path)
        spare = disk.free - min(LEAVE_FREE_BYTES, int(LEAVE_FREE_SHARE * disk.total))
        return min(self._budget, self._catalog.charged.nbytes + spare)

    def _describe(self, snapshot: Snapshot, inherited: dict[int, Key], room: int) -> tuple[Stored, record.Bytes]:
        """The entry to store, and its manifest. It has fewer checkpoints if it would not fit with all of them."""
        keys = dict(snapshot.checkpoints) | inherited
        wanted = stored_checkpoints(snapshot, inherited)
        last = max(wanted, default=0)
        for positions in (wanted, wanted & {snapshot.root, snapshot.last_turn, last}, wanted & {last}):
            kept = replace(snapshot, checkpoints={position: keys[position] for position in sorted(positions)})
            described = Manifest(self._shape, kept, self._budget)
            data = manifest.encode(described)
            entry = Stored.of(manifest_name(self._shape, kept), described, record.stored_size(data.size))
            if sum(entry.files.values()) <= room:
                return entry, data
        raise CacheError(TOO_LARGE)

    def _make_room(self, room: int, new: Stored, replaced: Collection[Stored]) -> None:
        while self._catalog.charged.nbytes > room:
            victim = self._catalog.oldest()
            if victim is None:
                return
            if victim.shape == self._shape and victim not in replaced:
                self._losses.add(victim.snapshot, "disk", new.snapshot)
            with self.deleting:
                self._catalog.delete([victim])

    def _spend(self, size: int) -> None:
        now = time.monotonic()
        while self._written and self._written[0][0] < now - 3600:
            self._written_bytes -= self._written.popleft()[1]
        if self._written_bytes + size > MAX_BYTES_PER_HOUR:
            raise CacheError(f"it writes at most {MAX_BYTES_PER_HOUR >> 30} GiB an hour, to spare the disk")
        self._written.append((now, size))
        self._written_bytes += size


def _checkpoints_on(snapshot: Snapshot, others: Iterable[Snapshot]) -> dict[int, Key]:
    """The checkpoints of others that lie on this snapshot's tokens."""
    found: dict[int, Key] = {}
    for other in others:
        shared = common(snapshot.tokens, other.tokens)
        found |= {position: key for position, key in other.checkpoints.items() if position <= shared}
    return found
