"""Moves a conversation's state between a slot and RAM, and from the disk to either."""

from collections.abc import Mapping
from dataclasses import replace

from outcrop.cache.checkpoints import LIVE, Checkpointer
from outcrop.cache.identity import common
from outcrop.cache.keys import page_keys, state_key
from outcrop.cache.policy import Entry, fitting
from outcrop.cache.ram import RamStore
from outcrop.cache.slots import Slot
from outcrop.cache.snapshot import Blobs, CacheError, Key, Snapshot
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.runner.copier import StateCopier
from outcrop.runner.work import StatePlace

# A conversation that RAM cannot hold passes through it in batches. They are small, so that few others are evicted.
MAX_BATCH_BYTES = 256 << 20
MAX_BATCH_SHARE = 1 / 4


class Transfer:
    """Has no state of its own, and leaves a slot's `conversation` to its caller. It is for the engine's thread."""

    def __init__(self, copier: StateCopier, ram: RamStore, checkpointer: Checkpointer) -> None:
        self._copier = copier
        self._ram = ram
        self._arena = ram.arena
        self._shape = ram.shape
        self._checkpointer = checkpointer
        batch_bytes = min(MAX_BATCH_BYTES, int(MAX_BATCH_SHARE * len(ram.arena.ram)))
        self.batch_pages = max(batch_bytes // max(self._shape.page_bytes, 1), 1)

    # From a slot

    def describe(self, slot: Slot) -> Snapshot:
        """An idle slot's conversation with the keys of all its blobs, though RAM may lack its pages and its end."""
        conversation = slot.conversation
        tokens = conversation.tokens
        checkpoints = self._checkpointer.usable(slot)
        if self._shape.state_bytes:
            checkpoints[len(tokens)] = state_key(self._shape, conversation.namespace, tokens)
        pages = page_keys(self._shape, conversation.namespace, tokens)
        return replace(conversation, pages=pages, checkpoints=checkpoints)

    def to_ram(self, slot: Slot, described: Snapshot) -> Entry | None:
        """Copies an idle slot to RAM, and from there to the disk. Returns None if there is no room."""
        end = len(described.tokens)
        room = self._arena.states_beside(len(described.pages))
        if room < min(len(described.checkpoints), 1):
            return None
        positions = fitting(described, described.checkpoints, room, first=end)
        checkpoints = {position: described.checkpoints[position] for position in positions}
        self._checkpointer.hold(slot, checkpoints)

        def fill(blobs: Blobs) -> None:
            pages = zip(described.pages, slot.memory.pages, strict=False)
            self.copy_pages_out({key: page for key, page in pages if key in blobs})
            if checkpoints.get(end) in blobs:
                self.fetch_live_state(slot, checkpoints[end])

        entry = self._ram.add(replace(described, checkpoints=checkpoints), fill, slot.used, slot.minor)
        if entry:
            self._checkpointer.let_go(slot)
            slot.checkpoints.keys = dict(checkpoints)
            self._ram.keep_root(entry.snapshot)
            self._ram.save(entry.snapshot)
        return entry

    def copy_pages_out(self, pages: Mapping[Key, int]) -> None:
        """Fills each of these blobs from a page on the device."""
        targets = self._copier.in_ram([self._arena.address(key) for key in pages])
        self._copier.copy_pages(self._copier.on_device(list(pages.values())), targets)

    def fetch_live_state(self, slot: Slot, key: Key) -> None:
        self._checkpointer.fetch(self._live_state(slot), key)

    def _live_state(self, slot: Slot) -> StatePlace:
        return self._copier.state_buffers[slot.memory.slots[0]]

    # To a slot

    def _lacking_pages(self, slot: Slot, source: Snapshot, length: int, shared_pages: int) -> slice:
        """The pages that a slot must be given for the first `length` tokens of a source."""
        same = common(slot.conversation.tokens[: slot.memory.length], source.tokens)
        if same >= length:
            return slice(0, 0)
        return slice(max(same // PAGE, shared_pages), ceil_div(length, PAGE))

    def to_slot(self, slot: Slot, source: Snapshot, length: int, origin: Slot | None, shared_pages: int) -> None:
        """Gives a slot the first `length` tokens of a source, which is in the slot `origin` or else in RAM.

        The slot has enough pages already, and the first `shared_pages` of them are filled.
        """
        lacking = self._lacking_pages(slot, source, length, shared_pages)
        state = self._source_state(source, length, origin)
        if state == self._live_state(slot):
            state = None
        if state:
            self._ram.settle()  # The checkpoint may still be arriving, or the slot's own state leaving.
        slot.memory.length = 0
        if origin:
            pages = self._copier.on_device(origin.memory.pages[lacking])
        else:
            pages = self._copier.in_ram([self._arena.address(key) for key in source.pages[lacking]])
        self._copier.load_pages(pages, slot.memory.pages[lacking])
        if state:
            self._copier.copy_state(state, self._live_state(slot))
        slot.memory.length = length

    def _source_state(self, source: Snapshot, length: int, origin: Slot | None) -> StatePlace | None:
        key = source.checkpoints.get(length)
        if key is None:
            return None
        if origin and length == origin.memory.length:
            return self._live_state(origin)
        assert key != LIVE
        return self._copier.state_in_ram(self._arena.address(key))

    # From the disk

    def disk_to_ram(self, stored: Snapshot, length: int) -> Entry | None:
        """Loads the first `length` tokens of a stored conversation. Returns None if RAM has no room for them."""
        store = self._ram.store
        assert store
        entry = self._ram.load(stored.up_to(length), store.read)
        store.touch(stored)
        return entry

    def disk_to_slot(self, slot: Slot, stored: Snapshot, length: int, shared_pages: int) -> None:
        """Like `to_slot`, in batches. If it raises `CacheError`, the slot is left without tokens."""
        lacking = self._lacking_pages(slot, stored, length, shared_pages)
        same = min(common(slot.conversation.tokens, stored.tokens), length)
        own = self._checkpointer.usable(slot)
        self._checkpointer.hold(slot, {position: key for position, key in own.items() if position <= same})
        self._ram.settle()
        slot.memory.length = 0
        keys = stored.pages[lacking]
        pages = slot.memory.pages[lacking]
        done = 0
        while done < len(keys):
            batch = self._read(keys[done : done + self.batch_pages], self._shape.page_bytes, stored)
            addresses = self._copier.in_ram([self._arena.address(key) for key in batch])
            self._copier.load_pages(addresses, pages[done : done + len(batch)])
            self._arena.release(batch)
            done += len(batch)
        if self._shape.state_bytes:
            (key,) = self._read((stored.checkpoints[length],), self._shape.state_bytes, stored)
            self._copier.copy_state(self._copier.state_in_ram(self._arena.address(key)), self._live_state(slot))
            self._checkpointer.hold(slot, slot.checkpoints.keys | {length: key})
            self._arena.release([key])
        slot.memory.length = length

    def _read(self, keys: tuple[Key, ...], size: int, stored: Snapshot) -> list[Key]:
        """Brings the first of these blobs to RAM, and as many more as fit. The caller must release them."""
        store = self._ram.store
        assert store
        taken = []
        for key in keys:
            if self._arena.is_being_written(key) or not self._ram.take(key, size, stored):
                break
            taken.append(key)
        if not taken:
            raise CacheError("Running requests leave no room for it in --cache-ram.")
        try:
            store.read({key: self._arena[key] for key in taken if key not in self._arena.whole})
        except CacheError:
            self._arena.release(taken)
            raise
        self._arena.whole.update(taken)
        return taken
