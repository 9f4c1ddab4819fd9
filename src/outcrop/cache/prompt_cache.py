"""The prompt cache's door."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from outcrop.cache.actions import SlotActions
from outcrop.cache.admission import Admission
from outcrop.cache.arena import Arena
from outcrop.cache.checkpoints import Checkpointer
from outcrop.cache.disk import EmbeddingStore, Store, location
from outcrop.cache.eviction import SlotEvictor
from outcrop.cache.fingerprint import settings_of, shape_of
from outcrop.cache.handle import Handle
from outcrop.cache.identity import NO_TOKENS, Namespace, Tokens, common
from outcrop.cache.index import PrefixIndex, Tier
from outcrop.cache.matching import EVERYWHERE, Match, Matcher
from outcrop.cache.misses import OFF, Losses
from outcrop.cache.query import Query
from outcrop.cache.ram import RamStore
from outcrop.cache.retirement import Retirement
from outcrop.cache.slots import Slot, Slots
from outcrop.cache.snapshot import Snapshot
from outcrop.cache.transfer import Transfer
from outcrop.config import Config
from outcrop.kernels.device import Bytes
from outcrop.memory.vacancies import Tenant
from outcrop.runner.copier import StateCopier
from outcrop.runner.work import StatePlace

IDLE_WAIT_SECONDS = 0.01  # The longest that `work_while_idle` waits for the disk.


class PromptCache:
    """Owns the slots, their KV pages and state buffers, and the conversations in RAM and on the disk.

    A sequence goes through `acquire`, then `grow`, `checkpoints_due` and `commit` for each step, and `release`. What
    it reuses is never consumed, and never comes from a namespace that it may not use.

    Only the engine's thread may call it, between steps, unless a method says otherwise.
    """

    def __init__(self, copier: StateCopier, config: Config, tenant: Tenant) -> None:
        """The `tenant` is left the KV pages and state buffers that nobody needs."""
        layout = copier.layout
        exact_on = copier.device_name if config.deterministic else ""
        self.shape = shape_of(layout, exact_on)
        self._copier = copier
        self._enabled = bool(config.prompt_cache)
        self._index = index = PrefixIndex()
        self._slots = slots = Slots(layout.capacity, index, tenant)
        self.slots = slots.all
        self.states = slots.states
        losses = Losses(index)
        arena = Arena(copier.ram, self.shape)
        self._store = None
        self.embeddings = None  # Any thread may use it.
        if config.cache_spill_mib and arena.blocks:
            folder = location(config.cache_dir)
            self._store = Store(folder, self.shape, config.cache_spill_mib << 20, index, losses)
            self.embeddings = EmbeddingStore(folder, self.shape.fingerprint, config.cache_spill_mib << 20)
        self._ram = ram = RamStore(arena, index, losses, self._store, copier.wait)
        self._checkpointer = checkpointer = Checkpointer(copier, ram, config.prompt_cache)
        transfer = Transfer(copier, ram, checkpointer)
        self._evictor = evictor = SlotEvictor(slots, ram, checkpointer, transfer, losses, quiet=config.cache_ram == 0)
        self._retirement = Retirement(slots.all, ram, evictor, tenant)
        self._matcher = matcher = Matcher(index, slots, checkpointer, recurrent=bool(layout.state_bytes))
        min_root = config.prompt_cache_root
        self._admission = Admission(slots, ram, matcher, checkpointer, transfer, evictor, losses, min_root)
        settings = cache(partial(settings_of, layout, config.kv, exact_on))
        max_tokens = layout.capacity.sequence_tokens
        self._actions = SlotActions(slots, index, ram, transfer, evictor, losses, settings, max_tokens, self.embeddings)
        # This counts the events after which a query that found too few pages may find enough.
        self._page_events = 0

    # A sequence's life

    def match(self, query: Query) -> Match:
        """What the query could reuse now."""
        self._refresh()
        return self._matcher.match(query, EVERYWHERE)

    def acquire(self, query: Query) -> Slot | None:
        """A slot with pages for all the query's tokens, and the state of the first `slot.memory.length` of them.

        Returns None if the query must wait for a slot or for pages.
        """
        allowed = [slot for slot in self.slots if not slot.busy and query.slot in (None, slot.id)]
        if not allowed or query.refused_at == self._page_events:
            return None
        if not self._enabled:
            query.ids = NO_TOKENS
        self._evictor.copy_released()
        self._refresh()
        slot = self._admission.admit(query, allowed)
        if slot is None:
            query.refused_at = self._page_events
            return None
        self.states.begin()
        self._retirement.requests += 1
        if slot.memory.in_place_tokens:
            self._ram.settle()  # The slot's state may still be leaving for RAM, and the next step may write to it.
        if not self._enabled:
            slot.why = OFF
        return slot

    def grow(self, slot: Slot, length: int) -> bool:
        """Gives a running slot the pages for `length` tokens. Returns False if only other running slots have any."""
        return self._evictor.grow(slot, length)

    def shared_prefix(self, query: Query, slot: Slot) -> int:
        """How many tokens of a running slot's prompt the query could reuse once they have been read."""
        if query.namespace not in slot.conversation.namespace.users:
            return 0
        return common(query.ids[:-1], slot.conversation.tokens)

    def add_checkpoint(self, slot: Slot, position: int) -> None:
        """Asks for a checkpoint further on in a running prompt, if it may have another."""
        self._checkpointer.add(slot, position)

    def checkpoints_due(self, slot: Slot, count: int) -> dict[int, StatePlace]:
        """The positions among a slot's next `count` tokens whose state the step must store, and the address of each."""
        if count > 1 or slot.checkpoint_pending:
            self.states.begin_prompt(slot.id)
        return self._checkpointer.begin(slot, count)

    def commit(self, slot: Slot, count: int, state: int | None = None) -> None:
        """A step has succeeded, and `count` more tokens stand.

        If a draft was cut short, `state` is the borrowed buffer that has the state after them.
        """
        self._ram.settle()  # A state that is being copied out is safe for one step at most. See `acquire`.
        if slot.memory.length < slot.prompt_length:
            self._page_events += 1  # More of its pages can be shared now.
        slot.memory.commit(count)
        if state is not None:
            self.states.adopt(slot.memory, state)
        self.states.committed(slot.id, prompt_done=slot.memory.length >= slot.prompt_length)
        self._retirement.steps += 1
        self._checkpointer.publish(slot)

    def release(self, slot: Slot, tokens: Sequence[int]) -> None:
        """The slot's sequence has left, and these were its tokens.

        Give none if its state is not to be trusted. Then the device is not touched.
        """
        if len(tokens) < slot.memory.length:
            slot.memory.length = 0
        if (slot.conversation.tokens[slot.memory.length :] < 0).any():
            self._slots.unfinished.append(slot.conversation)
        self._checkpointer.publish(slot)
        slot.checkpoints.due = []
        slot.busy = False
        self.states.end(slot.id, slot.memory)
        self._retirement.note_use(slot)
        slot.used = next(self._ram.clock)
        self._page_events += 1
        if not slot.keeps or not slot.memory.length:
            self._evictor.clear(slot)
            return
        slot.latest = _with_answer(slot, tokens)
        self._slots.assign(slot, slot.latest)
        self._slots.pages.trim(slot.memory, slot.memory.length)
        self._evictor.uncopied.append(slot)

    # Work between requests

    @property
    def untidy(self) -> bool:
        """Whether `tidy` has anything to do."""
        evictor = self._evictor
        return bool(evictor.uncopied) or evictor.spiller.ready or self._retirement.due or self._can_tidy_states

    @property
    def _can_tidy_states(self) -> bool:
        """A buffer that is being copied to RAM must keep its contents."""
        return self.states.untidy and not self._ram.arriving

    def tidy(self) -> None:
        """Copies the conversations of released slots to RAM, and leaves to the tenant what nobody needs.

        It is apart from `release`, so that replies go first.
        """
        self._evictor.copy_released()
        self._evictor.spiller.advance()
        if self._retirement.due:
            self._retirement.retire()
        self._tidy_states()

    def _tidy_states(self) -> None:
        if self._can_tidy_states:
            self.states.tidy(slot.memory for slot in self.slots if not slot.busy)

    def work_while_idle(self) -> bool:
        """Sends to the disk what waits for it. Returns whether it should be called again."""
        self.tidy()
        self._ram.settle()
        self._tidy_states()
        if self._store and self._evictor.spiller.active:
            self._store.wait_for_a_save(IDLE_WAIT_SECONDS)
        return self._evictor.spiller.active

    def flush(self) -> None:
        """Returns when the disk has every conversation that it can take. Call it before a clean stop."""
        self._evictor.copy_released()
        for slot in self.slots:
            self._evictor.spiller.finish(slot)
        self._ram.settle()
        if self._store:
            self._store.hurry()

    # What users ask of slots

    def save(self, number: int, path: Path, scope: str = "") -> tuple[int, int]:
        """Returns the file's tokens and bytes, as does `restore`."""
        return self._actions.save(number, path, scope)

    def restore(self, number: int, path: Path, scope: str = "") -> tuple[int, int]:
        restored = self._actions.restore(number, path, scope)
        self._retirement.note_use(self.slots[number])
        return restored

    def erase(self, number: int, scope: str = "") -> int:
        """Returns the length of the slot's conversation."""
        return self._actions.erase(number, scope)

    def erase_conversations(self, handles: Sequence[Handle], scope: str = "") -> bool:
        """Returns False if a running request still has one of them."""
        return self._actions.erase_conversations(handles, scope)

    # For any thread, also after `close`

    @property
    def ram(self) -> Bytes:
        """The allocation that holds the conversations, which is empty after `free`."""
        return self._ram.arena.ram

    @property
    def used_ram_bytes(self) -> int:
        return self._ram.arena.used_bytes

    def check_slot(self, number: int) -> int:
        return self._slots.numbered(number).id

    def nearest(self, tokens: Tokens, scope: str = "", adapters: str = "") -> list[Snapshot]:
        """A few of the conversations that share the most with these tokens, and go on in different ways."""
        self._refresh()
        namespace = Namespace(scope, adapters)
        return [each.snapshot for tier in EVERYWHERE for each in self._index.neighbours(tier, tokens, namespace)]

    def _refresh(self) -> None:
        if self._store:
            self._store.refresh()

    # Starting and stopping

    def inherit(self, earlier: "PromptCache") -> None:
        """Learns what the slots of a closed cache held, so that erasing one still erases its conversation."""
        for slot, old in zip(self.slots, earlier.slots, strict=False):
            slot.latest = old.latest
        self._slots.unfinished.extend(earlier._slots.unfinished)

    def close(self) -> None:
        """Any thread may call it once the engine's has ended. It waits for the disk, and never touches the device."""
        self._ram.close()

    def free(self) -> None:
        """Gives the RAM back now, and not on collection. The device, which may have pinned it, must be closed."""
        self._ram.arena.free()
        self._copier.free()

    def check(self) -> None:
        """Raises `AssertionError` if a reference, a page or a state buffer has been lost, or is held twice."""
        ram = self._ram
        stored = [key for snapshot in ram.entries for key in snapshot.keys]
        stored += [key for each in ram.outgoing for key in each.sources.values()]
        held = [key for slot in self.slots for key in slot.checkpoints.held]
        assert Counter(stored + held + ram.arriving) == ram.arena.references, "The references to blobs are wrong."
        assert ram.arena.whole.issuperset(stored), "An entry has a blob that was never written."
        ram.arena.check()
        for snapshot in ram.entries:
            assert not snapshot.pages or snapshot in self._index.prefixes(Tier.RAM, snapshot), "The index lacks one."
        self._slots.check()


def _with_answer(slot: Slot, tokens: Sequence[int]) -> Snapshot:
    """The conversation that a slot has read, given all the tokens of its sequence."""
    prompt = slot.conversation
    length = slot.memory.length
    if length < slot.prompt_length:
        return prompt.up_to(length)
    generated = np.array(tokens[len(prompt.tokens) : length], np.int32)
    end = min(length + 1, len(tokens))
    answer = ((slot.prompt_length, end),) if end > slot.prompt_length else ()
    next_token = tokens[length] if length < end else None
    outline = replace(prompt.outline, answers=prompt.outline.answers + answer, next_token=next_token)
    return replace(prompt, tokens=np.concatenate([prompt.tokens[:length], generated]), outline=outline)
