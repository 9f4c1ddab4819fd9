"""The one index of what is known: it finds the conversations that start like a prompt, wherever their state is."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

from outcrop.cache.identity import Namespace, Tokens, common
from outcrop.cache.snapshot import Snapshot
from outcrop.cache.trie import Trie

# Of conversations that match a prompt equally far, only so many of the latest are looked at.
MAX_CANDIDATES = 8


class Tier(IntEnum):
    """Where a conversation's state is, from the quickest to use to what is only remembered as lost."""

    SLOT = 0
    RAM = 1
    DISK = 2
    LOST = 3


@dataclass(frozen=True)
class Neighbour:
    tier: Tier
    snapshot: Snapshot
    shared: int
    """The tokens that it shares with the prompt."""


@dataclass
class _Shelf:
    """The snapshots of one tier that one namespace may use."""

    by_tokens: Trie[Snapshot] = field(default_factory=Trie)
    by_checkpoint: Trie[Snapshot] = field(default_factory=Trie)


class PrefixIndex:
    """Each tier adds its snapshots and removes them again. A look-up sees only what its namespace may use.

    A look-up's cost depends on the prompt and the number of slots, not on how much is stored. Any thread may call it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shelves = defaultdict[tuple[Tier, Namespace], _Shelf](_Shelf)
        # Slots are few, and a running one has the state of only a part of its tokens, so each is compared in turn.
        self._in_slots: dict[Snapshot, None] = {}

    def add(self, tier: Tier, snapshot: Snapshot) -> None:
        with self._lock:
            if tier is Tier.SLOT:
                self._in_slots[snapshot] = None
                return
            for namespace in snapshot.namespace.users:
                shelf = self._shelves[tier, namespace]
                shelf.by_tokens.add(snapshot.tokens, snapshot)
                for position in snapshot.checkpoints:
                    shelf.by_checkpoint.add(snapshot.tokens[:position], snapshot)

    def remove(self, tier: Tier, snapshot: Snapshot) -> None:
        with self._lock:
            if tier is Tier.SLOT:
                del self._in_slots[snapshot]
                return
            for namespace in snapshot.namespace.users:
                shelf = self._shelves[tier, namespace]
                shelf.by_tokens.remove(snapshot.tokens, snapshot)
                for position in snapshot.checkpoints:
                    shelf.by_checkpoint.remove(snapshot.tokens[:position], snapshot)

    def neighbours(self, tier: Tier, tokens: Tokens, namespace: Namespace) -> list[Neighbour]:
        """The snapshots that share the most with `tokens`. Of the slots, all that share anything."""
        with self._lock:
            if tier is Tier.SLOT:
                usable = [snapshot for snapshot in self._in_slots if namespace in snapshot.namespace.users]
                compared = [Neighbour(tier, snapshot, common(tokens, snapshot.tokens)) for snapshot in usable]
                return [each for each in compared if each.shared]
            shared, snapshots = self._shelves[tier, namespace].by_tokens.nearest(tokens, MAX_CANDIDATES)
        return [Neighbour(tier, snapshot, shared) for snapshot in snapshots]

    def last_checkpoint(self, tier: Tier, tokens: Tokens, namespace: Namespace) -> tuple[int, list[Snapshot]]:
        """The position of the last checkpoint that lies on `tokens`, and snapshots that have it."""
        with self._lock:
            return self._shelves[tier, namespace].by_checkpoint.longest_prefix(tokens, MAX_CANDIDATES)

    def prefixes(self, tier: Tier, snapshot: Snapshot) -> list[Snapshot]:
        """The snapshots of the same namespace that this one starts with, shortest first."""
        with self._lock:
            found = self._shelves[tier, snapshot.namespace].by_tokens.prefixes(snapshot.tokens)
        return [each for each in found if each.namespace == snapshot.namespace]
