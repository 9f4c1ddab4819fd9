"""A weight beyond the range of fp16 must never reach a GPU's answer as a smaller one."""

import math

import numpy as np
import pytest
from support.converted import TOKENS, tiny_file
from support.edited import Copy

from outcrop import Engine
from outcrop.errors import ModelError, OutcropError


def with_weight(folder, tensor, kind, value):
    """Mixtral's first layer alone. The value is the last weight of the tensor, or of each expert in it."""
    copy = Copy(tiny_file("mixtral"))
    copy.set("block_count", 1)
    copy.tensors = {name: data for name, data in copy.tensors.items() if not name.startswith("blk.") or ".0." in name}
    copy.tensors[tensor][..., -1, -1] = value
    if kind != "F32":
        copy.quantize(tensor, kind)
    return copy.write(folder / "m.gguf")


def first_token(path, device):
    with Engine(path, device=device, threads=1, prefill=16, parallel=1, max_context=64, spec=0) as engine:
        return next(iter(engine.generate(TOKENS[:12], max_tokens=1, temperature=0))).token


@pytest.mark.parametrize(("kind", "value"), [("F32", 65520), ("F32", -1e30), ("BF16", 65536), ("BF16", -1e5)])
def test_a_dense_matrix_is_refused_on_the_gpu_and_runs_on_the_cpu(gpu, tmp_path, kind, value):
    path = with_weight(tmp_path, "blk.0.ffn_gate_inp.weight", kind, value)
    with pytest.raises(ModelError, match=r"blk\.0\.ffn_gate_inp\.weight.*--device cpu"):
        first_token(path, "cuda")
    assert first_token(path, "cpu") in range(320)


def test_a_weight_that_is_not_a_number_is_damage(gpu, tmp_path):
    with pytest.raises(ModelError, match=r"damaged.*blk\.0\.attn_v\.weight"):
        first_token(with_weight(tmp_path, "blk.0.attn_v.weight", "F32", math.nan), "cuda")


def test_the_largest_weight_within_the_range_is_used(gpu, tmp_path):
    path = with_weight(tmp_path, "blk.0.attn_output.weight", "F32", -65504)
    assert first_token(path, "cuda") == first_token(path, "cpu")


@pytest.mark.parametrize(("matrix", "kind"), [("gate", "BF16"), ("up", "BF16"), ("down", "Q8_0")])
def test_an_expert_fails_the_request(gpu, tmp_path, matrix, kind):
    path = with_weight(tmp_path, f"blk.0.ffn_{matrix}_exps.weight", kind, np.float32(-1e5))
    with pytest.raises(OutcropError, match=r"not a number.*--device cpu"):
        first_token(path, "cuda")
