"""On the CPU, only the rows that are sampled go through a model's last network."""

import numpy as np
import pytest
from support import tiny
from support.converted import TOKENS, tiny_file
from support.steps import Talk, logits, running

from outcrop.convert.converter import convert
from outcrop.runner.work import BatchItem, Step

PROMPT = TOKENS[:60]
EXACT = {"deterministic": True, "spec": 0}


def sampling_few(path):
    return running(path, prefill=64, samples_every_row=False, **EXACT)


def with_every_row_sampled(path):
    with running(path, **EXACT) as runner:
        return logits(runner, [PROMPT], [64])[0][-1]


@pytest.mark.parametrize("name", ["qwen4exp", "granitemoe", "llama", "gpt_oss", "glm5next", "deepseek4"])
def test_it_changes_no_bit(name):
    with sampling_few(tiny_file(name)) as runner:
        found = Talk(runner, PROMPT).step(len(PROMPT))
    np.testing.assert_array_equal(found, with_every_row_sampled(tiny_file(name)))


def test_the_last_layer_uses_experts_only_for_the_sampled_row():
    with sampling_few(tiny_file("qwen3moe")) as runner:
        talk = Talk(runner, PROMPT)
        top_k = runner.limits.experts_per_token
        unused = runner.expert_places().heat[-1].copy()
        runner.run(Step([BatchItem(PROMPT, talk.memory, 30)]))
        talk.memory.commit(30)
        np.testing.assert_array_equal(runner.expert_places().heat[-1], unused)
        talk.step(30)
        used = (runner.expert_places().heat > unused + 0.01).sum(axis=1)
    assert used[-1] == top_k < used[0]


def test_a_last_layer_that_chooses_experts_by_token_takes_every_row(tmp_path):
    tiny.save("deepseek4", tmp_path, num_hash_layers=4)
    path = tmp_path / "m.gguf"
    convert(tmp_path, path, "F32")
    with sampling_few(path) as runner:
        found = Talk(runner, PROMPT).step(len(PROMPT))
    np.testing.assert_allclose(found, tiny.logits(tmp_path, PROMPT)[-1], atol=1e-3)
