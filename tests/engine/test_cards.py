"""A model dealt to several GPUs: emulators that refuse each other's pointers, or else the real card several times."""

import json
import threading
from functools import cache

import numpy as np
import pytest
from support import lora, seeing
from support.cached import Reply, Talker, path_of, text
from support.converted import NAMES, TOKENS, tiny_file
from support.steps import Pools, Talk, logits, running

from outcrop.engine.request import Request
from outcrop.errors import OutcropError
from outcrop.runner.work import BatchItem, SampleSpec, Step, WindowTurn
from outcrop.sampling import Sampling

TWO, THREE = "cuda:0,0", "cuda:0,0,0"
SMALL = "qwen4exp-small"  # It has recurrent state, sparse attention, n-grams and four residual streams.
EXACT = {"deterministic": True, "kv": "fp16"}
SEQUENCES = [TOKENS[:12], TOKENS[60:65]]
STEPS = [(7, 3), (1, 1), (4, 1)]


def layers_of(runner):
    return [segment.layout.own_layers for segment in runner.loaded.segments]


def same_bits(found, expected):
    return np.array(found).tobytes() == np.array(expected).tobytes()


def count_overlaps(runner, monkeypatch):
    """Returns a list that gets, at each start of a program, the number of other GPUs that have one in flight."""
    overlaps, busy = [], set()

    def watch(device):
        start, wait = device.start, device.wait

        def watched_start(program):
            overlaps.append(len(busy - {device}))
            busy.add(device)
            start(program)

        def watched_wait():
            wait()
            busy.discard(device)

        monkeypatch.setattr(device, "start", watched_start)
        monkeypatch.setattr(device, "wait", watched_wait)

    for segment in runner.loaded.segments:
        watch(segment.device)
    return overlaps


def in_parts(monkeypatch, *ends):
    parts = [range(start, end) for start, end in zip((0, *ends), ends, strict=False)]
    monkeypatch.setattr("outcrop.runner.runner.choose_parts", lambda *_: parts)


@pytest.fixture
def on_one_card(gpu):
    """The logits after each of the first 50 tokens."""
    return _on_one_card()


@cache
def _on_one_card():
    with running(tiny_file(SMALL), prefill=16, device="cuda", **EXACT) as runner:
        return logits(runner, [TOKENS[:50]], [16])[0]


@pytest.mark.parametrize("name", NAMES)
def test_every_architecture_agrees_with_the_cpu(gpu, name):
    with running(tiny_file(name)) as runner:
        expected = np.concatenate(logits(runner, SEQUENCES, [24]))
    with running(tiny_file(name), prefill=16, device=TWO, expert_cache=22, pcie_frac=0.5) as runner:
        first, second = layers_of(runner)
        assert (first.start, first.stop, second.stop) == (0, second.start, runner.layout.layers)
        # The prompt cache stores the segments' pages and states one after the other.
        layouts = [segment.layout for segment in runner.loaded.segments]
        assert [shape for layout in layouts for shape in layout.page_shapes] == runner.layout.page_shapes
        assert sum(layout.state_bytes for layout in layouts) == runner.layout.state_bytes
        found = np.concatenate(logits(runner, SEQUENCES, STEPS))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("device", [TWO, THREE, "cuda:0,0,0,0"])
def test_the_bits_are_those_of_one_card(on_one_card, device):
    with running(tiny_file(SMALL), prefill=16, device=device, expert_cache=20, **EXACT) as runner:
        assert len(runner.loaded.segments) == device.count("0") and 16 < runner.loaded.plan.cache_frames <= 20
        long, short = logits(runner, [TOKENS[:24], TOKENS[:5]], STEPS)
        assert runner.total_cost.hits and runner.total_cost.pulls
    assert same_bits(long, on_one_card[:24]) and same_bits(short, on_one_card[:5])


@pytest.mark.parametrize("ends", [(44,), (20, 27, 44)], ids=str)
@pytest.mark.parametrize("device", [TWO, THREE])
def test_a_window_in_parts_with_another_sequence_decoding_between_its_turns(on_one_card, monkeypatch, device, ends):
    in_parts(monkeypatch, *ends)
    with running(tiny_file(SMALL), prefill=8, prefill_window=64, device=device, expert_cache=20, **EXACT) as runner:
        pools = Pools(runner)
        talk, other = Talk(runner, TOKENS[:50], pools), Talk(runner, TOKENS[:50], pools)
        talk.step(5)
        progress, beside = [], []
        while (result := runner.run(WindowTurn(talk.item(44), seconds=0))).window_progress is not None:
            progress.append(result.window_progress)
            if len(progress) % 3 == 0:
                beside.append(other.step(1))
        talk.memory.commit(44)
        found = [runner.logits(0), talk.step(1)]
    assert same_bits(found, on_one_card[48:50]) and same_bits(beside, on_one_card[: len(beside)])
    assert progress == sorted(progress) and 5 <= progress[0] < 10 and 44 < progress[-1] < 49


def test_the_cards_work_on_a_window_at_once(on_one_card):
    """The first card's last launch waits until the second has begun, which it would not do if they took turns."""
    with running(tiny_file(SMALL), prefill=8, prefill_window=64, device=TWO, **EXACT) as runner:
        first, second = runner.loaded.segments
        second_began, met = threading.Event(), []
        start_first, start_second = first.device.start, second.device.start
        launches_before_last = 48 // 8 * len(first.layers) - 1

        def first_start(program):
            met.append(len(met) < launches_before_last or second_began.wait(10))
            start_first(program)

        first.device.start = first_start
        second.device.start = lambda program: (second_began.set(), start_second(program))
        found = Talk(runner, TOKENS).window(48)
    assert all(met) and len(met) == launches_before_last + 1 and same_bits(found, on_one_card[47])


@pytest.mark.parametrize("small", [0, 1])
def test_a_card_that_holds_all_its_experts_takes_part_in_the_others_windows(on_one_card, monkeypatch, small):
    in_parts(monkeypatch, 20, 48)
    options = {"prefill": 8, "device": TWO, **EXACT}
    monkeypatch.setattr("outcrop.runner.fitting.split_layers", lambda *_, **__: [range(2), range(2, 4)])
    with running(tiny_file(SMALL), **options) as runner:
        plan = runner.loaded.plan.segments[small]
    budgets = [1, 1]
    budgets[small] = (plan.vram - plan.needs.frame_bytes(8)) / 2**30
    with running(tiny_file(SMALL), vram_budget_gib=budgets, **options) as runner:
        assert [bool(plan.window) for plan in runner.loaded.plan.segments] == [small == 0, small == 1]
        talk = Talk(runner, TOKENS)
        assert same_bits([talk.window(48), talk.step(1)], on_one_card[47:49])


def test_a_window_that_is_given_up_leaves_the_sequence_as_it_was(on_one_card, monkeypatch):
    in_parts(monkeypatch, 16, 32)
    with running(tiny_file(SMALL), prefill=8, prefill_window=64, device=TWO, expert_cache=20, **EXACT) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(3)
        while runner.run(WindowTurn(talk.item(32), seconds=0)).window_progress < 25:
            pass
        runner.close_window()
        assert same_bits([talk.step(1), talk.window(32)], on_one_card[[3, 35]])


def test_a_long_step_passes_in_pieces_beside_other_sequences(on_one_card, monkeypatch):
    monkeypatch.setattr("outcrop.runner.micro_batches.MIN_PIECE_ROWS", 8)
    with running(tiny_file(SMALL), prefill=32, device=TWO, **EXACT) as runner:
        overlaps = count_overlaps(runner, monkeypatch)
        pools = Pools(runner)
        talks = [Talk(runner, TOKENS, pools), Talk(runner, TOKENS, pools)]
        runner.run(Step([talks[0].item(27), talks[1].item(2)]))
        found = [runner.logits(0), runner.logits(1)]
        talks[0].memory.commit(27)
        assert overlaps == [0, 0, 1, 0, 1, 0]
        assert same_bits([*found, talks[0].step(1)], on_one_card[[26, 1, 27]])


def test_several_clients_follow_each_other_through_the_cards(on_one_card, monkeypatch):
    with running(tiny_file(SMALL), prefill=16, parallel=3, device=TWO, expert_cache=20, **EXACT) as runner:
        pools = Pools(runner)
        talks = [Talk(runner, TOKENS, pools) for _ in range(3)]
        for talk, count in zip(talks, (2, 5, 9), strict=True):
            talk.step(count)
        overlaps = count_overlaps(runner, monkeypatch)
        for _ in range(3):
            items = [BatchItem(TOKENS, talk.memory, 1, [SampleSpec()], wants_logits=False) for talk in talks]
            expected = [on_one_card[talk.memory.length].argmax() for talk in talks]
            assert runner.run(Step(items)).tokens == expected
            for talk in talks:
                talk.memory.commit(1)
        assert overlaps[:6] == [0, 0, 0, 0, 1, 0]  # The first step is timed whole, and the second in halves.
        assert all(same_bits(talk.step(1), on_one_card[talk.memory.length - 1]) for talk in talks)


def test_an_error_on_one_card_ends_the_turn_of_all(gpu, monkeypatch):
    in_parts(monkeypatch, 8, 32)
    with running(tiny_file(SMALL), prefill=8, prefill_window=64, device=TWO, expert_cache=20, **EXACT) as runner:

        def fail(program):
            raise OutcropError("The card fell off the bus.")

        monkeypatch.setattr(runner.loaded.segments[1].device, "start", fail)
        with pytest.raises(OutcropError, match="fell off"):
            Talk(runner, TOKENS).window(32)


def test_drafts_from_the_mtp_head(gpu):
    sampling = Sampling(temperature=0.3, seed=0, logit_bias=dict.fromkeys([5, 6, 7], 100))
    requests = [Request(text(seed, 12), 10, sampling) for seed in range(2)]
    with (
        Talker("qwen4exp+head", spec=0) as plain,
        Talker("qwen4exp+head", spec=3, device=TWO, expert_cache=10) as split,
    ):
        assert [bool(segment.drafts) for segment in split.scheduler.loaded.segments] == [False, True]
        expected, found = ([Reply(each.scheduler, request) for request in requests] for each in (plain, split))
        assert [reply.wait().history for reply in found] == [reply.wait().history for reply in expected]
    assert 0 < sum(reply.timings.draft_n_accepted for reply in found) < sum(reply.timings.draft_n for reply in found)


def test_what_is_stored_does_not_depend_on_the_split(gpu, tmp_path):
    options = {"prefill": 16, "expert_cache": 20, "spec": 0, "cache_spill_mib": 64, "parallel": 1}
    stored = {}
    for device in ("cuda", THREE):
        with Talker(SMALL, device=device, cache_dir=tmp_path / device[-1], **options) as talker:
            first = talker.send(text(0, 70), 2).wait()
            talker.scheduler.save_slot(0, tmp_path / "slot")
            talker.flush()
            blobs = {path.name: path.read_bytes() for path in (tmp_path / device[-1]).rglob("*") if path.is_file()}
            stored[device] = (tmp_path / "slot").read_bytes(), blobs, talker.send([*first.history, 1], 2).wait().tokens
    assert stored["cuda"] == stored[THREE] and len(stored[THREE][1]) > 2

    with Talker(SMALL, device=TWO, cache_dir=tmp_path / "a", **options) as talker:
        from_disk = talker.send([*first.history, 1], 2).wait()
        talker.send(text(1, 5), 1).wait()
        from_ram = talker.send([*first.history, 1], 2).wait()
        talker.restart(cache_spill_mib=0)
        talker.scheduler.restore_slot(0, tmp_path / "slot")
        from_file = talker.send([*first.history, 1], 2).wait()
    for reply in (from_disk, from_ram, from_file):
        assert reply.cached >= 70 and reply.tokens == stored["cuda"][2]


def test_an_adapter_reaches_every_card(gpu, tmp_path):
    model = tiny_file("qwen4exp")
    adapter, factors = lora.adapter_for(model, tmp_path / "a.gguf")
    with running(lora.merged(model, tmp_path / "m.gguf", (factors, 0.5))) as runner:
        expected = np.concatenate(logits(runner, SEQUENCES, [24]))
    with running(model, prefill=16, device=TWO, expert_cache=22, pcie_frac=0.5, lora=adapter) as runner:
        found = np.concatenate(logits(runner, SEQUENCES, STEPS, adapter_scales=(0.5,)))
    assert np.median(np.abs(found - expected).max(1)) < 0.01


def test_an_image_is_read_on_the_last_card_and_enters_at_the_first(gpu):
    name = "qwen35moe"
    tokens, expected = seeing.expected(name)
    with running(
        seeing.folder_of(name) / "model.gguf", prefill=8, device=TWO, image_max_tokens=seeing.MAX_TOKENS
    ) as runner:
        assert [bool(plan.needs.tower) for plan in runner.loaded.plan.segments] == [False, True]
        found = logits(runner, [tokens[:24]], [8], images=seeing.encoded(runner, name, tokens))[0]
    np.testing.assert_allclose(found, expected[:24], atol=0.02)


def test_the_profile_the_monitor_and_the_trace_cover_all_cards(gpu, tmp_path):
    with Talker(SMALL, device=TWO, prefill=16, expert_cache=20, spec=0, trace=tmp_path / "trace.json") as talker:
        talker.send(text(0, 9), 2).wait()
        cells = talker.scheduler.monitor.experts()
        assert cells.shape == (4, 16) and (cells >> 6 == 0).sum() == 20 and (cells % 64).any(1).all()
        assert talker.scheduler.lasting_options()["device"] == TWO
        heat = talker.scheduler.call(talker.scheduler.runner.expert_places).heat
    events = json.loads((tmp_path / "trace.json").read_text())
    assert len({event["tid"] for event in events if event["name"] == "step"}) == 2
    with running(path_of(SMALL), prefill=16, device=THREE, expert_cache=20, **EXACT) as runner:
        np.testing.assert_array_equal(runner.expert_places().heat, heat)
