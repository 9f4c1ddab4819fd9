"""Why a prompt reused what it did, and a short record of what the cache has lost."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from outcrop.cache.identity import Namespace, Tokens
from outcrop.cache.index import Neighbour, PrefixIndex, Tier
from outcrop.cache.policy import MIN_SHARED, reusable
from outcrop.cache.snapshot import Snapshot

MAX_LOSSES = 256
MAX_LOST_TOKENS = 1 << 21

Cause = Literal["ram", "entries", "slot", "disk", "unreadable", "erased"]
CAUSES: dict[Cause, str] = {
    "ram": "--cache-ram was full",
    "entries": "RAM held as many conversations as it may",
    "slot": "it lost its slot and did not fit --cache-ram",
    "disk": "--cache-spill-mib or the disk was full",
    "unreadable": "its copy on the disk could not be loaded",
    "erased": "its slot was erased",
}


@dataclass(frozen=True)
class Why:
    kind: Literal["hit", "new", "diverged", "no checkpoint", "evicted", "opted out", "off"]
    detail: str
    shared: int = 0
    """The tokens that the prompt shares with the nearest conversation, known or lost."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


OFF = Why("off", "--prompt-cache is 0")
OPTED_OUT = Why("opted out", "the request set cache_prompt to false")
RESUMED = Why("hit", "takes over a cancelled prompt")


@dataclass(frozen=True)
class Loss:
    snapshot: Snapshot
    cause: Cause
    displaced_by: int
    """The length of the conversation that needed the room, or 0."""
    when: float

    def __str__(self) -> str:
        said = f"{_duration(time.monotonic() - self.when)} ago, {CAUSES[self.cause]}"
        if self.displaced_by:
            said += f" when one of {self.displaced_by:,} tokens needed room"
        return said


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"


class Losses:
    """The latest conversations that were lost, up to a number of them and of their tokens. Any thread may call it."""

    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._losses: dict[Snapshot, Loss] = {}  # The oldest is first.
        self._tokens = 0

    def add(self, snapshot: Snapshot, cause: Cause, displaced_by: Snapshot | None = None) -> None:
        """The length of `displaced_by` is recorded only if it is in the same namespace, since clients are told it."""
        length = 0
        if displaced_by and displaced_by.namespace == snapshot.namespace:
            length = len(displaced_by.tokens)
        lost = replace(snapshot, pages=())
        with self._lock:
            self._losses[lost] = Loss(lost, cause, length, time.monotonic())
            self._index.add(Tier.LOST, lost)
            self._tokens += len(lost.tokens)
            while len(self._losses) > MAX_LOSSES or (self._tokens > MAX_LOST_TOKENS and len(self._losses) > 1):
                self._remove(next(iter(self._losses)))

    def erase(self, unwanted: Callable[[Snapshot], bool]) -> None:
        with self._lock:
            for snapshot in list(filter(unwanted, self._losses)):
                self._remove(snapshot)

    def _remove(self, snapshot: Snapshot) -> None:
        del self._losses[snapshot]
        self._index.remove(Tier.LOST, snapshot)
        self._tokens -= len(snapshot.tokens)

    def usable_by(self, prompt: Tokens, namespace: Namespace, recurrent: bool) -> list[tuple[Loss, int]]:
        """The losses that would have given a prompt the most, each with its number of tokens."""
        with self._lock:
            if recurrent:
                position, snapshots = self._index.last_checkpoint(Tier.LOST, prompt[:-1], namespace)
                return [(self._losses[snapshot], position) for snapshot in snapshots]
            found = self._index.neighbours(Tier.LOST, prompt, namespace)
            return [(self._losses[each.snapshot], reusable(len(prompt), each.shared, None)) for each in found]


def explain(
    length: int, reused: int, known: Sequence[Neighbour], lost: Iterable[tuple[Loss, int]], recurrent: bool
) -> Why:
    """`known` is what the cache had when a prompt of that length came."""
    for loss, given in sorted(lost, key=lambda each: each[0].when, reverse=True):
        same_conversation = given >= min(reused + MIN_SHARED, len(loss.snapshot.tokens), length - 1)
        if given > reused and same_conversation:
            return Why("evicted", f"a conversation that had {given:,} of its tokens was lost {loss}", given)

    def nearness(each: Neighbour) -> tuple[int, bool, int]:
        """On a tie, a conversation says more than its own root does, and the shortest says that nothing was changed."""
        return min(each.shared, length - 1), not each.snapshot.is_root, -len(each.snapshot.tokens)

    if not known or length == 1:
        return Why("new", "no known conversation starts like it")
    nearest = max(known, key=nearness)
    shared = min(nearest.shared, length - 1)
    its_length = len(nearest.snapshot.tokens)
    unchanged = shared in (its_length, length - 1)
    if unchanged:
        where = f"matches the nearest conversation up to token {shared:,} of {its_length:,}"
    else:
        where = f"leaves the nearest conversation after token {shared:,} of {its_length:,}"
    if recurrent and reused < shared:
        before = f"the last checkpoint before that is at {reused:,}" if reused else "no checkpoint stands before that"
        return Why("no checkpoint", f"{where}, and {before}", shared)
    if not unchanged:
        return Why("diverged", where, shared)
    verb = "continues" if shared < length - 1 else "repeats"
    return Why("hit", f"{verb} a known conversation", shared)
