"""Gives a sequence a slot, with as much of its prompt already there as a slot, RAM or the disk can supply."""

import logging
from dataclasses import dataclass, replace

from outcrop.cache.checkpoints import Checkpointer
from outcrop.cache.eviction import SlotEvictor
from outcrop.cache.identity import common
from outcrop.cache.index import Tier
from outcrop.cache.matching import EVERYWHERE, IN_MEMORY, Match, Matcher
from outcrop.cache.misses import OPTED_OUT, Losses, explain
from outcrop.cache.policy import Source, outline_of, takes_over
from outcrop.cache.query import Query
from outcrop.cache.ram import RamStore
from outcrop.cache.slots import Slot, Slots
from outcrop.cache.snapshot import EMPTY, CacheError, Snapshot
from outcrop.cache.transfer import Transfer
from outcrop.kernels.args import PAGE

log = logging.getLogger("outcrop")


@dataclass(frozen=True)
class Admission:
    """Has no state of its own. Only the engine's thread may call it."""

    slots: Slots
    ram: RamStore
    matcher: Matcher
    checkpointer: Checkpointer
    transfer: Transfer
    evictor: SlotEvictor
    losses: Losses
    min_root: int

    def admit(self, query: Query, allowed: list[Slot], tiers: tuple[Tier, ...] = EVERYWHERE) -> Slot | None:
        """Takes one of the `allowed` idle slots. Returns None if running sequences leave too few KV pages."""
        match = self.matcher.match(query, tiers)
        shared_pages = self.slots.shareable_pages(query.ids[: match.reuse], query.namespace)
        spare_pages = self.slots.pages_left(query.length, shared_pages)
        if spare_pages < 0:
            return None
        try:
            source = self._loaded(match.source)
        except CacheError as error:
            self._report_unreadable(match.source.snapshot, error)
            return self.admit(query, allowed, IN_MEMORY)
        slot = self._choose(allowed, query, source, spare_pages + len(shared_pages))
        with self.ram.protecting(source.snapshot):
            self._make_way(slot, query, source, shared_pages)
            restored = self._restore(slot, query, source, len(shared_pages))
            if restored:
                self._begin(slot, query, restored, match)
                return slot
        self.evictor.clear(slot)
        slot.busy = False
        return self.admit(query, allowed, IN_MEMORY)

    def _loaded(self, source: Source) -> Source:
        """A source on the disk is brought to RAM if it fits there."""
        if source.tier is not Tier.DISK:
            return source
        entry = self.transfer.disk_to_ram(source.snapshot, source.reuse)
        return Source(Tier.RAM, entry.snapshot, source.reuse) if entry else source

    def _report_unreadable(self, stored: Snapshot, error: CacheError) -> None:
        self.losses.add(stored, "unreadable")
        log.warning("A stored conversation cannot be used, so its tokens are read afresh. %s", error)

    def _origin(self, source: Source) -> Slot | None:
        return None if source.slot is None else self.slots.all[source.slot]

    def _choose(self, allowed: list[Slot], query: Query, source: Source, pages_for_origin: int) -> Slot:
        """`pages_for_origin` is how many pages the source's slot could keep beside the new sequence."""
        worth = {slot: self.evictor.worth(slot) for slot in allowed}
        cheapest = min(allowed, key=worth.__getitem__)
        origin = self._origin(source)
        if origin is None:
            return _retired_from(allowed, query, source.reuse) or cheapest
        if origin not in worth:
            return cheapest
        crowded = len(origin.memory.pages) > pages_for_origin
        return origin if takes_over(source, worth[origin], worth[cheapest], crowded) else cheapest

    def _make_way(self, slot: Slot, query: Query, source: Source, shared_pages: list[int]) -> None:
        """Saves what the slot holds, and gives it the pages for the query."""
        origin = self._origin(source)
        if slot is origin and source.reuse == slot.memory.length:
            self.evictor.spiller.cancel(slot)  # Nothing is overwritten, and the next turn will be saved instead.
        else:
            self.evictor.preserve(slot, continued=slot is origin and source.continued)
        self.slots.pages.share(slot.memory, shared_pages)
        foreign = query.namespace not in slot.conversation.namespace.users
        if foreign or self.slots.shares_from(slot, len(shared_pages)):
            self.evictor.clear(slot, kept_pages=len(shared_pages))
        slot.busy = True
        self.slots.states.equip(slot.memory)
        self.evictor.grow(slot, query.length, spared=origin)

    def _restore(self, slot: Slot, query: Query, source: Source, shared_pages: int) -> Source | None:
        """Fills the slot. Returns the source that it used, or None if the slot must be chosen anew."""
        if source.tier is Tier.DISK:
            try:
                self.transfer.disk_to_slot(slot, source.snapshot, source.reuse, shared_pages)
            except CacheError as error:
                self._report_unreadable(source.snapshot, error)
                return None
            return replace(source, snapshot=replace(source.snapshot, checkpoints=dict(slot.checkpoints.keys)))
        if source.tier is Tier.SLOT:
            # Making way may have moved the source to RAM, or lost it.
            source = self.matcher.match(query, IN_MEMORY, slot).source
            if self.slots.shares_from(slot, source.reuse // PAGE):
                return None
        self.transfer.to_slot(slot, source.snapshot, source.reuse, self._origin(source), shared_pages)
        return source

    def _begin(self, slot: Slot, query: Query, source: Source, match: Match) -> None:
        """Makes the query the slot's conversation."""
        conversation = EMPTY
        slot.why = OPTED_OUT
        if len(query.ids):
            root = query.root if self.min_root <= query.root < query.length else 0
            outline = outline_of(query, match.neighbours, source.reuse)
            conversation = Snapshot(query.ids, (), {}, root, query.namespace, outline)
            recurrent = bool(self.ram.shape.state_bytes)
            lost = self.losses.usable_by(query.ids, query.namespace, recurrent)
            slot.why = explain(query.length, source.reuse, match.neighbours, lost, recurrent)
        self.slots.assign(slot, conversation)
        self.slots.pages.trim(slot.memory, query.length)
        self.checkpointer.plan(slot, query, source.snapshot.checkpoints, match.shared)
        slot.latest = conversation
        slot.scope = query.namespace.scope
        slot.prompt_length = query.prompt_length
        slot.used = next(self.ram.clock)
        slot.minor = len(query.turns) < 2 and not source.continued
        entry = self.ram.find(source.snapshot) if source.continued else None
        if entry:
            entry.used = slot.used
            entry.minor = False


def _retired_from(slots: list[Slot], query: Query, reuse: int) -> Slot | None:
    """The slot whose retired conversation the query continues. Its client may still save or erase it by that slot."""
    shared: dict[Slot, int] = {}
    for slot in slots:
        if not slot.retired or query.namespace not in slot.latest.namespace.users:
            continue
        own_reuse = min(reuse, common(query.ids, slot.latest.tokens))
        if Source(Tier.RAM, slot.latest, own_reuse).continued:
            shared[slot] = own_reuse
    return max(shared, key=shared.__getitem__, default=None)
