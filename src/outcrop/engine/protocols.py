"""What the scheduler asks of its neighbours. Tests give it stand-ins that need no weights."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from outcrop.cache.disk import EmbeddingStore
from outcrop.cache.query import Query
from outcrop.cache.slots import Slot
from outcrop.runner.work import Limits, ReadAhead, StatePlace, WindowCosts


class RunnerView(Protocol):
    """A `Runner` without `run`: the scheduler only says what is to be run."""

    @property
    def limits(self) -> Limits: ...

    @property
    def can_refill(self) -> bool: ...

    @property
    def window_costs(self) -> WindowCosts: ...

    def logits(self, sample: int) -> NDArray[np.float32]: ...

    def read_ahead(self, tokens: Sequence[int], start: int) -> ReadAhead: ...

    def close_window(self) -> None: ...


class SpareStates(Protocol):
    def borrow(self) -> list[int]: ...

    def claim(self, borrowed: Sequence[int], /) -> None: ...


class SlotCache(Protocol):
    """The part of `PromptCache` that running sequences use."""

    @property
    def states(self) -> SpareStates: ...

    @property
    def embeddings(self) -> EmbeddingStore | None: ...

    def acquire(self, query: Query, /) -> Slot | None: ...

    def grow(self, slot: Slot, length: int, /) -> bool: ...

    def shared_prefix(self, query: Query, slot: Slot, /) -> int: ...

    def add_checkpoint(self, slot: Slot, position: int, /) -> None: ...

    def checkpoints_due(self, slot: Slot, count: int, /) -> Mapping[int, StatePlace]: ...

    def commit(self, slot: Slot, count: int, state: int | None = None, /) -> None: ...

    def release(self, slot: Slot, tokens: Sequence[int], /) -> None: ...
