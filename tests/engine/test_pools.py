import random

import pytest

from outcrop.kernels.args import PAGE
from outcrop.memory.pools import Pools


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_lost_shared_or_needlessly_refused(seed):
    rng, outcomes = random.Random(seed), set()
    pages, places = rng.randint(4, 12), rng.randint(2, 4)
    pools, held = Pools(pages, 2 * places), []
    for _ in range(1000):
        length = rng.randint(1, 5) * PAGE - rng.choice([0, 1, PAGE - 1])
        room = (pages - sum(len(holding.pages) for holding in held)) * PAGE
        action = rng.choice(["open", "grow", "commit", "trim"]) if held else "open"
        if action == "open":
            holding = pools.open(length)
            assert bool(holding) == (len(held) < places and length <= room)
            outcomes.add((action, bool(holding)))
            if holding:
                assert 0 <= len(holding.pages) * PAGE - length < PAGE and holding.length == 0
                held.append(holding)
        elif action == "grow":
            before = list((holding := rng.choice(held)).pages)
            outcomes.add((action, grown := pools.grow(holding, length)))
            assert grown == (length <= room + len(before) * PAGE)
            assert holding.pages[: len(before)] == before
            assert len(holding.pages) == max(len(before), grown * -(-length // PAGE))
        elif action == "commit":
            (read, written), start = (holding := rng.choice(held)).slots, holding.length
            holding.commit(3)
            assert (holding.slots, holding.length) == ([written, read], start + 3)
        else:
            before = list((holding := rng.choice(held)).pages)
            pools.trim(holding, length := rng.choice([0, length]))
            assert holding.pages == before[: -(-length // PAGE)]
        assert sorted(pools.free_pages + [page for each in held for page in each.pages]) == list(range(pages))
        assert sorted(pools.free_slots + [slot for each in held for slot in each.slots]) == list(range(2 * places))
    assert len(outcomes) == 4
