"""The oracles agree with each other, so a disagreement with Outcrop is Outcrop's fault."""

import gguf
import numpy as np
import pytest
from support import llamacpp, tiny

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, 100)  # far past the indexer's budget
TOKENS[[40, 70, 71]] = tiny.END_OF_TEXT
# llama.cpp always rounds the ends of YaRN's ramp, which gpt-oss does not.
TRUNCATED_YARN = {"rope_parameters": tiny.CONFIGS["gpt_oss"]["rope_parameters"] | {"truncate": True}}


@pytest.mark.parametrize(
    ("name", "overrides", "options", "tensor"),
    [
        *(pytest.param(name, {}, {}, "token_embd", id=name) for name in tiny.NAMES if name != "gpt_oss"),
        pytest.param("gpt_oss", TRUNCATED_YARN, {}, "token_embd", id="gpt_oss"),
        pytest.param("qwen4exp", tiny.ODD, {}, "blk.0.attn_qkv_gate", id="odd"),
        pytest.param("qwen4exp", {}, {"merged": False}, "blk.0.attn_qkv", id="published"),
        pytest.param("qwen4exp", {}, {"fused_experts": True}, "blk.0.ffn_gate_up_exps", id="fused"),
    ],
)
def test_llamacpp_matches_transformers(tmp_path, name, overrides, options, tensor):
    path = tmp_path / "model.gguf"
    tiny.save(name, tmp_path, **overrides)
    llamacpp.convert(tmp_path, path, **options)
    expected = tiny.logits(tmp_path, TOKENS)
    assert f"{tensor}.weight" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    assert 0.3 < expected.std() < 3
    tolerance = 5e-3 if name.startswith("gemma") else 1e-4  # ggml takes GELU from a table of fp16 values.
    np.testing.assert_allclose(llamacpp.logits(path, TOKENS, f32_cache=True), expected, atol=tolerance)


def test_wide_models_take_k_quants(tmp_path):
    exact = tmp_path / "f32.gguf"
    small = tmp_path / "q4.gguf"
    tiny.save("qwen4exp", tmp_path, **tiny.WIDE)
    llamacpp.convert(tmp_path, exact)
    llamacpp.quantize(exact, small)
    experts = {tensor.tensor_type.name for tensor in gguf.GGUFReader(small).tensors if "_exps" in tensor.name}
    assert experts == {"Q4_K", "Q6_K"}
    assert np.corrcoef(llamacpp.logits(small, TOKENS).ravel(), llamacpp.logits(exact, TOKENS).ravel())[0, 1] > 0.9


def test_ggml_dequantises_q2_0():
    block = np.frombuffer(np.float16(-0.5).tobytes() + bytes([0b11_10_01_00] * 16), np.uint8)
    assert llamacpp.dequantize(42, block, 64).tolist() == [0.5, 0, -0.5, -1] * 16
