"""What makes two positions the same to the cache: the ids up to them, and the namespace that they were computed in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import shake_256

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

NO_TOKENS: Tokens = np.zeros(0, np.int32)


@dataclass(frozen=True)
class Namespace:
    """The part of a position's identity that holds for its whole sequence."""

    scope: str = ""
    """Whose state it is. The empty scope belongs to a server's only user, who may use the state of every scope."""
    adapters: str = ""
    """A hash of whatever changes the weights for this sequence, such as adapters and their scales."""

    @property
    def users(self) -> set["Namespace"]:
        """The namespaces whose requests may use state that was computed in this one."""
        return {self, Namespace("", self.adapters)}


def may_see(scope: str, owner: str) -> bool:
    """Whether a client in `scope` may save or erase what belongs to the scope `owner`."""
    return scope in ("", owner)


def position_ids(tokens: Sequence[int], media: Mapping[range, bytes]) -> Tokens:
    """The ids that the cache compares, one for each position.

    `media` gives the hash of the content at positions that hold placeholders, as an image's do. Those positions get
    negative ids that are drawn from the hash, so they equal no token, and no position of other content.
    """
    ids = np.array(tokens, np.int32)
    for positions, digest in media.items():
        ids[positions.start : positions.stop] = media_ids(digest, len(positions))
    return ids


def media_ids(digest: bytes, count: int) -> Tokens:
    drawn = np.frombuffer(shake_256(digest).digest(4 * count), "<i4")
    ids: Tokens = drawn | np.iinfo(np.int32).min
    return ids


def common(a: Tokens, b: Tokens) -> int:
    """The length of the prefix that they share."""
    shortest = min(len(a), len(b))
    for end in (min(shortest, 64), shortest):  # Most pairs differ early.
        different = a[:end] != b[:end]
        if different.any():
            return int(different.argmax())
    return shortest
