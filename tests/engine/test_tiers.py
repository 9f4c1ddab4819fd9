"""Tiers, loans and windows, with their bytes counted: on the card if there is one, else on the emulator."""

import json
import logging

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.steps import Talk, running
from support.tiered import ALL, LAYERS, NAME, agree, check_tiers, counting

from outcrop.kernels.device import OutOfMemoryError
from outcrop.runner.work import Refill, WindowTurn


@pytest.mark.parametrize("how", [{}, {"stages": 1}, {"in_ram": True}], ids=str)
def test_a_window_moves_each_missing_expert_once(planned, how):
    with planned(**how) as runner:
        talk, sent = Talk(runner, TOKENS), getattr(runner.segment.device, "sent", 0)
        with counting(runner) as moved:
            agree(talk.window(90), 90)
        assert moved == {"pcie": ALL - 20, "disk": 0}
        assert (
            not hasattr(runner.segment.device, "sent") or runner.segment.device.sent - sent == (ALL - 20) * runner.blob
        )
        agree(talk.step(1), 91)


def test_a_window_reads_each_expert_once_through_a_few_frames_of_ram(planned):
    with planned(unbacked=ALL, batch=3) as runner:
        talk = Talk(runner, TOKENS)
        with counting(runner) as moved:
            agree(talk.window(90), 90)
        assert moved == {"pcie": ALL - 20, "disk": ALL - 20}
        agree(talk.step(1), 91)


def test_the_cpu_computes_a_layer_in_rounds_if_ram_cannot_hold_it():
    with running(tiny_file(NAME)) as runner:
        Talk(runner, TOKENS).step(92)
        heat, blob = runner.expert_places().heat, runner.plan.needs.largest_expert
    with running(tiny_file(NAME), prefill=90, parallel=1, resident_budget_gib=5.5 * blob / 2**30) as runner:
        runner.blob = blob
        talk = Talk(runner, TOKENS)
        with counting(runner) as moved:
            agree(talk.step(90), 90)
        assert runner.plan.transit.frames == 5 and 0.8 * ALL < moved["disk"] <= ALL
        agree(talk.step(2), 92)
        np.testing.assert_allclose(runner.expert_places().heat, heat, atol=0.05)


def test_without_a_window_each_chunk_moves_them_again(planned):
    with planned(pcie_frac=1) as runner, counting(runner) as moved:
        talk = Talk(runner, TOKENS)
        agree([talk.step(40), talk.step(40)][-1], 80)
    assert 1.5 * (ALL - 20) < moved["pcie"] <= 2 * (ALL - 20)


def test_a_layer_that_does_not_fit_keeps_a_part_and_streams_the_rest(planned):
    with planned(stage=4, unbacked=44, pcie_frac=1) as runner, counting(runner) as moved:
        agree(Talk(runner, TOKENS).window(80), 80)
    assert moved["disk"] == 44 - 20 and 4 * LAYERS + 7 * LAYERS < moved["pcie"] <= 4 * LAYERS + 2 * 7 * LAYERS


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("name", ["qwen4exp-q4", "qwen35moe"])
def test_deterministic_logits_are_the_same_with_the_window_on_and_off(gpu, device, name):
    options = {"device": device, "deterministic": True, "kv": "fp16", "expert_cache": 10, "prefill": 16}
    with running(tiny_file(name), prefill_window=48, **options) as runner:
        on = Talk(runner, TOKENS)
        off = Talk(runner, TOKENS, on.pools)
        # Quantised products are slow on the emulator.
        windows = [[2], [16, 2]] if (device, name) == ("cuda", "qwen4exp-q4") else [[16, 4], [16, 16, 5]]
        for chunks in windows:
            assert on.window(sum(chunks)).tobytes() == [off.step(n) for n in chunks][-1].tobytes()
        assert on.step(1).tobytes() == off.step(1).tobytes()


@pytest.mark.parametrize(("device", "unbacked"), [("cuda", 0), ("cuda", 48), ("cpu", 40)])
def test_others_decode_while_a_window_is_paused(planned, device, unbacked):
    with planned(device, unbacked=unbacked) as runner:
        long = Talk(runner, TOKENS)
        other = Talk(runner, TOKENS, long.pools)
        other.step(5)
        agree(long.window(85, lambda: agree(other.step(1), other.memory.length)), 85)
        assert other.memory.length == 5 + LAYERS - 1
        agree(long.step(1), 86)
        check_tiers(runner)


def test_an_abandoned_window_leaves_its_sequence_as_it_was(planned):
    with planned() as runner:
        talk = Talk(runner, TOKENS)
        talk.step(6)
        for _ in range(2):
            runner.run(WindowTurn(talk.item(90)))
        runner.close_window()
        runner.run(Refill())
        check_tiers(runner)
        agree(talk.step(2), 8)


def test_lent_frames_are_refilled_beside_steps_that_pull_nothing(planned):
    with planned(pcie_frac=0) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(40)
        assert check_tiers(runner)[0].sum() == 20 and runner.segment.loans.refill_bytes == 0
        for position in (41, 42, 43):
            assert runner.can_refill
            agree(talk.step(1, may_refill=True), position)
        assert not runner.can_refill and runner.segment.loans.refill_bytes == 12 * runner.blob
        assert 20 < check_tiers(runner)[0].sum() <= 32


def test_most_lent_frames_return_empty_and_pulls_fill_them(planned):
    with planned(pcie_frac=1) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(40)
        agree(talk.step(1, may_refill=True), 41)
        assert not runner.can_refill and runner.segment.loans.refill_bytes == LAYERS * runner.blob
        before = check_tiers(runner)[0].sum()
        for position in range(42, 48):
            agree(talk.step(1), position)
        assert before <= 20 + LAYERS < check_tiers(runner)[0].sum()


@pytest.mark.parametrize(("read", "count"), [(Talk.step, 40), (Talk.window, 80)])
def test_a_prompt_leaves_the_experts_that_decoding_it_would_have_made_hottest(planned, read, count):
    with running(tiny_file(NAME)) as runner:
        talk = Talk(runner, TOKENS)
        for _ in range(count):
            talk.step(1)
        heat = runner.expert_places().heat
    with planned(pcie_frac=1) as runner:
        agree(read(Talk(runner, TOKENS), count), count)
        np.testing.assert_allclose(runner.expert_places().heat, heat, atol=1e-3)
        in_vram, _ = check_tiers(runner)
    assert in_vram.sum() == 20
    assert (np.where(in_vram, heat, np.inf).min(1) >= np.where(in_vram, 0, heat).max(1) - 1e-3).all()


@pytest.mark.parametrize("unbacked", [20, 7])
def test_ram_that_covers_the_complement_and_the_loan_never_reads_the_disk(planned, unbacked):
    with planned(unbacked=unbacked) as runner, counting(runner) as moved:
        talk, first = Talk(runner, TOKENS), check_tiers(runner)[1]
        for read, count in ((talk.step, 1), (talk.step, 12), (talk.window, 41), (talk.step, 35)):
            agree(read(count), talk.memory.length)
            for _ in range(2):
                agree(talk.step(1, may_refill=True), talk.memory.length)
            in_vram, in_ram = check_tiers(runner)
            assert (in_vram | in_ram).all()
        assert (in_ram != first).any()  # experts have traded places
    assert moved["disk"] == 0


@pytest.mark.parametrize(("device", "unbacked"), [("cuda", 27), ("cuda", 45), ("cuda", ALL), ("cpu", 30), ("cpu", ALL)])
def test_the_rest_comes_from_the_disk(planned, device, unbacked):
    with planned(device, unbacked=unbacked, deterministic=unbacked == 45) as runner:
        talk, kept = Talk(runner, TOKENS), runner.plan.kept_frames
        with counting(runner) as moved:
            agree(talk.window(45), 45)
        assert moved["disk"] == unbacked - kept
        with counting(runner) as moved:
            for count in (1, 1, 1, 3, 1, 36, 1, 9, 1):
                agree(talk.step(count, may_refill=True), talk.memory.length)
                check_tiers(runner)
        assert moved["disk"] > 0


def test_ram_keeps_what_was_just_read(planned):
    with planned("cpu", unbacked=32) as runner:
        for wanted in (True, False):
            with counting(runner) as moved:
                Talk(runner, TOKENS).step(1)
            assert bool(moved["disk"]) == wanted


def test_the_next_start_begins_with_the_hottest_experts(gpu):
    for first_start in (True, False):
        with running(tiny_file(NAME), device="cuda", expert_cache=16) as runner:
            Talk(runner, TOKENS).step(1)
            assert (runner.total_cost.hits == 16) != first_start
            runner.save_profile()


def test_an_arena_that_is_refused_shrinks(gpu, monkeypatch, caplog):
    with running(tiny_file("qwen3moe"), device="cuda") as runner:
        full, allocate, logits = runner.plan, gpu.allocate, Talk(runner, TOKENS).step(3)

    def refusing(self, size):
        if size > 0.8 * full.arena:
            raise OutOfMemoryError("No.")
        return allocate(self, size)

    monkeypatch.setattr(gpu, "allocate", refusing)
    with caplog.at_level(logging.WARNING), running(tiny_file("qwen3moe"), device="cuda") as runner:
        assert runner.plan.arena <= 0.8 * full.arena and "ran out of memory" in caplog.text
        np.testing.assert_allclose(Talk(runner, TOKENS).step(3), logits, atol=1e-4)


def test_the_trace_shows_steps_and_transfers(planned, tmp_path):
    with planned(unbacked=40, trace=tmp_path / "trâce 1.json") as runner:
        Talk(runner, TOKENS).window(50)
    events = json.loads((tmp_path / "trâce 1.json").read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [tracks[event["tid"]] for event in events if event["ph"] == "X" and event["dur"] > 0]
    assert [spans.count(track) for track in ("steps", "PCIe", "disk")] == [2 * LAYERS, LAYERS, LAYERS]
