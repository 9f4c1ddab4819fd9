"""The slots, which are the places where conversations run, and the KV pages and state buffers that they hold."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from outcrop.cache.identity import Namespace, Tokens
from outcrop.cache.index import PrefixIndex, Tier
from outcrop.cache.misses import Why
from outcrop.cache.snapshot import EMPTY, Key, Snapshot
from outcrop.cache.states import StatePool
from outcrop.errors import RequestError
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.capacity import Capacity
from outcrop.memory.pools import PagePool, SequenceMemory
from outcrop.memory.vacancies import Tenant
from outcrop.runner.work import StatePlace

MAX_UNFINISHED = 64


@dataclass(eq=False)
class SlotCheckpoints:
    """The checkpoints of one slot's conversation."""

    keys: dict[int, Key] = field(default_factory=dict)
    """By position. RAM may have lost those that are not held."""
    held: list[Key] = field(default_factory=list)
    """The slot has a reference to each of these."""
    due: list[int] = field(default_factory=list)
    """The positions that its prompt has yet to reach, in order."""
    under_way: dict[int, StatePlace] = field(default_factory=dict)
    """The address to which a step is writing each."""
    parked: Snapshot | None = None
    """The entry that keeps them if RAM had no room for the slot's pages."""


@dataclass(eq=False)
class Slot:
    """A place for one running sequence, whose state stays there afterwards.

    Only the prompt cache writes its fields, on the engine's thread. Any thread may read them.
    """

    id: int
    memory: SequenceMemory
    busy: bool = False
    scope: str = ""
    """Whose request it runs, or whose conversation it holds."""
    why: Why | None = None
    """The reason for what its latest prompt reused."""
    conversation: Snapshot = EMPTY
    """Without blobs. While the slot is busy it is the whole prompt, and it is empty if that is not to be kept."""
    prompt_length: int = 0
    latest: Snapshot = EMPTY
    """What erasing the slot erases. It outlasts the slot's pages and an unloading, until another request comes."""
    checkpoints: SlotCheckpoints = field(default_factory=SlotCheckpoints)
    used: int = 0
    minor: bool = False
    retired: bool = False
    """Its `latest` conversation has left it only so that experts could use the VRAM."""

    @property
    def keeps(self) -> bool:
        """Whether its tokens are cached."""
        return self.conversation is not EMPTY

    @property
    def checkpoint_pending(self) -> bool:
        return bool(self.checkpoints.due)


class Slots:
    """Owns the slots, and the pools of KV pages and state buffers.

    Each slot's conversation is in the index. A page that several slots hold is full, and none of them writes to it.
    Only the engine's thread may call it, except for `numbered`.
    """

    def __init__(self, capacity: Capacity, index: PrefixIndex, tenant: Tenant) -> None:
        self.pages = PagePool(capacity.pages, tenant)
        self.states = StatePool(capacity, tenant)
        self.all = [
            Slot(number, SequenceMemory([], in_place_tokens=capacity.in_place_tokens))
            for number in range(capacity.sequences)
        ]
        # The latest prompts that were left before their last image. Only they lead to its stored embeddings.
        self.unfinished: deque[Snapshot] = deque(maxlen=MAX_UNFINISHED)
        self._page_count = capacity.pages
        self._index = index

    def numbered(self, number: int) -> Slot:
        if not isinstance(number, int) or not 0 <= number < len(self.all):
            raise RequestError(f"There is no slot {number!r}. Use 0 to {len(self.all) - 1}, or raise --parallel.")
        return self.all[number]

    def assign(self, slot: Slot, conversation: Snapshot) -> None:
        previous = slot.conversation
        slot.conversation = conversation
        slot.retired = False
        self.states.note_change()
        # The new one is added first, so that another thread never finds the slot without a conversation.
        if conversation is not EMPTY:
            self._index.add(Tier.SLOT, conversation)
        if previous is not EMPTY:
            self._index.remove(Tier.SLOT, previous)

    def holding(self, conversation: Snapshot) -> Slot:
        return next(slot for slot in self.all if slot.conversation is conversation)

    def shareable_pages(self, tokens: Tokens, namespace: Namespace) -> list[int]:
        """The longest run of full pages that some slot has for these tokens.

        On a tie it takes a running slot's, since those are in use anyway.
        """
        best: list[int] = []
        for neighbour in self._index.neighbours(Tier.SLOT, tokens, namespace):
            slot = self.holding(neighbour.snapshot)
            count = min(neighbour.shared, slot.memory.length) // PAGE
            if count > len(best) or (count == len(best) and slot.busy):
                best = slot.memory.pages[:count]
        return best

    def pages_left(self, length: int, shared_pages: Sequence[int] = ()) -> int:
        """How many pages no running sequence would hold, beside a new one that starts with `shared_pages`."""
        held = {page for slot in self.all if slot.busy for page in slot.memory.pages}
        held.update(shared_pages)
        own = ceil_div(length, PAGE) - len(shared_pages)
        return self._page_count - len(held) - own

    def shares_from(self, slot: Slot, first_page: int) -> bool:
        """Whether another slot holds any of its pages from that one on."""
        return any(self.pages.holders[page] > 1 for page in slot.memory.pages[first_page:])

    def check(self) -> None:
        holders = Counter(page for slot in self.all for page in slot.memory.pages)
        assert holders == +self.pages.holders, "The holders of pages are miscounted."
        assert sorted([*self.pages.free, *holders]) == list(range(self._page_count)), "A page is lost."
        self.states.check(slot.memory for slot in self.all)
