"""A conversation's state by reference: the form that RAM, the disk and slot files have in common."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError

Key = bytes  # names one immutable blob by what it holds: a hash of the shape, its kind and the tokens up to its end
Blobs = Mapping[Key, NDArray[np.uint8]]


class CacheError(OutcropError):
    """Stored state cannot be read or written. The engine is unharmed."""


@dataclass(frozen=True)
class Shape:
    """State is only ever used by an engine of the same shape."""

    fingerprint: str  # hex; of the weights, the KV format, the rope settings and the layout of the blobs
    model: str  # a name to show
    page_bytes: int
    state_bytes: int  # 0 for a model without recurrent state, which needs no checkpoints


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: NDArray[np.int32]
    pages: tuple[Key, ...]  # one per 64 tokens; the last may be part full
    checkpoints: Mapping[int, Key]  # recurrent state after that many tokens
    root: int = 0  # the end of the system prompt and tools, or 0
