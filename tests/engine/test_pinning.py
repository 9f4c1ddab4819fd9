"""Hosts that give pinned RAM a second address, or pin only a part of it."""

import logging

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.emulator import Emulator
from support.steps import Talk, running
from support.tiered import ALL, EXPERTS, LAYERS, NAME, agree, check_tiers, counting

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.experts import promotion, ring
from outcrop.experts.pinning import merged, share_pinning
from outcrop.experts.ring import Copy, Ring
from outcrop.experts.tiers import ARRIVING, NOWHERE, Places
from outcrop.kernels.memory import SLACK
from outcrop.runner.devices import Gpu
from outcrop.runner.work import Refill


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


def test_pulls_leave_the_frames_of_arriving_experts_alone(planned):
    """The cache is so small that pulls would take any frame that they could."""
    with planned(slots=16, lent=4, pcie_frac=1, pinned_budget_gib=budget_for(ALL // 2)) as runner:
        talk = Talk(runner, TOKENS)
        for position in range(1, 31):
            agree(talk.step(1), position)
            check_tiers(runner)


def test_reads_leave_the_ram_of_arriving_experts_alone(planned):
    """RAM has one frame for each layer, and the frames that return from a loan invite promotions."""
    with planned(unbacked=ALL - LAYERS, pinned_budget_gib=0) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(40)
        ram_frames = []
        for position in range(41, 47):
            agree(talk.step(1, may_refill=True), position)
            places = runner.segment.experts.tiers.places_with_arrivals(*runner.frames_in_service)
            ram_frames += places.ram[places.vram <= ARRIVING].tolist()
        assert ram_frames and NOWHERE not in ram_frames
        check_tiers(runner)


def test_a_loan_ends_a_round_that_is_half_sent(planned, monkeypatch):
    """Each step ends as soon as one expert is on its way, so the others are still due when their frames are lent."""
    monkeypatch.setattr("outcrop.experts.promotion.MIN_STEP_BYTES", 1)
    with planned(pinned_budget_gib=0) as runner:
        monkeypatch.setattr(runner.segment.device, "is_running", lambda: False)
        talk = Talk(runner, TOKENS)
        for read, count in ((talk.step, 35), (talk.step, 33), (talk.window, 20)):
            agree(read(count), talk.memory.length)
            for _ in range(3):
                with counting(runner) as moved:
                    agree(talk.step(1, may_refill=True), talk.memory.length)
                assert moved["pcie"] == 1
                check_tiers(runner)


def test_each_of_two_gpus_promotes_its_own_experts(gpu):
    with running(tiny_file(NAME), device="cuda:0,0", expert_cache=8, pinned_budget_gib=0) as runner:
        at_first = runner.expert_places().vram
        talk = Talk(runner, TOKENS)
        for position in range(1, 13):
            agree(talk.step(1), position)
        changed = (runner.expert_places().vram != at_first).any(1)
        assert len(runner.loaded.segments) == 2 and changed[0] and changed[-1]


def test_a_promotion_that_was_not_sent_is_not_published(planned, monkeypatch):
    def refuse(*_):
        raise OutcropError("refused")

    with planned(pinned_budget_gib=0) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(9)
        with monkeypatch.context() as patch, pytest.raises(OutcropError, match="refused"):
            patch.setattr(runner.segment.step_buffers, "write_batch", refuse)
            Talk(runner, TOKENS).step(1)
        assert check_tiers(runner)[0].sum() < 32
        agree(talk.step(1), 10)
        check_tiers(runner)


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
        assert not runner.can_refill and check_tiers(runner)[0].sum() >= 32 - LAYERS  # Each layer may have an arrival.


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
    through.send(copies[4:], beside_step=True)
    ram[:] = second
    through.swap(copies)
    device.read(vram, found)
    through.close()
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
    pinned = rng.integers(0, experts, layers)
    vram = np.full((layers, experts), NOWHERE, np.int32)
    for layer, count in enumerate(frames):
        filled = rng.permutation(count)[: rng.integers(max(count - 2, 0), count + 1)]
        vram[layer, rng.permutation(experts)[: len(filled)]] = filled
    ram = np.array([rng.permutation(np.arange(-3, experts - 3).clip(NOWHERE)) for _ in range(layers)], np.int32)
    heat = rng.exponential(4, (layers, experts)).astype(np.float32)

    best = []
    for layer in range(layers):
        waiting = [e for e in range(experts) if vram[layer, e] == NOWHERE and ram[layer, e] >= pinned[layer]]
        owners = dict.fromkeys(range(frames[layer]), NOWHERE) | {f: e for e, f in enumerate(vram[layer]) if f >= 0}
        to_beat = {f: 0 if e == NOWHERE else heat[layer, e] + promotion.MIN_LEAD for f, e in owners.items()}
        if waiting and owners:
            expert = max(waiting, key=heat[layer].__getitem__)
            frame = min(to_beat, key=to_beat.get)
            best.append((heat[layer, expert] - to_beat[frame], layer, expert, frame, owners[frame], ram[layer, expert]))
    expected = [tuple(fields) for gain, *fields in sorted(best, reverse=True) if gain > 0]
    assert promotion.best_promotions(Places(vram, ram, heat), frames, pinned) == expected
