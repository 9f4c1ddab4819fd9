import random

import pytest
from support.steps import NoTenant

from outcrop.kernels.args import PAGE
from outcrop.memory.pools import PagePool, SequenceMemory


@pytest.mark.parametrize("seed", range(5))
def test_no_page_is_lost_shared_or_needlessly_refused(seed):
    rng = random.Random(seed)
    pages = rng.randint(4, 8)
    pool = PagePool(pages, NoTenant())
    memories = [SequenceMemory([]) for _ in range(rng.randint(2, 4))]
    outcomes = set()
    for _ in range(1000):
        length = rng.randint(1, 5) * PAGE - rng.choice([0, 1, PAGE - 1])
        memory = rng.choice(memories)
        before = memory.pages.copy()
        if rng.random() < 0.6:
            room = (len(pool.free) + len(before)) * PAGE
            grown = pool.grow(memory, length)
            outcomes.add(grown)
            assert grown == (length <= room)
            assert memory.pages[: len(before)] == before
            assert len(memory.pages) == max(len(before), -(-length // PAGE) if grown else 0)
        else:
            length = rng.choice([0, length])
            pool.trim(memory, length)
            assert memory.pages == before[: -(-length // PAGE)]
        assert sorted(pool.free + [page for each in memories for page in each.pages]) == list(range(pages))
    assert outcomes == {True, False}


def test_a_commit_swaps_the_state_buffers_unless_the_step_wrote_in_place():
    memory = SequenceMemory([4, 7], in_place_tokens=2)
    assert (memory.target(2), memory.target(3)) == (4, 7)
    memory.commit(2)
    assert (memory.slots, memory.length) == ([4, 7], 2)
    memory.commit(3)
    assert (memory.slots, memory.length) == ([7, 4], 5)
