"""Why a prompt reused what it did, and a short record of what the cache has lost."""

import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from outcrop.cache.policy import BRANCH_GAIN, Tokens, common, reusable
from outcrop.cache.snapshot import Snapshot

MOST_LOSSES, MOST_TOKENS = 256, 1 << 21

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
    shared: int = 0  # with the nearest conversation, known or lost

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


OFF, OPTED_OUT = Why("off", "--prompt-cache is 0"), Why("opted out", "the request set cache_prompt to false")
RESUMED = Why("hit", "takes over a cancelled prompt")


@dataclass(frozen=True)
class Loss:
    snapshot: Snapshot
    cause: Cause
    by: int  # tokens of the conversation that needed the room, or 0
    when: float

    def __str__(self) -> str:
        age = time.monotonic() - self.when
        ago = f"{age:.0f} s" if age < 120 else f"{age / 60:.0f} min" if age < 7200 else f"{age / 3600:.0f} h"
        return f"{ago} ago, {CAUSES[self.cause]}" + f" when one of {self.by:,} tokens needed room" * bool(self.by)


class Losses:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self.latest: list[Loss] = []  # newest first; replaced, never changed
        self._adding = threading.Lock()

    def add(self, snapshot: Snapshot, cause: Cause, by: int = 0) -> None:
        with self._adding:
            kept = [Loss(replace(snapshot, pages=()), cause, by, time.monotonic()), *self.latest][:MOST_LOSSES]
            total = sum(len(loss.snapshot.tokens) for loss in kept)
            while total > MOST_TOKENS and len(kept) > 1:
                total -= len(kept.pop().snapshot.tokens)
            self.latest = kept


def explain(prompt: Tokens, reused: int, known: Iterable[Snapshot], losses: Sequence[Loss], recurrent: bool) -> Why:
    """`known` is what the cache had when the prompt came."""

    def would_give(loss: Loss) -> int:
        lost = loss.snapshot
        given = reusable(prompt, lost.tokens, lost.checkpoints if recurrent else None)
        # Two prompts that only happen to start with the same words are not one conversation.
        return given if given >= min(reused + BRANCH_GAIN, len(lost.tokens), len(prompt) - 1) else 0

    if (loss := max(losses, key=would_give, default=None)) and (given := would_give(loss)) > reused:
        return Why("evicted", f"a conversation that had {given:,} of its tokens was lost {loss}", given)
    # On a tie, a conversation says more than its own root does, and the shortest says that nothing was changed.
    ranked = ((common(prompt[:-1], each.tokens), each.root < len(each.tokens), -len(each.tokens)) for each in known)
    shared, _, length = max(ranked, default=(0, False, 0))
    if not shared:
        return Why("new", "no known conversation starts like it")
    whole = shared in (-length, len(prompt) - 1)
    where = f"{'matches' if whole else 'leaves'} the nearest conversation {'up to' if whole else 'after'} token"
    where += f" {shared:,} of {-length:,}"
    if recurrent and reused < shared:
        before = f"the last checkpoint before that is at {reused:,}" if reused else "no checkpoint stands before that"
        return Why("no checkpoint", f"{where}, and {before}", shared)
    if whole:
        return Why("hit", f"{'continues' if shared < len(prompt) - 1 else 'repeats'} a known conversation", shared)
    return Why("diverged", where, shared)
