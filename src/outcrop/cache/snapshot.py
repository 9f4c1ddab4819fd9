"""A conversation's state by reference: the form that slots, RAM, the disk and slot files have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from outcrop.cache.identity import NO_TOKENS, Namespace, Tokens
from outcrop.errors import OutcropError
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div

Key = bytes
"""Names one blob, which is a KV page or a checkpoint, by what it holds. A blob never changes."""
Blobs = Mapping[Key, NDArray[np.uint8]]
Span = tuple[int, int]
"""The first position of a run of tokens, and the position after its last."""


class CacheError(OutcropError):
    """Stored state cannot be read or written. The engine is unharmed."""


@dataclass(frozen=True)
class Shape:
    """The kind of state that an engine computes. Engines with equal shapes can use each other's."""

    fingerprint: str
    """A hash, in hex, of the model's file, the KV format, the rope settings and the layout of the blobs."""
    model: str = field(compare=False)
    """A name to show."""
    page_bytes: int
    state_bytes: int
    """This is 0 for a model without recurrent state, which needs no checkpoints."""
    page_parts: tuple[tuple[int, int, int], ...] = field(default=(), compare=False)
    """The heads, rows and bytes per row of each layer's part of a page. Manifests do not record them."""


@dataclass(frozen=True)
class Outline:
    """What a conversation's requests have told the cache about its tokens."""

    first_message: Span = (0, 0)
    """From the end of the system prompt and tools, however short they are, to the first answer."""
    last_turn: int = 0
    """Where the next prompt resumes if the client changes the latest answer, or 0 if that is not known."""
    resumed: tuple[int, ...] = ()
    """The positions from which its requests have resumed."""
    answers: tuple[Span, ...] = ()
    """The tokens that the model generated. The last span includes `next_token`."""
    next_token: int | None = None
    """The model's last token, which no step has read, so that it has no state."""
    unrecorded: int = 0
    """How many tokens at its start come from a manifest that does not say which of them the model generated."""

    def up_to(self, length: int) -> "Outline":
        """The outline of the first `length` tokens."""
        return Outline(
            first_message=self.first_message,
            last_turn=self.last_turn if self.last_turn <= length else 0,
            resumed=tuple(position for position in self.resumed if position <= length),
            answers=tuple((start, min(end, length)) for start, end in self.answers if start < length),
            unrecorded=min(self.unrecorded, length),
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Tokens, and the keys of the blobs that hold their state. Two snapshots are equal only if they are one object."""

    tokens: Tokens
    pages: tuple[Key, ...]
    """One for every 64 tokens, of which the last may be part full. It is empty while the pages are in a slot only."""
    checkpoints: Mapping[int, Key]
    """The recurrent state after that many tokens."""
    root: int = 0
    """The end of a system prompt and tools that are worth keeping on their own, or 0."""
    namespace: Namespace = field(default_factory=Namespace)
    outline: Outline = field(default_factory=Outline)

    @property
    def keys(self) -> list[Key]:
        return [*self.pages, *self.checkpoints.values()]

    @property
    def is_root(self) -> bool:
        return self.root == len(self.tokens)

    @property
    def last_turn(self) -> int:
        """A prompt that has these tokens up to here continues or repeats this conversation."""
        return self.outline.last_turn or len(self.tokens)

    @property
    def all_tokens(self) -> Tokens:
        """With the model's last token."""
        if self.outline.next_token is None:
            return self.tokens
        return np.append(self.tokens, np.int32(self.outline.next_token))

    def up_to(self, length: int) -> "Snapshot":
        """The snapshot of the first `length` tokens. Its last page may hold later tokens too."""
        if length >= len(self.tokens):
            return self
        return replace(
            self,
            tokens=self.tokens[:length],
            pages=self.pages[: ceil_div(length, PAGE)],
            checkpoints={position: key for position, key in self.checkpoints.items() if position <= length},
            root=self.root if self.root <= length else 0,
            outline=self.outline.up_to(length),
        )


EMPTY = Snapshot(NO_TOKENS, (), {})
