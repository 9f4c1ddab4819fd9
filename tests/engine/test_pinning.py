"""Hosts that give pinned RAM a second address, or pin only a part of it."""

import logging
import time
import weakref
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.emulator import Emulator
from support.steps import Talk, running
from support.tiered import ALL, EXPERTS, LAYERS, NAME, agree, budget_for, check_tiers, counting

from outcrop import system
from outcrop.experts import promotion, ring
from outcrop.experts.pinning import merged, share_pinning
from outcrop.experts.ring import Copy, Ring
from outcrop.experts.tiers import NOWHERE, Places
from outcrop.kernels import structs
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.memory import SLACK
from outcrop.runner.devices import Gpu
from outcrop.runner.work import Refill


@pytest.fixture(autouse=True)
def small_ring_and_early_rounds(monkeypatch):
    """An expert takes several turns of the ring."""
    monkeypatch.setattr(ring, "HALF_BYTES", 1008)
    monkeypatch.setattr(ring, "MAX_BATCH_COPIES", 2)
    monkeypatch.setattr(promotion, "ROUND_TOKENS", 4)
    monkeypatch.setattr(promotion, "MIN_LEAD", 1)


@pytest.fixture
def no_rounds(monkeypatch):
    monkeypatch.setattr(promotion, "ROUND_TOKENS", 10**6)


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


def test_exchanges_and_pulls_alone_teach_the_cache(watched_gpu, no_rounds):
    options = {"expert_cache": 4 * LAYERS, "pcie_frac": 1, "pinned_budget_gib": budget_for(2 * LAYERS)}
    with running(tiny_file(NAME), device="cuda", **options) as runner:
        for _ in range(12):
            before = runner.total_cost
            agree(Talk(runner, TOKENS).step(1), 1)
        assert runner.total_cost.minus(before).hits == 4 * LAYERS
        check_tiers(runner)


def test_pinned_frames_go_to_the_hottest_experts_that_vram_lacks(planned, no_rounds):
    """Nothing is pulled, so the same token has the same misses every time."""
    with planned(slots=8, lent=0, pcie_frac=0, pinned_budget_gib=budget_for(4 * LAYERS)) as runner:
        at_first = runner.expert_places()
        for _ in range(12):
            agree(Talk(runner, TOKENS).step(1), 1)
        places = runner.expert_places()
        missing = (places.heat > 0) & (places.vram == NOWHERE)
        assert (at_first.ram[missing] >= 4).any() and (places.ram[missing] < 4).all()
        check_tiers(runner)


@pytest.mark.parametrize("unbacked", [0, 12, 30])
def test_exchanges_leave_alone_the_frames_that_a_step_uses(planned, no_rounds, unbacked):
    """The cache and the pinned frames are so few that pulls, swaps and reads want the same ones."""
    with planned(slots=16, lent=4, unbacked=unbacked, pinned_budget_gib=budget_for(3 * LAYERS)) as runner:
        talk = Talk(runner, TOKENS)
        for count in (1, 1, 2, 1, 3) * 3:
            agree(talk.step(count), talk.memory.length)
        check_tiers(runner)


def test_a_round_follows_a_prompt_and_goes_on_until_it_is_done(planned, monkeypatch):
    with planned(slots=16, lent=4, pinned_budget_gib=0) as runner:
        monkeypatch.setattr(promotion, "ROUND_TOKENS", 30)
        monkeypatch.setattr(promotion, "MAX_ROUND_BYTES", 3 * runner.blob)
        talk = Talk(runner, TOKENS)
        promoted = []
        for count in (35, 33, *[1] * 7):
            with counting(runner) as moved:
                agree(talk.step(count), talk.memory.length)
            promoted.append(moved["pcie"])
        assert promoted[:4] == [0, 0, 3, 3] and promoted[-2:] == [0, 0]
        check_tiers(runner)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_pool_does_every_exchange_that_is_asked_for(threads):
    rng = np.random.default_rng(threads)
    sizes = [16, 64, 2048, 2064, *(16 * rng.integers(1, 40000, 36)).tolist()]
    before = [rng.integers(0, 256, (2, size + 16), np.uint8) for size in sizes]
    frames = [pair.copy() for pair in before]
    exchanges = [(pair[0].ctypes.data, pair[1].ctypes.data, size) for pair, size in zip(frames, sizes, strict=True)]
    mailbox = np.zeros((), structs.Mailbox.dtype)
    with closing(Pool(threads)) as pool:
        pool.serve({mailbox.ctypes.data: [[]]})
        pool.expect_requests(True)
        for first in range(0, len(sizes), 2):
            mailbox["exchanges"] = exchanges[first : first + 2]
            mailbox["exchange_count"] = 2
            mailbox["request"] += 1
            while mailbox["reply"] != mailbox["request"]:
                time.sleep(0)
        pool.expect_requests(False)
        pool.finish_exchanges(mailbox.ctypes.data)
        for pair, old, size in zip(frames, before, sizes, strict=True):
            assert (pair[:, :size] == old[::-1, :size]).all() and (pair[:, size:] == old[:, size:]).all()


@pytest.mark.parametrize("pinned", [0, ALL // 4])
def test_each_of_two_gpus_promotes_its_own_experts(gpu, pinned):
    with running(tiny_file(NAME), device="cuda:0,0", expert_cache=8, pinned_budget_gib=budget_for(pinned)) as runner:
        at_first = runner.expert_places().vram
        talk = Talk(runner, TOKENS)
        for count in (12, 1, 1, 1):
            agree(talk.step(count), talk.memory.length)
        changed = (runner.expert_places().vram != at_first).any(1)
        assert len(runner.loaded.segments) == 2 and changed[0] and changed[-1]


@pytest.mark.parametrize("when_idle", [False, True])
def test_lent_frames_fill_again_though_nothing_is_pinned(planned, when_idle):
    with planned(pinned_budget_gib=0) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(6)
        talk.step(1)
        talk.step(40)
        assert check_tiers(runner)[0].sum() <= 20
        while when_idle and runner.can_refill:
            runner.run(Refill())
        for position in range(48, 56):
            agree(talk.step(1, may_refill=True), position)
        assert not runner.can_refill and check_tiers(runner)[0].sum() == 32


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
    sizes = (16 * rng.integers(1, 150, 9)).tolist()
    starts = (np.cumsum(sizes) - sizes).tolist()
    first, second = rng.integers(0, 256, (2, sum(sizes)), np.uint8)
    ram = system.allocate(sum(sizes))
    found = np.empty_like(first)
    device = make_gpu()
    pool = Pool(2)
    through = Ring(device, pool)
    vram = device.allocate(sum(sizes))
    copies = [Copy(vram + start, ram.ctypes.data + start, size) for start, size in zip(starts, sizes, strict=True)]
    ram[:] = first
    through.send(copies[:4])
    through.send(copies[4:])
    ram[:] = second
    through.swap(copies)
    device.read(vram, found)
    pool.close()
    device.close()
    assert (ram == first).all() and (found == second).all()


def test_only_neighbours_in_both_memories_share_a_copy():
    targets, sources = np.array([[0, 10, 20, 30, 50, 60], [100, 110, 130, 140, 150, 160]])
    assert merged(targets, sources, 10) == [(0, 100, 20), (20, 130, 20), (50, 150, 20)]
    assert merged(targets[:0], sources[:0], 10) == []


@pytest.mark.parametrize("seed", range(30))
def test_promotions_are_the_best_that_the_tables_allow(seed):
    rng = np.random.default_rng(seed)
    layers, experts = 3, 12
    frames = rng.integers(0, 7, layers)
    limit = int(rng.integers(1, 9))
    vram = np.full((layers, experts), NOWHERE, np.int32)
    for layer, count in enumerate(frames):
        filled = rng.permutation(count)[: rng.integers(max(count - 2, 0), count + 1)]
        vram[layer, rng.permutation(experts)[: len(filled)]] = filled
    ram = np.array([rng.permutation(np.arange(-3, experts - 3).clip(NOWHERE)) for _ in range(layers)], np.int32)
    heat = rng.exponential(4, (layers, experts)).astype(np.float32)

    best = []
    for layer in range(layers):
        waiting = [e for e in range(experts) if vram[layer, e] == NOWHERE and ram[layer, e] != NOWHERE]
        owners = dict.fromkeys(range(frames[layer]), NOWHERE) | {f: e for e, f in enumerate(vram[layer]) if f >= 0}
        to_beat = {f: 0 if e == NOWHERE else heat[layer, e] + promotion.MIN_LEAD for f, e in owners.items()}
        waiting.sort(key=heat[layer].__getitem__, reverse=True)
        for expert, frame in zip(waiting, sorted(to_beat, key=to_beat.get), strict=False):
            best.append((heat[layer, expert] - to_beat[frame], layer, expert, frame, owners[frame], ram[layer, expert]))
    expected = [tuple(fields) for gain, *fields in sorted(best, reverse=True) if gain > 0]
    found = promotion.best_promotions(Places(vram, ram, heat), frames, limit)
    # Empty frames are all alike.
    assert [(*each[:2], *each[3:]) for each in found] == [(*each[:2], *each[3:]) for each in expected[:limit]]
    assert len({(each.layer, each.frame) for each in found}) == len(found)
    for layer, _, frame, victim, _ in found:
        assert frame < frames[layer] and np.flatnonzero(vram[layer] == frame).tolist() == [victim] * (victim >= 0)


@pytest.mark.parametrize("pinned", [ALL, ALL // 4, 0])
def test_a_closed_runner_keeps_no_experts_in_ram(gpu, monkeypatch, pinned):
    """An unloaded engine keeps its runner, and the next load plans with the RAM that is free then."""
    allocations = []
    allocate = system.allocate

    def allocate_watched(size):
        ram = allocate(size)
        allocations.append(weakref.ref(ram))
        return ram

    monkeypatch.setattr("outcrop.experts.pinning.system", SimpleNamespace(allocate=allocate_watched))
    with running(tiny_file(NAME), device="cuda", expert_cache=8, pinned_budget_gib=budget_for(pinned)) as runner:
        agree(Talk(runner, TOKENS).step(5), 5)
    assert allocations
    assert all(ram() is None for ram in allocations)
