"""The sampler against the distribution that sorting gives."""

import numpy as np
import pytest

from outcrop.kernels import structs
from outcrop.kernels.specs import SampleBuffers


def sample(bench, logits, rows, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0, adjustments=(), allowed=None):
    keys = np.random.default_rng(0).integers(0, 2**63, rows)
    samplers = np.array(
        [(k, temperature, top_p, min_p, top_k, len(adjustments), allowed is not None) for k in keys],
        structs.Sampler.dtype,
    )
    changes = np.zeros((rows, len(logits)), structs.Adjustment.dtype)
    changes[:, : len(adjustments)] = np.array(list(adjustments), structs.Adjustment.dtype)
    ops, tokens, values = bench.ops(rows), bench.rows(np.zeros(rows)), bench.rows(np.tile(logits, (rows, 1)))
    masks = None
    if allowed is not None:
        bits = np.pad(allowed, (0, -len(allowed) % 32))
        masks = bench.put(np.tile(np.packbits(bits, bitorder="little"), (rows, 1)))
    ops.sample(values, SampleBuffers(bench.put(samplers), bench.put(changes), masks, tokens))
    bench.run(ops)
    np.testing.assert_array_equal(bench.get(values, rows)[-1], np.float32(logits))
    return bench.get(tokens, 1, np.int32)[0]


def distribution(logits, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    order = np.argsort(-logits)[: top_k or None]
    p = np.exp(logits[order] - logits.max())
    kept = order[(np.cumsum(p) - p < max(top_p * p.sum(), 1e-9)) & (p >= min_p)]
    out = np.zeros(len(logits))
    out[kept] = np.exp((logits[kept] - logits.max()) / temperature)
    return out / out.sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3, "temperature": 9},
        {"top_k": 12, "top_p": 0.8, "temperature": 9},
        {"top_p": 0.6, "temperature": 9},
        {"top_p": 0.0},
        {"min_p": 0.2, "temperature": 9},
        {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(bench, options):
    logits = (3 * np.random.default_rng(5).standard_normal(1100)).astype(np.float32).astype(float)
    rows = 60 if bench.device.name == "emulated GPU" else 4000
    counts, expected = (
        np.bincount(sample(bench, logits, rows, **options), minlength=1100),
        distribution(logits, **options),
    )
    assert not counts[expected == 0].any()
    spread = np.sqrt(rows * expected * (1 - expected))
    assert (np.abs(counts - rows * expected) <= 4.5 * spread + 2).all()


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {}, {"top_k": 3}, {"top_k": 40, "top_p": 0.9}, {"top_p": 0.6}, {"min_p": 0.2}],
    ids=str,
)
@pytest.mark.parametrize("share", [0.003, 0.5])
def test_a_mask_gives_the_same_draws_as_logits_of_minus_infinity(bench, options, share):
    rng = np.random.default_rng(6)
    logits = 3 * rng.standard_normal(1100)
    allowed = rng.random(1100) < share
    allowed[[logits.argmax(), 5, 1099]] = False, False, True
    changes = [(5, 100, 1, 0), (1099, 4, 1, 0)]
    expected = sample(bench, np.where(allowed, logits, -np.inf), 12, adjustments=changes, **options)
    assert allowed[expected].all()
    logits[np.flatnonzero(~allowed)[-1]] = np.nan
    assert sample(bench, logits, 12, adjustments=changes, allowed=allowed, **options).tolist() == expected.tolist()


def test_greedy_takes_the_first_of_equals_after_bias_and_penalties(bench):
    logits = np.full(700, -1.0)
    logits[[3, 300, 301, 600, 699]] = 9, 8, 5, 5, 6
    assert sample(bench, logits, 1, 0).tolist() == [3]
    changes = [(3, -np.inf, 1, 0), (300, 0, 2, 0), (699, 0, 1, 1.5)]
    assert sample(bench, logits, 1, 0, adjustments=changes).tolist() == [301]
    assert sample(bench, logits, 1, 0, adjustments=[*changes, (7, 6.5, 1, 0)]).tolist() == [7]


def test_a_logit_that_is_not_a_number_draws_nothing(bench):
    assert sample(bench, np.array([0, np.nan, 1]), 1).tolist() == [-1]
