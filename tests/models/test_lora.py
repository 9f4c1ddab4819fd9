"""LoRA adapters against the merged weights and llama.cpp: on the CPU, and on the card or the emulator."""

import numpy as np
import pytest
from support import llamacpp, lora
from support.converted import TOKENS, tiny_file
from support.steps import Talk, logits, running

from outcrop.errors import ModelError
from outcrop.memory.plan.report import as_json

SEQUENCES = [TOKENS[:40], TOKENS[60:70]]


def logits_of(model, steps=(24,), scales=(), **options):
    with running(model, **options) as runner:
        return np.concatenate(logits(runner, SEQUENCES, steps, adapter_scales=scales))


@pytest.mark.parametrize(
    "name",
    ["granitemoe", "qwen4exp", "qwen4exp-odd", "qwen3next", "gpt_oss", "gemma4", "qwen2", "deepseek4", "glm5next"],
)
def test_two_adapters_equal_the_merged_weights(name, tmp_path):
    model = tiny_file(name)
    first, first_factors = lora.adapter_for(model, tmp_path / "first.gguf")
    second, second_factors = lora.adapter_for(model, tmp_path / "second.gguf", seed=1, only="attn_v|ffn_up|ssm")
    expected = logits_of(lora.merged(model, tmp_path / "m.gguf", (first_factors, 0.5), (second_factors, -2)))
    plain = logits_of(model)
    with running(model, lora=[first, second]) as runner:
        found = [np.concatenate(logits(runner, SEQUENCES, [24], adapter_scales=each)) for each in ((0.5, -2), ())]
    assert np.abs(expected - plain).mean() > 0.03
    np.testing.assert_allclose(found[0], expected, atol=2e-4)
    np.testing.assert_array_equal(found[1], plain)


def test_granite_equals_llama_cpp(tmp_path):
    model = tiny_file("granitemoe")
    adapter, _ = lora.adapter_for(model, tmp_path / "a.gguf")
    expected = llamacpp.logits(model, SEQUENCES[0], f32_cache=True, adapter=adapter)
    np.testing.assert_allclose(logits_of(model, scales=(1,), lora=adapter)[:40], expected, atol=5e-3)


@pytest.mark.parametrize("slots", [22, 0])
def test_in_every_lane_of_a_gpu(gpu, tmp_path, slots):
    model = tiny_file("qwen4exp")
    adapter, factors = lora.adapter_for(model, tmp_path / "a.gguf")
    expected = logits_of(lora.merged(model, tmp_path / "m.gguf", (factors, 1)))
    options = {"device": "cuda", "prefill": 64, "expert_cache": slots, "pcie_frac": 0.5, "lora": adapter}
    steps = [(7, 3), (1, 1), (1, 0), (23, 6)] if slots else [(2, 1), (38, 9)]
    errors = np.abs(logits_of(model, steps, (1,), **options) - expected).max(1)
    assert np.median(errors) < 0.01 and np.quantile(errors, 0.8) < 0.05


def test_experts_bring_their_factors_from_the_disk(tmp_path):
    model = tiny_file("qwen3moe")
    adapter, factors = lora.adapter_for(model, tmp_path / "a.gguf", only="_exps")
    expected = logits_of(lora.merged(model, tmp_path / "m.gguf", (factors, 1)))
    options = {"prefill": 4, "prefill_window": 48, "parallel": 1, "resident_budget_gib": 0.005}
    with running(model, lora=adapter, **options) as runner:
        talk = Talk(runner, TOKENS, adapter_scales=(1,))
        found = [talk.window(39), talk.step(1)]
        assert runner.total_cost.disk_bytes
    np.testing.assert_allclose(found, expected[38:40], atol=2e-4)


def test_an_adapter_in_pieces_on_merged_matrices_and_the_reverse(tmp_path):
    from support import tiny

    tiny.save("qwen4exp", tmp_path)
    split, joined = tmp_path / "split.gguf", tmp_path / "joined.gguf"
    llamacpp.convert(tmp_path, split, merged=False)
    llamacpp.convert(tmp_path, joined, fused_experts=True, fused_qkv=True)
    for made_for, used_on in ((split, joined), (joined, split)):
        adapter, factors = lora.adapter_for(made_for, tmp_path / "a.gguf")
        expected = logits_of(lora.merged(made_for, tmp_path / "m.gguf", (factors, 1)))
        np.testing.assert_allclose(logits_of(used_on, scales=(1,), lora=adapter), expected, atol=2e-4)


def test_the_plan_prices_adapters(tmp_path):
    model = tiny_file("qwen3moe")
    adapter, factors = lora.adapter_for(model, tmp_path / "a.gguf")
    with running(model) as plain, running(model, lora=adapter) as adapted:
        before, after = as_json(plain.loaded.plan), as_json(adapted.loaded.plan)
    in_experts = sum(down.nbytes + up.nbytes for name, (down, up) in factors.items() if "_exps" in name)
    assert before["adapter_bytes"] == 0 < after["adapter_bytes"]
    assert in_experts <= after["ram_expert_bytes"] - before["ram_expert_bytes"] < 1.2 * in_experts


PAIR = np.zeros((2, 128), np.float32), np.zeros((256, 2), np.float32)


@pytest.mark.parametrize(
    ("architecture", "factors", "metadata", "problem"),
    [
        ("qwen2", {"blk.0.attn_q.weight": PAIR}, {}, "is for 'qwen2' models"),
        ("llama", {"blk.9.attn_q.weight": PAIR}, {}, "blk.9.attn_q.*does not have"),
        ("llama", {"blk.0.attn_k.weight": PAIR}, {}, "blk.0.attn_k has another shape"),
        ("llama", {"blk.0.attn_q.weight": PAIR[:1]}, {}, "lacks one of the two"),
        ("llama", {"token_embd.weight": PAIR}, {}, "cannot adapt token_embd"),
        ("llama", {}, {"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
        ("llama", {}, {"general.type": "model"}, "is not a LoRA adapter"),
    ],
)
def test_a_wrong_adapter_is_refused_by_name(tmp_path, architecture, factors, metadata, problem):
    path = lora.write_adapter(tmp_path / "wrong.gguf", architecture, factors, **metadata)
    with pytest.raises(ModelError, match=f"wrong.gguf.*{problem}"), running(tiny_file("llama"), lora=path):
        pass
