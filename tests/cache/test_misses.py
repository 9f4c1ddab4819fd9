"""The reason that the engine gives for each prompt's reuse."""

import numpy as np
import pytest
from support.cached import ATTENTION, HYBRID, Talker, text
from support.scripted import PATIENCE

from outcrop.cache import misses
from outcrop.cache.identity import Namespace
from outcrop.cache.index import PrefixIndex
from outcrop.cache.snapshot import Snapshot
from outcrop.engine.request import Progress

A, B = text(1, 150), text(2, 130)
both = pytest.mark.parametrize("name", [HYBRID, ATTENTION])


def why(talker, prompt, **fields):
    reply = talker.send(prompt, 2, **fields).wait()
    row = talker.scheduler.monitor.requests()[0]
    assert (row["prompt"], row["reused"], row["answer"]) == (len(prompt), reply.cached, 2)
    return "{kind}: {detail}".format(**row["why"])


@both
def test_hits_and_requests_that_could_not_hit(name):
    with Talker(name) as talker:
        assert why(talker, A).startswith("new:") and why(talker, B).startswith("new:")
        assert why(talker, A) == "hit: repeats a known conversation"
        assert why(talker, talker.send(A).wait().history + B) == "hit: continues a known conversation"
        assert why(talker, A, cache_prompt=False).startswith("opted out:")
        talker.restart(prompt_cache=0)
        assert why(talker, A).startswith("off:")


def test_an_edit_is_located():
    with Talker(ATTENTION) as talker:
        why(talker, A)
        assert why(talker, A[:100] + B) == "diverged: leaves the nearest conversation after token 100 of 151"


def test_recurrent_state_needs_a_checkpoint_where_it_diverges():
    with Talker(HYBRID) as talker:
        why(talker, A, turns=[60])
        assert why(talker, A[:100] + B).endswith("token 100 of 151, and the last checkpoint before that is at 60")
        assert why(talker, A[:100] + B[1:]).startswith("diverged:")  # the branch has got one
        assert why(talker, A[:20] + B).endswith("no checkpoint stands before that")


@both
def test_a_new_conversation_leaves_the_others_at_their_root(name):
    with Talker(name, prompt_cache_root=1) as talker:
        why(talker, A, root=70)
        assert why(talker, A[:70] + B, root=70).endswith("after token 70 of 151")


@both
def test_eviction_from_ram(name):
    with Talker(name, parallel=1, cache_ram=1) as talker:
        why(talker, A)
        for seed in range(10, 200):
            why(talker, text(seed, 99))
            if talker.reusable(A) < 149:
                break
        assert why(talker, A[:3] + B).startswith("new:")  # a chance likeness is not blamed on the eviction
        said = why(talker, A)
        assert said.startswith("evicted: a conversation that had 149 of its tokens was lost")
        assert "s ago, --cache-ram was full when one of" in said


def test_eviction_by_count_and_then_from_the_disk(monkeypatch, tmp_path):
    monkeypatch.setattr("outcrop.cache.ram.MAX_ENTRIES", 1)
    with Talker(ATTENTION, parallel=1) as talker:
        assert "as many conversations as it may when one of 131" in [why(talker, each) for each in (A, B, A)][-1]
        talker.restart(cache_spill_mib=1, cache_dir=tmp_path)
        for prompt, kind in (A, "new:"), (B, "new:"), (A, "hit:"):  # the disk has it
            assert why(talker, prompt).startswith(kind)
            talker.flush()
        for seed in range(10, 200):
            why(talker, text(seed, 150))
            talker.flush()
            if talker.reusable(A) < 149:
                break
        assert why(talker, A).endswith("--cache-spill-mib or the disk was full when one of 151 tokens needed room")


@both
def test_a_lost_slot_an_erased_one_and_a_damaged_file(name, tmp_path):
    with Talker(name, parallel=1, cache_ram=0) as talker:
        history = talker.send(A).wait().history
        why(talker, B)
        assert why(talker, history).endswith("it lost its slot and did not fit --cache-ram")
        talker.restart(cache_ram=8, cache_spill_mib=64, cache_dir=tmp_path)
        why(talker, history)
        talker.scheduler.erase_slot(0)
        assert why(talker, history).endswith("its slot was erased")
        history = talker.send(B).wait().history
        talker.restart(cache_ram=8, cache_spill_mib=64, cache_dir=tmp_path)
        for path in set(tmp_path.glob("*/*")) - set(tmp_path.glob("*/*.manifest")):
            path.write_bytes(bytes(path.stat().st_size))
        assert why(talker, history).endswith("could not be loaded")


def test_watching_keeps_a_paused_window(monkeypatch):
    monkeypatch.setattr("outcrop.engine.monitor.LOOK_SECONDS", PATIENCE)
    with Talker(HYBRID, parallel=2, prefill_window=256) as talker:
        prompt = text(7, 240)
        talker.send(prompt, until=lambda event: isinstance(event, Progress)).wait()
        assert talker.scheduler.monitor.experts() is not None
        assert why(talker, prompt) == "hit: takes over a cancelled prompt"


@pytest.mark.parametrize(("length", "kept"), [(10, misses.MAX_LOSSES), (misses.MAX_LOST_TOKENS // 4, 4)])
def test_the_record_of_losses_is_bounded(length, kept):
    losses = misses.Losses(PrefixIndex())
    tokens = np.arange(length + 300, dtype=np.int32)
    for number in range(300):
        losses.add(Snapshot(tokens[number:][:length], (), {}), "ram")
    remembered = [number for number in range(300) if losses.usable_by(tokens[number:][:5], Namespace(), False)]
    assert remembered == list(range(300 - kept, 300))
