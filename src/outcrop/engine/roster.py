"""Who runs and who waits, and whose window is open."""

import logging
import time
from collections import deque

from outcrop.cache.misses import RESUMED
from outcrop.cache.prompt_cache import PromptCache
from outcrop.engine.sequence import Sequence, no_slot
from outcrop.runner.runner import Runner
from outcrop.runner.work import WindowTurn

log = logging.getLogger("outcrop")
SHARED_TOKENS = 128  # that another prompt reads anew, for a request to wait for them
PAUSE_SECONDS = 30  # that a cancelled prompt's window may slow other sequences, in the hope of a retry


class Roster:
    """Other threads may only append to `waiting`."""

    def __init__(self, slots: PromptCache, runner: Runner) -> None:
        self._slots = slots
        self._runner = runner
        self.progress = 0
        self.waiting, self.running = deque[Sequence](), list[Sequence]()
        self.window: tuple[Sequence, WindowTurn] | None = None
        self.paused: float | None = None  # since when the window's request has been cancelled

    def admit(self) -> None:
        if self.paused and self.running:
            stale = time.monotonic() - self.paused > PAUSE_SECONDS
            if stale or any(sequence.unread > 1 for sequence in self.running):
                self.drop_paused()
        self.grow()
        for sequence in [*self.waiting]:
            if any(each.slot.id == sequence.request.slot for each in self.running):
                continue  # it waits for its own slot, and holds up nobody
            if any(self._follows(sequence, each) for each in self.running):
                continue
            if not self._seat(sequence):
                break
            self.running.append(sequence)
            self.waiting.remove(sequence)

    def _follows(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether it should wait for another to read a prefix that they share, as sub-agents started together do."""
        read = leader.holding.length
        if not sequence.request.cache_prompt or len(leader.slot.tokens) <= read:
            return False
        shared = self._slots.shared_prefix(sequence.query(), leader.slot)
        if shared <= read or shared - leader.cached < SHARED_TOKENS:
            return False
        under_way = self.window[1].item.count if self.window and self.window[0] is leader else 0
        if shared > read + under_way:
            self._slots.add_checkpoint(leader.slot, shared)
        return True

    def grow(self) -> None:
        """When the KV pool runs out, the newest sequence gives way, and resumes later from the prompt cache."""
        while not all(self._slots.grow(each.slot, len(each.tokens)) for each in self.running):
            if not self.drop_paused():
                self._release(newest := self.running.pop())
                self.waiting.appendleft(newest)
                log.warning("The context is full, so a request waits for others to end. Raise --max-context.")

    def _seat(self, sequence: Sequence) -> bool:
        request, began = sequence.request, time.perf_counter()
        if self.paused and self.window:
            cancelled, window = self.window
            retry = (
                request.cache_prompt
                and request.scope == cancelled.request.scope
                and sequence.tokens == cancelled.tokens
            )
            if retry and request.slot in (None, cancelled.slot.id):
                cancelled.slot.why = RESUMED
                sequence.admit(cancelled.slot, self.progress, began)
                window.item = sequence.part(window.item.count, window.item.marks)
                self.window, self.paused = (sequence, window), None
                return True
            self.drop_paused()
        if slot := self._slots.acquire(sequence.query()):
            sequence.admit(slot, slot.memory.length, began)
        return bool(slot)

    def remove(self, sequence: Sequence, failed: bool) -> None:
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if self.window and self.window[0] is sequence and len(sequence.slot.tokens) and not failed:
            self.paused = time.monotonic()
        else:
            self._release(sequence, failed)

    def drop_paused(self) -> bool:
        paused, self.paused = self.paused, None
        if paused and self.window:
            self._release(self.window[0])
        return bool(paused)

    def _release(self, sequence: Sequence, failed: bool = False) -> None:
        if self.window and self.window[0] is sequence:
            self._runner.close_window()
            self.window = None
        self._slots.release(sequence.slot, [] if failed else sequence.tokens)
        sequence.slot = no_slot()
