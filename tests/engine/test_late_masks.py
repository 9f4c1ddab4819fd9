"""A grammar's mask is computed while its step runs, and gives the token that it would have given beforehand."""

from dataclasses import replace

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.steps import Pools, running

from outcrop.runner.work import BatchItem, SampleSpec, Step


@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda:0,0"])
def test_a_late_mask_equals_an_early_one_and_leaves_its_neighbours_alone(gpu, device):
    random = np.random.default_rng(0)
    events = []

    def late(spec):
        def compute():
            events.append("mask")
            return spec.mask

        return replace(spec, mask=None, late_mask=compute)

    with running(tiny_file("qwen4exp-small"), prefill=8, device=device, parallel=3) as runner:
        pools = Pools(runner)
        memories = [pools.open(1) for _ in range(3)]

        def sampled(specs):
            items = [BatchItem(TOKENS, memory, 1, [spec]) for memory, spec in zip(memories, specs, strict=True)]
            return runner.run(Step(items), lambda: events.append("started")).tokens

        for key in range(4):
            free = SampleSpec((key, 0.8, 0.9, 0.0, 20))
            few = [replace(free, mask=mask) for mask in random.integers(1, 16, (2, 3), np.uint32)]
            expected = sampled([free, *few])
            events.clear()
            assert sampled([late(free), late(few[0]), few[1]]) == expected
            assert events == (["mask", "mask", "started"] if device == "cpu" else ["started", "mask", "mask"])
            assert sampled([free] * 3) == [expected[0]] * 3 != expected
