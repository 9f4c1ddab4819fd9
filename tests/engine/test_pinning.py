"""Hosts that give pinned RAM a second address, or pin only a part of it."""

import logging

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.emulator import Emulator
from support.steps import Talk, running
from support.tiered import ALL, EXPERTS, LAYERS, NAME, agree, check_tiers, counting

from outcrop import system
from outcrop.experts import promotion, ring
from outcrop.experts.pinning import share_pinning
from outcrop.experts.ring import Copy, Ring
from outcrop.experts.tiers import NOWHERE, Places
from outcrop.kernels.memory import SLACK
from outcrop.runner.devices import Gpu


@pytest.fixture(autouse=True)
def small_ring(monkeypatch):
    """An expert takes several turns of it."""
    monkeypatch.setattr(ring, "HALF_BYTES", 1000)


def budget_for(experts):
    with running(tiny_file(NAME)) as runner:
        return (experts * runner.plan.needs.largest_expert + LAYERS * SLACK) / 2**30


@pytest.mark.parametrize("pinned", [ALL, ALL // 4, 0])
def test_the_cache_learns_however_much_is_pinned(watched_gpu, pinned):
    """It has room for just the experts of one token, which is then read again and again."""
    options = {"expert_cache": 4 * LAYERS, "pcie_frac": 1, "pinned_budget_gib": budget_for(pinned)}
    with running(tiny_file(NAME), device="cuda", **options) as runner:
        hits = []
        for _ in range(8):
            before = runner.total_cost.hits
            Talk(runner, TOKENS).step(1)
            hits.append(runner.total_cost.hits - before)
        assert hits[0] < 2 * LAYERS and hits[-1] == 4 * LAYERS
        assert bool(runner.total_cost.pulls) == bool(pinned)
        check_tiers(runner)


@pytest.mark.parametrize(("unbacked", "pinned"), [(0, 24), (20, 12), (20, 0), (45, 8)])
def test_every_kind_of_work_with_a_part_pinned(watched_gpu, planned, unbacked, pinned):
    with planned(unbacked=unbacked, stage=8, pinned_budget_gib=budget_for(pinned)) as runner:
        assert pinned - LAYERS < sum(runner.segment.experts.tiers.ram.pinned_frames) <= pinned
        talk = Talk(runner, TOKENS)
        in_ram_at_first = check_tiers(runner)[1]
        with counting(runner) as moved:
            for read, count in ((talk.step, 6), (talk.window, 41), (talk.step, 35)):
                agree(read(count), talk.memory.length)
                for _ in range(3):
                    agree(talk.step(1, may_refill=True), talk.memory.length)
                in_vram, in_ram = check_tiers(runner)
        if unbacked == 20:
            assert moved["disk"] == 0 and (in_vram | in_ram).all() and (in_ram != in_ram_at_first).any()


def test_the_hottest_experts_that_can_miss_are_pinned(planned):
    with planned() as runner:
        Talk(runner, TOKENS).step(30)
        runner.save_profile()
    with planned(pinned_budget_gib=budget_for(4 * LAYERS)) as runner:
        places = runner.expert_places()
    for heat, ram_frames in zip(places.heat, places.ram, strict=True):
        never_lent = 20 // LAYERS
        assert sorted(heat[ram_frames < 4]) == sorted(np.sort(heat)[::-1][never_lent : never_lent + 4])


def test_after_a_refusal_nothing_more_is_asked(planned, monkeypatch, caplog):
    device = Emulator(pinnable=int(budget_for(ALL // 2 + 1) * 2**30), like_windows=True)
    monkeypatch.setattr("outcrop.runner.load.open_gpus", lambda config: [Gpu(0, device)])
    with caplog.at_level(logging.INFO, "outcrop"), planned() as runner:
        assert runner.segment.experts.tiers.ram.pinned_frames == [EXPERTS, EXPERTS, 0, 0] and not device.pinnable()
        agree(Talk(runner, TOKENS).step(9), 9)
    assert "The rest reach the GPU more slowly" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_shares_stay_within_the_room_and_nearly_fill_it(seed):
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 50, 6).tolist()
    sizes = rng.integers(1000, 9000, 6).tolist()
    room = int(rng.integers(0, 1.2 * np.dot(frames, sizes)))
    for whole in (False, True):
        pinned = share_pinning(frames, sizes, room, whole)
        assert sum(count * size + SLACK for count, size in zip(pinned, sizes, strict=True) if count) <= room
        for count, most in zip(pinned, frames, strict=True):
            assert count in ((0, most) if whole else range(most + 1))
    used = np.dot(share_pinning(frames, sizes, room, False), sizes)
    assert used >= min(room - sum(sizes) - 6 * SLACK, np.dot(frames, sizes))


@pytest.mark.parametrize("seed", range(5))
def test_the_ring_carries_copies_of_any_size(make_gpu, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 2500, 9).tolist()
    starts = (np.cumsum(sizes) - sizes).tolist()
    first, second = rng.integers(0, 256, (2, sum(sizes)), np.uint8)
    ram = system.allocate(sum(sizes))
    found = np.empty_like(first)
    device = make_gpu()
    through = Ring(device)
    vram = device.allocate(sum(sizes))
    copies = [Copy(vram + start, ram.ctypes.data + start, size) for start, size in zip(starts, sizes, strict=True)]
    ram[:] = first
    through.send(copies[:4])
    through.send(copies[4:])
    ram[:] = second
    through.swap(copies)
    device.read(vram, found)
    through.close()
    device.close()
    assert (ram == first).all() and (found == second).all()


@pytest.mark.parametrize("seed", range(30))
def test_promotions_are_the_best_that_the_tables_allow(seed):
    rng = np.random.default_rng(seed)
    layers, experts = 3, 12
    frames = rng.integers(0, 7, layers)
    pinned = rng.integers(0, experts, layers)
    vram = np.full((layers, experts), NOWHERE, np.int32)
    for layer, count in enumerate(frames):
        filled = rng.permutation(count)[: rng.integers(max(count - 2, 0), count + 1)]
        vram[layer, rng.permutation(experts)[: len(filled)]] = filled
    ram = np.array([rng.permutation(np.arange(-3, experts - 3).clip(NOWHERE)) for _ in range(layers)], np.int32)
    heat = rng.exponential(4, (layers, experts)).astype(np.float32)

    chosen = promotion.choose(Places(vram, ram, heat), frames, pinned, most=100)
    leads = []
    for layer, expert, frame, victim in chosen:
        assert vram[layer, expert] == NOWHERE and ram[layer, expert] >= pinned[layer] and frame < frames[layer]
        assert [*np.flatnonzero(vram[layer] == frame), NOWHERE][0] == victim
        leads.append(heat[layer, expert] - (0 if victim == NOWHERE else heat[layer, victim]))
    assert leads == sorted(leads, reverse=True) and all(lead > promotion.MIN_LEAD for lead in leads)
    assert [each[:2] for each in promotion.choose(Places(vram, ram, heat), frames, pinned, most=2)] == [
        each[:2] for each in chosen[:2]
    ]

    for layer, expert, frame, victim in chosen:
        if victim != NOWHERE:
            vram[layer, victim] = NOWHERE
        vram[layer, expert] = frame
    assert promotion.choose(Places(vram, ram, heat), frames, pinned, most=100) == []
