"""Finds what a prompt can reuse. Nothing is changed."""

from collections.abc import Iterator
from dataclasses import dataclass

from outcrop.cache.checkpoints import Checkpointer
from outcrop.cache.index import Neighbour, PrefixIndex, Tier
from outcrop.cache.policy import Source, best_source, reusable
from outcrop.cache.query import Query
from outcrop.cache.slots import Slot, Slots

IN_MEMORY = (Tier.SLOT, Tier.RAM)
EVERYWHERE = (Tier.SLOT, Tier.RAM, Tier.DISK)


@dataclass(frozen=True)
class Match:
    source: Source
    """The best state to resume from."""
    neighbours: list[Neighbour]
    """The conversations that start most like the prompt, whether or not it can resume from them."""

    @property
    def reuse(self) -> int:
        return self.source.reuse

    @property
    def shared(self) -> int:
        """The longest prefix that any known conversation has too."""
        return max((each.shared for each in self.neighbours), default=0)


class Matcher:
    """Has no state of its own. It reads running slots, so only the engine's thread may call it."""

    def __init__(self, index: PrefixIndex, slots: Slots, checkpointer: Checkpointer, recurrent: bool) -> None:
        self._index = index
        self._slots = slots
        self._checkpointer = checkpointer
        self._recurrent = recurrent

    def match(self, query: Query, tiers: tuple[Tier, ...], own_slot: Slot | None = None) -> Match:
        neighbours = []
        sources = []
        for tier in tiers:
            found = self._index.neighbours(tier, query.ids, query.namespace)
            if tier is Tier.SLOT:
                for neighbour, source in self._in_slots(query, found):
                    neighbours.append(neighbour)
                    sources.append(source)
            else:
                neighbours += found
                sources += self._stored(query, tier, found)
        return Match(best_source(sources, own_slot.id if own_slot else None), neighbours)

    def _in_slots(self, query: Query, found: list[Neighbour]) -> Iterator[tuple[Neighbour, Source]]:
        """A running slot can give only what it has read so far."""
        for neighbour in found:
            slot = self._slots.holding(neighbour.snapshot)
            live = self._checkpointer.live(slot)
            shared = min(neighbour.shared, len(live.tokens))
            if shared:
                reuse = reusable(query.length, shared, live.checkpoints if self._recurrent else None)
                yield Neighbour(Tier.SLOT, live, shared), Source(Tier.SLOT, live, reuse, slot.id)

    def _stored(self, query: Query, tier: Tier, found: list[Neighbour]) -> list[Source]:
        if found and self._recurrent:
            position, snapshots = self._index.last_checkpoint(tier, query.ids[:-1], query.namespace)
            return [Source(tier, snapshot, position) for snapshot in snapshots]
        return [Source(tier, each.snapshot, reusable(query.length, each.shared, None)) for each in found]
