"""A short step predicts each layer's experts from the input of the layer before, and pulls the misses early."""

import ctypes

import numpy as np
import pytest
from support import lora
from support.converted import TOKENS, tiny_file
from support.emulator import Emulator
from support.steps import Talk, logits, running
from support.tiered import ALL, agree, budget_for, check_tiers, counting

from outcrop.kernels import structs, table

STEPS = (8, 1, 1, 2, 1, 4, 1, 1, 3, 1, 1, 1)
PLACES = [{}, {"slots": 4, "lent": 0}, {"unbacked": 20}, {"unbacked": 44}]
EVERY_EXPERT_PULLED = {"prefill": 8, "device": "cuda", "expert_cache": 0, "deterministic": True}


@pytest.fixture
def after_each_pull(emulator, monkeypatch):
    """A test may add hooks to this list. Each is called with the arguments and the record of `pull_predicted`."""
    hooks = []
    run = Emulator._run  # noqa: SLF001

    def run_and_call(self, launch):
        run(self, launch)
        if launch.kernel == table.PULL_PREDICTED:
            for hook in hooks:
                hook(launch.args, structs.Prediction.from_address(launch.args.out.prediction))

    monkeypatch.setattr(Emulator, "_run", run_and_call)
    return hooks


@pytest.fixture
def arrived(after_each_pull):
    """For each prediction so far, how many experts it has brought."""
    counts = []
    after_each_pull.append(lambda args, prediction: counts.append(min(prediction.progress) / args.tiers.bytes))
    return counts


@pytest.fixture
def interrupted(after_each_pull):
    """Each prediction is cut off at random, and the rest of its stage is spoilt. It lists the cuts inside an expert."""
    random = np.random.default_rng(0)
    cuts = []

    def hold_one_block_back(args, prediction):
        cut = 256 * random.integers(min(prediction.progress) // 256 + 1).item()
        prediction.progress[random.integers(len(prediction.progress))] = cut
        ctypes.memset(args.out.stage + cut, 0xFF, args.stage_bytes - cut)
        if cut % args.tiers.bytes:
            cuts.append(cut)

    after_each_pull.append(hold_one_block_back)
    return cuts


def is_beside(launch):
    return launch.kernel.branch is table.Branch.BESIDE


def with_hindsight(launches):
    """Each branch waits for the input of its own layer's router."""
    reordered = []
    for launch in launches:
        if launch.kernel == table.DISPATCH:
            for predicting in filter(is_beside, launches):
                if predicting.args.tiers.layer == launch.args.tiers.layer:
                    predicting.args.x = launch.args.x
                    reordered.append(predicting)
        if not is_beside(launch):
            reordered.append(launch)
    return reordered


def walk(runner):
    talk = Talk(runner, TOKENS)
    for count in STEPS:
        agree(talk.step(count), talk.memory.length)
        check_tiers(runner)


@pytest.mark.parametrize("how", [*PLACES, {"pinned": ALL // 2}], ids=str)
def test_short_steps_are_right_wherever_the_experts_are(planned, how):
    options = {"pinned_budget_gib": budget_for(how["pinned"])} if "pinned" in how else how
    with planned(pcie_frac=None, **options) as runner:
        assert any(map(is_beside, runner.segment.steps[0].recording.launches))
        walk(runner)


def test_steps_beside_an_open_window_are_right(planned):
    with planned(pcie_frac=None, unbacked=20) as runner:
        reader = Talk(runner, TOKENS)
        talk = Talk(runner, TOKENS, reader.pools)
        agree(reader.window(60, between=lambda: agree(talk.step(1), talk.memory.length)), 60)
        assert talk.memory.length > 1
        check_tiers(runner)


@pytest.mark.parametrize("how", PLACES[:3], ids=str)
def test_a_step_uses_only_what_has_arrived(planned, interrupted, how):
    with planned(pcie_frac=None, **how) as runner:
        walk(runner)
    assert len(interrupted) > len(STEPS)


@pytest.mark.parametrize("options", [{}, {"gpu_kernels": "pascal"}, {"device": "cuda:0,0"}], ids=str)
def test_the_quantised_matmuls_use_only_what_has_arrived_of_an_adapted_expert(interrupted, tmp_path, options):
    model = tiny_file("qwen4exp-q4")
    adapter, _ = lora.adapter_for(model, tmp_path / "a.gguf")

    def found(**options):
        with running(model, prefill=8, lora=adapter, **options) as runner:
            return logits(runner, [TOKENS[:10]], [1, 1, 2, 1], adapter_scales=(1,))[0]

    expected = found()
    errors = np.abs(found(**{"device": "cuda", "expert_cache": 22} | options) - expected)
    assert np.median(errors.max(1)) < 0.2 * expected.std()
    assert len(interrupted) > 4


def test_a_pull_takes_what_has_arrived_from_the_stage(after_each_pull, reorder):
    reorder(with_hindsight)
    with running(tiny_file("qwen4exp-small"), **EVERY_EXPERT_PULLED | {"expert_cache": 16}) as runner:
        first = Talk(runner, TOKENS)
        second = Talk(runner, TOKENS, first.pools)
        expected = [first.step(1) for _ in range(3)]
        after_each_pull.append(lambda args, prediction: ctypes.memset(args.out.stage, 0, args.stage_bytes))
        assert np.abs(second.step(1) - expected[0]).max() > 0.01


def test_a_stage_may_end_inside_an_expert(planned, arrived, monkeypatch):
    with planned() as runner:
        monkeypatch.setattr("outcrop.experts.prediction.MAX_STAGE_BYTES", runner.blob // 512 * 768)
    with planned(pcie_frac=None) as runner:
        walk(runner)
    assert 1 < max(arrived) <= 1.5


def test_a_late_branch_copies_nothing_and_changes_only_what_crosses_pcie(planned, arrived, reorder):
    def outcome():
        with planned(pcie_frac=None, deterministic=True) as runner, counting(runner) as moved:
            talk = Talk(runner, TOKENS)
            found = [talk.step(count) for count in STEPS]
        return found, runner.total_cost.pulls, moved["pcie"]

    on_time, pulls, crossed = outcome()
    assert crossed > pulls
    arrived.clear()
    reorder(lambda launches: sorted(launches, key=is_beside))
    late, pulls, crossed = outcome()
    np.testing.assert_array_equal(late, on_time)
    assert crossed == pulls
    assert set(arrived) == {0}


@pytest.mark.parametrize("name", ["qwen4exp", "gpt_oss", "glm4moe", "deepseek4"])
def test_given_its_own_input_each_kind_of_router_is_predicted_exactly(arrived, reorder, name):
    reorder(with_hindsight)
    with running(tiny_file(name), **EVERY_EXPERT_PULLED) as runner:
        talk = Talk(runner, TOKENS)
        for _ in range(6):
            talk.step(1)
        layers = runner.layout.experts
        assert runner.total_cost.pull_bytes == 6 * sum(layer.top_k * layer.nbytes for layer in layers)
    assert arrived == 6 * [layer.top_k for layer in layers[1:]]


def test_a_layer_pulls_its_predictions_only_while_they_come_true(arrived, reorder):
    """With its router turned around, the last layer's prediction names the experts that are the least likely."""
    reorder(with_hindsight)
    with running(tiny_file("qwen4exp-small"), **EVERY_EXPERT_PULLED) as runner:
        device = runner.segment.device
        args = next(filter(is_beside, reversed(runner.segment.steps[0].recording.launches))).args
        router = np.empty(args.experts * args.cols, np.float32)
        device.read(args.router, router)
        turned = device.allocate(router.nbytes)
        device.write(turned, -router)
        talk = Talk(runner, TOKENS)
        for address, last_layers_pulls in ((turned, 0), (args.router, 4)):
            args.router = address
            for _ in range(8):
                talk.step(1)
            assert arrived[-3:] == [4, 4, last_layers_pulls]
