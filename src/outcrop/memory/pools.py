"""Who holds which KV page and which recurrent state slot."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.capacity import Capacity
from outcrop.memory.vacancies import NoTenant, Tenant, Unit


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


class Pools:
    """Slots go out in pairs, which leaves the last of an odd number spare. Full pages may have several holders.

    The free pages are the tenant's. The lowest go out first, so that it keeps long runs of them.
    """

    def __init__(self, pages: int, state_slots: int, in_place_tokens: int = 0, tenant: Tenant | None = None) -> None:
        self.free_pages, self.free_slots = list(range(pages))[::-1], list(range(state_slots // 2 * 2))[::-1]
        self.holders = Counter[int]()
        self._in_place_tokens = in_place_tokens
        self._tenant = tenant or NoTenant()
        self._tenant.mark_unused(Unit.PAGE, self.free_pages)

    @classmethod
    def of(cls, capacity: Capacity, tenant: Tenant | None = None) -> Self:
        return cls(capacity.pages, capacity.running_states, capacity.in_place_tokens, tenant)

    def open(self, length: int) -> SequenceMemory | None:
        """A holding with room for `length` tokens, if there is one."""
        if len(self.free_slots) < 2 or len(self.free_pages) < ceil_div(length, PAGE):
            return None
        holding = SequenceMemory([self.free_slots.pop(), self.free_slots.pop()], in_place_tokens=self._in_place_tokens)
        self.grow(holding, length)
        return holding

    def grow(self, holding: SequenceMemory, length: int) -> bool:
        needed = ceil_div(length, PAGE) - len(holding.pages)
        if needed > len(self.free_pages):
            return False
        if needed > 0:
            pages = [self.free_pages.pop() for _ in range(needed)]
            self._tenant.mark_used(Unit.PAGE, pages)
            self.holders.update(pages)
            holding.pages += pages
        return True

    def share(self, holding: SequenceMemory, pages: list[int]) -> None:
        """Puts another's first pages in the place of its own."""
        self.holders.update(pages)
        own, holding.pages[: len(pages)] = holding.pages[: len(pages)], pages
        self._release(own)

    def _release(self, pages: list[int]) -> None:
        self.holders.subtract(pages)
        freed = [page for page in pages if not self.holders[page]]
        if freed:
            self.free_pages += freed
            self.free_pages.sort(reverse=True)
            self._tenant.mark_unused(Unit.PAGE, freed)

    def trim(self, holding: SequenceMemory, length: int) -> None:
        """Takes back the pages beyond `length` tokens."""
        kept = ceil_div(length, PAGE)
        beyond = holding.pages[kept:]
        del holding.pages[kept:]
        self._release(beyond)
