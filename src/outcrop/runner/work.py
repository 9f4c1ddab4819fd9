"""What a runner is given, and what it gives back: plain data, so that a scheduler can be tested without a model."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outcrop.memory.pools import SequenceMemory
from outcrop.runner.images import NO_IMAGES, Embeddings, ImageSpan, Pixels, SequenceImages

READ_AHEAD_TOKENS = 32768  # RAM has room for the tables' rows of this many tokens that have yet to be computed.

StatePlace = tuple[int, ...]
"""Where one sequence's recurrent state is: the address of each segment's part of it."""


@dataclass(frozen=True)
class ImageLimits:
    tokens: int  # the most for one image
    width: int  # of a token's embedding
    placeholder: int  # the token at an image's positions
    two_way: bool  # An image's tokens see each other, so they must all be in one step.


@dataclass(frozen=True)
class Limits:
    """All that a scheduler knows of the model and its memory plan."""

    context: int  # the most tokens in one sequence
    vocabulary: int
    step_rows: int  # the most tokens in one step
    step_samples: int  # the most tokens that one step can sample
    chunk: int  # the most tokens of one prompt in one step
    window_tokens: int = 0  # the most tokens in one window, or 0 if the plan has no windows
    experts: int = 0  # in each layer that has any
    experts_per_token: int = 0
    draft_depth: int = 0  # the most draft tokens of one sequence in one step
    draft_rows: int = 0  # the most tokens in a step that verifies drafts
    mtp_sequences: int = 0  # how many sequences the MTP head serves at once, or 0 if there is no head
    state_buffers: Sequence[StatePlace] = ()
    drafts_need_states: bool = False  # The model has recurrent state that a wrong draft token would spoil.
    on_gpu: bool = False
    images: ImageLimits | None = None  # None if the model has no vision tower


class ReadAhead(Protocol):
    """Brings one prompt's rows of the tables from the disk, in the background and in order. Each `end` is a position.

    It affects only the speed: work reads for itself whatever has not been brought.
    """

    def extend(self, end: int) -> None:
        """Asks for the rows up to `end`, unless that has been done."""

    def arrived(self) -> int:
        """Returns the position up to which the rows are in RAM."""

    def seconds_until(self, end: int) -> float:
        """Estimates how long the rows up to `end` will take. That is infinite until some have been timed."""

    def wait(self, end: int, seconds: float) -> bool:
        """Waits at most that long. Returns whether all that was asked for up to `end` has arrived."""

    def give_way(self, end: int) -> None:
        """Stops reading the rows up to `end`, since the caller reads them now. It waits for those in flight."""

    def cancel(self) -> None:
        """Drops the reads that have not begun."""


class WindowCosts(NamedTuple):
    """A window brings its experts while it computes, so it takes as long as the slower of the two."""

    transfer_seconds: float = 0.0  # for all the layers, whatever the number of tokens
    token_seconds: float = 0.0  # of computing

    def seconds(self, tokens: int) -> float:
        return max(self.transfer_seconds, tokens * self.token_seconds)


@dataclass(slots=True)
class SampleSpec:
    """How to pick one token."""

    sampler: tuple[int, float, float, float, int] = (0, 0.0, 1.0, 0.0, 0)  # key, temperature, top-p, min-p, top-k
    adjustments: NDArray[np.void] | None = None  # `Adjustment` records: biases and penalties
    mask: NDArray[np.uint32] | None = None  # a bit for each token that a constraint allows
    # A `Step` may have this in place of `mask`. The runner calls it once, on a GPU during the step. It must not raise.
    late_mask: Callable[[], NDArray[np.uint32] | None] | None = None


@dataclass(slots=True)
class BatchItem:
    """One sequence's share of a step: the `count` tokens after those that its memory holds."""

    tokens: Sequence[int]
    memory: SequenceMemory
    count: int
    samples: Sequence[SampleSpec] = ()  # A token is sampled after each of the last `len(samples)` rows.
    # For each length here, the recurrent state after that many tokens is also stored at the given place.
    marks: Mapping[int, StatePlace] = field(default_factory=dict)
    drafts: Sequence[int] = ()  # These continue `tokens`, and are included in `count`.
    read_ahead: ReadAhead | None = None
    images: SequenceImages = NO_IMAGES  # Those among its tokens must have their embeddings.
    adapter_scales: tuple[float, ...] = ()  # All items of a step have the same.
    wants_logits: bool = True  # The runner may be asked for its samples' logits.

    def ids(self, lookback: int) -> list[int]:
        """Returns its tokens, preceded by the `lookback` earlier ones."""
        start = self.memory.length - lookback
        end = self.memory.length + self.count
        ids = token_span(self.tokens, start, end)
        known = len(self.tokens)
        if end > known:
            ids += self.drafts[max(start - known, 0) : end - known]
        return ids

    def accepted_drafts(self, sampled: Sequence[int]) -> int:
        """How many of the drafts that it verified were right, given the tokens that it sampled."""
        accepted = 0
        while accepted < len(sampled) - 1 and self.drafts[accepted] == sampled[accepted]:
            accepted += 1
        return accepted


def token_span(tokens: Sequence[int], start: int, end: int) -> list[int]:
    """Returns a slice in which each position before the first token is -1."""
    if start >= 0:
        return list(tokens[start:end])
    return [-1] * -start + list(tokens[:end])


@dataclass(slots=True)
class Step:
    """A ragged batch through the whole model: decoding, drafts to verify and chunks of prompts alike."""

    items: Sequence[BatchItem]
    may_refill: bool = False  # Lent expert frames may return to service while it runs.


@dataclass(slots=True)
class DraftStep:
    """One run of the MTP head, which guesses one more token for each item."""

    items: Sequence[BatchItem]


@dataclass(slots=True)
class WindowTurn:
    """Takes a window through the rest of one layer, or as much of that as starts within `seconds`.

    While several segments work on it at once, they go on to further layers within that time.
    The first turn opens the window, and the last one closes it. Each turn names the same tokens.
    """

    item: BatchItem
    seconds: float = math.inf
    patience: float = math.inf  # It ends early rather than wait longer than this for experts or the tables' rows.


@dataclass(slots=True)
class AwaitRows:
    """Waits for a prompt's rows of the tables, up to the position `end`, but no longer than `patience`."""

    read_ahead: ReadAhead
    end: int
    patience: float


@dataclass(slots=True)
class Refill:
    """Fills a few expert frames that are lent or empty, when there is no step to run beside."""


@dataclass(slots=True)
class Encode:
    """Takes one tile of an image through the vision tower. No window may be open."""

    span: ImageSpan
    pixels: Pixels


Work = Step | DraftStep | WindowTurn | AwaitRows | Refill | Encode


class Cost(NamedTuple):
    """What some work took. An expert counts once for each layer and step in which it is used."""

    hits: int = 0  # experts found in VRAM
    pulls: int = 0  # experts that the GPU fetched over PCIe
    misses: int = 0  # experts that the CPU computed
    hit_bytes: int = 0
    pull_bytes: int = 0
    miss_bytes: int = 0
    disk_bytes: int = 0
    transfer_ns: int = 0  # spent waiting for experts, or a window's rows of the tables, to arrive
    cpu_ns: int = 0  # spent by the GPU waiting for the CPU's experts
    host_ns: int = 0  # spent by Python describing the step
    busy_ns: int = 0  # the whole time, which includes the three above
    lent_bytes: int = 0  # the size of the expert frames that it took out of service

    @classmethod
    def of_waiting(cls, seconds: float) -> "Cost":
        nanoseconds = int(1e9 * seconds)
        return cls(transfer_ns=nanoseconds, busy_ns=nanoseconds)

    def plus(self, other: "Cost") -> "Cost":
        return Cost._make(map(operator.add, self, other))

    def minus(self, other: "Cost") -> "Cost":
        return Cost._make(map(operator.sub, self, other))


@dataclass(slots=True)
class Result:
    """The outcome of some work. Nothing is committed: each sequence's memory still has the length that it had."""

    tokens: list[int]  # one for each `SampleSpec`, in the order of the items
    cost: Cost
    confidences: Sequence[float] = ()  # After a `DraftStep`, the probability of each token.
    window_progress: int | None = None  # While a window stays open, the work done on its sequence, counted in tokens.
    embeddings: Embeddings | None = None  # The result of an `Encode`.
