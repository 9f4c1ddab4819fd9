"""The conversations in RAM, with the disk behind them."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

from outcrop.cache.arena import Arena
from outcrop.cache.disk import Store
from outcrop.cache.index import PrefixIndex, Tier
from outcrop.cache.misses import Losses
from outcrop.cache.policy import Entry, eviction_order, fitting
from outcrop.cache.snapshot import Blobs, CacheError, Key, Snapshot

MAX_ENTRIES = 256  # Each eviction sorts them all.


@dataclass(eq=False)
class Outgoing:
    """A snapshot on its way to the disk. It holds its blobs until the disk has finished with them."""

    snapshot: Snapshot
    sources: Mapping[Key, Key]
    """For each blob that the disk is given, the blob in RAM that has its bytes."""
    urgent: bool
    since: float = field(default_factory=time.monotonic)
    """The store counts its delay from here, though it may only be told after the next request's first step."""
    finished: bool = False
    """The store's thread sets this, whether it wrote the snapshot or gave it up."""

    def finish(self) -> None:
        self.finished = True


class RamStore:
    """Owns the entries in RAM, and decides which go when room is needed.

    Every entry holds a reference to each of its blobs, and those with pages are in the index. A checkpoint that is
    arriving from the device counts as whole, so whoever reads one must call `settle` first. Only the engine's thread
    may call it.
    """

    def __init__(
        self, arena: Arena, index: PrefixIndex, losses: Losses, store: Store | None, wait_for_copies: Callable[[], None]
    ) -> None:
        self.arena = arena
        self.shape = arena.shape
        self.store = store
        self.clock = count(1)
        self.entries: dict[Snapshot, Entry] = {}
        self.arriving: list[Key] = []
        self.outgoing: list[Outgoing] = []
        self._unsent: list[Outgoing] = []  # These are outgoing, but the store has not been told yet.
        self._index = index
        self._losses = losses
        self._wait_for_copies = wait_for_copies
        self._protected: Snapshot | None = None

    def find(self, snapshot: Snapshot) -> Entry | None:
        """The entry, with pages, of exactly these tokens in this namespace."""
        prefixes = self._index.prefixes(Tier.RAM, snapshot)
        if prefixes and len(prefixes[-1].tokens) == len(snapshot.tokens):
            return self.entries[prefixes[-1]]
        return None

    # Room

    @contextmanager
    def protecting(self, snapshot: Snapshot) -> Iterator[None]:
        """Keeps a snapshot's blobs in RAM while room is made for others."""
        held = [key for key in snapshot.keys if key in self.arena]
        self.arena.hold(held)
        self._protected = snapshot
        try:
            yield
        finally:
            self._protected = None
            self.arena.release(held)

    def take(self, key: Key, size: int, owner: Snapshot) -> bool:
        """Adds a reference to a blob of `owner`, and makes room for it if it is new. Returns whether that worked."""
        while not self.arena.take(key, size):
            if not self._make_room(owner):
                return False
        return True

    def _make_room(self, wanted_by: Snapshot) -> bool:
        """Frees something. Returns False if nothing is left to free."""
        if self._collect():
            return True
        order = eviction_order(self.entries.values())
        victim = next((entry.snapshot for entry in order if entry.snapshot is not self._protected), None)
        if victim:
            self._losses.add(victim, "ram", wanted_by)
            self.drop(victim)
            if any(each.snapshot is victim for each in self.outgoing):
                self.wait_for_disk(victim)
            return True
        if self.outgoing:
            self.wait_for_disk(self.outgoing[0].snapshot)
            return True
        arriving = bool(self.arriving)
        self.settle()
        return arriving

    def wait_for_disk(self, snapshot: Snapshot) -> None:
        """Returns when the disk has finished with a snapshot, which is given up if another process has the lock."""
        self.settle()
        if self.store and not self.store.hurry():
            self.store.give_up(snapshot)

    # Entries

    def add(self, snapshot: Snapshot, fill: Callable[[Blobs], None], used: int, minor: bool) -> Entry | None:
        """`fill` writes the blobs that RAM lacks. If there is no room, or it raises, nothing is published."""
        arena = self.arena
        if arena.states_beside(len(snapshot.pages)) < len(snapshot.checkpoints):
            return None
        sizes = dict.fromkeys(snapshot.checkpoints.values(), self.shape.state_bytes)
        sizes |= dict.fromkeys(snapshot.pages, self.shape.page_bytes)
        taken = [key for key in sizes if key in arena]
        new = [key for key in sizes if key not in arena]
        arena.hold(taken)  # Otherwise, making room for the new ones could free these.
        try:
            for key in new:
                if not self.take(key, sizes[key], snapshot):
                    return None
                taken.append(key)
            fill({key: arena[key] for key in sizes if key not in arena.whole})
            arena.whole.update(sizes)
            return self._publish(Entry(snapshot, used, minor))
        finally:
            arena.release(taken)

    def _publish(self, entry: Entry) -> Entry:
        snapshot = entry.snapshot
        earlier = self._index.prefixes(Tier.RAM, snapshot) if snapshot.pages else []
        for old in earlier:
            same_tokens = len(old.tokens) == len(snapshot.tokens)
            if same_tokens and not self.entries[old].minor:
                entry.minor = False
            if old.is_root and not (same_tokens and snapshot.is_root):
                continue
            self.entries[old].minor = True
            if old.checkpoints.keys() <= snapshot.checkpoints.keys():
                self.drop(old)
        excess = len(self.entries) + 1 - MAX_ENTRIES
        if excess > 0:
            for victim in eviction_order(self.entries.values())[:excess]:
                self._losses.add(victim.snapshot, "entries", snapshot)
                self.drop(victim.snapshot)
        self._insert(entry)
        return entry

    def _insert(self, entry: Entry) -> None:
        self.arena.hold(entry.snapshot.keys)
        self.entries[entry.snapshot] = entry
        if entry.snapshot.pages:
            self._index.add(Tier.RAM, entry.snapshot)

    def keep_root(self, snapshot: Snapshot) -> None:
        """Gives an entry's root an entry of its own, which outlasts it. They share every blob, so it costs nothing."""
        position = snapshot.root
        if not position or (self.shape.state_bytes and position not in snapshot.checkpoints):
            return
        root = snapshot.up_to(position)
        known = self.find(root)
        if known and known.snapshot.is_root:
            known.used = next(self.clock)
            return
        checkpoints = {position: root.checkpoints[position]} if self.shape.state_bytes else {}
        root = replace(root, tokens=root.tokens.copy(), checkpoints=checkpoints)
        self._insert(Entry(root, next(self.clock), minor=False))

    def drop(self, snapshot: Snapshot) -> None:
        """Removes its entry, if it still has one."""
        if self.entries.pop(snapshot, None):
            self.arena.release(snapshot.keys)
            if snapshot.pages:
                self._index.remove(Tier.RAM, snapshot)

    def load(self, snapshot: Snapshot, read: Callable[[Blobs], None]) -> Entry | None:
        """Brings a stored snapshot to RAM, with the checkpoint at its end and as many others as there is room for.

        Returns None if there is no room, and raises `CacheError` if it cannot be read.
        """
        self.settle()
        end = len(snapshot.tokens)
        # A failed read must not spoil a checkpoint that a running prompt is writing.
        free = [position for position, key in snapshot.checkpoints.items() if not self.arena.is_being_written(key)]
        if snapshot.checkpoints and end not in free:
            raise CacheError("A running request is reading the same tokens. Try again when it has ended.")
        room = max(self.arena.states_beside(len(snapshot.pages)), 1)
        checkpoints = {position: snapshot.checkpoints[position] for position in fitting(snapshot, free, room, end)}
        return self.add(replace(snapshot, checkpoints=checkpoints), read, next(self.clock), minor=False)

    # Copies that are under way

    def expect(self, key: Key) -> None:
        """Holds a blob that the device has started to write, until `settle`."""
        self.arena.hold([key])
        self.arriving.append(key)

    def save(self, snapshot: Snapshot, sources: Mapping[Key, Key] | None = None, urgent: bool = False) -> Outgoing:
        """Sends a snapshot to the disk, from the next `settle` on. By default, RAM has all its blobs."""
        if sources is None:
            sources = {key: key for key in snapshot.keys}
        outgoing = Outgoing(snapshot, sources, urgent)
        if self.store:
            self.arena.hold(sources.values())
            self.outgoing.append(outgoing)
            self._unsent.append(outgoing)
        return outgoing

    def settle(self) -> None:
        """Waits for the checkpoints that are arriving from the device, and then lets the disk have them."""
        if self.arriving:
            self._wait_for_copies()
            self.arena.release(self.arriving)
            self.arriving = []
        while self._unsent:
            self._send(self._unsent.pop(0))
        self._collect()

    def _send(self, outgoing: Outgoing) -> None:
        assert self.store
        blobs = {key: self.arena[source] for key, source in outgoing.sources.items()}
        self.store.save(outgoing.snapshot, blobs, outgoing.finish, outgoing.urgent, outgoing.since)

    def _collect(self) -> bool:
        """Lets go of what the disk has finished with. Returns whether there was anything."""
        finished = [each for each in self.outgoing if each.finished]
        for each in finished:
            self.outgoing.remove(each)
            self.arena.release(each.sources.values())
        return bool(finished)

    def close(self) -> None:
        """Writes what has arrived. It never waits for the device, which may have failed."""
        for outgoing in self._unsent:
            if set(self.arriving).isdisjoint(outgoing.sources.values()):
                self._send(outgoing)
        self._unsent = []
        if self.store:
            self.store.close()
        self._collect()
