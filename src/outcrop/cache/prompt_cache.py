"""Gives each sequence a slot, with as much of its prompt already there as live state, RAM or the disk can supply."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from outcrop.cache.misses import OFF, OPTED_OUT, explain
from outcrop.cache.policy import Tokens, common, place, reusable, starts_with
from outcrop.cache.query import Query
from outcrop.cache.slots import NOTHING, Keeper, Slot, StatePool
from outcrop.cache.snapshot import CacheError, Snapshot
from outcrop.config import Config
from outcrop.errors import RequestError
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.pools import Pools, SequenceMemory
from outcrop.runner.copier import StateCopier

log = logging.getLogger("outcrop")


@dataclass(frozen=True)
class Source:
    snapshot: Snapshot
    reuse: int = 0
    live: Slot | None = None
    on_disk: bool = False

    @property
    def continued(self) -> bool:
        """The prompt carries this conversation on, and does not just start like it."""
        return self.reuse > self.snapshot.root and 2 * self.reuse >= len(self.snapshot.tokens)


AFRESH = Source(Snapshot(NOTHING, (), {}))


class PromptCache:
    def __init__(self, copier: StateCopier, config: Config) -> None:
        layout, self._config, self.keeper = copier.layout, config, Keeper(copier, config)
        self.archive, self.pools = self.keeper.archive, Pools(layout.page_count, layout.state_slots)
        self.slots = [Slot(i, self.pools.open(0) or SequenceMemory([])) for i in range(layout.sequences)]
        self.states = StatePool(layout.draft_slots, self.slots)
        self._page_count, self._warned = layout.page_count, False
        self.unkept: list[Slot] = []  # their requests have ended, and `tidy` is due

    def _known(self) -> list[Source]:
        """Live state, then RAM, then the disk."""
        stored = self.archive.store.snapshots() if self.archive.store else []
        return [
            *(Source(self.keeper.snapshot(slot), live=slot) for slot in self.slots if len(slot.tokens)),
            *(Source(entry.snapshot) for entry in self.archive.entries if entry.snapshot.pages),
            *(Source(snapshot, on_disk=True) for snapshot in stored),
        ]

    def conversations(self) -> list[Tokens]:
        """Any thread may ask."""
        stored = self.archive.store.snapshots() if self.archive.store else []
        kept = [*(entry.snapshot for entry in self.archive.entries), *stored]
        return [tokens for tokens in (*(s.tokens for s in self.slots), *(each.tokens for each in kept)) if len(tokens)]

    def _rank(self, prompt: Tokens, slot: Slot | None) -> list[Source]:
        """The best first. Ties go to live state, to this slot, and to the source with the least left over."""
        recurrent, ranked = self.keeper.shape.state_bytes, []
        for each in self._known() if len(prompt) else ():
            if reuse := reusable(prompt, each.snapshot.tokens, each.snapshot.checkpoints if recurrent else None):
                ranked.append(replace(each, reuse=reuse))
        ranked.sort(key=lambda s: (-s.reuse, s.on_disk, not s.live, s.live is not slot, len(s.snapshot.tokens)))
        return [*ranked, AFRESH]

    def _pages_left(self, length: int, shared: Sequence[int] = ()) -> int:
        """Of those that no running sequence holds, after `length` tokens that start with these pages."""
        held = {page for slot in self.slots if slot.busy for page in slot.memory.pages}.union(shared)
        return self._page_count - len(held) - ceil_div(length, PAGE) + len(shared)

    def _live_pages(self, reused: Tokens) -> list[int]:
        """The longest run of full pages that some slot has for these tokens."""
        found = [s.memory.pages[: common(reused, s.tokens[: s.memory.length]) // PAGE] for s in self.slots]
        return max(zip(found, self.slots, strict=True), key=lambda each: (len(each[0]), each[1].busy))[0]

    def acquire(self, query: Query) -> Slot | None:
        """Changes nothing unless a slot and enough KV pages can be had."""
        tokens = query.tokens
        allowed = [slot for slot in self.slots if not slot.busy and query.slot in (None, slot.id)]
        if not allowed:
            return None
        self.tidy()
        prompt = query.tokens if query.use_cache and self._config.prompt_cache else NOTHING
        slot, best = min(allowed, key=self._worth), self._rank(prompt, None)[0]
        if (spare := self._pages_left(len(tokens), pages := self._live_pages(prompt[: best.reuse]))) < 0:
            return None
        known = [each.snapshot for each in self._known()]
        shared = max((common(prompt, each.tokens) for each in known), default=0)
        if (live := best.live) and live in allowed:
            crowded, cheap = spare < len(live.memory.pages) - len(pages), self._in_ram(live) or len(slot.tokens)
            slot = live if crowded or best.reuse == len(live.tokens) or (best.continued and cheap) else slot
        with self.archive.protecting(best.snapshot):
            if slot is not live or best.reuse < len(slot.tokens):
                self._save(slot, quiet=slot is live and best.continued)
            self.pools.share(slot.memory, pages)
            if any(self.pools.holders[page] > 1 for page in slot.memory.pages[len(pages) :]):
                self._clear(slot, len(pages))  # it is about to write there
            slot.busy = True
            slot.scope = query.scope
            self.grow(slot, len(tokens), live)
            source = self._restore(slot, prompt, len(pages))
            self._begin(slot, query, prompt, source, shared)
        slot.why = OPTED_OUT if self._config.prompt_cache else OFF
        if len(prompt):
            recurrent = bool(self.keeper.shape.state_bytes)
            slot.why = explain(prompt, source.reuse, known, self.archive.losses.latest, recurrent)
        self.pools.trim(slot.memory, len(tokens))
        return slot

    def _restore(self, slot: Slot, prompt: Tokens, shared_pages: int) -> Source:
        """What is on the disk comes through RAM. Whether that works or not, what memory has then is ranked again."""
        if (best := self._rank(prompt, slot)[0]).on_disk:
            try:
                self.keeper.read_stored(best.snapshot, best.reuse)
            except CacheError as error:
                self.archive.losses.add(best.snapshot, "unreadable")
                log.warning("A stored conversation cannot be used, so its tokens are read afresh. %s", error)
        source = next(each for each in self._rank(prompt, slot) if not each.on_disk)
        self.keeper.restore(slot, source.snapshot, source.reuse, source.live, shared_pages)
        return source

    def _begin(self, slot: Slot, query: Query, prompt: Tokens, source: Source, shared: int) -> None:
        root = query.root if self._config.prompt_cache_root <= query.root < len(prompt) else 0
        turns, old = [at for at in query.turns if 0 < at < len(prompt)], source.snapshot.checkpoints
        limit = self.keeper.limit(len(prompt)) if len(prompt) else 0
        chosen = place(len(prompt), source.reuse, old, root, turns, shared, limit) if limit else []
        self.keeper.hold(slot, {at: old[at] for at in chosen if at <= source.reuse})
        slot.due, slot.used = [at for at in chosen if at > source.reuse], next(self.archive.clock)
        slot.tokens, slot.root, slot.minor = prompt, root, len(turns) < 2 and not source.continued
        if source.continued and (entry := self.archive.find(source.snapshot.tokens)):
            entry.used, entry.minor = slot.used, False

    def add_checkpoint(self, slot: Slot, at: int) -> None:
        """Asks for a checkpoint further on in a running prompt, if it may have another."""
        if len(slot.due) + len(slot.checkpoints) < self.keeper.limit(len(slot.tokens)):
            slot.due = sorted({*slot.due, at})

    def _in_ram(self, slot: Slot) -> bool:
        return bool(self.archive.find(slot.tokens))

    def _worth(self, slot: Slot) -> tuple[bool, bool, bool, int]:
        """What would be lost with it."""
        return bool(len(slot.tokens)), not self._in_ram(slot), not slot.minor, slot.used

    def _save(self, slot: Slot, quiet: bool = False) -> None:
        """Before a slot's state is overwritten. RAM may have evicted its copy since its request ended."""
        if len(slot.tokens) and not self._in_ram(slot) and not self.keeper.keep(slot):
            self.archive.losses.add(self.keeper.snapshot(slot), "slot")
            if not quiet and not self._warned:
                length, self._warned = len(slot.tokens), self._config.cache_ram == 0  # then it was the user's choice
                log.warning("A conversation of %d tokens loses its slot, and does not fit --cache-ram.", length)

    def _clear(self, slot: Slot, kept_pages: int = 0) -> None:
        self.keeper.hold(slot, {})
        slot.tokens, slot.memory.length = NOTHING, 0
        self.pools.trim(slot.memory, kept_pages * PAGE)

    def grow(self, slot: Slot, length: int, last: Slot | None = None) -> bool:
        """Idle slots give up their pages if they must, and `last` only after the others."""
        while not self.pools.grow(slot.memory, length):
            self.tidy()
            if not (idle := [each for each in self.slots if not each.busy and each.memory.pages]):
                return False
            self._save(victim := min(idle, key=lambda each: (each is last, self._worth(each))))
            self._clear(victim)
        return True

    def release(self, slot: Slot, tokens: list[int]) -> None:
        """Its sequence has left, and these were its tokens: none, if its state is not to be trusted."""
        if not tokens:
            slot.memory.length = 0  # No checkpoint counts as passed, so the device is left alone.
        self.keeper.unmark(slot)
        slot.busy, slot.due, slot.used = False, [], next(self.archive.clock)
        if tokens and len(slot.tokens) and slot.memory.length:
            slot.tokens = np.array(tokens[: slot.memory.length], np.int32)
            self.pools.trim(slot.memory, slot.memory.length)
            self.unkept.append(slot)
        else:
            self._clear(slot)

    def shared_prefix(self, query: Query, slot: Slot) -> int:
        return common(query.tokens[:-1], slot.tokens) if query.use_cache else 0

    def checkpoints_due(self, slot: Slot, count: int) -> dict[int, int]:
        return self.keeper.mark(slot, count)

    def commit(self, slot: Slot, count: int, state: int | None = None) -> None:
        self.archive.settle()  # A state that is being copied out is safe for one step only.
        slot.memory.commit(count)
        if state is not None:
            self.states.exchange(state, slot.memory.slots[0])
            slot.memory.slots[0] = state
        self.keeper.unmark(slot)

    def work_while_idle(self) -> bool:
        self.archive.settle()
        return False

    def flush(self) -> None:
        self.tidy()
        self.archive.settle()

    def inherit(self, earlier: "PromptCache") -> None:
        self.archive.losses.latest = earlier.archive.losses.latest

    def close(self) -> None:
        self.archive.close()

    def free(self) -> None:
        self.keeper.free()

    @property
    def untidy(self) -> bool:
        return bool(self.unkept)

    def tidy(self) -> None:
        while self.unkept:
            self.keeper.keep(self.unkept.pop(0))

    def _idle(self, number: int) -> Slot:
        if (slot := self.slots[self.check_slot(number)]).busy:
            raise RequestError(f"Slot {number} is busy. Try again when its request has ended.")
        self.tidy()
        return slot

    def check_slot(self, number: int) -> int:
        if not isinstance(number, int) or not 0 <= number < len(self.slots):
            raise RequestError(f"There is no slot {number!r}. Use 0 to {len(self.slots) - 1}, or raise --parallel.")
        return number

    def save(self, number: int, path: Path, scope: str = "") -> tuple[int, int]:
        if not len((slot := self._idle(number)).tokens):
            raise RequestError(f"Slot {number} holds no conversation. Send it a prompt first.")
        return len(slot.tokens), self.keeper.write_file(slot, path)

    def restore(self, number: int, path: Path, scope: str = "") -> tuple[int, int]:
        slot = self._idle(number)
        snapshot, nbytes = self.keeper.read_file(path)
        if self._pages_left(length := len(snapshot.tokens)) < 0:
            raise RequestError(f"Running requests leave no room for {length:,} tokens. Try again when they end.")
        with self.archive.protecting(snapshot):
            self._save(slot)
            self._clear(slot)
            self.grow(slot, length)
            self.keeper.restore(slot, snapshot, length)
        slot.checkpoints, slot.root = dict(snapshot.checkpoints), snapshot.root
        slot.used, slot.minor = next(self.archive.clock), False
        return length, nbytes

    def erase(self, number: int, scope: str = "") -> int:
        """Forgets the conversation and its earlier turns, or the next request would bring them straight back."""
        tokens = (slot := self._idle(number)).tokens
        self.archive.losses.add(self.keeper.snapshot(slot), "erased")
        self._clear(slot)
        self.archive.forget(lambda snapshot: starts_with(tokens, snapshot.tokens))
        return len(tokens)
