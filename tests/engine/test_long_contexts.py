"""KV in int8 and in RAM, pages that sequences share, and prompts that leave answers their turn."""

import numpy as np
import pytest
from support.cached import ATTENTION, HYBRID, Talker, path_of, text
from support.converted import TOKENS, tiny_file
from support.steps import logits, running

from outcrop.config import Config
from outcrop.engine.request import Progress, Token
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.planner import make_plan
from outcrop.runner.devices import imagine_gpus
from outcrop.runner.recorder import Recorder, declare

STEPS = [(40, 3), (1, 1), (3, 1), (1, 1)]


def read(name, **options):
    with running(tiny_file(name), prefill=64, **options) as runner:
        return np.concatenate(logits(runner, [TOKENS[:90], TOKENS[50:62]], STEPS)), runner.plan.needs


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [HYBRID, ATTENTION])
def test_int8_is_close_and_about_half_the_size(gpu, name, device):
    (exact, wide), (found, narrow) = read(name, kv="fp16"), read(name, kv="int8", device=device)
    assert 1e-4 < np.median(np.abs(found - exact).max(1)) < 0.03 * exact.std() * 3 and narrow.kv < 0.65 * wide.kv


@pytest.mark.parametrize(("device", "kv"), [("cpu", "fp16"), ("cuda", "fp16"), ("cuda", "int8")])
def test_kv_in_ram_changes_no_bit(gpu, device, kv):
    """The two sequences' blocks fight for the places of one hot page."""
    (expected, near), (found, far) = (read(HYBRID, device=device, kv=kv, kv_resident=n) for n in (512, 64))
    assert found.tobytes() == expected.tobytes()
    assert not near.host_kv and far.kv < near.kv / 2 < far.host_kv


def test_hot_blocks_of_another_conversation_are_forgotten(gpu):
    with Talker(HYBRID, device="cuda", kv_resident=64, parallel=1, spec=0) as talker:
        first = talker.ask(text(0, 14), 2)
        talker.ask(text(1, 14), 2)
        assert talker.ask([*first.history, 1], 2).cached == 15


@pytest.mark.parametrize("name", [HYBRID, ATTENTION])
def test_running_sequences_share_the_pages_of_a_prefix(name, caplog):
    """Three prompts of 340 tokens run at once in a context of 512."""
    with Talker(name, parallel=3, prompt_cache_root=64) as talker:
        prompts, busy = [text(0, 330) + text(seed, 10) for seed in range(1, 5)], set()
        talker.ask(prompts.pop(), root=330)

        def watch(event):
            busy.add(sum(slot.busy for slot in talker.scheduler.slots()))

        replies = [talker.send(prompt, 30, watch, root=330) for prompt in prompts]
        assert [talker.check(reply).cached for reply in replies] == [330] * 3 and 3 in busy
        # One of them now leaves the prefix inside a shared page, which the others must not notice.
        talker.ask(text(0, 100) + text(9, 200), slot=0)
        assert all(talker.ask([*reply.history, 1]).cached == 369 for reply in replies)
    assert "context is full" not in caplog.text


@pytest.mark.parametrize("window", [0, 512])
def test_a_slow_prompt_leaves_an_answer_its_turn(monkeypatch, window):
    """Every step overruns, so the prompt moves by the least that it can between two tokens."""
    monkeypatch.setattr("outcrop.engine.batching.MAX_DECODE_STALL_SECONDS", 1e-6)
    with Talker(HYBRID, prefill=64, prefill_window=window, max_context=1024, spec=0) as talker:
        order, prompt = [], []

        def start_prompt(event):
            order.extend(["token"] * isinstance(event, Token))
            if order and not prompt:
                prompt.append(talker.send(text(1, 400), 1, lambda e: order.extend([e] * isinstance(e, Progress))))

        talker.check(talker.send(text(0, 5), 200, start_prompt))
        talker.check(prompt[0])
    done = [event.processed for event in order if event != "token"]
    assert max(np.diff(done[2:])) <= 18 and order[: order.index(Progress(400, 400))].count("token") >= len(done) - 1


@pytest.mark.parametrize("window", [0, 32])
def test_long_and_short_prompts_take_turns(window):
    """The long one comes first. It ends after the first short one, and long before the last."""
    with Talker(HYBRID, prefill=16, prefill_window=window, parallel=2) as talker:
        ended = []

        def send(seed, length):
            return talker.send(text(seed, length), 1, lambda event: ended.extend([seed] * isinstance(event, Token)))

        # The engine sees them all at once.
        replies = talker.scheduler.call(lambda: [send(0, 200), *(send(seed, 32) for seed in range(1, 13))])
        for reply in replies:
            talker.check(reply)
    assert 3 < ended.index(0) < 9


def test_no_room_for_conversations_is_said_once_if_it_was_chosen(caplog):
    with Talker(HYBRID, parallel=1, cache_ram=0) as talker:
        for seed in range(4):
            talker.ask(text(seed, 20))
    assert caplog.text.count("loses its slot") == 1


@pytest.mark.parametrize("change", [{"kv": "int8"}, {"kv_resident": 1024}, {"spec": 0}], ids=str)
def test_a_plan_that_just_overflows_advises_a_smaller_cache_or_no_drafts(change):
    def plan(gib, **options):
        config = Config(max_context=4096, vram_budget_gib=gib, prefill=1, **options)
        ((backend, hardware),) = imagine_gpus(config)
        declared = declare(file, config)
        recorder = Recorder(declared, backend, hardware.threads, declared.step_samples)
        return make_plan(recorder.needs, hardware, config)

    with ModelFile(path_of("qwen4exp+head")) as file:
        budget = (plan(0.001, **change).vram * 3 + plan(0.001).vram) / 4 / 2**30
        (warning,) = (each for each in plan(budget).warnings if each.kind == "vram")
        assert change in warning.advice and all(each.kind != "vram" for each in plan(budget, **change).warnings)
