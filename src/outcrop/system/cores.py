"""Which cores the workers get, on a system that has to be told. Windows has groups of up to 64 logical processors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

MIN_FAST_CORES = 4  # A laptop with two performance cores has most of its speed in the others.


class Processor(NamedTuple):
    """A logical processor. Its number and its core's count within its group."""

    group: int
    number: int
    core: int
    speed: int  # It is a rank, and 0 for the slowest kind of core.


class Affinity(NamedTuple):
    group: int
    mask: int


def fast_cores(processors: Sequence[Processor]) -> list[Affinity]:
    """The physical cores of the fastest kind, and of the next kinds while those are too few."""
    masks = defaultdict[tuple[int, int], int](int)
    for speed in sorted({each.speed for each in processors}, reverse=True):
        if len(masks) >= MIN_FAST_CORES:
            break
        for each in processors:
            if each.speed == speed:
                masks[each.group, each.core] |= 1 << each.number
    return [Affinity(group, mask) for (group, _), mask in masks.items()]


def affinities(processors: Sequence[Processor]) -> list[Affinity]:
    """Where each worker may run: on any fast core of one group, which gets as many workers as it has such cores."""
    cores = fast_cores(processors)
    masks = defaultdict[int, int](int)
    for core in cores:
        masks[core.group] |= core.mask
    return [Affinity(core.group, masks[core.group]) for core in cores]
