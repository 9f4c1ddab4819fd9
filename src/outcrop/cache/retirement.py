"""Takes conversations that others have left behind out of their slots, so that experts can use the VRAM."""

from collections.abc import Sequence
from typing import NamedTuple

from outcrop.cache.eviction import SlotEvictor
from outcrop.cache.ram import RamStore
from outcrop.cache.slots import Slot
from outcrop.memory.vacancies import Tenant

MIN_REQUESTS = 2  # One request of another conversation may only mean that the two take turns.
MIN_STEPS = 512  # These take seconds, beside which a restore from RAM is short.
CHECK_STEPS = 128


class Moment(NamedTuple):
    """So many requests had been admitted, and so many steps of sequences committed."""

    requests: int
    steps: int


class Retirement:
    """Knows since when each slot has been idle.

    A conversation leaves only if both RAM and the disk have it. RAM makes its return quick, and the disk keeps it if
    RAM evicts it later, as its slot would have. Only the engine's thread may call it.
    """

    def __init__(self, slots: Sequence[Slot], ram: RamStore, evictor: SlotEvictor, tenant: Tenant) -> None:
        self.requests = 0
        self.steps = 0
        self._slots = slots
        self._ram = ram
        self._evictor = evictor
        self._tenant = tenant
        self._idle_since = [Moment(0, 0)] * len(slots)
        self._next_check = CHECK_STEPS

    def note_use(self, slot: Slot) -> None:
        self._idle_since[slot.id] = Moment(self.requests, self.steps)

    @property
    def due(self) -> bool:
        return self.steps >= self._next_check

    def retire(self) -> None:
        self._next_check = self.steps + CHECK_STEPS
        for slot in self._slots:
            if slot.busy or not slot.keeps or not self._is_stale(slot):
                continue
            if self._tenant.wants_room and self._is_safe(slot):
                self._evictor.clear(slot)
                slot.retired = True

    def _is_stale(self, slot: Slot) -> bool:
        since = self._idle_since[slot.id]
        return self.requests - since.requests >= MIN_REQUESTS and self.steps - since.steps >= MIN_STEPS

    def _is_safe(self, slot: Slot) -> bool:
        store = self._ram.store
        entry = self._ram.find(slot.conversation)
        if not store or not entry:
            return False
        keys = list(entry.snapshot.pages)
        if self._ram.shape.state_bytes:
            end = entry.snapshot.checkpoints.get(len(entry.snapshot.tokens))
            if end is None:
                return False
            keys.append(end)
        return all(map(store.has, reversed(keys)))
