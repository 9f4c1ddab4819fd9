"""What can be reused, where checkpoints stand, and what goes first. Pure functions over plain data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outcrop.cache.snapshot import Snapshot

INTERVAL = 4096  # tokens between checkpoints that nothing else calls for
BRANCH_GAIN = 32  # tokens that a checkpoint at a branch must save
FAVOURED_ROOTS = 4  # any more, and old system prompts would crowd out every conversation

Tokens = NDArray[np.int32]


@dataclass(eq=False)
class Entry:
    """A snapshot in RAM. One without pages keeps the checkpoints of a slot whose pages did not fit."""

    snapshot: Snapshot
    used: int  # on a clock that counts uses
    minor: bool  # a one-turn prompt, or an earlier turn of a conversation that has moved on

    @property
    def is_root(self) -> bool:
        return self.snapshot.root == len(self.snapshot.tokens)


def common(a: Tokens, b: Tokens) -> int:
    """The length of the prefix that they share."""
    for end in (min(len(a), len(b), 64), min(len(a), len(b))):  # most pairs differ early
        if (different := a[:end] != b[:end]).any():
            return int(different.argmax())
    return end


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return common(tokens, prefix) == len(prefix)


def reusable(prompt: Tokens, known: Tokens, checkpoints: Iterable[int] | None) -> int:
    """The last token is always read, for its logits. A model without recurrent state has None for checkpoints."""
    shared = common(prompt[:-1], known)
    return shared if checkpoints is None else max((at for at in checkpoints if at <= shared), default=0)


def place(
    length: int, reused: int, inherited: Iterable[int], root: int, turns: Sequence[int], shared: int, limit: int
) -> list[int]:
    """A prompt's checkpoints, old and new. `shared` is the longest prefix that any earlier prompt had too."""
    branch = shared if shared >= reused + BRANCH_GAIN else 0
    favoured = length - 1, root, max(turns, default=0), branch
    new = {at for at in (*favoured, *turns, *range(0, length, INTERVAL)) if reused < at < length}
    return thin({*new, *(at for at in inherited if at <= reused)}, limit, favoured, turns, length)


def thin(positions: Collection[int], limit: int, favoured: Sequence[int], turns: Sequence[int], end: int) -> list[int]:
    """Drops, one by one, the checkpoint that saves the least if history changes at a random turn or token."""
    safe = [at for at in dict.fromkeys(favoured) if at in positions][:limit]
    points, starts = np.array([0, *sorted(positions), end]), np.sort(turns)
    weight = np.where(np.isin(points, safe), np.inf, 1)
    while len(points) - 2 > limit:
        chance = np.diff(points / end + np.searchsorted(starts, points) / max(len(turns), 1))
        least = 1 + (np.diff(points)[:-1] * chance[1:] * weight[1:-1]).argmin()
        points, weight = np.delete(points, least), np.delete(weight, least)
    return [int(at) for at in points[1:-1]]


def eviction_order(entries: Iterable[Entry]) -> list[Entry]:
    """Minor entries, then conversations, then the latest roots; the least recently used of each first."""
    by_age = sorted(entries, key=lambda entry: entry.used)
    roots = [entry for entry in by_age if entry.is_root][-FAVOURED_ROOTS:]
    return sorted(by_age, key=lambda entry: (entry in roots, not entry.minor))
