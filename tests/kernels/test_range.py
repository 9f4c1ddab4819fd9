"""Tensor cores take fp16, which spans only 6e-8 to 65,504. No kernel may lose an activation outside that range."""

import numpy as np
import pytest
from support.formats import random_matrix

from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs, table
from outcrop.kernels.memory import Matrix
from outcrop.kernels.specs import Activation, DeltaNetSpec, DeltaRule

pytestmark = pytest.mark.parametrize("shared_bench", ["GPU", "GPU in int8"], indirect=True)

Q5_0 = QUANTS["Q5_0"]
ROUNDING = 4e-3  # of a row's results, from weights and inputs that are rounded to fp16
INT8_ROUNDING = 6e-2
SIZES = (1e5, 1.0, 1e-9, 1e30, 1e-30, 3e-5, 1e9)


def rows_of_every_size(tokens, cols, rng):
    """Neighbouring rows differ by up to 60 powers of ten. The second is ordinary but for one value near its end."""
    x = rng.standard_normal((tokens, cols)) * np.resize(SIZES, tokens)[:, None]
    x[1, -3] = 1e5
    return x.astype(np.float32).astype(float)


def worst_error(found, expected):
    """Each row is measured against its own size."""
    return (np.abs(found - expected).max(-1) / np.abs(expected).max(-1)).max()


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def rounding(bench):
    return INT8_ROUNDING if bench.in_int8 or bench.as_pascal else ROUNDING


def random_weights(bench, quant, rows, cols, rng):
    raw, values = random_matrix(quant, rows, cols, rng)
    return (Matrix(bench.put(raw), quant, rows, cols),), values.astype(float)


@pytest.mark.parametrize(
    ("name", "tokens", "rows", "cols", "processors"),
    [
        pytest.param("Q5_0", 7, 21, 288, 1, id="few tokens"),
        pytest.param("BF16", 11, 20, 3072, 1, id="inputs staged in turns"),
        pytest.param("Q5_0", 3, 16, 8192, 4, id="blocks share a row"),
        pytest.param("Q5_0", 75, 21, 288, 1, id="many tokens"),
        pytest.param("Q5_0", 40, 16, 2304, 2, id="many tokens, blocks share a row"),
    ],
)
def test_a_matmul_keeps_rows_of_every_size(bench, name, tokens, rows, cols, processors):
    rng, ops = np.random.default_rng(0), bench.ops(tokens, processors=processors)
    weights, values = random_weights(bench, QUANTS[name], rows, cols, rng)
    x = rows_of_every_size(tokens, cols, rng)
    out = ops.matmul(bench.rows(x), weights)
    bench.run(ops)
    assert worst_error(bench.get(out, tokens), x @ values.T) < rounding(bench)


@pytest.mark.parametrize("size", [1e-7, 65520.0])
def test_one_row_out_of_range_is_noticed_among_ordinary_ones(bench, size):
    rng, ops = np.random.default_rng(1), bench.ops(5)
    weights, values = random_weights(bench, Q5_0, 5, 64, rng)
    x = rng.standard_normal((5, 64))
    x[4] *= size / np.abs(x[4]).max()
    out = ops.matmul(bench.rows(x), weights)
    bench.run(ops)
    assert worst_error(bench.get(out, 5), x @ values.T) < rounding(bench)


@pytest.mark.parametrize("tokens", [7, 40])
def test_swiglu_of_values_that_are_each_in_range(bench, tokens):
    rng, ops = np.random.default_rng(2), bench.ops(tokens)
    weights, values = random_weights(bench, Q5_0, 20, 128, rng)
    x = rng.standard_normal((tokens, 256)) * np.resize([1e4, 1.0, 1e-4], tokens)[:, None]
    out = ops.matmul(bench.rows(x), weights, activation=Activation.SWIGLU)
    bench.run(ops)
    assert worst_error(bench.get(out, tokens), (silu(x[:, :128]) * x[:, 128:]) @ values.T) < rounding(bench)


@pytest.mark.parametrize("per_token", [True, False], ids=["gate_up", "down"])
@pytest.mark.parametrize("tokens", [7, 40])
def test_experts_keep_rows_of_every_size(bench, tokens, per_token):
    """Every token takes two of three experts."""
    rng, ops = np.random.default_rng(3), bench.ops(tokens)
    raws, values = zip(*(random_matrix(Q5_0, 20, 128, rng) for _ in range(3)), strict=True)
    choices = np.stack([rng.permutation(3)[:2] for _ in range(tokens)])
    ids = choices.ravel()
    x = rows_of_every_size(tokens if per_token else len(ids), 128, rng)
    out = bench.routed_matmul(ops, x, raws, Q5_0, 20, choices, experts=3, per_token=per_token)
    bench.run(ops)
    inputs = x.repeat(2, 0) if per_token else x
    expected = np.stack([values[expert] @ row for expert, row in zip(ids, inputs, strict=True)])
    assert worst_error(bench.get(out, len(ids)), expected) < rounding(bench)


@pytest.mark.parametrize("tokens", [7, 40])
def test_a_hyper_connections_gates(bench, tokens):
    """The weights are as small as the inputs are large, so that the sigmoids do not hide an error."""
    rng, ops = np.random.default_rng(4), bench.ops(tokens)
    up = (rng.integers(-3, 4, (64, 32)) * 2.0**-22).astype(np.float16)
    low, normed = 4e6 * rng.standard_normal((tokens, 32)), rng.standard_normal((tokens, 64))
    low[1::2] /= 1e6
    out = bench.rows(np.zeros((tokens, 16)))
    ops.emitter.hyper_mix(
        ops.size, bench.rows(normed), bench.rows(low), (Matrix(bench.put(up), QUANTS["F16"], 64, 32),), out
    )
    bench.run(ops)
    gates = 1 / (1 + np.exp(-silu(low / 4) @ up.T))
    assert worst_error(bench.get(out, tokens), (normed * gates).reshape(tokens, 4, 16).mean(1)) < ROUNDING


def test_a_deterministic_row_does_not_depend_on_the_size_of_its_neighbours(bench):
    rng = np.random.default_rng(5)
    weights, _ = random_weights(bench, Q5_0, 16, 1536, rng)
    x = rows_of_every_size(8, 1536, rng)
    x[7] = 1e-3 * rng.standard_normal(1536)  # in range, with values that a scale would round differently

    def results(rows):
        ops = bench.ops(len(rows), deterministic=True)
        out = ops.matmul(bench.rows(rows), weights)
        bench.run(ops)
        return bench.get(out, len(rows))

    assert results(x).tobytes() == b"".join(results(row[None]).tobytes() for row in x)


@pytest.mark.parametrize(("where", "size"), [("value", 1e5), ("value", 1e25), ("last value", 1e6), ("state", 1e7)])
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_delta_rule_over_a_long_step(bench, where, size, per_channel):
    """The large number is in one column of one head. A checkpoint is taken after it."""
    tokens, dim, marked = 37, 128, 30
    rng, ops = np.random.default_rng(6), bench.ops(tokens)
    rows = np.array(
        [(9 + i, 0, 0, tokens, 0, 1, 2 * dim * dim * (i == marked), 0, 0) for i in range(tokens)], structs.Row.dtype
    )
    ops = bench.with_batch(ops, rows, [0])
    qkv, states = rng.standard_normal((tokens, 4, dim)) / dim**0.5, rng.standard_normal((3, 2, dim, dim))
    if where == "state":
        states[0, 1, 77, 5] = size
    else:
        qkv[20 if where == "value" else -1, 3, 77] = size
    beta, alpha = rng.standard_normal((2, tokens, 2))
    rate, bias = -rng.random(2) / 4, rng.standard_normal(2)
    decays = np.exp(rate * np.logaddexp(0, alpha + bias))[:, :, None]
    if per_channel:
        alpha = rng.standard_normal((tokens, 2, dim))
        bias = rng.standard_normal((2, dim))
        decays = np.exp(-0.3 / (1 + np.exp(rate[:, None] * (alpha + bias))))
    inputs = {"qkv": qkv.reshape(tokens, -1), "beta": beta, "alpha": alpha.reshape(tokens, -1)}
    inputs |= {"rate": rate, "bias": bias.ravel()}
    inputs = {name: bench.rows(x) for name, x in (inputs | {"state": states.reshape(3, -1)}).items()}
    spec = DeltaNetSpec(key_heads=1, key_dim=dim, value_heads=2, value_dim=dim, conv_taps=4, silu_gate=True, eps=1e-6)
    rule = DeltaRule(inputs["rate"], inputs["bias"], inputs["state"], lowest=-0.3 if per_channel else None)
    out = ops.delta_rule(spec, inputs["qkv"], inputs["beta"], inputs["alpha"], rule)
    bench.run(ops)
    in_chunks = table.CHANNEL_CHUNKS if per_channel else table.DELTA_CHUNKS
    assert bench.as_pascal or ops.emitter.launches[-1].kernel == in_chunks

    state, expected = states[1], []
    state[:] = states[0]
    for i, (q, k, *v) in enumerate(qkv):
        state *= decays[i][:, None, :]
        state += ((v - state @ k) / (1 + np.exp(-beta[i, :, None])))[:, :, None] * k
        expected.append((state @ q).ravel() / dim**0.5)
        if i == marked:
            states[2] = state
    found, expected = bench.get(out, tokens), np.array(expected)
    assert worst_error(found.T, expected.T) < ROUNDING
    assert worst_error(found[:20], expected[:20]) < ROUNDING  # a later value must not drown the earlier ones
    assert worst_error(bench.get(inputs["state"], 3).reshape(-1, dim), states.reshape(-1, dim)) < ROUNDING
