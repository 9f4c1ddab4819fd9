"""A long step pulls each layer's likeliest misses beside the work that comes before its router."""

import numpy as np
import pytest
from support.converted import TOKENS
from support.steps import Talk
from support.tiered import ALL, agree, budget_for, check_tiers, counting

from outcrop.kernels import table


@pytest.mark.parametrize("how", [{}, {"unbacked": 20}, {"unbacked": 44}, {"pinned": ALL // 2}], ids=str)
def test_long_steps_are_right_wherever_the_experts_are(planned, how):
    options = {"pinned_budget_gib": budget_for(how["pinned"])} if "pinned" in how else how
    with planned(pcie_frac=None, **options) as runner:
        talk = Talk(runner, TOKENS)
        for count, position in ((40, 40), (1, 41), (40, 81), (2, 83)):
            agree(talk.step(count), position)
            check_tiers(runner)


def started_late(launches):
    """Each branch starts only once it has been told to stop, as it may on a busy card."""
    reordered = []
    for launch in launches:
        if launch.kernel == table.PULL_AHEAD:
            pulling = launch
        else:
            reordered += [launch, pulling] if launch.kernel == table.STOP_PULLING_AHEAD else [launch]
    return reordered


def one_token_repeated(planned):
    """Such a step uses few experts, so some guesses are wrong. Returns its logits, its pulls, and what crossed PCIe."""
    with planned(pcie_frac=None, deterministic=True) as runner:
        Talk(runner, TOKENS).step(40)
        before = runner.total_cost
        with counting(runner) as moved:
            logits = Talk(runner, [TOKENS[0]] * 40).step(40)
        return logits, runner.total_cost.minus(before).pulls, moved["pcie"]


def test_how_far_it_has_come_changes_only_what_crosses_pcie(planned, reorder):
    logits, pulls, crossed = one_token_repeated(planned)
    reorder(started_late)
    late_logits, late_pulls, late_crossed = one_token_repeated(planned)
    np.testing.assert_array_equal(logits, late_logits)
    assert late_crossed == late_pulls
    assert pulls < crossed <= ALL - 20
