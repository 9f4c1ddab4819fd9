"""Short steps append to the rings of sliding windows in place. What was committed or cached must outlast that."""

import pytest
from support.cached import Talker, text
from support.converted import tiny_file
from support.steps import Talk, logits, running

from outcrop.runner.work import BatchItem, WindowTurn

MODEL = "gemma4"


@pytest.mark.parametrize("count", [1, 64, 65, 200])
def test_work_that_is_not_committed_changes_nothing(count):
    """The longest is cut into pieces that are each too long to append."""
    tokens = text(0, 122 + count)
    with running(tiny_file(MODEL), prefill=80, prefill_window=256, deterministic=True) as runner:
        expected = logits(runner, [tokens], [80])[0]
        talk = Talk(runner, tokens)
        talk.window(120)
        given_up = BatchItem(tokens[:120] + text(1, count), talk.memory, count)
        while runner.run(WindowTurn(given_up)).window_progress is not None:
            pass
        found = [talk.step(1), talk.window(count), talk.step(1)]
    assert [row.tobytes() for row in found] == [expected[at].tobytes() for at in (120, -2, -1)]


@pytest.mark.parametrize("pinned_gib", [None, 0], ids=["pinned", "unpinned"])
def test_checkpoints_reach_ram_before_the_next_request_takes_the_slot(gpu, pinned_gib):
    options = {"device": "cuda", "parallel": 1, "cache_ram": 8, "pinned_budget_gib": pinned_gib}
    with Talker("gpt_oss", **options) as talker:
        first = talker.send(text(0, 12), 2, turns=[4, 8])
        other = talker.send(text(1, 3), 1, cache_prompt=False)
        other.wait()
        history = first.wait().history
        assert talker.ask([*history, 1], 1).cached == len(history) - 1
        assert talker.ask([*history[:9], 1, 2], 1).cached == 8
