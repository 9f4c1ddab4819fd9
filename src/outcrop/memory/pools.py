"""Who holds which KV page and which recurrent state slot."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.capacity import Capacity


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
    """Slots go out in pairs, which leaves the last of an odd number spare. Full pages may have several holders."""

    def __init__(self, pages: int, state_slots: int, in_place_tokens: int = 0) -> None:
        self.free_pages, self.free_slots = list(range(pages))[::-1], list(range(state_slots // 2 * 2))[::-1]
        self.holders = Counter[int]()
        self._in_place_tokens = in_place_tokens

    @classmethod
    def of(cls, capacity: Capacity) -> Self:
        return cls(capacity.pages, capacity.running_states, capacity.in_place_tokens)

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
        for _ in range(needed):
            holding.pages.append(page := self.free_pages.pop())
            self.holders[page] = 1
        return True

    def share(self, holding: SequenceMemory, pages: list[int]) -> None:
        """Puts another's first pages in the place of its own."""
        self.holders.update(pages)
        own, holding.pages[: len(pages)] = holding.pages[: len(pages)], pages
        for page in own:
            self._release(page)

    def _release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            self.free_pages.append(page)

    def trim(self, holding: SequenceMemory, length: int) -> None:
        """Takes back the pages beyond `length` tokens."""
        while len(holding.pages) > ceil_div(length, PAGE):
            self._release(holding.pages.pop())
