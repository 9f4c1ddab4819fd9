"""A key or value that the KV cache's format cannot hold must fail its sequence, and never be clipped."""

import numpy as np
import pytest

from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs
from outcrop.kernels.args import PAGE
from outcrop.kernels.specs import Angles, AttentionInput, AttentionSpec, KvCache, Rope

DIM = 64
KEY = DIM + 40  # Columns of [q | k | v]. This one of the key is not rotated.
VALUE = 2 * DIM + 7


def attend_to_own_token(bench, kv, col, size):
    """Two sequences of one token each, so that each output is that token's values. The first has the large number."""
    rows = np.array([(0, i, i, 1, -1, 0, 0, 0, 0) for i in range(2)], structs.Row.dtype)
    ops = bench.with_batch(bench.ops(2), rows, [0, 1], np.int32([[0], [1]]))
    qkv = np.ones((2, 3 * DIM))
    qkv[0, col] = size
    spec = AttentionSpec(heads=1, kv_heads=1, head_dim=DIM, scale=1.0, eps=1e-6)
    cache = KvCache(bench.rows(np.zeros((2 * PAGE, 2 * DIM))), QUANTS[kv])
    angles = Angles(Rope(bench.rows(np.ones(4)), adjacent=False), bench.rows(np.ones((2, 8))))
    out = ops.attend(spec, cache, ops.store_kv(angles, AttentionInput(spec, bench.rows(qkv), None, cache)), None)
    bench.run(ops)
    return bench.get(out, 2)


@pytest.mark.parametrize("col", [KEY, VALUE], ids=["key", "value"])
@pytest.mark.parametrize(("kv", "size"), [("F16", 65520), ("F16", -1e5), ("Q8_0", -1e5), ("Q8_0", -1e7)])
def test_a_number_beyond_the_format_spoils_only_its_own_sequence(bench, kv, size, col):
    spoiled, other = attend_to_own_token(bench, kv, col, size)
    assert np.isnan(spoiled).any()
    np.testing.assert_allclose(other, 1, rtol=2e-3)


@pytest.mark.parametrize(("kv", "size"), [("F16", 65519), ("Q8_0", 6e4), ("F32", 1e30)])
def test_a_large_number_within_the_format_is_kept(bench, kv, size):
    found = attend_to_own_token(bench, kv, VALUE, size)[0]
    assert np.isfinite(found).all()
    assert found[VALUE - 2 * DIM] == pytest.approx(size, rel=2e-3)
