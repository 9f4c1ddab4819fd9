"""The conversations in RAM, with the disk behind them. Only the engine's thread may change it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from queue import SimpleQueue

import numpy as np

from outcrop.cache.arena import Arena
from outcrop.cache.disk import Store
from outcrop.cache.misses import Losses
from outcrop.cache.policy import Entry, Tokens, eviction_order, starts_with
from outcrop.cache.snapshot import Blobs, CacheError, Key, Snapshot
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div

MOST_ENTRIES = 256  # every request is compared with them all


def keys_of(snapshot: Snapshot) -> list[Key]:
    return [*snapshot.pages, *snapshot.checkpoints.values()]


class RamStore:
    def __init__(self, arena: Arena, store: Store | None, wait_for_copies: Callable[[], None]) -> None:
        self.arena, self.store, self.shape, self.clock = arena, store, arena.shape, count(1)
        self.losses = store.losses if store else Losses()
        self.entries: list[Entry] = []  # replaced, never changed, so other threads may read it
        self.arriving: list[Key] = []  # held, and counted as whole: nothing reads a blob before `settle`
        self.unsaved: list[Snapshot] = []  # held, like those that the disk is saving
        self._saving, self._saved = list[Snapshot](), SimpleQueue[Snapshot]()
        self._protected: Tokens | None = None
        self._wait_for_copies = wait_for_copies

    def find(self, tokens: Tokens) -> Entry | None:
        """The entry, with pages, of exactly these tokens."""
        alike = (each for each in self.entries if each.snapshot.pages and len(each.snapshot.tokens) == len(tokens))
        return next((each for each in alike if starts_with(each.snapshot.tokens, tokens)), None)

    @contextmanager
    def protecting(self, snapshot: Snapshot) -> Iterator[None]:
        held = [key for key in keys_of(snapshot) if key in self.arena]
        self.arena.hold(held)
        outer, self._protected = self._protected, snapshot.tokens
        try:
            yield
        finally:
            self._protected = outer
            self.arena.release(held)

    def take(self, key: Key, size: int, tokens: int) -> bool:
        """A reference to a blob, for a conversation of that many tokens. Room for a new one is made first."""
        while not self.arena.take(key, size):
            if not self._make_room(tokens):
                return False
        return True

    def _make_room(self, tokens: int) -> bool:
        if self._collect():
            return True
        victim = next((e for e in eviction_order(self.entries) if e.snapshot.tokens is not self._protected), None)
        busy = [*self._saving, *self.unsaved]
        if victim:
            self.losses.add(victim.snapshot, "ram", tokens)
            self.drop(victim)
        elif not (busy or self.arriving):
            return False
        if not victim or any(each.tokens is victim.snapshot.tokens for each in busy):  # or dropping it frees nothing
            self.settle()
            if self.store:
                self.store.hurry()
        return True

    def add(self, snapshot: Snapshot, fill: Callable[[Blobs], None], used: int, minor: bool) -> Entry | None:
        """`fill` writes the blobs that RAM lacks. If there is no room, or it raises, nothing is published."""
        arena = self.arena
        if arena.states_beside(len(snapshot.pages)) < len(snapshot.checkpoints):
            return None
        sizes = dict.fromkeys(snapshot.checkpoints.values(), self.shape.state_bytes)
        sizes |= dict.fromkeys(snapshot.pages, self.shape.page_bytes)
        arena.hold(taken := [key for key in sizes if key in arena])  # before anything is evicted
        try:
            for key in [key for key in sizes if key not in arena]:
                if not self.take(key, sizes[key], len(snapshot.tokens)):
                    return None
                taken.append(key)
            fill({key: arena[key] for key in sizes if key not in arena.whole})
            arena.whole.update(sizes)
            return self._publish(Entry(snapshot, used, minor))
        finally:
            arena.release(taken)

    def _publish(self, entry: Entry) -> Entry:
        snapshot = entry.snapshot
        if snapshot.pages and (twin := self.find(snapshot.tokens)):
            entry.minor &= twin.minor
        self.arena.hold(keys_of(snapshot))
        for old in self.entries if snapshot.pages else ():
            if not old.is_root and starts_with(snapshot.tokens, old.snapshot.tokens):
                old.minor = True
                if old.snapshot.checkpoints.keys() <= snapshot.checkpoints.keys():
                    self.drop(old)
        for old in eviction_order(self.entries)[: max(len(self.entries) + 1 - MOST_ENTRIES, 0)]:
            self.losses.add(old.snapshot, "entries", len(snapshot.tokens))
            self.drop(old)
        self.entries = [*self.entries, entry]
        return entry

    def keep_root(self, snapshot: Snapshot) -> None:
        """As an entry of its own, which outlasts the conversation. It shares every blob, so it costs nothing yet."""
        root, tokens = snapshot.root, snapshot.tokens[: snapshot.root]
        if not root or (self.shape.state_bytes and root not in snapshot.checkpoints):
            return
        for entry in self.entries:
            if entry.is_root and entry.snapshot.pages and np.array_equal(entry.snapshot.tokens, tokens):
                entry.used = next(self.clock)
                return
        checkpoints = {at: key for at, key in snapshot.checkpoints.items() if at == root}
        own = Snapshot(tokens.copy(), snapshot.pages[: ceil_div(root, PAGE)], checkpoints, root)
        self.arena.hold(keys_of(own))
        self.entries = [*self.entries, Entry(own, next(self.clock), False)]

    def drop(self, entry: Entry | None) -> None:
        if entry and entry in self.entries:
            self.entries = [each for each in self.entries if each is not entry]
            self.arena.release(keys_of(entry.snapshot))

    def forget(self, unwanted: Callable[[Snapshot], bool]) -> None:
        for entry in self.entries:
            if unwanted(entry.snapshot):
                self.losses.add(entry.snapshot, "erased")
                self.drop(entry)
        if self.store:
            self.settle()
            self.store.forget(unwanted)

    def load(self, snapshot: Snapshot, read: Callable[[Blobs], None], needed: int) -> Entry:
        """Brings a stored snapshot to RAM, with the checkpoint at `needed` and as many others as there is room for."""
        self.settle()
        arena = self.arena
        # A failed read must not spoil a checkpoint that a running prompt is writing.
        free = [at for at, key in snapshot.checkpoints.items() if key in arena.whole or key not in arena]
        if snapshot.checkpoints and needed not in free:
            raise CacheError("A running request is reading the same tokens. Try again when it has ended.")
        room = max(arena.states_beside(len(snapshot.pages)), 1)
        chosen = sorted(free, key=lambda at: (at != needed, at != snapshot.root, -at))[:room]
        snapshot = replace(snapshot, checkpoints={at: snapshot.checkpoints[at] for at in chosen})
        if not (entry := self.add(snapshot, read, next(self.clock), False)):
            raise CacheError(f"RAM has no room for its {len(snapshot.tokens):,} tokens. Raise --cache-ram.")
        return entry

    def blobs(self, snapshot: Snapshot) -> Blobs:
        return {key: self.arena[key] for key in keys_of(snapshot)}

    def save(self, snapshot: Snapshot) -> None:
        """To the disk, from the next `settle` on."""
        if self.store:
            self.arena.hold(keys_of(snapshot))
            self.unsaved.append(snapshot)

    def settle(self) -> None:
        """Waits for the checkpoints that are on their way from the device."""
        if self.arriving:
            self._wait_for_copies()
            self.arena.release(self.arriving)
            self.arriving = []
        while self.store and self.unsaved:
            self._saving.append(snapshot := self.unsaved.pop(0))
            self.store.save(snapshot, self.blobs(snapshot), partial(self._saved.put, snapshot))
        self._collect()

    def _collect(self) -> bool:
        """Lets go of what the disk has finished with."""
        before = len(self._saving)
        while not self._saved.empty():
            self._saving.remove(snapshot := self._saved.get())
            self.arena.release(keys_of(snapshot))
        return len(self._saving) < before

    def close(self) -> None:
        if self.store:
            self.store.close()
        self._collect()
