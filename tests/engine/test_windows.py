"""Windows, loans and the disk through the scheduler, on plans that the planner made."""

import os
import shutil
import threading
from concurrent.futures import Executor, Future
from contextlib import closing

import pytest
from support.converted import TOKENS, tiny_file
from support.steps import Talk, running
from support.waiting import eventually
from test_loop import Answer, greedy, serving

from outcrop import system
from outcrop.config import Config
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Failed, Finished, Progress, Token
from outcrop.errors import ModelError, OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.needs import GIB
from outcrop.memory.plan.plan import Plan

MODEL, LAYERS, LONG = "qwen4exp-small", 4, TOKENS[:90]


def alone(request, **options):
    with serving(MODEL, prefill_window=0, **options) as scheduler:
        return Answer(scheduler, request).tokens


def progress(answer):
    return [event.processed for event in answer.of(Progress)]


def timings(answer):
    return answer.of(Finished)[0].timings


def share_of_experts(share, name=MODEL):
    """In GiB."""
    with ModelFile(tiny_file(name)) as file:
        return share * sum(tensor.nbytes for key, tensor in file.tensors.items() if "_exps" in key) / GIB


class InlineExecutor(Executor):
    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.fixture
def a_layer_each_turn(monkeypatch):
    """Makes a window's turns the same on a machine of any speed, with one segment.

    Its rows and experts are never late, no turn runs out of time, and a turn earns decoding at most one step.
    """
    for module in ("runner", "segment_runner"):
        monkeypatch.setattr(f"outcrop.runner.{module}.fixed_pool", lambda size, name: InlineExecutor())
    monkeypatch.setattr("outcrop.engine.batching.MAX_DECODE_STALL_SECONDS", 1e6)
    monkeypatch.setattr("outcrop.engine.batching.DECODE_SHARE", 1e-12)
    monkeypatch.setattr("outcrop.engine.batching.MAX_DECODE_DEBT_SECONDS", 0.0)


@pytest.mark.parametrize("window", [1, 7, 40, 89, 256])
def test_windows_give_the_same_tokens_and_steady_progress(window):
    with serving(MODEL, prefill_window=window) as scheduler:
        answer = Answer(scheduler, greedy(LONG))
        assert answer.tokens == alone(greedy(LONG)) and scheduler.plan.segments[0].window_tokens == window
    assert progress(answer) == sorted(set(progress(answer))) and progress(answer)[-1] == len(LONG)


@pytest.mark.usefixtures("a_layer_each_turn")
def test_another_stream_decodes_between_layers():
    with serving(MODEL, prefill_window=256, prompt_cache=0) as scheduler:
        talker = Answer(scheduler, greedy(TOKENS[:5], 30), Token)
        counts = []
        reader = Answer(scheduler, greedy(LONG), watch=lambda event: counts.append(len(talker.events)))
        talker.resume.set()
        assert (talker.tokens, reader.tokens) == (alone(greedy(TOKENS[:5], 30)), alone(greedy(LONG)))
    assert progress(reader) == [22, 45, 67, 90]
    assert len(set(counts[:LAYERS])) == LAYERS


@pytest.mark.usefixtures("a_layer_each_turn")
def test_cancelling_takes_effect_between_layers():
    with serving(MODEL, prefill_window=256, parallel=1) as scheduler:
        first = Answer(scheduler, greedy(LONG), Progress)
        second = Answer(scheduler, greedy(LONG))
        first.cancel(), first.resume.set()
        assert (first.reason, first.tokens, progress(first)) == ("cancelled", [], [22])
        assert second.tokens == alone(greedy(LONG))


def refuses(loop):
    """Whether it is closing. If it is not, the request that asked is cancelled before it can run."""
    try:
        loop.submit(greedy(), lambda event: None)()
    except OutcropError:
        return True
    return False


@pytest.mark.usefixtures("a_layer_each_turn")
def test_closing_ends_an_open_window():
    with serving(MODEL, prefill_window=256) as scheduler:
        answer = Answer(scheduler, greedy(LONG), Progress)
        closer = threading.Thread(target=scheduler.close)
        closer.start()
        eventually(lambda: refuses(scheduler))
        answer.resume.set()
        closer.join()
    assert (answer.reason, answer.tokens, progress(answer)) == ("cancelled", [], [22])


@pytest.mark.usefixtures("a_layer_each_turn")
def test_a_window_that_gives_way_is_read_again(caplog):
    """The pool has three pages, and the older sequence needs its second while the window holds two."""
    older = greedy(TOKENS[:61], 10)
    with serving(
        MODEL, prefill=64, prefill_window=128, max_context=128, parallel=2, prompt_cache=0, spec=0
    ) as scheduler:
        first = Answer(scheduler, older, Token)
        second = Answer(scheduler, greedy(LONG))
        first.resume.set()
        assert (first.tokens, second.tokens) == (alone(older), alone(greedy(LONG)))
    assert "context is full" in caplog.text and progress(second) == [22, 45, 67, 90]


def test_a_window_finds_each_layers_experts_behind_a_dense_layer():
    path = tiny_file("glm4moe")
    options = {"prefill": 4, "prefill_window": 48, "deterministic": True, "parallel": 1}
    with running(path, **options) as runner:
        talk = Talk(runner, TOKENS)
        expected = [talk.step(4) for _ in range(10)][-1]
        budget = 0.7 * runner.plan.ram_experts / GIB
    with running(path, resident_budget_gib=budget, **options) as runner:
        assert Talk(runner, TOKENS).window(40).tobytes() == expected.tobytes()
        assert runner.total_cost.disk_bytes == runner.plan.needs.frame_bytes(runner.plan.ssd_frames) > 0


def test_each_window_reads_the_experts_on_the_disk_once():
    name, request = "qwen3moe", greedy(LONG, 4)
    with serving(name, prefill_window=0) as scheduler:
        expected = Answer(scheduler, request).tokens
    options = {"prefill_window": 48, "resident_budget_gib": share_of_experts(0.7, name), "parallel": 1}
    with serving(name, **options) as scheduler:
        answer, plan = Answer(scheduler, request), scheduler.plan.segments[0]
        assert answer.tokens == expected
        direct = scheduler.loaded.segments[0].disk.bypasses_page_cache and system.bytes_read()
    t = timings(answer)
    assert t.expert_disk_bytes == 2 * plan.needs.frame_bytes(plan.ssd_frames) > 0
    assert not direct or t.expert_disk_bytes <= t.os_read_bytes < 1.5 * t.expert_disk_bytes
    assert (t.expert_pcie_bytes, t.expert_refill_bytes, t.prompt_gpu_ms, t.expert_hit_rate) == (0, 0, 0, None)
    assert t.prompt_transfer_ms > 0 < t.prompt_cpu_ms and t.prompt_transfer_ms + t.prompt_cpu_ms <= t.prompt_ms


@pytest.mark.parametrize("window", [0, 256])
def test_a_file_that_is_cut_short_gives_a_clear_error(tmp_path, window):
    path = shutil.copy(tiny_file(MODEL), tmp_path / "m.gguf")
    config = Config(device="cpu", prefill=16, prefill_window=window, resident_budget_gib=share_of_experts(0.7))
    with ModelFile(path) as file, closing(EngineLoop.open(file, config)) as scheduler:
        scheduler.answers = []
        os.truncate(path, max(tensor.offset for key, tensor in file.tensors.items() if "_exps" in key))
        (failed,) = Answer(scheduler, greedy(LONG)).of(Failed)
    assert isinstance(failed.error, ModelError) and "m.gguf" in str(failed.error) and "whole" in str(failed.error)


@pytest.fixture
def lending(gpu):
    """Options under which the cache has all the room that is left, so that prompts must borrow."""
    options = {"device": "cuda", "prefill": 40, "prefill_window": 96, "parallel": 1}
    with serving(MODEL, expert_cache=48, **options) as scheduler:
        plan = scheduler.plan.segments[0]
    return options | {"vram_budget_gib": (plan.vram - plan.needs.frame_bytes(40)) / GIB}


def test_lent_slots_are_refilled_after_the_first_token_and_when_idle(lending, monkeypatch):
    monkeypatch.setattr(Plan, "extra_frames_per_layer", 0)  # Their bytes would count too.
    with serving(MODEL, **lending) as scheduler:
        runner, plan, prompt = scheduler.runner, scheduler.plan.segments[0], TOKENS[:50]
        kept = plan.window_frames(50)
        answer = Answer(scheduler, greedy(prompt, 1), Token)
        loans = scheduler.loaded.segments[0].loans
        assert loans.refill_bytes == 0 and loans.frames == kept < plan.cache_frames
        answer.resume.set()
        assert answer.tokens == alone(greedy(prompt, 1))
        eventually(lambda: runner.frames_in_service[0] == plan.cache_frames)
        assert timings(answer).expert_refill_bytes == loans.refill_bytes > 0
        assert timings(answer).expert_pcie_bytes == plan.needs.bytes_between(kept, plan.needs.all_frames)
        short = timings(Answer(scheduler, greedy(TOKENS[:3], 2)))
        assert short.expert_refill_bytes == 0 < short.expert_hit_rate


def test_vram_that_differs_from_the_plan_is_one_warning(lending, caplog):
    with serving(MODEL, prompt_cache=0, **lending) as scheduler:
        assert "in use" not in caplog.text
        scheduler.loaded.segments[0].device.first_free += GIB  # as if another program had taken that much
        for length in (41, 50):
            assert timings(Answer(scheduler, greedy(TOKENS[:length], 1))).expert_refill_bytes
    assert caplog.text.count("in use") == caplog.text.count("At a loan") == 1
