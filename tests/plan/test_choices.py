"""The default context, the verdict and the advice, on headers with the shapes of the published files."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from outcrop.cli.suggestion import FILES
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.context import costs_little
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import GIB
from outcrop.memory.plan.planner import make_plan
from outcrop.memory.plan.report import as_table
from outcrop.memory.plan.verdict import judge
from outcrop.runner.devices import plan_only

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The default one for IQ3_XXS, a 12 GiB card and 48 GiB of RAM."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        script = runpy.run_path(str(BENCHMARKS / "choose_file.py"))
    with ModelFile(script["write_header"]("IQ3_XXS", tmp_path_factory.mktemp("headers") / "m.gguf")) as file:
        yield plan_only(file, Config(vram_budget_gib=12), ram_gib=48).segments[0]


def test_a_12_gb_card_gets_a_context_for_agents_and_keeps_its_experts(plan):
    short = plan.needs.under(Config(max_context=32768))
    assert plan.needs.pool_tokens == 131072 and not plan.warnings
    assert plan.needs.kv - short.kv < 0.02 * plan.needs.frame_bytes(plan.cache_frames)
    assert judge(ModelPlan((plan,)), Config(), {}).text == "It fits, with a context of 131,072 tokens."


def test_nearly_all_the_state_can_hold_experts_unless_an_option_limits_the_cache(plan):
    needs = plan.needs
    assert 0.9 * needs.state < needs.frame_bytes(plan.extra_frames) <= needs.state + needs.kv
    assert f"up to {plan.extra_frames:,}," in as_table(ModelPlan((plan,)))
    assert not make_plan(needs, plan.hardware, Config(vram_budget_gib=12, expert_cache=1000)).extra_frames
    roomy = make_plan(needs, plan.hardware, Config(vram_budget_gib=80))
    assert roomy.cache_frames == needs.all_frames and not roomy.extra_frames


def test_too_little_ram_keeps_the_context_short_and_the_verdict_says_what_is_missing(plan):
    config = Config(vram_budget_gib=12)
    hardware = replace(plan.hardware, ram=32 * GIB)
    long_needs = plan.needs
    plan = make_plan(long_needs.under(config), hardware, config)
    assert not costs_little(plan, long_needs, hardware, config) and "--vram-budget-gib" not in str(plan.warnings[0])
    verdict = judge(ModelPlan((plan,)), config, {"a": 2 * GIB, "b": 8 * GIB, "c": 9 * GIB})
    assert not verdict.fits and verdict.text.endswith("Or take b, the largest file there that should fit.")
    wanted = 32 * GIB + verdict.missing_ram
    for ram, fits in ((wanted, True), (wanted - GIB // 10, False)):
        tried = arrange(plan.needs, replace(hardware, ram=ram), config)
        assert (not tried.ssd_frames) == fits
    (published,) = (file for file in FILES if file.name.endswith(":IQ3_XXS"))
    assert published.ram(12 * GIB) == pytest.approx(wanted, abs=GIB)  # `doctor` agrees.
