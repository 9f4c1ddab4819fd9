"""Experts in unused KV pages and state buffers: on the card if there is one, else on the emulator."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.cached import ATTENTION, HYBRID, Talker, path_of, text
from support.converted import TOKENS
from support.squatter import move_in, retire_soon, spans_of
from support.steps import Pools, Talk
from support.tiered import ALL, LAYERS, agree, check_tiers, counting
from support.waiting import eventually

from outcrop.cache.snapshot import CacheError
from outcrop.config import Config
from outcrop.errors import RequestError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.memory import ALIGNMENT, SLACK
from outcrop.memory.plan.planner import make_plan
from outcrop.memory.vacancies import Unit, vacancies
from outcrop.runner.recorder import declare
from outcrop.runner.runner import Runner
from outcrop.runner.work import Refill


def overlap(a, b):
    return a.start < b.stop and b.start < a.stop


def frame_spans(layout, vacancy):
    pairs = zip(vacancy.frames, layout.experts, strict=True)
    return [range(frame.address, frame.address + layer.nbytes) for frame, layer in pairs]


@pytest.mark.parametrize("name", [HYBRID, ATTENTION, "qwen4exp+head", "gemma4", "deepseek4+head"])
def test_a_vacancy_names_all_that_it_overlaps_and_overlaps_no_other(name):
    rng = random.Random(name)
    with ModelFile(path_of(name)) as file:
        for _ in range(4):
            options = {"kv": rng.choice(["fp16", "int8"]), "kv_resident": rng.choice([None, 64])}
            layout = declare(file, Config(max_context=rng.randrange(512, 4096), parallel=5, **options)).layout
            layout.state.base = 1 << 40
            found = vacancies(layout)
            for vacancy in found:
                named = [each for number in vacancy.numbers for each in spans_of(layout, vacancy.unit, number)]
                for frame, array in zip(frame_spans(layout, vacancy), vacancy.frames, strict=True):
                    covered = sum(len(range(max(frame.start, e.start), min(frame.stop, e.stop))) for e in named)
                    assert covered == len(frame) and frame.start % ALIGNMENT == 0
                    assert array.offset + len(frame) + SLACK <= array.region.size
            frames = sorted((each for vacancy in found for each in frame_spans(layout, vacancy)), key=lambda e: e.start)
            assert frames and not any(overlap(*pair) for pair in pairwise(frames))


# The runner alone


def refill(runner):
    while runner.can_refill:
        runner.run(Refill())


def test_experts_fill_what_is_unused_stay_through_a_loan_and_leave_zeroes(planned):
    with planned(parallel=4) as runner:
        tiers = runner.segment.experts.tiers
        talk = Talk(runner, TOKENS, Pools(runner, tenant=runner))
        runner.mark_unused(Unit.STATE_BUFFER, range(2, 8))
        refill(runner)
        extra = LAYERS * len(tiers.vacancies)
        assert {each.unit for each in tiers.vacancies} == set(Unit)
        assert check_tiers(runner)[0].sum() == 32 + extra

        with counting(runner) as moved:
            agree(talk.window(10), 10)
        assert moved == {"pcie": ALL - 20 - extra, "disk": 0}
        agree(talk.step(1, may_refill=True), 11)

        runner.mark_used(Unit.STATE_BUFFER, range(2, 8))
        assert {each.unit for each in tiers.vacancies} == {Unit.PAGE}
        states = np.ones(6 * runner.layout.state_bytes, np.uint8)
        runner.segment.device.read(runner.layout.state_address(2), states)
        assert not states.any()
        check_tiers(runner)
        agree(talk.step(1), 12)


@pytest.mark.parametrize(
    "how",
    [
        {"unbacked": 20},
        {"unbacked": 45, "deterministic": True},
        {"unbacked": 16, "pinned_budget_gib": 200e3 / 2**30},
        {"slots": 4, "lent": 4},
    ],
    ids=str,
)
def test_memory_may_be_taken_back_at_any_time_and_no_expert_is_lost(planned, how):
    rng = random.Random(str(how))
    with planned(parallel=4, **how) as runner, counting(runner) as moved:
        tiers = runner.segment.experts.tiers
        capacity = runner.layout.capacity
        long = Talk(runner, TOKENS)
        other = Talk(runner, TOKENS, long.pools)
        counts = {Unit.PAGE: range(4, capacity.pages), Unit.STATE_BUFFER: [4, 5, 6, 7, 9, 10, 11]}
        taken = Counter()

        def take_back():
            unit = rng.choice(list(Unit))
            number = rng.choice(counts[unit])
            before = len(tiers.vacancies)
            runner.mark_used(unit, [number])
            taken[long.memory.length] += before - len(tiers.vacancies)
            for each in spans_of(runner.layout, unit, number):
                runner.segment.device.write(each.start, np.full(len(each), 0xFF, np.uint8))

        def decode(steps):
            for _ in range(steps):
                agree(other.step(1, may_refill=True), other.memory.length)

        def between_turns():
            take_back()
            decode(rng.randrange(2))

        for tokens in (9, 8):
            for unit, numbers in counts.items():
                runner.mark_unused(unit, numbers)
            if tokens == 8:
                refill(runner)
            decode(6)
            agree(long.window(tokens, between_turns), long.memory.length)
            take_back()
            decode(1)
            in_vram, in_ram = check_tiers(runner)
            assert (in_vram | in_ram).all() or runner.plan.transit.frames
        assert taken[0] and taken[9]
    assert bool(moved["disk"]) == bool(runner.plan.transit.frames)


@pytest.mark.parametrize("how", [{"pcie_frac": None}, {"pinned_budget_gib": 0}], ids=str)
def test_long_steps_and_promotions_fill_extra_frames(planned, monkeypatch, how):
    monkeypatch.setattr("outcrop.experts.promotion.ROUND_TOKENS", 1)
    with planned(parallel=4, slots=8, lent=4, **how) as runner:
        talk = Talk(runner, TOKENS)
        runner.mark_unused(Unit.STATE_BUFFER, range(2, 8))
        for count in (33, 1, 33):
            agree(talk.step(count), talk.memory.length)
        extra = len(runner.segment.experts.tiers.vacancies)
        assert extra and (check_tiers(runner)[0].sum(1) == 1 + extra).all()


def test_a_layer_gets_no_more_frames_than_it_has_experts(planned):
    with planned(parallel=4, slots=ALL - 7) as runner:
        talk = Talk(runner, TOKENS, Pools(runner, tenant=runner))
        runner.mark_unused(Unit.STATE_BUFFER, range(2, 8))
        refill(runner)
        assert check_tiers(runner)[0].sum() == ALL - 3 and not runner.wants_room
        agree(talk.step(1), 1)


# The whole engine


@pytest.fixture
def small_cache(gpu, monkeypatch):
    """Plans have 8 frames for each GPU, as if its VRAM had set that limit. A cold twin gets no extra ones."""

    def plan(needs, hardware, config):
        made = make_plan(needs, hardware, replace(config, expert_cache=8))
        return replace(made, may_grow=bool(config.prompt_cache))

    monkeypatch.setattr("outcrop.runner.segment_loader.make_plan", plan)


@pytest.fixture
def audited(monkeypatch):
    """Before and after all work, no extra frame overlaps what a slot has or the work names. It counts the frames."""
    seen = Counter()
    loops = {}
    run = Runner.run

    def audit(runner, work):
        loop = loops.get(runner)
        if not loop:
            return
        items = getattr(work, "items", [work.item] if hasattr(work, "item") else [])
        memories = [slot.memory for slot in loop.cache.slots] + [item.memory for item in items]
        pages = {page for memory in memories for page in memory.pages}
        buffers = {buffer for memory in memories for buffer in memory.slots}
        if any(item.count > 1 + len(item.drafts) for item in items):
            buffers |= {loop.loaded.layout.capacity.spare_state} - {None}
        for segment in loop.loaded.segments:
            layout = segment.layout
            owned = [each for buffer in buffers for each in spans_of(layout, Unit.STATE_BUFFER, buffer)]
            owned += [each for page in pages for each in spans_of(layout, Unit.PAGE, page)]
            marks = [place[segment.number] for item in items for place in item.marks.values()]
            owned += [range(mark, mark + layout.state_bytes) for mark in marks]
            for vacancy in segment.experts.tiers.vacancies:
                seen[vacancy.unit] += 1
                assert not any(overlap(frame, each) for frame in frame_spans(layout, vacancy) for each in owned)

    def run_audited(runner, work, *rest):
        audit(runner, work)
        result = run(runner, work, *rest)
        audit(runner, work)
        return result

    def watch(talker):
        loops[talker.scheduler.runner] = talker.scheduler
        return seen

    monkeypatch.setattr(Runner, "run", run_audited)
    return watch


def at_rest(talker):
    """Waits until the engine has nothing left to do. Returns its vacancies."""
    loop = talker.scheduler
    eventually(lambda: talker.inside(lambda cache: not cache.untidy and not loop.runner.can_refill))
    return [each for segment in loop.loaded.segments for each in segment.experts.tiers.vacancies]


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (1, {"device": "cuda:0,0", "prefill_window": 0}),
        (2, {"prefill_window": 48, "kv_resident": 64, "pinned_budget_gib": 3e-4}),
    ],
)
def test_warm_equals_cold_and_no_byte_has_two_owners(small_cache, audited, monkeypatch, tmp_path, seed, options):
    rng = random.Random(seed)
    retire_soon(monkeypatch, steps=4)
    monkeypatch.setattr("outcrop.cache.disk.store.IDLE_SECONDS", 0)
    options = {"device": "cuda", "parallel": 4, "spec": 3, "cache_spill_mib": 16, "cache_dir": tmp_path} | options
    with Talker(HYBRID, cache_ram=4, prefill=8, **options) as talker:
        seen = audited(talker)
        histories = [[]]
        for _ in range(4):
            replies = []
            for _ in range(rng.choice([1, 1, 3])):
                prompt = rng.choice([[], *histories[-3:]])[:70] + text(rng.getrandbits(30), rng.choice([1, 3, 12]))
                replies.append(talker.send(prompt, rng.choice([1, 6]), among=(5, 6), turns=[len(prompt) // 2]))
            for reply in replies:
                histories.append(talker.check(reply).history)
                seen.update(reused=reply.cached, drafted=reply.timings.draft_n)
            with suppress(CacheError, RequestError):
                rng.choice([talker.scheduler.save_slot, talker.scheduler.restore_slot])(
                    rng.randrange(4), tmp_path / "s"
                )
            if rng.random() < 0.5:
                at_rest(talker)
            talker.inside(lambda cache: cache.check())
    assert seen[Unit.STATE_BUFFER] and seen["reused"] and seen["drafted"]


def test_a_state_on_its_way_to_ram_keeps_its_buffer(gpu, monkeypatch):
    """The emulator's copies happen as late as they may, so a checkpoint would get the squatter's NaNs."""
    move_in(monkeypatch)
    with Talker(HYBRID, device="cuda", cache_ram=4) as talker:
        first = talker.send(text(0, 6), 3, turns=[3]).wait()
        assert talker.ask(text(0, 3) + text(1, 2)).cached == 3
        assert talker.ask(first.request.prompt).cached == 5


def test_a_conversation_that_was_left_behind_gives_up_its_vram_and_is_not_lost(small_cache, monkeypatch, tmp_path):
    retire_soon(monkeypatch, steps=2)
    with Talker(HYBRID, device="cuda", parallel=4, cache_ram=4, cache_spill_mib=16, cache_dir=tmp_path) as talker:
        loop = talker.scheduler

        def turn(history):
            reply = talker.send(history + text(len(history), 3)).wait()
            talker.flush()
            assert reply.cached == max(len(history) - 1, 0) or len(history) == 5
            return reply.history

        def lengths():
            return [slot.memory.length for slot in loop.cache.slots]

        assert len(at_rest(talker)) == loop.plan.segments[0].extra_frames_per_layer > 0
        first, second = text(1, 5), text(2, 5)
        for _ in range(2):
            first = turn(first)
            second = turn(second)
        assert lengths() == [len(first) - 1, len(second) - 1, 0, 0]

        second = turn(second)
        assert lengths() == [0, len(second) - 1, 0, 0]
        at_rest(talker)
        assert not loop.cache.slots[0].memory.pages and not loop.cache.slots[0].memory.slots
        assert loop.save_slot(0, tmp_path / "from RAM")[0] == len(first) - 1
        talker.inside(lambda cache: [cache._ram.drop(each) for each in list(cache._ram.entries)])  # noqa: SLF001
        assert loop.save_slot(0, tmp_path / "from the disk")[0] == len(first) - 1
        assert talker.ask([*first, 7]).cached == len(first) - 1


def test_a_conversation_stays_in_its_slot_unless_the_disk_has_it(small_cache, monkeypatch):
    retire_soon(monkeypatch, steps=1)
    with Talker(HYBRID, device="cuda", parallel=4, cache_ram=4) as talker:
        for seed in range(4):
            talker.send(text(seed, 3), 2).wait()
        at_rest(talker)
        assert [(slot.memory.length, len(slot.memory.slots)) for slot in talker.scheduler.cache.slots] == [(4, 1)] * 4


@pytest.mark.parametrize("name", [HYBRID, ATTENTION])
def test_a_retired_conversation_returns_to_its_own_slot(monkeypatch, tmp_path, name):
    """Otherwise, saving that slot would store an earlier turn, or another conversation."""
    move_in(monkeypatch)
    retire_soon(monkeypatch, steps=2)
    with Talker(name, parallel=4, cache_ram=16, cache_spill_mib=16, cache_dir=tmp_path) as talker:
        slots = talker.scheduler.cache.slots

        def turn(history):
            reply = talker.ask(history + text(len(history), 3))
            talker.flush()
            return reply.history

        first, second, third = (turn(text(seed, 9)) for seed in range(3))
        turn(turn(third))
        assert [slot.retired for slot in slots] == [True, True, False, False]

        second = turn(turn(second))
        first = turn(first)
        assert talker.scheduler.save_slot(0, tmp_path / "first")[0] == len(first) - 1
        assert talker.scheduler.save_slot(1, tmp_path / "second")[0] == len(second) - 1
