"""Keeps a copy of each idle slot's conversation, so that the slot and its pages can be given to another."""

import logging

from outcrop.cache.checkpoints import Checkpointer
from outcrop.cache.misses import Losses
from outcrop.cache.policy import Worth
from outcrop.cache.ram import RamStore
from outcrop.cache.slots import Slot, Slots
from outcrop.cache.snapshot import EMPTY
from outcrop.cache.spill import Spiller
from outcrop.cache.transfer import Transfer
from outcrop.kernels.args import PAGE

log = logging.getLogger("outcrop")


class SlotEvictor:
    """Owns the queue of slots whose requests have ended, and whose conversations are not in RAM yet.

    No conversation leaves a slot without a copy in RAM or on the disk, or else a recorded loss. Only the engine's
    thread may call it.
    """

    def __init__(
        self, slots: Slots, ram: RamStore, checkpointer: Checkpointer, transfer: Transfer, losses: Losses, quiet: bool
    ) -> None:
        """With `quiet`, only the first loss is logged, since the user chose to have no RAM for conversations."""
        self.spiller = Spiller(ram, transfer, checkpointer)
        self.uncopied: list[Slot] = []
        self._slots = slots
        self._ram = ram
        self._checkpointer = checkpointer
        self._transfer = transfer
        self._losses = losses
        self._warns_once = quiet
        self._warned = False

    def copy_released(self) -> None:
        while self.uncopied:
            self._copy(self.uncopied.pop(0))

    def _copy(self, slot: Slot) -> bool:
        """Returns whether it went to RAM. Otherwise it sets out for the disk, if it can."""
        described = self._transfer.describe(slot)
        if self._transfer.to_ram(slot, described):
            return True
        self.spiller.start(slot, self._transfer.describe(slot))
        return False

    def worth(self, slot: Slot) -> Worth:
        if not slot.keeps:
            return Worth(occupied=False, only_copy=False, major=slot.latest is not EMPTY, used=slot.used)
        only_copy = self._ram.find(slot.conversation) is None
        return Worth(occupied=True, only_copy=only_copy, major=not slot.minor, used=slot.used)

    def preserve(self, slot: Slot, continued: bool = False) -> None:
        """Call this before an idle slot is overwritten, since RAM may have evicted its copy.

        If the slot's conversation is being `continued`, only its end is at stake. That is worth neither a wait for the
        disk nor a warning.
        """
        if continued:
            self.spiller.cancel(slot)
        if not slot.keeps or self._ram.find(slot.conversation) or self.spiller.finish(slot) or self._copy(slot):
            return
        if continued:
            self.spiller.cancel(slot)
        elif self.spiller.finish(slot):
            return
        self._losses.add(self._checkpointer.live(slot), "slot")
        if not continued and not (self._warns_once and self._warned):
            self._warned = True
            length = len(slot.conversation.tokens)
            log.warning("A conversation of %d tokens loses its slot, and does not fit --cache-ram.", length)

    def clear(self, slot: Slot, kept_pages: int = 0) -> None:
        self.spiller.cancel(slot)
        self._checkpointer.hold(slot, {})
        self._slots.assign(slot, EMPTY)
        slot.memory.length = 0
        self._slots.pages.trim(slot.memory, kept_pages * PAGE)

    def grow(self, slot: Slot, length: int, spared: Slot | None = None) -> bool:
        """Gives a slot the pages for `length` tokens. Idle slots give up theirs if they must, and `spared` last."""
        while not self._slots.pages.grow(slot.memory, length):
            self.copy_released()
            idle = [each for each in self._slots.all if not each.busy and each.memory.pages]
            if not idle:
                return False
            victim = min(idle, key=lambda each: (each is spared, self.worth(each)))
            self.preserve(victim)
            self.clear(victim)
        return True
