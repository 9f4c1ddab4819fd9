"""What the store's folder holds, kept in memory so that neither a request nor a save has to look at every file."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from outcrop.cache.disk.folder import Folder, Stored, files_of
from outcrop.cache.identity import Namespace, Tokens
from outcrop.cache.index import PrefixIndex, Tier
from outcrop.cache.snapshot import Shape, Snapshot
from outcrop.cache.trie import Trie

# What a server with a larger budget stored is left alone until it has not been used for so long.
SPARED_DAYS = 7


class Ledger:
    """Counts the entries that need each file, and the bytes of those files. Its owner guards it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.sizes: dict[str, int] = {}
        self._users = Counter[str]()

    def add(self, entry: Stored) -> None:
        self._users.update(entry.files.keys())
        for name, size in entry.files.items():
            self.nbytes += size - self.sizes.get(name, 0)
            self.sizes[name] = size

    def remove(self, entry: Stored) -> list[str]:
        """Returns the files that no entry needs any more."""
        self._users.subtract(entry.files.keys())
        unused = [name for name in entry.files if not self._users[name]]
        for name in unused:
            del self._users[name]
            self.nbytes -= self.sizes.pop(name)
        return unused


class Catalog:
    """The folder's whole snapshots, of every model. Those of this engine's shape are also in the prefix index.

    An entry is *charged* to this engine's budget unless it was stored under a larger one, and only charged entries are
    evicted or superseded. The catalog is read again only when another process has changed the folder. One thread may
    call it at a time, but any may read `stale`.
    """

    def __init__(self, folder: Folder, shape: Shape, budget: int, index: PrefixIndex) -> None:
        self.entries: dict[str, Stored] = {}
        self.needed = Ledger()
        self.charged = Ledger()
        self._folder = folder
        self._shape = shape
        self._budget = budget
        self._index = index
        self._charged_entries: set[Stored] = set()
        self._by_last_turn = defaultdict[Namespace, Trie[Stored]](Trie)
        # A heap of times of last use and names. An item may be out of date, since any process may use an entry.
        self._by_age: list[tuple[int, str]] = []
        self._stamp: int | None = None
        self._doubted = True
        self._littered = False

    @property
    def stale(self) -> bool:
        return self._doubted or self._folder.stamp() != self._stamp

    def doubt(self) -> None:
        """Has the folder read again, whatever its stamp. Any thread may call it."""
        self._doubted = True

    def refresh(self) -> None:
        """Raises `OSError` if the folder cannot be read now, and then knows what it knew before."""
        if not self.stale:
            return
        self._doubted = False
        self._stamp = self._folder.stamp()
        try:
            found = self._folder.read()
        except OSError:
            self._doubted = True
            raise
        for entry in list(self.entries.values()):
            if found.get(entry.name) is not entry:
                self._forget(entry)
        new = [entry for name, entry in found.items() if name not in self.entries]
        # Where no budget is recorded, it was at least what such entries take together.
        unrecorded = sum(files_of(entry for entry in found.values() if entry.budget is None).values())
        ages = {entry: self._folder.last_used(entry.name) for entry in new}
        spared_since = time.time_ns() - SPARED_DAYS * 86400 * 10**9
        for entry in sorted(new, key=ages.__getitem__):
            spared = (entry.budget or unrecorded) > self._budget and ages[entry] > spared_since
            self._learn(entry, ages[entry], charged=not spared)
        self._littered = bool(self._litter())

    def _litter(self) -> set[str]:
        """The files that no sound manifest names. They cannot be told while a manifest is unreadable."""
        if self._folder.unreadable:
            return set()
        return self._folder.names - self.needed.sizes.keys() - self._folder.newer

    def begin_writing(self) -> None:
        """Call it with the folder's lock held. Until then, another writer's new blobs look like litter."""
        if self._littered or self._folder.unreadable:  # A manifest counts against the budget only once it is read.
            self.doubt()
        self.refresh()
        if self._littered:
            self._folder.delete(self._litter())
            self._littered = False

    def end_writing(self) -> None:
        """Call it before the lock is released, so that this engine's own changes do not make the catalog stale."""
        self._stamp = self._folder.restamp()

    def reserve(self, entry: Stored) -> None:
        """Counts an entry's files before they are written, so that making room deletes none that it shares."""
        self.needed.add(entry)
        self.charged.add(entry)

    def unreserve(self, entry: Stored) -> None:
        self.charged.remove(entry)
        self._folder.delete(self.needed.remove(entry))

    def add(self, entry: Stored) -> None:
        """Its files have been written. It replaces an entry of the same name."""
        replaced = self.entries.get(entry.name)
        self._learn(entry, self._folder.last_used(entry.name), charged=True)
        if replaced:
            self.delete([replaced])

    def delete(self, entries: Iterable[Stored]) -> None:
        self._folder.delete([name for entry in entries for name in self._forget(entry)])

    def earlier_turns(self, snapshot: Snapshot) -> list[Stored]:
        """The charged entries whose latest turn lies on this snapshot's tokens."""
        return self._by_last_turn[snapshot.namespace].prefixes(snapshot.tokens)

    def oldest(self) -> Stored | None:
        """The charged entry that was used longest ago."""
        while self._by_age:
            known, name = self._by_age[0]
            entry = self.entries.get(name)
            if entry not in self._charged_entries:
                heapq.heappop(self._by_age)
                continue
            used = self._folder.last_used(name)
            if used <= known:
                return entry
            heapq.heapreplace(self._by_age, (used, name))
        return None

    def _learn(self, entry: Stored, used: int, charged: bool) -> None:
        self.entries[entry.name] = entry
        self.needed.add(entry)
        if entry.shape == self._shape:
            self._index.add(Tier.DISK, entry.snapshot)
        if not charged:
            return
        self._charged_entries.add(entry)
        self.charged.add(entry)
        if entry.shape == self._shape:
            self._by_last_turn[entry.snapshot.namespace].add(_up_to_last_turn(entry), entry)
        heapq.heappush(self._by_age, (used, entry.name))
        if len(self._by_age) > 2 * len(self.entries):
            times = {name: known for known, name in self._by_age if name in self.entries}
            self._by_age = sorted((known, name) for name, known in times.items())

    def _forget(self, entry: Stored) -> list[str]:
        """Returns the files that no other entry needs."""
        if self.entries[entry.name] is entry:
            del self.entries[entry.name]
        if entry.shape == self._shape:
            self._index.remove(Tier.DISK, entry.snapshot)
        if entry in self._charged_entries:
            self._charged_entries.remove(entry)
            self.charged.remove(entry)
            if entry.shape == self._shape:
                self._by_last_turn[entry.snapshot.namespace].remove(_up_to_last_turn(entry), entry)
        return self.needed.remove(entry)


def _up_to_last_turn(entry: Stored) -> Tokens:
    return entry.snapshot.tokens[: entry.snapshot.last_turn]
