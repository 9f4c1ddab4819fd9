"""What is reused, and what survives. `Talker.ask` also compares every answer with a cold one."""

import shutil

import numpy as np
import pytest
from support.cached import ATTENTION, HYBRID, Talker, text

from outcrop.cache.query import Query
from outcrop.cache.snapshot import CacheError
from outcrop.engine.request import Progress, SlotInfo, Token
from outcrop.errors import RequestError

A, B, SYSTEM = text(1, 150), text(2, 130), text(3, 70)
both = pytest.mark.parametrize("name", [HYBRID, ATTENTION])


@both
@pytest.mark.parametrize("window", [0, 64])
@pytest.mark.parametrize(("parallel", "slot"), [(1, None), (3, None), (3, 1)])
def test_conversations_take_turns(name, window, parallel, slot):
    with Talker(name, parallel=parallel, prefill_window=window) as talker:
        a, b = talker.ask(A, slot=slot), talker.ask(B, slot=slot)
        for first in (a, b, a):
            reply = talker.ask(first.history + text(len(first.history), 9), slot=slot)
            assert reply.cached >= len(first.history) - 1
            assert reply.cached + reply.timings.prompt_n == len(reply.request.prompt)
        assert (a.cached, talker.ask(A).cached, talker.ask(A, slot=0).cached) == (0, len(A) - 1, len(A) - 1)


@pytest.mark.parametrize("name", [HYBRID, "qwen35moe"])
def test_history_without_its_thinking_resumes_before_the_turn(name):
    with Talker(name, parallel=1) as talker:
        talker.ask(A, 20, turns=[144])
        assert talker.ask(A[:147] + B[:30], turns=[144, 170]).cached == 144


def test_an_early_turn_can_be_changed_after_many():
    with Talker(HYBRID, parallel=1, prompt_cache=6) as talker:
        history, turns = A, []
        for turn in range(30):
            turns.append(len(history) + 4)
            history = talker.send(history + text(turn, 6), 2, turns=turns[:]).wait().history
        for turn in (20, 4):
            assert turns[max(turn - 12, 0)] <= talker.ask(history[: turns[turn]] + B[:9]).cached <= turns[turn]


def test_a_branch_gets_a_checkpoint_and_shares_its_pages():
    with Talker(HYBRID, parallel=1) as talker:
        prompts = [A + text(seed, 30) for seed in (4, 5, 6)]
        assert [talker.ask(prompt).cached for prompt in prompts * 2] == [0, 0, 150, 179, 179, 179]
        nearest = talker.inside(lambda cache: cache.nearest(np.array(A, np.int32)))
        assert len({key for snapshot in nearest for key in snapshot.pages}) == 5


@both
def test_one_shot_requests_leave_no_trace(name):
    with Talker(name, parallel=1) as talker:
        first = talker.ask(A)
        before = talker.inside(lambda cache: cache.used_ram_bytes)
        assert [talker.ask(prompt, 1, cache_prompt=False).cached for prompt in (A, B, B)] == [0, 0, 0]
        assert talker.inside(lambda cache: cache.used_ram_bytes) == before
        assert talker.scheduler.slots() == [SlotInfo(0, 0, False)]
        assert talker.reusable(B) == 0
        assert talker.ask(first.history).cached == len(first.history) - 1


@both
def test_one_turn_prompts_go_first_and_the_root_last(name):
    with Talker(name, parallel=1, cache_ram=2, prompt_cache_root=70) as talker:
        chat = talker.ask(text(9, 60), turns=[20, 59])
        replies = [talker.send(SYSTEM + text(seed, 40), root=70).wait() for seed in range(10, 50)]
        assert all(70 <= reply.cached < 73 for reply in replies[1:])
        assert talker.ask(replies[0].history, root=70).cached == 70
        assert talker.ask(chat.history).cached == len(chat.history) - 1


@both
def test_a_running_sequence_lends_its_prefix(name):
    with Talker(name, parallel=2, prompt_cache_root=1) as talker:
        sent = []

        def join(event):
            if isinstance(event, Token) and not sent:
                sent.append(talker.send(SYSTEM + B, root=70))

        talker.ask(SYSTEM + A, 30, join, root=70)
        assert talker.check(sent[0]).cached == 70


@both
@pytest.mark.parametrize("window", [0, 64, 256])
def test_a_cancelled_prompt_resumes(name, window):
    with Talker(name, parallel=2, prefill_window=window) as talker:
        prompt = text(7, 240)
        first = talker.ask(prompt, until=lambda event: isinstance(event, Progress) and event.processed >= 100)
        assert first.reason == "cancelled" and not any(slot.busy for slot in talker.scheduler.slots())
        retry = talker.ask(prompt)
        assert 100 <= retry.cached == retry.events[0].cached < 240
        assert talker.ask(prompt).cached == 239


def test_an_answer_that_starts_a_page_after_a_window():
    with Talker(HYBRID, parallel=1, prefill_window=256) as talker:
        assert talker.ask(A[:128], cache_prompt=False).tokens == talker.ask(A[:128]).tokens
        assert talker.ask(A[:128]).cached == 127  # which has no window


def test_a_paused_window_gives_way_to_another_prompt():
    with Talker(HYBRID, parallel=2, prefill_window=64) as talker:
        talker.ask(A, until=lambda event: isinstance(event, Progress) and event.processed >= 80)
        assert (talker.ask(B).cached, talker.ask(A).cached) == (0, 64)


@both
def test_a_sequence_that_gives_way_resumes(name, caplog):
    with Talker(name, parallel=2, max_context=192, spec=0) as talker:
        runner, rows = talker.scheduler.runner, []
        run = runner.run
        runner.run = lambda step, *rest: rows.extend(item.count for item in step.items) or run(step, *rest)
        for reply in talker.inside(lambda _: [talker.send(prompt[:100], 60) for prompt in (A, B)]):
            talker.check(reply)
        assert "context is full" in caplog.text and sum(rows) == 2 * 159


@both
def test_without_ram_slots_still_serve_and_a_loss_is_logged(name, caplog):
    with Talker(name, parallel=2, max_context=192, cache_ram=0) as talker:
        first = talker.ask(A)
        assert talker.ask(first.history).cached == len(first.history) - 1 and not caplog.text
        talker.ask(B)
        assert "--cache-ram" in caplog.text and talker.ask(A).cached == 0


def test_checkpoints_serve_a_slot_whose_pages_do_not_fit_in_ram(monkeypatch):
    with Talker(HYBRID, parallel=2) as talker:
        monkeypatch.setattr("outcrop.cache.arena.Arena.states_beside", lambda self, pages: -1 if pages else 4)
        assert [talker.ask(A).cached for _ in range(3)] == [0, 149, 149]


@both
def test_the_disk_serves_only_the_same_format_and_only_what_is_sound(name, tmp_path, caplog):
    with Talker(name, cache_spill_mib=64, cache_dir=(folder := tmp_path / "store")) as talker:
        history = talker.ask(A).history
        talker.restart(kv="f32")
        assert talker.send(history).wait().cached == 0
        talker.restart()
        assert talker.ask(history).cached == len(history) - 1
        history = talker.ask(B).history
        talker.restart()
        for path in set(folder.glob("*/*")) - set(folder.glob("*/*.manifest")):
            path.write_bytes(bytes(path.stat().st_size))
        assert talker.ask(history).cached == 0 and "read afresh" in caplog.text
        talker.restart()
        shutil.rmtree(folder)
        assert talker.ask(A).cached == 0


@both
def test_slot_files(name, tmp_path):
    with Talker(name, parallel=2, cache_spill_mib=64) as talker:
        first, path = talker.ask(A, slot=0), tmp_path / "a"
        saved = talker.scheduler.save_slot(0, path)
        assert saved == (153, path.stat().st_size) and talker.scheduler.erase_slot(0) == 153
        assert talker.ask(A).cached == 0
        talker.restart(cache_spill_mib=0)
        assert talker.scheduler.restore_slot(1, path) == saved
        assert talker.scheduler.slots() == [SlotInfo(0, 0, False), SlotInfo(1, 153, False)]
        path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(CacheError):
            talker.scheduler.restore_slot(1, path)
        assert (talker.ask(first.history, slot=1).cached, talker.ask(A).cached) == (153, 149)


def test_a_restore_without_room_leaves_the_slot_alone(tmp_path):
    def restore_beside_a_running_request(cache):
        running = cache.acquire(Query(text(4, 300), 300, use_cache=False))
        with pytest.raises(RequestError, match="no room"):
            cache.restore(0, tmp_path / "a")
        cache.release(running, [])

    with Talker(HYBRID, parallel=2, max_context=384) as talker:
        talker.ask(A, slot=0)
        talker.scheduler.save_slot(0, tmp_path / "a")
        talker.ask(B[:20], slot=0)
        before = talker.scheduler.slots()
        talker.inside(restore_beside_a_running_request)
        assert talker.scheduler.slots() == before


def test_bad_slots_are_refused(tmp_path):
    with Talker(HYBRID, parallel=2) as talker:
        for slot in (-1, 2):
            with pytest.raises(RequestError, match="no slot"):
                talker.send(A, slot=slot)
            with pytest.raises(RequestError, match="no slot"):
                talker.scheduler.erase_slot(slot)
        with pytest.raises(RequestError, match="no conversation"):
            talker.scheduler.save_slot(0, tmp_path / "a")


@pytest.mark.parametrize(("pinned", "window"), [(True, 0), (True, 16), (False, 0)])
def test_on_a_gpu(watched_gpu, monkeypatch, pinned, window):
    monkeypatch.setattr("outcrop.runner.device_copier.BOUNCE_BYTES", 4096)
    options = {"device": "cuda", "parallel": 1, "cache_ram": 8, "prefill": 4 if window else 16}
    options["pinned_budget_gib"] = None if pinned else 7 / 1024
    with Talker("qwen4exp-small", prompt_cache_root=1, prefill_window=window, **options) as talker:
        first = talker.send(A[:12], 2, root=3, turns=[9]).wait()
        prompts = B[:3], first.history, A[:12], A[:10], A[:3] + B[:2]
        assert [talker.ask(prompt, 1).cached for prompt in prompts] == [0, 13, 11, 9, 3]


@pytest.mark.parametrize("window", [0, 96])
@pytest.mark.parametrize("name", [HYBRID, ATTENTION])
def test_requests_that_start_together_read_their_shared_prefix_once(name, window):
    with Talker(name, max_context=1024, prefill_window=window) as talker:
        # The engine sees all three at once.
        replies = talker.scheduler.call(lambda: [talker.send([*text(1, 200), 300 + i, *text(i, 20)]) for i in range(3)])
        assert [talker.check(reply).cached for reply in replies] == [0, 200, 200]
