"""What a sequence holds of the KV cache and the recurrent state, and who holds which KV page."""

from collections import Counter
from dataclasses import dataclass, field

from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.vacancies import Tenant, Unit


@dataclass
class SequenceMemory:
    """One sequence's share. Its state after `length` tokens is in slots[0]."""

    slots: list[int]
    pages: list[int] = field(default_factory=list)
    length: int = 0
    in_place_tokens: int = 0  # See `Capacity`.

    def target(self, tokens: int) -> int:
        """The state buffer that a step of so many tokens writes."""
        return self.slots[0] if tokens <= self.in_place_tokens else self.slots[1]

    def commit(self, tokens: int) -> None:
        self.length += tokens
        if tokens > self.in_place_tokens:
            self.slots.reverse()


class PagePool:
    """Hands out KV pages. A full page may have several holders.

    The free pages are the tenant's. The lowest go out first, so that it keeps long runs of them.
    """

    def __init__(self, pages: int, tenant: Tenant) -> None:
        self.free = list(range(pages))[::-1]
        self.holders = Counter[int]()
        self._tenant = tenant
        tenant.mark_unused(Unit.PAGE, self.free)

    def grow(self, memory: SequenceMemory, length: int) -> bool:
        needed = ceil_div(length, PAGE) - len(memory.pages)
        if needed > len(self.free):
            return False
        if needed > 0:
            pages = [self.free.pop() for _ in range(needed)]
            self._tenant.mark_used(Unit.PAGE, pages)
            self.holders.update(pages)
            memory.pages += pages
        return True

    def share(self, memory: SequenceMemory, pages: list[int]) -> None:
        """Puts another's first pages in the place of its own."""
        self.holders.update(pages)
        own = memory.pages[: len(pages)]
        memory.pages[: len(pages)] = pages
        self._release(own)

    def _release(self, pages: list[int]) -> None:
        self.holders.subtract(pages)
        freed = [page for page in pages if not self.holders[page]]
        if freed:
            self.free += freed
            self.free.sort(reverse=True)
            self._tenant.mark_unused(Unit.PAGE, freed)

    def trim(self, memory: SequenceMemory, length: int) -> None:
        """Takes back the pages beyond `length` tokens."""
        kept = ceil_div(length, PAGE)
        beyond = memory.pages[kept:]
        del memory.pages[kept:]
        self._release(beyond)
