"""Cuts one sequence's tokens into pieces, which pass through each layer one after another and are committed as one."""

from collections.abc import Sequence
from dataclasses import replace

from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import BatchItem


def cut(item: BatchItem, tokens: range, size: int) -> list[range]:
    """Cuts these of the item's tokens into runs of about that size. An image that must be read whole is not cut."""
    runs = []
    done = tokens.start
    while done < tokens.stop:
        count = item.images.whole_count(item.memory.length + done, min(size, tokens.stop - done))
        runs.append(range(done, done + count))
        done += count
    return runs


def piece(item: BatchItem, runs: Sequence[range], number: int, spare_state: int | None) -> BatchItem:
    """The item for one of the runs that cover its tokens. Only the last one samples.

    The recurrent state ends in the buffer that a commit expects. Until then it alternates between that one and the
    spare, if there is one. The committed state stays good, so the pieces can be given up at any time.
    """
    later = len(runs) - number - 1
    final = item.memory.target(item.count)
    other = final if spare_state is None else spare_state
    source, target = (final, other) if later % 2 else (other, final)
    if number == 0:
        source = item.memory.slots[0]
    run = runs[number]
    memory = SequenceMemory([source, target], item.memory.pages, item.memory.length + run.start)
    return replace(item, memory=memory, count=len(run), samples=() if later else item.samples)
