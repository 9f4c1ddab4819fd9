"""Attention, the indexer and the delta rule at real models' head sizes, against their formulas in numpy."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from outcrop.files.quants import QUANTS
from outcrop.kernels.args import PAGE, record, struct
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.ops import Ops, Rope

STEPS = {"thin": ((200, 1), (9, 2)), "wide": ((170, 37), (0, 8))}  # each sequence's known and new tokens
PAGES = np.int32([[5, 0, 3, 6], [2, 7, 1, 4]])
each_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


def ops_for(bench, step, marks=None, slot_floats=0):
    rows, firsts = [], []
    for sequence, (known, new) in enumerate(step):
        firsts.append(len(rows))
        rows += [(known + i, sequence, firsts[-1], new, sequence if known else -1, 2 + sequence, 0) for i in range(new)]
    ops, rows = bench.ops(len(rows)), np.array(rows, record("Row"))
    for row, mark in (marks or {}).items():
        rows["mark"][row] = (mark - rows["state_out"][row]) * slot_floats
    tables = {"rows": bench.put(rows), "sequences": bench.put(rows[firsts]), "pages": bench.put(PAGES)}
    ops.batch, ops.sequences = struct("Batch", size=ops.size, page_stride=4, **tables), len(step)
    return ops, rows


def cells(row, positions):
    return PAGES[row["sequence"], positions // PAGE] * PAGE + positions % PAGE


@each_step
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "budget"),
    [(24, 2, 256, 10), (24, 2, 256, 0), (16, 2, 128, 0), (9, 3, 64, 0), (3, 1, 40, 10)],
)
def test_attention(bench, step, heads, kv_heads, dim, budget):
    rng, (ops, rows), sparse = np.random.default_rng(0), ops_for(bench, step), {}
    cache = rng.standard_normal((8 * PAGE, 2, kv_heads, dim)).astype(np.float16)
    q, gate = rng.standard_normal((2, len(rows), heads, dim)) * 2 / dim**0.5
    if budget:
        index_q = rng.standard_normal((len(rows), 12, 128)).astype(np.float16).astype(float)
        index_k = rng.standard_normal((2 * PAGE, 128)).astype(np.float16)
        sparse = {"ratio": 4, "budget": budget}
        inputs = {"q": bench.rows(index_q.reshape(len(rows), -1)), "keys": bench.put(index_k)}
        sparse["picks"] = ops.index_picks(QUANTS["F16"], 4 * PAGE, heads=12, dim=128, **inputs, **sparse)
    inputs = {name: bench.rows(x.reshape(len(rows), -1)) for name, x in (("q", q), ("gate", gate))}
    out = ops.attend(
        QUANTS["F16"],
        cache=bench.put(cache.reshape(8, PAGE, 2, kv_heads, dim).transpose(0, 3, 1, 2, 4)),
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        gate_step=dim,
        **inputs,
        **sparse,
    )
    bench.run(ops)
    for r, (row, found) in enumerate(zip(rows, bench.get(out, len(rows)), strict=True)):
        seen = np.arange(row["position"] + 1)
        if budget:
            blocks = len(seen) // 4
            scores = (index_q[r] @ index_k[cells(row, 4 * np.arange(blocks)) // 4].T).clip(0).sum(0)
            seen = seen[np.isin(seen // 4, [*np.argsort(-scores)[:budget], blocks])]
        k, v = cache[cells(row, seen)].astype(float).repeat(heads // kv_heads, 2).transpose(1, 2, 0, 3)
        weights = np.exp(np.einsum("hd,hnd->hn", q[r], k))
        expected = np.einsum("hn,hnd->hd", weights / weights.sum(1, keepdims=True), v) / (1 + np.exp(-gate[r]))
        np.testing.assert_allclose(found, expected.ravel(), atol=3e-3)


def test_tied_blocks_go_to_the_earliest(bench):
    (ops, _), keys = ops_for(bench, ((199, 1),)), np.zeros((2 * PAGE, 32), np.float16)
    keys[cells({"sequence": 0}, 4 * np.array([1, 30, 47])) // 4] = 1
    picks = ops.index_picks(
        QUANTS["F16"], 256, q=bench.rows(np.ones(32)), keys=bench.put(keys), heads=1, dim=32, ratio=4, budget=6
    )
    bench.run(ops)
    assert bench.get(picks, 1, np.int32).tolist() == [[0, 1, 2, 3, 30, 47]]


@pytest.mark.parametrize("step", [*STEPS.values(), ((9, 85), (0, 16))], ids=[*STEPS, "long"])
@pytest.mark.parametrize("dim", [128, 24])
def test_delta_rule(bench, step, dim):
    rng, marked = np.random.default_rng(0), {1: 4, step[0][1] // 2: 5}  # rows, and the slots of their checkpoints
    ops, rows = ops_for(bench, step, marked, 4 * dim * dim)
    qkv, states = rng.standard_normal((len(rows), 8, dim)) / dim**0.5, rng.standard_normal((6, 4, dim, dim))
    (beta, alpha), rate, bias = rng.standard_normal((2, len(rows), 4)), -rng.random(4), rng.standard_normal(4)
    inputs = {"qkv": qkv.reshape(len(rows), -1), "beta": beta, "alpha": alpha, "rate": rate, "bias": bias}
    inputs = {name: bench.rows(x) for name, x in (inputs | {"state": states.reshape(6, -1)}).items()}
    out = ops.delta(key_heads=2, value_heads=4, key_dim=dim, value_dim=dim, **inputs)
    bench.run(ops)
    limit = 5e-3 if ops.launches[-1].kernel == "delta_chunks" else 1e-5  # tensor cores round to fp16
    states[2:4] = [states[i] * bool(known) for i, (known, _) in enumerate(step)]
    for r, (row, found) in enumerate(zip(rows, bench.get(out, len(rows)), strict=True)):
        s, q, k, v = states[row["state_out"]], qkv[r, [0, 1, 0, 1]], qkv[r, [2, 3, 2, 3]], qkv[r, 4:]
        s *= np.exp(rate * np.log1p(np.exp(alpha[r] + bias)))[:, None, None]
        s += np.einsum("hv,hk->hvk", (v - np.einsum("hvk,hk->hv", s, k)) / (1 + np.exp(-beta[r, :, None])), k)
        np.testing.assert_allclose(found, np.einsum("hvk,hk->hv", s, q).ravel() / dim**0.5, atol=limit / 20 + 1e-5)
        if r in marked:
            states[marked[r]] = s
    np.testing.assert_allclose(bench.get(inputs["state"], 6), states.reshape(6, -1), atol=limit)  # with those read


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize(
    "step", [((9, 1),), ((200, 3), (0, 2)), ((0, 1), (1, 7)), ((5, 19), (0, 1))], ids=["1", "5", "8", "unfused"]
)
def test_a_delta_net_equals_its_plain_parts(bench, step, silu):
    def run(plain):
        rng, area = np.random.default_rng(0), 4 * 128 * 128
        ops, rows = ops_for(bench, step, {0: 4, sum(new for _, new in step) // 2: 5}, area + 3 * 1024)
        memory, inputs = (bench.rows(rng.standard_normal(size)) for size in ((6, area + 3 * 1024), (len(rows), 1544)))
        (state, recent), (qkv, gate, beta, alpha) = memory.split(area, 3 * 1024), inputs.split(1024, 512, 4, 4)
        taps, rate, bias, weight = (bench.rows(-rng.random(n)) for n in (4 * 1024, 4, 4, 128))
        for name in ("emit_conv", "emit_delta", "emit_gated_norm") * plain:
            setattr(ops, name, partial(getattr(Ops, name), ops))
        with ops.fusing():
            fields = {"beta": beta, "alpha": alpha, "state": state, "rate": rate, "bias": bias}
            qkv = ops.conv(qkv, taps, recent, head=128, unit_cols=512)
            out = ops.delta(qkv=qkv, key_heads=2, value_heads=4, key_dim=128, value_dim=128, **fields)
            ops.gated_norm(out, gate, weight, 1e-6, silu)
        bench.run(ops)
        assert len(ops.launches) == (3 if plain or len(rows) > 8 or isinstance(bench.device, Pool) else 1)
        return np.concatenate([bench.get(out, len(rows)).ravel(), bench.get(memory, 6).ravel()])

    np.testing.assert_allclose(run(False), run(True), atol=1e-4, equal_nan=False)


@each_step
@pytest.mark.parametrize("kv", ["F16", "Q8_0"])
def test_fused_rotations_equal_their_parts(bench, step, kv):
    if isinstance(bench.device, Pool):
        pytest.skip("the CPU fuses nothing")

    def run(fusing):
        rng, (ops, rows), half = np.random.default_rng(0), ops_for(bench, step), QUANTS["F16"]
        x, state = bench.rows(rng.standard_normal((len(rows), 1600))), bench.rows(np.ones((4, 192)))
        *inputs, index_q, index_k, angles = x.split(768, 256, 256, 192, 64, 64)
        rope, norm = Rope(bench.rows(rng.random(16)), adjacent=False), bench.rows(rng.random(128))
        cache, keys = bench.rows(np.zeros((8 * PAGE, 256))), bench.rows(np.zeros((2 * PAGE, 32)))
        common = {"angles": angles, "q_norm": norm, "scale": 0.5, "eps": 1e-6}
        main = dict(zip("qkv", inputs, strict=True)) | {"k_norm": norm, "cache": cache, "kv_heads": 2}
        with ops.fusing() if fusing else nullcontext():
            q = ops.rotate(QUANTS[kv], rope, heads=6, dim=128, q_step=128, **main, **common)
            ops.index_keys(half, rope, x=index_k, state=state, norm=norm, keys=keys, dim=64, ratio=4, eps=1e-6)
            index_q = ops.rotate(half, rope, q=index_q, heads=3, dim=64, q_step=64, **common)
        bench.run(ops)
        assert len(ops.launches) == (1 if fusing else 3)
        floats = [bench.get(q, len(rows)), bench.get(index_q, len(rows)), bench.get(state, 4)]
        return *floats, bench.get(keys, 2 * PAGE).view(np.float16), bench.get(cache, 8 * PAGE).view(np.uint8)

    for found, expected in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5, equal_nan=False)
