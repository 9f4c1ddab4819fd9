"""Takes checkpoints of recurrent state while a prompt is read, and keeps each slot's in RAM."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from outcrop.cache.keys import state_key
from outcrop.cache.policy import place
from outcrop.cache.query import Query
from outcrop.cache.ram import RamStore
from outcrop.cache.slots import Slot
from outcrop.cache.snapshot import Key, Snapshot
from outcrop.kernels.args import PAGE
from outcrop.kernels.device import OutOfMemoryError
from outcrop.kernels.memory import ceil_div
from outcrop.memory.capacity import CHECKPOINTS_IN_FLIGHT
from outcrop.runner.copier import StateCopier
from outcrop.runner.work import StatePlace

LIVE = b""  # This key stands for the state that a slot has on the device.


class Checkpointer:
    """Owns every slot's `checkpoints`, and the state buffers on a GPU in which checkpoints stop over.

    A step that wrote a checkpoint over PCIe would wait for it. So the last ones of a step are written to VRAM, and
    leave beside the next step. If the cache's RAM is not pinned, they all stop over, and pinned RAM is added for those
    that VRAM has no room for. Only the engine's thread may call it.
    """

    def __init__(self, copier: StateCopier, ram: RamStore, max_count: int) -> None:
        self._copier = copier
        self._ram = ram
        self._arena = ram.arena
        self._max_count = max_count
        buffers = copier.layout.capacity.checkpoint_states if copier.on_gpu else range(0)
        self._free_stopovers = [copier.state_buffers[buffer] for buffer in buffers]
        self._leaving_stopovers: list[StatePlace] = []

    def limit(self, length: int) -> int:
        """How many a prompt may have, so that they fit in RAM with its pages and its end, or else without them."""
        if not length or not self._ram.shape.state_bytes:
            return 0
        room = self._arena.states_beside(ceil_div(length, PAGE) + 1) - 1
        if room <= 0:
            # Its pages will need a little room on their way to the disk.
            room = self._arena.states_beside(1 if self._ram.store else 0)
        return min(self._max_count, room)

    def plan(self, slot: Slot, query: Query, inherited: Mapping[int, Key], shared: int) -> None:
        """Chooses the checkpoints of a prompt that a slot is about to read, among those of its source and new ones."""
        length = len(slot.conversation.tokens)
        reused = slot.memory.length
        limit = self.limit(length)
        chosen = place(length, reused, inherited, slot.conversation.root, query.turns, shared, limit) if limit else []
        self.hold(slot, {position: inherited[position] for position in chosen if position <= reused})
        slot.checkpoints.due = [position for position in chosen if position > reused]

    def add(self, slot: Slot, position: int) -> None:
        own = slot.checkpoints
        if len(own.due) + len(own.keys) < self.limit(len(slot.conversation.tokens)):
            own.due = sorted({*own.due, position})

    def begin(self, slot: Slot, count: int) -> dict[int, StatePlace]:
        """Finds room for the checkpoints among a slot's next `count` tokens. Any that finds none is left out."""
        own = slot.checkpoints
        conversation = slot.conversation
        end = slot.memory.length + count
        while own.due and own.due[0] <= end:
            position = own.due.pop(0)
            key = state_key(self._ram.shape, conversation.namespace, conversation.tokens[:position])
            is_new = key not in self._arena
            if not self._ram.take(key, self._ram.shape.state_bytes, conversation):
                continue
            own.keys[position] = key
            own.held.append(key)
            if not is_new:
                continue
            later = [each for each in own.due if each <= end]
            stops_over = len(later) < CHECKPOINTS_IN_FLIGHT or not self._copier.reaches_ram
            stopover = self._take_stopover() if stops_over else None
            if stopover:
                own.under_way[position] = stopover
            elif self._copier.reaches_ram:
                own.under_way[position] = self._copier.state_for_kernels(self._arena.address(key))
        return dict(own.under_way)

    def _take_stopover(self) -> StatePlace | None:
        if not self._free_stopovers:
            self._ram.settle()
        self._reclaim_stopovers()
        if not self._free_stopovers and not self._copier.reaches_ram:
            with suppress(OutOfMemoryError):
                return self._copier.allocate_pinned_state()
        return self._free_stopovers.pop() if self._free_stopovers else None

    def _reclaim_stopovers(self) -> None:
        if not self._ram.arriving:
            self._free_stopovers += self._leaving_stopovers
            self._leaving_stopovers = []

    def publish(self, slot: Slot) -> None:
        """Publishes the checkpoints under way that the slot has passed, and gives up the others."""
        own = slot.checkpoints
        if not own.under_way:
            return
        self._reclaim_stopovers()
        under_way = own.under_way
        own.under_way = {}
        for position, written in under_way.items():
            key = own.keys[position]
            passed = position <= slot.memory.length and key not in self._arena.whole
            if written != self._copier.state_for_kernels(self._arena.address(key)):
                if passed:
                    self.fetch(written, key)
                    self._leaving_stopovers.append(written)
                else:
                    self._free_stopovers.append(written)
            if passed:
                self._arena.whole.add(key)

    def fetch(self, state: StatePlace, key: Key) -> None:
        """Starts to copy a state from the devices to a blob."""
        self._copier.fetch_state(state, self._arena.address(key))
        self._ram.expect(key)

    def live(self, slot: Slot) -> Snapshot:
        """What a slot could give now: the tokens that it has read, their checkpoints, and its own state as `LIVE`."""
        read = slot.conversation.up_to(slot.memory.length)
        checkpoints = self.usable(slot)
        if self._ram.shape.state_bytes and len(read.tokens) == slot.memory.length > 0:
            checkpoints.setdefault(slot.memory.length, LIVE)
        return replace(read, checkpoints=checkpoints)

    def usable(self, slot: Slot) -> dict[int, Key]:
        """The checkpoints that a slot has passed, and that RAM still has."""
        keys = slot.checkpoints.keys.items()
        return {position: key for position, key in keys if position <= slot.memory.length and key in self._arena.whole}

    def hold(self, slot: Slot, checkpoints: Mapping[int, Key]) -> None:
        """Replaces a slot's checkpoints with those of these that RAM has, and keeps them there."""
        keys = {position: key for position, key in checkpoints.items() if key in self._arena.whole}
        self._arena.hold(keys.values())
        self.let_go(slot)
        slot.checkpoints.keys = keys
        slot.checkpoints.held = list(keys.values())

    def let_go(self, slot: Slot) -> None:
        """From now on, the slot's checkpoints last only as long as an entry in RAM has them."""
        own = slot.checkpoints
        if own.parked:
            self._ram.drop(own.parked)
        self._arena.release(own.held)
        own.parked = None
        own.held = []

    def park(self, slot: Slot) -> None:
        """Like `let_go`, for a slot whose pages are not in RAM. Its checkpoints get an entry that can be evicted."""
        checkpoints = self.usable(slot)
        entry = None
        if checkpoints:
            snapshot = replace(slot.conversation, checkpoints=checkpoints)
            entry = self._ram.add(snapshot, lambda _: None, slot.used, slot.minor)
        self.let_go(slot)
        slot.checkpoints.parked = entry.snapshot if entry else None
