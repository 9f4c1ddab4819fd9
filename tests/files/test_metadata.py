"""Keys that no architecture reads, and values that differ by layer."""

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.edited import Copy

from outcrop import Engine
from outcrop.errors import ModelError


def answer(path, **options):
    with Engine(path, device="cpu", threads=1, prefill=16, parallel=1, prompt_cache=0, **options) as engine:
        return [chunk.token for chunk in engine.generate(TOKENS[:24], max_tokens=8, temperature=0)]


def with_keys(name, keys, folder):
    copy = Copy(tiny_file(name))
    for key, value in keys.items():
        copy.set(key, value)
    return copy.write(folder / "m.gguf")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.sliding_window", 16),
        ("attention.sliding_window", np.int32([0, 16, 0, 16])),
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 30.0),
        ("logit_scale", 8.0),  # Granite reads it, and Llama does not.
        ("expert_weights_norm", False),
        ("expert_gating_func", 2),
        ("swiglu_clamp_exp", np.float32([0, 0, 7, 0])),
        ("hidden_activation", "gelu"),
    ],
)
def test_an_unread_key_that_changes_the_results_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(ModelError, match=f"it sets {key} to"):
        answer(with_keys("mixtral", {key: value}, tmp_path))


def test_keys_that_change_nothing_are_accepted(tmp_path):
    keys = {
        "attention.sliding_window": 0,
        "attn_logit_softcapping": 0.0,
        "attention.causal": True,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,
        "expert_group_count": 1,
        "rope.scaling.finetuned": False,
        "tensor_data_layout": "Meta AI original pth",
        "vision.block_count": 27,
    }
    assert answer(with_keys("mixtral", keys, tmp_path)) == answer(tiny_file("mixtral"))


def test_a_window_that_no_sequence_can_pass_is_accepted(tmp_path):
    path = with_keys("mixtral", {"attention.sliding_window": 64}, tmp_path)
    with pytest.raises(ModelError, match="With --max-context 64,"):
        answer(path, max_context=65)
    assert answer(path, max_context=64) == answer(tiny_file("mixtral"))


def test_sizes_may_differ_by_layer(tmp_path):
    """Copies of the key heads and a wider network whose new part is silent leave the model what it was."""
    copy = Copy(tiny_file("llama"))
    layers, kv_heads, heads, hidden = (
        copy.metadata[f"llama.{key}"]
        for key in ("block_count", "attention.head_count_kv", "attention.head_count", "feed_forward_length")
    )
    assert kv_heads < heads
    for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight"):
        rows = copy.tensors[name]
        by_head = rows.reshape(kv_heads, -1, rows.shape[1])
        copy.tensors[name] = by_head.repeat(heads // kv_heads, 0).reshape(-1, rows.shape[1])
    for part, padding in (("gate", [(0, 32), (0, 0)]), ("up", [(0, 32), (0, 0)]), ("down", [(0, 0), (0, 32)])):
        copy.tensors[f"blk.2.ffn_{part}.weight"] = np.pad(copy.tensors[f"blk.2.ffn_{part}.weight"], padding)
    copy.set("attention.head_count_kv", np.int32([heads if i == 1 else kv_heads for i in range(layers)]))
    copy.set("feed_forward_length", np.int32([hidden + 32 if i == 2 else hidden for i in range(layers)]))
    assert answer(copy.write(tmp_path / "m.gguf")) == answer(tiny_file("llama"))

    copy.set("embedding_length", np.int32(range(1, layers + 1)))
    with pytest.raises(ModelError, match="embedding_length must be the same in all layers"):
        answer(copy.write(tmp_path / "m.gguf"))
