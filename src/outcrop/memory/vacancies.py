"""Where the KV cache and the recurrent state have room for expert frames, while no sequence uses them."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.memory import ALIGNMENT, SLACK, Array, ceil_div
from outcrop.memory.layout import Layout


class Unit(Enum):
    """What sequences are given. Those of each kind are numbered from 0."""

    PAGE = 0
    STATE_BUFFER = 1


@dataclass(frozen=True, eq=False)
class Vacancy:
    """Room for one more frame in every layer, for as long as none of those pages or state buffers is in use."""

    unit: Unit
    numbers: range
    frames: tuple[Array, ...]

    @cached_property
    def addresses(self) -> NDArray[np.int64]:
        """Those of the frames. The layout must have been allocated."""
        return np.array([frame.address for frame in self.frames], np.int64)


class Tenant(Protocol):
    """Makes use of the pages and state buffers that no sequence has. At first they all count as in use."""

    @property
    def wants_room(self) -> bool:
        """Whether it could use more than it has been left."""

    def mark_unused(self, unit: Unit, numbers: Collection[int]) -> None:
        """Their contents may be overwritten from the next work on. It does not touch the device."""

    def mark_used(self, unit: Unit, numbers: Collection[int]) -> None:
        """It must be called between steps, before they are written. Whatever the tenant left in them is zeroed."""


class _Strip(NamedTuple):
    """An array with a part for each page or state buffer."""

    array: Array
    unit_bytes: int


def vacancies(layout: Layout) -> list[Vacancy]:
    """No two overlap. Sequences get the lowest numbers first, so the list begins with those that they need last."""
    sizes = [layer.nbytes for layer in layout.experts]
    if not sizes:
        return []
    counts = {Unit.PAGE: layout.capacity.pages, Unit.STATE_BUFFER: layout.capacity.all_states}
    strips = {
        Unit.PAGE: [_Strip(cache, page_bytes) for cache, page_bytes in layout.paged if cache.region is layout.kv],
        Unit.STATE_BUFFER: [_Strip(Array(layout.state, 0), layout.state_bytes)] if layout.state_bytes else [],
    }
    found = [each for unit in Unit if strips[unit] for each in _carve(unit, counts[unit], strips[unit], sizes)]
    return sorted(found, key=lambda each: each.numbers.start / counts[each.unit], reverse=True)


def _carve(unit: Unit, count: int, strips: Sequence[_Strip], sizes: Sequence[int]) -> Iterator[Vacancy]:
    """Cuts frames off the strips' ends. All strips shrink at one pace, so that a vacancy spans few numbers."""
    ends = [max(count * strip.unit_bytes - SLACK, 0) // ALIGNMENT * ALIGNMENT for strip in strips]
    largest = max(sizes)

    def rank(index: int) -> tuple[float, int]:
        return (largest - ends[index]) / strips[index].unit_bytes, index

    queue = sorted(map(rank, range(len(strips))))
    while True:
        frames = []
        first = count
        stop = 0
        for size in sizes:
            _, index = queue[0]
            array, unit_bytes = strips[index]
            if ends[index] < size:
                return
            stop = max(stop, ceil_div(ends[index], unit_bytes))
            ends[index] -= size
            first = min(first, ends[index] // unit_bytes)
            frames.append(array.at(ends[index]))
            heapq.heapreplace(queue, rank(index))
        yield Vacancy(unit, range(first, stop), tuple(frames))
