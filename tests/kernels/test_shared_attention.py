"""Attention to one shared vector, and its weighted indexer, at the sizes of DeepSeek V4 and GLM-5.3, against numpy."""

import numpy as np
import pytest

from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs
from outcrop.kernels.args import PAGE
from outcrop.kernels.cpu.pool import INSTRUCTIONS
from outcrop.kernels.shared_ops import attend_shared, store_in_window
from outcrop.kernels.specs import NO_ROPE, AttentionSpec, IndexCache, IndexerSpec, KvCache, Picks, ring_pages

F16 = QUANTS["F16"]
HEADS = 64
DIM = 512
WINDOW = 128
BUDGET = 9
PAGES = np.int32([[5, 0, 3, 6, 8], [2, 7, 1, 4, 9]])
RUNS = ((254, 3), (6, 1))  # Each sequence's known and new tokens. The first ends a page, and a block of each size.
SPEC = AttentionSpec(HEADS, 1, DIM, scale=1.0, eps=0.0)
pytestmark = pytest.mark.parametrize("shared_bench", [*INSTRUCTIONS, "GPU", "GPU as Pascal"], indirect=True)
split_or_whole = pytest.mark.parametrize("processors", [1, 20], ids=["whole", "split"])


def ops_for(bench, runs=RUNS, **capabilities):
    rows = []
    firsts = []
    for sequence, (known, new) in enumerate(runs):
        firsts.append(len(rows))
        rows += [(known + i, sequence, firsts[-1], new, sequence, 2 + sequence, 0, 0, 0) for i in range(new)]
    rows = np.array(rows, structs.Row.dtype)
    return bench.with_batch(bench.ops(len(rows), **capabilities), rows, firsts, PAGES), rows


def halves(rng, *shape, size=1.0):
    """They are exact in fp16, so that the tolerance need not allow for their rounding."""
    return (size * rng.standard_normal(shape)).astype(np.float16)


def paged(bench, entries, ratio):
    """Each sequence's entries, one for `ratio` tokens, in the page of the last of those. Other cells hold NaNs."""
    tokens_per_cell = min(ratio, PAGE)
    cells = np.full((PAGES.size, PAGE // tokens_per_cell, entries[0].shape[1]), np.nan, np.float16)
    for pages, own in zip(PAGES, entries, strict=True):
        last = ratio * np.arange(len(own)) + ratio - 1
        cells[pages[last // PAGE], last % PAGE // tokens_per_cell] = own
    return bench.put(cells)


def random_picks(bench, rng, rows):
    """Each row's blocks of four tokens, and the same for the kernels."""
    chosen = [np.sort(rng.permutation((row["position"] + 1) // 4)[:BUDGET]) for row in rows]
    listed = np.int32([np.resize(blocks, BUDGET) for blocks in chosen])
    return chosen, Picks(IndexerSpec(1, 32, block_tokens=4, top_blocks=BUDGET, eps=0.0), bench.put(listed))


def assert_attended(found, queries, seen, sinks=-np.inf):
    for out, query, keys in zip(found, queries, seen, strict=True):
        scores = query.astype(float) @ keys.astype(float).T
        weights = np.exp(scores - np.logaddexp(np.logaddexp.reduce(scores, 1), sinks)[:, None])
        np.testing.assert_allclose(out.reshape(HEADS, DIM), weights @ keys, atol=3e-3, equal_nan=False)


@split_or_whole
def test_picked_blocks_of_tokens_and_the_tail(bench, processors):
    rng = np.random.default_rng(0)
    ops, rows = ops_for(bench, processors=processors)
    tokens = [halves(rng, known + new, DIM) for known, new in RUNS]
    queries = halves(rng, len(rows), HEADS, DIM, size=2 / DIM**0.5)
    chosen, picks = random_picks(bench, rng, rows)
    heads = bench.rows(queries.reshape(len(rows), -1))
    attend_shared(ops, SPEC, KvCache(paged(bench, tokens, 1), F16), heads, 4, picks)
    bench.run(ops)

    seen = []
    for row, blocks in zip(rows, chosen, strict=True):
        positions = np.arange(row["position"] + 1)
        seen.append(tokens[row["sequence"]][positions[np.isin(positions // 4, [*blocks, len(positions) // 4])]])
    assert_attended(bench.get(heads, len(rows)), queries, seen)


@split_or_whole
@pytest.mark.parametrize("ratio", [4, 128])
def test_a_window_with_compressed_entries_and_sinks(bench, ratio, processors):
    rng = np.random.default_rng(0)
    ops, rows = ops_for(bench, processors=processors)
    tokens = [np.sign(halves(rng, known + new, DIM)) for known, new in RUNS]  # A norm leaves these as they are.
    entries = [halves(rng, len(own) // ratio, DIM) for own in tokens]
    queries = halves(rng, len(rows), HEADS, DIM, size=2 / DIM**0.5)
    sinks = 4 + rng.standard_normal(HEADS)
    chosen, picks = random_picks(bench, rng, rows)

    ring_tokens = ring_pages(WINDOW) * PAGE
    rings = np.full((4, ring_tokens, DIM), np.nan, np.float16)
    for sequence, (known, _) in enumerate(RUNS):
        kept = np.arange(max(known - WINDOW, 0), known)
        rings[sequence, kept % ring_tokens] = tokens[sequence][kept]
    ring = KvCache(bench.rows(rings.reshape(4, -1).view(np.float32)), F16)
    fresh = bench.rows([tokens[row["sequence"]][row["position"]] for row in rows])
    heads = bench.rows(queries.reshape(len(rows), -1))
    cache = KvCache(paged(bench, entries, ratio), F16)
    with ops.sliding_window(ring, WINDOW, 1, DIM) as window:
        store_in_window(ops, ops.angles(NO_ROPE), fresh, bench.rows(np.ones(DIM)), 0.0, ring, window)
        attend_shared(ops, SPEC, cache, heads, ratio, picks if ratio == 4 else None, bench.rows(sinks), window)
    bench.run(ops)

    seen = []
    for row, blocks in zip(rows, chosen, strict=True):
        length = row["position"] + 1
        older = entries[row["sequence"]][blocks if ratio == 4 else slice(length // ratio)]
        seen.append(np.concatenate([older, tokens[row["sequence"]][:length][-WINDOW:]]))
    assert_attended(bench.get(heads, len(rows)), queries, seen, sinks)


@pytest.mark.parametrize("runs", [((254, 3), (60, 1)), ((280, 30), (40, 7))], ids=["short", "long"])
@pytest.mark.parametrize("heads", [64, 32])
def test_an_indexer_whose_heads_have_weights_of_either_sign(bench, heads, runs):
    rng = np.random.default_rng(0)
    ops, rows = ops_for(bench, runs, processors=2)
    keys = [halves(rng, (known + new) // 4, 128) for known, new in runs]
    queries = halves(rng, len(rows), heads, 128)
    weights = rng.standard_normal((len(rows), heads))
    weights[::2] = -np.abs(weights[::2])  # All the scores of these rows are negative.
    spec = IndexerSpec(heads, 128, block_tokens=4, top_blocks=BUDGET, eps=0.0)
    cache = IndexCache(paged(bench, keys, 4), F16, open_block=None, context=PAGES.shape[1] * PAGE)
    picks = ops.pick_blocks(spec, cache, bench.rows(queries.reshape(len(rows), -1)), bench.rows(weights))
    bench.run(ops)

    bench.device.read(picks.blocks.address, found := np.empty((len(rows), BUDGET), np.int32))
    for row, query, row_weights, blocks in zip(rows, queries, weights, found, strict=True):
        visible = keys[row["sequence"]][: (row["position"] + 1) // 4]
        scores = row_weights @ (query.astype(float) @ visible.astype(float).T).clip(0)
        assert blocks.tolist() == sorted(np.argsort(-scores)[:BUDGET])
