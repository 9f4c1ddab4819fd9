"""A short step predicts each layer's experts from the input of the layer before, and pulls the misses early."""

import ctypes

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.emulator import Emulator
from support.steps import Talk, running
from support.tiered import ALL, agree, budget_for, check_tiers, counting

from outcrop.kernels import structs, table

STEPS = (8, 1, 1, 2, 1, 4, 1, 1, 3, 1, 1, 1)


@pytest.fixture
def emulated(gpu):
    if gpu is not Emulator:
        pytest.skip("Only the emulator lets a test step in between two kernels.")


def after_each_pull(monkeypatch, hook):
    """Calls hook(args, prediction) whenever `pull_predicted` has run."""
    run = Emulator._run  # noqa: SLF001

    def run_and_call(self, launch):
        run(self, launch)
        if launch.kernel == table.PULL_PREDICTED:
            hook(launch.args, structs.Prediction.from_address(launch.args.prediction))

    monkeypatch.setattr(Emulator, "_run", run_and_call)


def walk(runner):
    talk = Talk(runner, TOKENS)
    for count in STEPS:
        agree(talk.step(count), talk.memory.length)
        check_tiers(runner)


PLACES = [{}, {"slots": 4, "lent": 0}, {"unbacked": 20}, {"unbacked": 44}, {"pinned": ALL // 2}]


@pytest.mark.parametrize("how", PLACES, ids=str)
def test_short_steps_are_right_wherever_the_experts_are(planned, how):
    options = {"pinned_budget_gib": budget_for(how["pinned"])} if "pinned" in how else how
    with planned(pcie_frac=None, **options) as runner:
        walk(runner)


@pytest.mark.parametrize("how", PLACES[:3], ids=str)
def test_a_step_uses_only_what_has_arrived(emulated, planned, monkeypatch, how):
    random = np.random.default_rng(0)
    cuts = []

    def hold_one_block_back(args, prediction):
        cut = 256 * random.integers(min(prediction.progress) // 256 + 1).item()
        prediction.progress[random.integers(len(prediction.progress))] = cut
        ctypes.memset(args.stage + cut, 0xFF, args.stage_bytes - cut)
        cuts.append(cut % args.tiers.bytes)

    after_each_pull(monkeypatch, hold_one_block_back)
    with planned(pcie_frac=None, **how) as runner:
        walk(runner)
    assert np.count_nonzero(cuts) > len(STEPS)


def test_a_prediction_changes_only_what_crosses_pcie(emulated, planned, monkeypatch):
    def outcome():
        with planned(pcie_frac=None, deterministic=True) as runner, counting(runner) as moved:
            talk = Talk(runner, TOKENS)
            logits = [talk.step(count) for count in STEPS]
        return logits, runner.total_cost.pulls, moved["pcie"]

    def arrive_too_late(args, prediction):
        prediction.progress[-1] = 0

    logits, pulls, crossed = outcome()
    after_each_pull(monkeypatch, arrive_too_late)
    late_logits, late_pulls, late_crossed = outcome()
    np.testing.assert_array_equal(logits, late_logits)
    assert late_crossed == late_pulls
    assert crossed > pulls


def test_a_layer_pulls_its_predictions_only_while_they_come_true(emulated, monkeypatch):
    """With its router turned around, the prediction names the experts that are the least likely."""
    prepare = Emulator.prepare
    monkeypatch.setattr(Emulator, "prepare", lambda self, programs: prepare(self, list(map(with_hindsight, programs))))
    arrived = []
    after_each_pull(monkeypatch, lambda args, prediction: arrived.append(min(prediction.progress) > 0))
    options = {"prefill": 8, "device": "cuda", "expert_cache": 0, "deterministic": True}
    with running(tiny_file("qwen4exp-small"), **options) as runner:
        talk = Talk(runner, TOKENS)
        launches = runner.segment.steps[0].recording.launches
        args = [launch.args for launch in launches if launch.kernel == table.PULL_PREDICTED][-1]
        router = np.empty(args.experts * args.cols, np.float32)
        runner.segment.device.read(args.router, router)
        turned = runner.segment.device.allocate(router.nbytes)
        runner.segment.device.write(turned, -router)
        for address, pulls_in_the_end in ((turned, False), (args.router, True)):
            args.router = address
            for _ in range(8):
                talk.step(1)
            assert arrived[-3:] == [True, True, pulls_in_the_end]


def with_hindsight(launches):
    """Each branch waits for the input of its own layer's router."""
    reordered = []
    branches = {}
    for launch in launches:
        if launch.kernel.branch is table.Branch.BESIDE:
            branches.setdefault(launch.args.tiers.layer, []).append(launch)
            continue
        if launch.kernel == table.DISPATCH:
            for predicting in branches.pop(launch.args.tiers.layer, []):
                predicting.args.x = launch.args.x
                reordered.append(predicting)
        reordered.append(launch)
    return reordered


@pytest.mark.parametrize("name", ["qwen4exp", "gpt_oss", "glm4moe", "deepseek4"])
def test_given_its_own_input_each_kind_of_router_is_predicted_exactly(emulated, monkeypatch, name):
    prepare = Emulator.prepare
    monkeypatch.setattr(Emulator, "prepare", lambda self, programs: prepare(self, list(map(with_hindsight, programs))))
    predicted = []
    after_each_pull(monkeypatch, lambda args, prediction: predicted.append(min(prediction.progress) / args.tiers.bytes))
    with running(tiny_file(name), prefill=8, device="cuda", expert_cache=0, deterministic=True) as runner:
        talk = Talk(runner, TOKENS)
        for _ in range(6):
            talk.step(1)
        layers = runner.layout.experts
        assert runner.total_cost.pull_bytes == 6 * sum(layer.top_k * layer.nbytes for layer in layers)
    assert predicted == 6 * [layer.top_k for layer in layers[1:]]
