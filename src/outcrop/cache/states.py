"""Who has which buffer of recurrent state, and which buffers nobody needs."""

from collections.abc import Iterable, Sequence

from outcrop.memory.capacity import Capacity
from outcrop.memory.pools import SequenceMemory
from outcrop.memory.vacancies import Tenant, Unit


class StatePool:
    """Gives a running sequence two buffers, leaves an idle conversation one, and lends the others to drafts.

    Each of those buffers is in exactly one place: in a slot's memory, among the spares, or with the tenant. The
    buffers that only prompts write, for their pieces and checkpoints, go to the tenant and come back together. A
    buffer leaves the tenant before it is written, and goes there only in `tidy`.

    Only the engine's thread may call it.
    """

    def __init__(self, capacity: Capacity, tenant: Tenant) -> None:
        self._tenant = tenant
        self._draft_count = len(capacity.draft_states)
        self._all = [*range(2 * capacity.sequences), *capacity.draft_states]
        self._for_prompts = range(2 * capacity.sequences, capacity.draft_states.start)
        self._idle_slots = capacity.sequences
        self._spares: list[int] = []
        self._unused = self._all.copy()  # The tenant has these. They are in order.
        self._has_prompt_buffers = False
        self._readers: set[int] = set()  # These are the slots whose steps may write the prompts' buffers.
        self._changed = False
        self._lent = False  # A draft has written to a spare, and has not been settled.
        tenant.mark_unused(Unit.STATE_BUFFER, range(capacity.all_states))

    # Slots

    def equip(self, memory: SequenceMemory) -> None:
        """Gives a slot both its buffers. One that it has stays the first."""
        lacking = 2 - len(memory.slots)
        self._claim(self._unused[: max(lacking - len(self._spares), 0)])
        self._spares.sort()
        memory.slots += self._spares[:lacking]
        del self._spares[:lacking]
        self._changed = True

    def begin(self) -> None:
        """A sequence has been admitted."""
        self._idle_slots -= 1

    def end(self, slot: int, memory: SequenceMemory) -> None:
        """That slot's sequence has left."""
        self._idle_slots += 1
        self._spares.append(memory.slots.pop())
        self._readers.discard(slot)
        self._lent = False
        self._changed = True

    def note_change(self) -> None:
        """A slot may have lost its conversation."""
        self._changed = True

    # Prompts

    def begin_prompt(self, slot: int) -> None:
        """That slot's next work may write the spare state, or checkpoints."""
        self._readers.add(slot)
        if not self._has_prompt_buffers:
            self._tenant.mark_used(Unit.STATE_BUFFER, self._for_prompts)
            self._has_prompt_buffers = True

    def committed(self, slot: int, prompt_done: bool) -> None:
        self._lent = False
        if prompt_done and slot in self._readers:
            self._readers.remove(slot)
            self._changed = True

    # Drafts

    def borrow(self) -> list[int]:
        """The buffers that drafts may `claim`, best first. The loan ends when the next step has been committed."""
        return (self._spares + self._unused)[: self._draft_count + self._idle_slots]

    def claim(self, borrowed: Sequence[int]) -> None:
        """These borrowed buffers are about to be written."""
        self._claim([buffer for buffer in borrowed if buffer in self._unused])
        self._lent = True

    def _claim(self, buffers: list[int]) -> None:
        if buffers:
            self._tenant.mark_used(Unit.STATE_BUFFER, buffers)
            self._unused = [buffer for buffer in self._unused if buffer not in buffers]
            self._spares += buffers

    def adopt(self, memory: SequenceMemory, borrowed: int) -> None:
        """Makes a claimed buffer a sequence's state, whose own becomes a spare."""
        self._spares[self._spares.index(borrowed)] = memory.slots[0]
        memory.slots[0] = borrowed

    # The tenant

    @property
    def untidy(self) -> bool:
        return self._changed and not self._lent

    def tidy(self, idle: Iterable[SequenceMemory]) -> None:
        """Leaves to the tenant all that nobody needs. No state may be on its way to RAM."""
        for memory in idle:
            kept = 1 if memory.length else 0
            self._spares += memory.slots[kept:]
            del memory.slots[kept:]
        freed = self._spares
        self._spares = []
        self._unused = sorted(self._unused + freed)
        if self._has_prompt_buffers and not self._readers:
            freed += self._for_prompts
            self._has_prompt_buffers = False
        if freed:
            self._tenant.mark_unused(Unit.STATE_BUFFER, freed)
        self._changed = False

    def check(self, memories: Iterable[SequenceMemory]) -> None:
        held = [buffer for memory in memories for buffer in memory.slots]
        assert sorted(held + self._spares + self._unused) == self._all, "A state buffer is lost, or has two owners."
