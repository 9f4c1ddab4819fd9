"""Attention, the indexer and the delta rule at real models' head sizes, against their formulas in numpy."""

from dataclasses import replace

import numpy as np
import pytest

from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs, table
from outcrop.kernels.args import PAGE
from outcrop.kernels.cpu.pool import INSTRUCTIONS
from outcrop.kernels.emitter import Emitter
from outcrop.kernels.specs import (
    Angles,
    AttentionInput,
    AttentionSpec,
    Convolution,
    DeltaNetSpec,
    DeltaRule,
    IndexCache,
    IndexerInput,
    IndexerSpec,
    KvCache,
    QkNorms,
    Rope,
)

F16 = QUANTS["F16"]
STEPS = {"short": ((200, 1), (9, 2)), "long": ((170, 37), (0, 8))}  # each sequence's known and new tokens
PAGES = np.int32([[5, 0, 3, 6], [2, 7, 1, 4]])
each_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


def ops_for(bench, step, marks=None, slot_floats=0):
    rows, firsts = [], []
    for sequence, (known, new) in enumerate(step):
        firsts.append(len(rows))
        states = sequence if known else -1, 2 + sequence
        rows += [(known + i, sequence, firsts[-1], new, *states, 0, 0, 0) for i in range(new)]
    ops, rows = bench.ops(len(rows)), np.array(rows, structs.Row.dtype)
    for row, mark in (marks or {}).items():
        rows["mark"][row] = (mark - rows["state_out"][row]) * slot_floats
    return bench.with_batch(ops, rows, firsts, PAGES), rows


def cells(row, positions):
    return PAGES[row["sequence"], positions // PAGE] * PAGE + positions % PAGE


def index_cache(bench, keys):
    """Picking blocks does not read the open one."""
    return IndexCache(bench.put(keys), F16, open_block=None, context=4 * PAGE)


def portable(emitter):
    """An emitter that records a delta net with the kernels of common/, on any device."""

    class Portable(type(emitter)):
        conv = Emitter.conv
        delta = Emitter.delta
        gated_norm = Emitter.gated_norm

    return Portable(**vars(emitter))


@each_step
@pytest.mark.parametrize("shared_bench", [*INSTRUCTIONS, "GPU", "GPU as Pascal"], indirect=True)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "budget"),
    [(24, 2, 256, 10), (24, 2, 256, 0), (16, 2, 128, 0), (9, 3, 64, 0), (3, 1, 40, 10)],
)
def test_attention(bench, step, heads, kv_heads, dim, budget):
    rng = np.random.default_rng(0)
    ops, rows = ops_for(bench, step)
    cache = rng.standard_normal((8 * PAGE, 2, kv_heads, dim)).astype(np.float16)
    q, gate = rng.standard_normal((2, len(rows), heads, dim)) * 2 / dim**0.5
    picks = None
    if budget:
        index_q = rng.standard_normal((len(rows), 12, 128)).astype(np.float16).astype(float)
        index_k = rng.standard_normal((2 * PAGE, 128)).astype(np.float16)
        indexer = IndexerSpec(heads=12, head_dim=128, block_tokens=4, top_blocks=budget, eps=1e-6)
        picks = ops.pick_blocks(indexer, index_cache(bench, index_k), bench.rows(index_q.reshape(len(rows), -1)))
    spec = AttentionSpec(heads, kv_heads, dim, scale=1.0, eps=1e-6, gated=True)
    pages = bench.put(cache.reshape(8, PAGE, 2, kv_heads, dim).transpose(0, 3, 1, 2, 4))
    _, first_gate = bench.rows(np.concatenate([q, gate], 2).reshape(len(rows), -1)).split(dim, dim)
    out = ops.attend(spec, KvCache(pages, F16), bench.rows(q.reshape(len(rows), -1)), first_gate, picks)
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
    indexer = IndexerSpec(heads=1, head_dim=32, block_tokens=4, top_blocks=6, eps=1e-6)
    picks = ops.pick_blocks(indexer, index_cache(bench, keys), bench.rows(np.ones(32))).blocks
    bench.run(ops)
    assert bench.get(picks, 1, np.int32).tolist() == [[0, 1, 2, 3, 30, 47]]


@pytest.mark.parametrize("step", [*STEPS.values(), ((9, 85), (0, 16))], ids=[*STEPS, "longer"])
@pytest.mark.parametrize("dim", [128, 24])
def test_delta_rule(bench, step, dim):
    rng, marked = np.random.default_rng(0), {1: 4, step[0][1] // 2: 5}  # rows, and the slots of their checkpoints
    ops, rows = ops_for(bench, step, marked, 4 * dim * dim)
    qkv, states = rng.standard_normal((len(rows), 8, dim)) / dim**0.5, rng.standard_normal((6, 4, dim, dim))
    (beta, alpha), rate, bias = rng.standard_normal((2, len(rows), 4)), -rng.random(4), rng.standard_normal(4)
    inputs = {"qkv": qkv.reshape(len(rows), -1), "beta": beta, "alpha": alpha, "rate": rate, "bias": bias}
    inputs = {name: bench.rows(x) for name, x in (inputs | {"state": states.reshape(6, -1)}).items()}
    spec = DeltaNetSpec(key_heads=2, key_dim=dim, value_heads=4, value_dim=dim, conv_taps=4, silu_gate=True, eps=1e-6)
    rule = DeltaRule(inputs["rate"], inputs["bias"], inputs["state"])
    out = ops.delta_rule(spec, inputs["qkv"], inputs["beta"], inputs["alpha"], rule)
    bench.run(ops)
    limit = 5e-3 if ops.emitter.launches[-1].kernel == table.DELTA_CHUNKS else 1e-5  # tensor cores round to fp16
    states[2:4] = [states[i] * bool(known) for i, (known, _) in enumerate(step)]
    for r, (row, found) in enumerate(zip(rows, bench.get(out, len(rows)), strict=True)):
        s, q, k, v = states[row["state_out"]], qkv[r, [0, 1, 0, 1]], qkv[r, [2, 3, 2, 3]], qkv[r, 4:]
        s *= np.exp(rate * np.log1p(np.exp(alpha[r] + bias)))[:, None, None]
        s += np.einsum("hv,hk->hvk", (v - np.einsum("hvk,hk->hv", s, k)) / (1 + np.exp(-beta[r, :, None])), k)
        np.testing.assert_allclose(found, np.einsum("hvk,hk->hv", s, q).ravel() / dim**0.5, atol=limit / 20 + 1e-5)
        if r in marked:
            states[marked[r]] = s
    np.testing.assert_allclose(bench.get(inputs["state"], 6), states.reshape(6, -1), atol=limit)  # with those read


@pytest.mark.parametrize("step", [*STEPS.values(), ((9, 85), (0, 16))], ids=[*STEPS, "longer"])
@pytest.mark.parametrize("dim", [128, 24])
def test_delta_rule_with_a_decay_for_each_key(bench, step, dim):
    """Some keys keep nearly all of their state, and others lose a factor of e^5 with every token."""
    rng = np.random.default_rng(0)
    marked = {1: 4, step[0][1] // 2 + 1: 5} if step[0][1] > 1 else {1: 4}  # rows, and the slots of their checkpoints
    ops, rows = ops_for(bench, step, marked, 2 * dim * dim)
    qkv = rng.standard_normal((len(rows), 3, 2, dim)) / dim**0.5
    states = rng.standard_normal((6, 2, dim, dim))
    beta = rng.standard_normal((len(rows), 2))
    alpha = rng.standard_normal((len(rows), 2, dim))
    rate = -1 - rng.random(2)
    bias = 2 * rng.standard_normal((2, dim)) - 2
    spec = DeltaNetSpec(key_heads=2, key_dim=dim, value_heads=2, value_dim=dim, conv_taps=4, silu_gate=False, eps=1e-6)
    rule = DeltaRule(bench.rows(rate), bench.rows(bias.ravel()), bench.rows(states.reshape(6, -1)), lowest=-5.0)
    out = ops.delta_rule(spec, *(bench.rows(x.reshape(len(rows), -1)) for x in (qkv, beta, alpha)), rule)
    bench.run(ops)
    limit = 5e-3 if ops.emitter.launches[-1].kernel == table.CHANNEL_CHUNKS else 1e-5  # tensor cores round to fp16
    states[2:4] = [states[i] * bool(known) for i, (known, _) in enumerate(step)]
    for r, (row, found) in enumerate(zip(rows, bench.get(out, len(rows)), strict=True)):
        q, k, v = qkv[r]
        s = states[row["state_out"]]
        s *= np.exp(-5 / (1 + np.exp(rate[:, None] * (alpha[r] + bias))))[:, None, :]
        s += np.einsum("hv,hk->hvk", (v - np.einsum("hvk,hk->hv", s, k)) / (1 + np.exp(-beta[r, :, None])), k)
        np.testing.assert_allclose(found, np.einsum("hvk,hk->hv", s, q).ravel() / dim**0.5, atol=limit / 20 + 1e-5)
        if r in marked:
            states[marked[r]] = s
    np.testing.assert_allclose(bench.get(rule.state, 6), states.reshape(6, -1), atol=limit)


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize(
    "step", [((9, 1),), ((200, 3), (0, 2)), ((0, 1), (1, 7)), ((5, 19), (0, 1))], ids=["1", "5", "8", "unfused"]
)
def test_a_delta_net_equals_its_plain_parts(bench, step, silu):
    def run(plain):
        rng, area = np.random.default_rng(0), 4 * 128 * 128
        ops, rows = ops_for(bench, step, {0: 4, sum(new for _, new in step) // 2: 5}, area + 3 * 1024)
        memory, inputs = (bench.rows(rng.standard_normal(size)) for size in ((6, area + 3 * 1024), (len(rows), 1544)))
        state, recent = memory.split(area, 3 * 1024)
        taps, rate, bias, weight = (bench.rows(-rng.random(n)) for n in (4 * 1024, 4, 4, 128))
        if plain:
            ops = replace(ops, emitter=portable(ops.emitter))
        spec = DeltaNetSpec(
            key_heads=2, key_dim=128, value_heads=4, value_dim=128, conv_taps=4, silu_gate=silu, eps=1e-6
        )
        out = ops.delta_net(
            spec, inputs.split(*spec.widths), Convolution(taps, recent), DeltaRule(rate, bias, state), weight
        )
        bench.run(ops)
        has_room = bench.device.capabilities.shared_bytes > 48 << 10
        assert len(ops.emitter.launches) == (3 if plain or len(rows) > 8 or not has_room else 1)
        return np.concatenate([bench.get(out, len(rows)).ravel(), bench.get(memory, 6).ravel()])

    np.testing.assert_allclose(run(False), run(True), atol=1e-4, equal_nan=False)


@each_step
@pytest.mark.parametrize("kv", ["F16", "Q8_0"])
def test_fused_rotations_equal_their_parts(bench, step, kv):
    if bench.on_cpu:
        pytest.skip("the CPU fuses nothing")

    def run(fusing):
        rng = np.random.default_rng(0)
        ops, rows = ops_for(bench, step)
        ops = replace(ops, emitter=replace(ops.emitter, deterministic=not fusing))
        x, state = bench.rows(rng.standard_normal((len(rows), 1600))), bench.rows(np.ones((4, 192)))
        qkv, index_qk, angles = x.split(1280, 256, 64)
        rope, norm = Rope(bench.rows(rng.random(16)), adjacent=False), bench.rows(rng.random(128))
        cache, keys = bench.rows(np.zeros((8 * PAGE, 256))), bench.rows(np.zeros((2 * PAGE, 32)))
        norms = QkNorms(norm, norm)
        spec = AttentionSpec(heads=6, kv_heads=2, head_dim=128, scale=0.5, eps=1e-6)
        indexer = IndexerSpec(heads=3, head_dim=64, block_tokens=4, top_blocks=1, eps=1e-6)
        q, index_q = ops.store_indexed_kv(
            Angles(rope, angles),
            AttentionInput(spec, qkv, norms, KvCache(cache, QUANTS[kv])),
            IndexerInput(indexer, index_qk, norms, IndexCache(keys, F16, state, 4 * PAGE)),
        )
        bench.run(ops)
        assert len(ops.emitter.launches) == (1 if fusing else 3)
        floats = [bench.get(q, len(rows)), bench.get(index_q, len(rows)), bench.get(state, 4)]
        return *floats, bench.get(keys, 2 * PAGE).view(np.float16), bench.get(cache, 8 * PAGE).view(np.uint8)

    for found, expected in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("cols", [2560, 4100, 5120, 8196])
def test_a_norm_with_an_addend(bench, cols):
    rng = np.random.default_rng(12)
    x, delta, weight = rng.standard_normal((3, 2, cols), np.float32)
    ops, held = bench.ops(2), bench.rows(x)
    out = ops.add_norm(held, bench.rows(delta), bench.put(weight[0]), 1e-6, gain=0.5)
    bench.run(ops)
    total = x + 0.5 * delta
    normed = total / np.sqrt(np.mean(total**2, 1, keepdims=True))
    np.testing.assert_allclose(bench.get(held, 2), total, atol=1e-6)
    np.testing.assert_allclose(bench.get(out, 2), normed * weight[0], atol=1e-4)
