"""What is reused, where checkpoints stand, and what goes first. These are pure functions over plain data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from outcrop.cache.identity import common
from outcrop.cache.index import Neighbour, Tier
from outcrop.cache.query import Query
from outcrop.cache.snapshot import EMPTY, Outline, Snapshot

CHECKPOINT_INTERVAL = 4096  # Tokens between checkpoints that nothing else calls for.
MIN_SHARED = 32  # Prompts that share fewer tokens than this may only happen to start with the same words.
FAVOURED_ROOTS = 4  # With any more, old system prompts would crowd out every conversation.

# The disk keeps so many checkpoints of a conversation's earlier turns. They cost room, but were written long ago.
MAX_RESUMED_ON_DISK = 6
MAX_EARLIER_ON_DISK = 8


# What is reused


@dataclass(frozen=True)
class Source:
    """State from which a prompt could resume."""

    tier: Tier
    snapshot: Snapshot
    reuse: int
    slot: int | None = None

    @property
    def continued(self) -> bool:
        """Whether the prompt carries this conversation on, and does not just start like it."""
        return self.reuse > self.snapshot.root and 2 * self.reuse >= len(self.snapshot.tokens)


AFRESH = Source(Tier.RAM, EMPTY, 0)


def reusable(prompt_length: int, shared: int, checkpoints: Iterable[int] | None) -> int:
    """The last token is always read, for its logits. A model without recurrent state has None for checkpoints."""
    usable = min(shared, prompt_length - 1)
    if checkpoints is None:
        return usable
    return max((position for position in checkpoints if position <= usable), default=0)


def best_source(sources: Iterable[Source], own_slot: int | None) -> Source:
    """The one that saves the most. Ties go to the quickest tier, to the request's own slot, and to the shortest."""

    def cost(source: Source) -> tuple[int, Tier, bool, int]:
        return -source.reuse, source.tier, source.slot != own_slot, len(source.snapshot.tokens)

    return min((source for source in sources if source.reuse), key=cost, default=AFRESH)


@dataclass(frozen=True, order=True)
class Worth:
    """What would be lost with an idle slot. The fields are compared in this order."""

    occupied: bool
    only_copy: bool
    major: bool
    used: int


def takes_over(source: Source, source_worth: Worth, least_worth: Worth, crowded: bool) -> bool:
    """Whether a request takes the idle slot that is its source, and not the slot with the least to lose.

    `crowded` says that the KV pool has no room for both the request and the rest of the source.
    """
    if crowded or source.reuse == len(source.snapshot.tokens):
        return True
    return source.continued and (least_worth.occupied or not source_worth.only_copy)


def outline_of(query: Query, neighbours: Iterable[Neighbour], reuse: int) -> Outline:
    """A new prompt's outline. It inherits what is known about the tokens that it shares with another conversation."""
    inherited = max((_inherited(query, each) for each in neighbours), key=_detail, default=Outline())
    later_turns = [position for position in query.turns if position > query.root]
    resumed = {*inherited.resumed, reuse} - {0}
    return replace(
        inherited,
        first_message=(query.root, min(later_turns, default=query.prompt_length)),
        last_turn=max(query.turns, default=query.prompt_length - 1),
        resumed=tuple(sorted(resumed)),
    )


def _inherited(query: Query, neighbour: Neighbour) -> Outline:
    outline = neighbour.snapshot.outline
    shared = neighbour.shared
    if shared == len(neighbour.snapshot.tokens) < query.length and query.ids[shared] == outline.next_token:
        shared += 1
    return outline.up_to(min(shared, query.prompt_length))


def _detail(outline: Outline) -> tuple[int, int]:
    """How far an outline knows the answers, and how many resumptions it knows."""
    known = outline.answers[-1][1] if outline.answers else outline.unrecorded
    return known, len(outline.resumed)


# Where checkpoints stand


def place(
    length: int, reused: int, inherited: Iterable[int], root: int, turns: Sequence[int], shared: int, limit: int
) -> list[int]:
    """A prompt's checkpoints, old and new. `shared` is the longest prefix that any earlier prompt had too."""
    branch = shared if shared >= reused + MIN_SHARED else 0
    favoured = length - 1, root, max(turns, default=0), branch
    wanted = (*favoured, *turns, *range(0, length, CHECKPOINT_INTERVAL))
    new = {position for position in wanted if reused < position < length}
    old = {position for position in inherited if position <= reused}
    return most_useful(new | old, limit, length, favoured, turns)


def most_useful(
    positions: Collection[int], limit: int, end: int, favoured: Sequence[int] = (), turns: Sequence[int] = ()
) -> list[int]:
    """Drops, one by one, the checkpoint that saves the least if history changes at a random turn or token."""
    if len(positions) <= limit:
        return sorted(positions)
    safe = [position for position in dict.fromkeys(favoured) if position in positions][:limit]
    points = np.array([0, *sorted(positions), end])
    turn_starts = np.sort(turns)
    weight = np.where(np.isin(points, safe), np.inf, 1)
    while len(points) - 2 > limit:
        chance = np.diff(points / end + np.searchsorted(turn_starts, points) / max(len(turns), 1))
        saving = np.diff(points)[:-1] * chance[1:] * weight[1:-1]
        least = 1 + saving.argmin()
        points = np.delete(points, least)
        weight = np.delete(weight, least)
    return [int(position) for position in points[1:-1]]


def fitting(snapshot: Snapshot, positions: Iterable[int], room: int, first: int) -> list[int]:
    """The `room` checkpoints that matter most: `first`, the root, the latest turn, and then from the end backwards."""

    def order(position: int) -> tuple[bool, bool, bool, int]:
        return position != first, position != snapshot.root, position != snapshot.last_turn, -position

    return sorted(positions, key=order)[:room]


def stored_checkpoints(snapshot: Snapshot, earlier: Collection[int]) -> set[int]:
    """The checkpoints that the disk keeps of a conversation.

    They are its root, its end, the start of its latest answer, and some of the `earlier` turns'. A fork looks like a
    next turn until its parent goes on too, so the positions from which requests have resumed are the last to go.
    """
    end = len(snapshot.tokens)
    available = {*snapshot.checkpoints, *earlier}
    newest = {snapshot.root, snapshot.last_turn, max(snapshot.checkpoints, default=0)} & available
    older = {position for position in available - newest if position < end}
    resumed = most_useful(older.intersection(snapshot.outline.resumed), MAX_RESUMED_ON_DISK, end)
    others = older.intersection(earlier)
    return newest.union(most_useful(others.union(resumed), MAX_EARLIER_ON_DISK, end, favoured=resumed))


# What goes


@dataclass(eq=False)
class Entry:
    """A snapshot in RAM. One without pages keeps the checkpoints of a slot whose pages did not fit."""

    snapshot: Snapshot
    used: int
    """The time of its last use, on a clock that counts uses."""
    minor: bool
    """It is a one-turn prompt, or an earlier turn of a conversation that has moved on."""


def eviction_order(entries: Iterable[Entry]) -> list[Entry]:
    """Minor entries, then conversations, then the latest roots; the least recently used of each first."""
    by_age = sorted(entries, key=lambda entry: entry.used)
    roots = [entry for entry in by_age if entry.snapshot.is_root][-FAVOURED_ROOTS:]
    return sorted(by_age, key=lambda entry: (entry in roots, not entry.minor))


def superseded(new: Snapshot, others: Iterable[Snapshot]) -> list[Snapshot]:
    """The earlier turns that the disk no longer needs once it has `new`.

    They are those that `new` contains, and those whose answer came back changed. The latest of the second kind stays
    for another turn, since `new` may be a fork, whose parent will go on with the answer as it was.
    """
    contained = []
    rewritten = []
    for old in others:
        shared = common(old.tokens, new.tokens) if old.namespace == new.namespace else 0
        if shared == len(old.tokens):
            contained.append(old)
        elif old.last_turn <= shared and old.last_turn < new.last_turn:
            rewritten.append(old)
    rewritten.sort(key=lambda old: old.last_turn)
    return contained + rewritten[:-1]


def is_branch(erased: Snapshot, other: Snapshot) -> bool:
    """Whether `other` is a turn or a branch of a conversation, so that it is erased with it.

    Past the root, an agent's chats all go on with the same template and the same reminders. So a branch must share the
    whole first message of either. Where a prompt has no turns, `MIN_SHARED` tokens past the root are enough.
    """
    root, first_answer = erased.outline.first_message
    enough = min(first_answer, other.outline.first_message[1], len(erased.tokens))
    has_turns = erased.outline.last_turn >= first_answer
    if not has_turns:
        enough = min(enough, root + MIN_SHARED)
    shared = common(erased.tokens, other.tokens)
    return shared >= enough and shared > root
