"""Takes a conversation that RAM cannot hold from its slot to the disk, a batch of pages at a time."""

from dataclasses import dataclass, replace

from outcrop.cache.checkpoints import Checkpointer
from outcrop.cache.ram import Outgoing, RamStore
from outcrop.cache.slots import Slot
from outcrop.cache.snapshot import Key, Snapshot
from outcrop.cache.transfer import Transfer
from outcrop.kernels.args import PAGE


@dataclass(eq=False)
class _Spill:
    snapshot: Snapshot
    sent_pages: int = 0
    batch: Outgoing | None = None
    complete: bool = False

    @property
    def ready(self) -> bool:
        return self.batch is None or self.batch.finished


class Spiller:
    """Owns the spills that are under way, at most one for each idle slot.

    Each batch is saved as a prefix of the conversation, which the next batch supersedes. Pages that the disk has are
    skipped, so a later turn is usually one batch. A slot must not change until its spill is finished or cancelled.
    Only the engine's thread may call it.
    """

    def __init__(self, ram: RamStore, transfer: Transfer, checkpointer: Checkpointer) -> None:
        self._ram = ram
        self._arena = ram.arena
        self._transfer = transfer
        self._checkpointer = checkpointer
        self._spills: dict[Slot, _Spill] = {}

    @property
    def active(self) -> bool:
        return bool(self._spills)

    @property
    def ready(self) -> bool:
        """Whether `advance` has anything to do."""
        return any(spill.ready for spill in self._spills.values())

    def start(self, slot: Slot, described: Snapshot) -> None:
        """The slot's checkpoints are parked when the spill ends, or at once if the disk could not hold it."""
        if self._ram.store and self._ram.store.could_hold(described):
            self._checkpointer.hold(slot, described.checkpoints)
            self._spills[slot] = _Spill(described)
        else:
            self._checkpointer.park(slot)

    def advance(self) -> None:
        """Sends the next batch of each spill whose last one the disk has finished with."""
        for slot, spill in list(self._spills.items()):
            if spill.ready:
                self._send_batch(slot, spill)

    def finish(self, slot: Slot) -> bool:
        """Waits until the slot's spill no longer needs it. Returns whether it had one, and all of that was sent."""
        spill = self._spills.get(slot)
        if spill is None:
            return False
        while slot in self._spills:
            if spill.batch and not spill.ready:
                self._ram.wait_for_disk(spill.batch.snapshot)
            self._send_batch(slot, spill)
        return spill.complete

    def cancel(self, slot: Slot) -> None:
        if self._spills.pop(slot, None):
            self._checkpointer.park(slot)

    def _send_batch(self, slot: Slot, spill: _Spill) -> None:
        store = self._ram.store
        assert store
        if spill.batch and not store.has(spill.batch.snapshot.pages[-1]):
            self.cancel(slot)  # The store could not write the last batch, and has said why.
            return
        taken = self._take_pages(slot, spill)
        whole = spill.snapshot
        spill.complete = spill.sent_pages == len(whole.pages) and self._take_end(slot, whole, taken)
        if spill.complete:
            keys = [*taken, *(key for key in whole.checkpoints.values() if key in self._arena.whole)]
            self._ram.save(whole, {key: key for key in keys})
        elif taken:
            prefix = replace(whole.up_to(spill.sent_pages * PAGE), checkpoints={})
            spill.batch = self._ram.save(prefix, {key: key for key in taken}, urgent=True)
            self._ram.settle()
        self._arena.release(taken)
        if spill.complete or not taken:
            self.cancel(slot)

    def _take_pages(self, slot: Slot, spill: _Spill) -> list[Key]:
        """Copies the next pages that the disk lacks to RAM. The caller must release them."""
        store = self._ram.store
        assert store
        keys = spill.snapshot.pages
        taken: dict[Key, int] = {}
        while spill.sent_pages < len(keys) and len(taken) < self._transfer.batch_pages:
            key = keys[spill.sent_pages]
            if not store.has(key):
                if not self._ram.take(key, self._ram.shape.page_bytes, spill.snapshot):
                    break
                taken[key] = slot.memory.pages[spill.sent_pages]
            spill.sent_pages += 1
        self._transfer.copy_pages_out({key: page for key, page in taken.items() if key not in self._arena.whole})
        self._arena.whole.update(taken)
        return list(taken)

    def _take_end(self, slot: Slot, snapshot: Snapshot, taken: list[Key]) -> bool:
        """Copies the slot's recurrent state to RAM if the disk needs it, and adds its key to `taken`."""
        store = self._ram.store
        assert store
        key = snapshot.checkpoints.get(len(snapshot.tokens))
        if key is None or store.has(key):
            return True
        if not self._ram.take(key, self._ram.shape.state_bytes, snapshot):
            return False
        taken.append(key)
        if key not in self._arena.whole:
            self._transfer.fetch_live_state(slot, key)
            self._arena.whole.add(key)
        return True
