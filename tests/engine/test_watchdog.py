"""A card that drives a display, beside a CPU that is late. The emulator refuses kernels that could wait for 2 s."""

import threading
import time

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.steps import Talk, running
from support.tiered import agree, budget_for, check_tiers

from outcrop.errors import OutcropError
from outcrop.kernels.cpu.pool import Pool
from outcrop.runner.work import SampleSpec, Step

KERNEL_PATIENCE = 0.02


class LateCpu:
    """While `delay` is set, the pool wakes that many seconds into each program."""

    def __init__(self, monkeypatch):
        self.delay = 0
        self._timer = None
        expect_requests = Pool.expect_requests

        def expect_late(pool, expected):
            if self._timer:
                self._timer.cancel()
                self._timer.join()
                self._timer = None
            if expected and self.delay:
                time.sleep(0.03)  # The pool falls asleep.
                self._timer = threading.Timer(self.delay, expect_requests, (pool, True))
                self._timer.start()
            else:
                expect_requests(pool, expected)

        monkeypatch.setattr(Pool, "expect_requests", expect_late)


@pytest.fixture
def late(watched_gpu, monkeypatch):
    monkeypatch.setattr("outcrop.experts.lanes.WATCHED_TIMEOUT_NS", int(1e9 * KERNEL_PATIENCE))
    return LateCpu(monkeypatch)


@pytest.fixture
def starts(watched_gpu, monkeypatch):
    started = []
    start = watched_gpu.start
    monkeypatch.setattr(watched_gpu, "start", lambda self, program: (started.append(program), start(self, program)))
    return started


@pytest.mark.parametrize("name", ["qwen4exp-small", "gemma4"])
def test_a_short_step_runs_again_and_gives_the_same_bits(late, starts, name):
    with running(tiny_file(name), device="cuda", expert_cache=8, pcie_frac=0) as runner:
        on_time = Talk(runner, TOKENS)
        held_up = Talk(runner, TOKENS, on_time.pools)
        expected = [on_time.step(count).tobytes() for count in (6, 1, 2, 1)]
        found = [held_up.step(6).tobytes()]
        starts.clear()
        late.delay = 0.6
        found += [held_up.step(count).tobytes() for count in (1, 2)]
        assert len(starts) > 2
        late.delay = 0
        assert [*found, held_up.step(1).tobytes()] == expected


@pytest.mark.parametrize(("unbacked", "count"), [(48, 1), (48, 36), (0, 36)])
def test_the_host_waits_for_the_disk_and_for_long_steps(planned, late, starts, unbacked, count):
    with planned(unbacked=unbacked, pcie_frac=0.5) as runner:
        late.delay = 0.4
        agree(Talk(runner, TOKENS).step(count), count)
        assert len(starts) == 1
        check_tiers(runner)


def test_a_step_that_runs_again_finds_the_experts_that_it_had_exchanged(planned, late, starts):
    with planned(slots=16, lent=4, pinned_budget_gib=budget_for(12)) as runner:
        talk = Talk(runner, TOKENS)
        at_first = runner.expert_places().ram
        late.delay = 0.6
        agree(talk.step(2), 2)
        assert len(starts) > 1 and (runner.expert_places().ram[0] != at_first[0]).any()
        check_tiers(runner)


def test_a_step_that_runs_again_keeps_its_late_mask(late, starts):
    with running(tiny_file("qwen4exp-small"), device="cuda", expert_cache=8, pcie_frac=0) as runner:
        item = Talk(runner, TOKENS).item(1)
        (free,) = runner.run(Step([item])).tokens
        only = (free + 1) % 32
        item.samples = [SampleSpec(late_mask=lambda: np.uint32([1 << only]))]
        starts.clear()
        late.delay = 0.6
        assert runner.run(Step([item])).tokens == [only]
        assert len(starts) > 2


def test_a_step_that_runs_again_predicts_again(planned, late, starts):
    with planned(slots=16, lent=4, pinned_budget_gib=budget_for(32), pcie_frac=None) as runner:
        talk = Talk(runner, TOKENS)
        late.delay = 0.6
        agree(talk.step(4), 4)
        assert len(starts) > 1
        check_tiers(runner)


def test_a_window_never_runs_a_layer_again(planned, late, starts):
    with planned(stage=2, pcie_frac=0) as runner:
        late.delay = 0.2
        agree(Talk(runner, TOKENS).window(20), 20)
        assert len(starts) == len(set(map(id, starts)))


@pytest.mark.parametrize("unbacked", [0, 48])
def test_a_cpu_that_never_answers_fails_the_step(planned, late, monkeypatch, unbacked):
    monkeypatch.setattr("outcrop.experts.cpu_lane.CPU_TIMEOUT_NS", 10**8)
    with planned(unbacked=unbacked, pcie_frac=0) as runner:
        late.delay = 600
        with pytest.raises(OutcropError, match="did not reach the GPU in time"):
            Talk(runner, TOKENS).step(1)
