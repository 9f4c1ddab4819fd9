"""Takes a slot's state to the prompt cache and back: its checkpoints, its snapshot, and slot files."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.cache.arena import Arena
from outcrop.cache.disk import Store, location, open_file, write_file
from outcrop.cache.keys import page_keys, shape_of, state_key
from outcrop.cache.misses import Why
from outcrop.cache.policy import Entry, Tokens, common
from outcrop.cache.ram import RamStore
from outcrop.cache.snapshot import Blobs, CacheError, Key, Snapshot
from outcrop.config import Config
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.copier import StateCopier

NOTHING = np.zeros(0, np.int32)


@dataclass(eq=False)
class Slot:
    """A place for one running sequence, whose state stays there afterwards."""

    id: int
    memory: SequenceMemory
    busy: bool = False
    used: int = 0
    tokens: Tokens = field(default_factory=lambda: NOTHING)  # while busy, the prompt; none if they are not to be kept
    root: int = 0
    minor: bool = False
    checkpoints: dict[int, Key] = field(default_factory=dict)  # RAM may have lost those that are not held
    held: list[Key] = field(default_factory=list)
    due: list[int] = field(default_factory=list)  # checkpoints still to be taken
    marks: dict[int, int] = field(default_factory=dict)  # those under way, and the address of each
    bare: Entry | None = None  # keeps its checkpoints if RAM had no room for its pages
    why: Why | None = None  # its latest prompt reused what it did
    scope: str = ""

    @property
    def keeps(self) -> bool:
        return bool(len(self.tokens))

    @property
    def checkpoint_pending(self) -> bool:
        return bool(self.due)


class StatePool:
    def __init__(self, spares: range, slots: list[Slot]) -> None:
        self.spares = list(spares)
        self._slots = slots

    def borrow(self) -> list[int]:
        """The state buffers that the next step may overwrite."""
        return self.spares + [slot.memory.slots[1] for slot in self._slots if not slot.busy]

    def exchange(self, borrowed: int, own: int) -> None:
        for buffers in (self.spares, *(slot.memory.slots for slot in self._slots)):
            if borrowed in buffers:
                buffers[buffers.index(borrowed)] = own
                return


class Keeper:
    def __init__(self, copier: StateCopier, config: Config) -> None:
        self._layout = copier.layout
        self.shape = shape = shape_of(copier.layout, copier.device_name if config.deterministic else "")
        self._mover, self._limit, store = copier, config.prompt_cache, None
        self._arena = Arena(self._mover.ram, shape)
        if config.cache_spill_mib and self._arena.blocks:
            store = Store(location(config.cache_dir), shape, config.cache_spill_mib << 20)
        self.archive = RamStore(self._arena, store, self._wait_for_copies)
        # A step that wrote a checkpoint over PCIe would wait for it, so the last ones stop over in VRAM.
        self._spares = [self._layout.state_address(slot) for slot in copier.layout.mark_slots if copier.on_gpu]
        self._leaving: list[int] = []

    def _wait_for_copies(self) -> None:
        self._mover.wait()
        self._spares += self._leaving
        self._leaving = []

    def free(self) -> None:
        """Gives the RAM back now, not on collection. The device, which may have pinned it, must be closed."""
        self._arena.ram = self._mover.ram = np.zeros(0, np.uint8)

    def limit(self, length: int) -> int:
        """Checkpoints for a prompt, so that they fit in RAM with its pages and its end, or else without them."""
        room = self._arena.states_beside(ceil_div(length, PAGE) + 1) - 1
        return min(self._limit, room if room > 0 else self._arena.states_beside(0)) * bool(self.shape.state_bytes)

    def snapshot(self, slot: Slot) -> Snapshot:
        """Of what a slot holds now, without the keys of its pages. Its live state has the empty key."""
        tokens = slot.tokens[: slot.memory.length]
        found = {at: key for at, key in slot.checkpoints.items() if key in self._arena.whole and at <= len(tokens)}
        live = {len(tokens): b""} if self.shape.state_bytes and len(tokens) == slot.memory.length > 0 else {}
        return Snapshot(tokens, (), live | found, slot.root if slot.root <= len(tokens) else 0)

    def mark(self, slot: Slot, count: int) -> dict[int, int]:
        """Finds room for the checkpoints among the next `count` tokens. Any that finds none is left out."""
        while slot.due and slot.due[0] <= slot.memory.length + count:
            key = state_key(self.shape, slot.tokens[: (at := slot.due.pop(0))])
            new = key not in self._arena
            if not self.archive.take(key, self.shape.state_bytes, len(slot.tokens)):
                continue
            slot.checkpoints[at] = key
            slot.held.append(key)
            stops_over = new and sum(later <= slot.memory.length + count for later in slot.due) < 2  # the last two
            if stops_over and not self._spares:
                self.archive.settle()
            if stops_over and self._spares:
                slot.marks[at] = self._spares.pop()
            elif new and self._mover.direct:
                slot.marks[at] = self._arena.address(key)
        return dict(slot.marks)

    def unmark(self, slot: Slot) -> None:
        """Publishes the checkpoints that the slot has passed, and gives up the others."""
        for at, address in slot.marks.items():
            passed = at <= slot.memory.length and slot.checkpoints[at] not in self._arena.whole
            key = slot.checkpoints[at]
            if address != self._arena.address(key):
                (self._leaving if passed else self._spares).append(address)
                if passed:
                    self._fetch(address, key)
            if passed:
                self._arena.whole.add(key)
        slot.marks = {}

    def _fetch(self, source: int, key: Key) -> None:
        self._mover.fetch_state(source, self._arena.address(key))
        self._arena.hold([key])
        self.archive.arriving.append(key)

    def hold(self, slot: Slot, checkpoints: dict[int, Key]) -> None:
        """Replaces a slot's checkpoints with these, and keeps them in RAM."""
        slot.checkpoints = {at: key for at, key in checkpoints.items() if key in self._arena.whole}
        self._arena.hold(slot.checkpoints.values())
        self._let_go(slot)
        slot.held = list(slot.checkpoints.values())

    def _let_go(self, slot: Slot) -> None:
        self.archive.drop(slot.bare)
        self._arena.release(slot.held)
        slot.bare, slot.held = None, []

    def keep(self, slot: Slot) -> Entry | None:
        """Copies an idle slot to RAM, and from there to the disk. The slot's own state is untouched."""
        archive, now, length = self.archive, self.snapshot(slot), len(slot.tokens)
        checkpoints = {at: key for at, key in now.checkpoints.items() if key}
        end = {length: state_key(self.shape, now.tokens)} if self.shape.state_bytes else {}
        pages, own, entry = page_keys(self.shape, now.tokens), slot.memory.pages[: ceil_div(length, PAGE)], None
        room = self._arena.states_beside(len(pages)) - len(end)

        def fill(blobs: Blobs) -> None:
            new = {page: blobs[key].ctypes.data for page, key in zip(own, pages, strict=True) if key in blobs}
            self._mover.copy_pages(self._mover.pages([*new]), self._mover.blobs([*new.values()]))
            if end.get(length) in blobs:
                self._fetch(self._layout.state_address(slot.memory.slots[0]), end[length])

        if length and room >= 0:
            fitting = sorted(checkpoints.keys() - {length}, key=lambda at: (at != now.root, -at))[:room]
            whole = replace(now, pages=pages, checkpoints={at: checkpoints[at] for at in fitting} | end)
            self.hold(slot, {at: checkpoints[at] for at in fitting})
            entry = archive.add(whole, fill, slot.used, slot.minor)
        bare, slot.checkpoints = None, {at: key for at, key in checkpoints.items() if key in self._arena.whole}
        if entry:
            slot.checkpoints |= end
            archive.keep_root(entry.snapshot)
            archive.save(entry.snapshot)
        elif slot.checkpoints:
            bare = archive.add(replace(now, checkpoints=slot.checkpoints), lambda _: None, slot.used, slot.minor)
        self._let_go(slot)
        slot.bare = bare
        return entry

    def restore(self, slot: Slot, source: Snapshot, length: int, live: Slot | None = None, shared: int = 0) -> None:
        """Puts the first `length` tokens of a source into a slot that has the pages, and `shared` of them filled.

        `live` is where the source is.
        """
        mover, memory = self._mover, slot.memory
        same = common(slot.tokens[: memory.length], source.tokens)
        # The pages to copy, without those that it has already.
        first, end = max(same // PAGE, shared), ceil_div(length, PAGE) if same < length else 0
        state, state_at = source.checkpoints.get(length), 0
        if live and length == live.memory.length:
            if state is not None and live is not slot:
                state_at = self._layout.state_address(live.memory.slots[0])
        elif state:
            state_at = self._arena.address(state)
        if state_at:
            self.archive.settle()
        slot.tokens, memory.length = NOTHING, 0  # until it is whole
        if live:
            origin = mover.pages(live.memory.pages[first:end])
        else:
            origin = mover.blobs([self._arena.address(key) for key in source.pages[first:end]])
        mover.copy_pages(origin, mover.pages(memory.pages[first:end]))
        if first < end:
            mover.forget_hot()
        if state_at:
            mover.copy_state(state_at, self._layout.state_address(memory.slots[0]))
        slot.tokens, memory.length = source.tokens[:length], length

    def read_stored(self, stored: Snapshot, length: int) -> None:
        """Brings the first `length` tokens of a conversation on the disk to RAM."""
        store = self.archive.store
        assert store
        checkpoints = {at: key for at, key in stored.checkpoints.items() if at <= length}
        root = stored.root if stored.root <= length else 0
        part = Snapshot(stored.tokens[:length], stored.pages[: ceil_div(length, PAGE)], checkpoints, root)
        self.archive.load(part, partial(store.read, stored), length)
        store.touch(stored)

    def write_file(self, slot: Slot, path: Path) -> int:
        if not (entry := self.keep(slot)):
            raise CacheError(f"Slot {slot.id} passes through RAM to be saved, and does not fit. Raise --cache-ram.")
        self.archive.settle()
        return write_file(path, self.shape, entry.snapshot, self.archive.blobs(entry.snapshot))

    def read_file(self, path: Path) -> tuple[Snapshot, int]:
        """Brings a slot file to RAM. Its keys are checked, since other conversations will find its blobs by them."""
        with open_file(path, self.shape) as file:
            found, shape = file.snapshot, self.shape
            tokens, length = found.tokens, len(found.tokens)
            if length >= self._layout.context:
                raise CacheError(f"{path.name} holds {length:,} tokens, too many for the context. Raise --max-context.")
            ends = {*found.checkpoints, length} if shape.state_bytes else set()
            expected = page_keys(shape, tokens), {at: state_key(shape, tokens[:at]) for at in ends}
            if not length or (found.pages, dict(found.checkpoints)) != expected:
                raise CacheError(f"{path.name} does not hold a whole conversation of this model. Save it again.")
            return self.archive.load(found, file.read, length).snapshot, file.nbytes
