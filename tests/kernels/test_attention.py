"""Attention where it is hard: many tiles and splits, stale pages, huge queries, and steps of different sizes."""

import numpy as np
import pytest

from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs, table
from outcrop.kernels.args import PAGE
from outcrop.kernels.cpu.pool import INSTRUCTIONS
from outcrop.kernels.specs import (
    AttentionInput,
    AttentionSpec,
    IndexerSpec,
    KvCache,
    Picks,
    Rope,
    cached_bytes,
    ring_pages,
)

SEQUENCE_PAGES = 6
KV_HEADS = 2
pytestmark = pytest.mark.parametrize("shared_bench", [*INSTRUCTIONS, "GPU", "GPU as Pascal"], indirect=True)


class Conversations:
    """Random keys and values for sequences of these lengths, in shuffled pages whose other cells hold NaNs."""

    def __init__(self, bench, lengths, dim, kv="F16", key_size=1.0, rank=0):
        """With a `rank`, so many numbers at the start of a key are its values."""
        self.bench = bench
        self.dim = dim
        self.rank = rank
        cols = dim if rank else 2 * dim
        rng = np.random.default_rng(0)
        self.pages = rng.permutation(len(lengths) * SEQUENCE_PAGES).astype(np.int32).reshape(len(lengths), -1)
        raw = np.full((self.pages.size, KV_HEADS, PAGE, cached_bytes(QUANTS[kv], cols)), 0xFF, np.uint8)
        self.entries = []
        for pages, length in zip(self.pages, lengths, strict=True):
            entries = rng.standard_normal((length, KV_HEADS, cols))
            # Later keys are longer, so that the highest score keeps rising.
            entries[..., :dim] *= key_size * np.linspace(0.5, 4, length)[:, None, None]
            stored, entries = self._store(entries, kv)
            positions = np.arange(length)
            raw[pages[positions // PAGE], :, positions % PAGE, : stored.shape[-1]] = stored
            self.entries.append(entries)
        self.cache = KvCache(bench.put(raw), QUANTS[kv])

    @staticmethod
    def _store(entries, kv):
        """The bytes, and the numbers that they stand for."""
        if kv == "F16":
            halves = entries.astype(np.float16)
            return halves.view(np.uint8), halves.astype(float)
        groups = entries.reshape(len(entries), KV_HEADS, -1, 32)
        scales = np.exp2(np.ceil(np.log2(np.abs(groups).max(-1) / 127))).astype(np.float16)
        codes = np.rint(groups / scales[..., None]).astype(np.int8)
        stored = np.concatenate([codes.reshape(entries.shape).view(np.uint8), scales.view(np.uint8)], -1)
        return stored, (codes * scales[..., None].astype(float)).reshape(entries.shape)

    def attend(self, runs, queries, sparse=False, sinks=None, **options):
        """`runs` are (sequence, first position, count). A sparse step has a budget that covers every block."""
        rows = []
        first_rows = []
        for sequence, first, count in runs:
            first_rows.append(len(rows))
            rows += [(first + i, sequence, first_rows[-1], count, 0, 0, 0, 0, 0) for i in range(count)]
        ops = self.bench.ops(len(rows), **options)
        ops = self.bench.with_batch(ops, np.array(rows, structs.Row.dtype), first_rows, self.pages)
        spec = AttentionSpec(queries.shape[1], KV_HEADS, self.dim, scale=1.0, eps=1e-6, latent_rank=self.rank)
        indexer = IndexerSpec(heads=1, head_dim=32, block_tokens=4, top_blocks=SEQUENCE_PAGES * PAGE, eps=1e-6)
        picks = Picks(spec=indexer, blocks=self.bench.rows(np.zeros(4))) if sparse else None
        sinks = None if sinks is None else self.bench.rows(sinks)
        out = ops.attend(spec, self.cache, self.bench.rows(queries.reshape(len(rows), -1)), None, picks, sinks)
        self.bench.run(ops)
        self.kernels = {launch.kernel.name for launch in ops.emitter.launches}
        return self.bench.get(out, len(rows)).reshape(*queries.shape[:2], -1)

    def expected(self, runs, queries, sinks=-np.inf):
        places = [(sequence, first + i) for sequence, first, count in runs for i in range(count)]
        outputs = []
        for (sequence, position), query in zip(places, queries, strict=True):
            seen = self.entries[sequence][: position + 1].repeat(len(query) // KV_HEADS, 1)
            scores = np.einsum("hd,nhd->hn", query, seen[..., : self.dim])
            weights = np.exp(scores - np.logaddexp(np.logaddexp.reduce(scores, 1), sinks)[:, None])
            values = seen[..., : self.rank] if self.rank else seen[..., self.dim :]
            outputs.append(np.einsum("hn,nhd->hd", weights, values))
        return np.array(outputs)


def random_queries(rows, group, dim):
    """They are exact in fp16, so that the tolerance need not allow for their rounding."""
    queries = np.random.default_rng(1).standard_normal((rows, group * KV_HEADS, dim)) / dim**0.5
    return queries.astype(np.float16).astype(float)


@pytest.mark.parametrize("new", [(1, 3), (2, 35)], ids=["short", "long"])
@pytest.mark.parametrize(("group", "dim", "kv"), [(5, 128, "F16"), (5, 128, "Q8_0"), (3, 64, "F16"), (1, 192, "F16")])
def test_dense_attention_over_split_keys_and_stale_pages(bench, new, group, dim, kv):
    """The long step's second sequence crosses key 256, so that its first tokens have no keys in the second split."""
    conversations = Conversations(bench, [70, 275], dim, kv)
    runs = [(0, 70 - new[0], new[0]), (1, 275 - new[1], new[1])]
    queries = random_queries(sum(new), group, dim)
    found = conversations.attend(runs, queries, processors=3)
    np.testing.assert_allclose(found, conversations.expected(runs, queries), atol=3e-3)


@pytest.mark.parametrize("deterministic", [False, True], ids=["split", "whole"])
@pytest.mark.parametrize(
    ("count", "shared_kib"),
    [(2, 99), (33, 99), (2, 64), (33, 64)],
    ids=["short", "long", "short on Turing", "long on Turing"],
)
@pytest.mark.parametrize(
    ("dim", "rank", "kv"), [(512, 0, "F16"), (576, 512, "F16"), (576, 512, "Q8_0"), (64, 0, "F16")]
)
def test_wide_and_latent_heads_with_sinks(bench, dim, rank, kv, count, shared_kib, deterministic):
    conversations = Conversations(bench, [70], dim, kv, key_size=0.25, rank=rank)
    runs = [(0, 70 - count, count)]
    queries = random_queries(count, 2, dim)
    queries[..., : dim // 2] *= 4  # The two warps of a wide head then scale their halves differently.
    sinks = np.array([-1.0, 2.0, 4.0, 6.0])
    card = {"processors": 3, "shared_bytes": shared_kib << 10}
    found = conversations.attend(runs, queries, sinks=sinks, deterministic=deterministic, **card)
    np.testing.assert_allclose(found, conversations.expected(runs, queries, sinks), atol=3e-3)
    if bench.device.capabilities.has_vram:
        assert table.ATTEND.name not in conversations.kernels


class Sliding:
    """A layer with a sliding window, and three state buffers that start as NaNs."""

    DIM = 64
    GROUP = 3

    def __init__(self, bench, window):
        self.bench = bench
        self.spec = AttentionSpec(self.GROUP * KV_HEADS, KV_HEADS, self.DIM, self.DIM**-0.5, eps=1e-6, window=window)
        self.floats = ring_pages(window) * PAGE * KV_HEADS * self.DIM
        self.states = bench.rows(np.full((3, self.floats), np.nan))

    def inputs(self, count, seed=0):
        return np.random.default_rng(seed).standard_normal((count, sum(self.spec.widths))).astype(np.float16)

    def step(self, qkv, start, source, target, marked_row=None):
        """The state after the marked row goes to the last buffer."""
        count = len(qkv)
        rows = [(start + i, 0, 0, count, source if start else -1, target, 0, 0, 0) for i in range(count)]
        rows = np.array(rows, structs.Row.dtype)
        if marked_row is not None:
            rows["mark"][marked_row] = (2 - target) * self.floats
        ops = self.bench.with_batch(self.bench.ops(count, processors=3), rows, [0])
        inputs = AttentionInput(self.spec, self.bench.rows(qkv), None, KvCache(self.states, QUANTS["F16"]))
        out = ops.attend_sliding(ops.angles(Rope(self.bench.rows(np.zeros(2)), adjacent=False)), inputs, None)
        self.bench.run(ops)
        return list(self.bench.get(out, count))

    def cells(self, buffer):
        """[a token's place in the ring, head, key and values]"""
        pages = self.bench.get(self.states, 3)[buffer].view(np.float16).reshape(-1, KV_HEADS, PAGE, 2 * self.DIM)
        return pages.swapaxes(1, 2).reshape(-1, KV_HEADS, 2 * self.DIM)

    def split(self, qkv):
        parts = np.split(qkv.astype(float), np.cumsum(self.spec.widths[:2]), 1)
        return (part.reshape(len(qkv), -1, self.DIM) for part in parts)

    def expected(self, qkv):
        q, k, v = self.split(qkv)
        distance = np.arange(len(qkv))[:, None] - np.arange(len(qkv))
        weights = np.exp(np.einsum("thd,shd->hts", q, k.repeat(self.GROUP, 1)) * self.spec.scale)
        weights *= (distance >= 0) & (distance < self.spec.window)
        outputs = np.einsum("hts,shd->thd", weights / weights.sum(2, keepdims=True), v.repeat(self.GROUP, 1))
        return outputs.reshape(len(qkv), -1)


@pytest.mark.parametrize("in_place", [False, True], ids=["two buffers", "in place"])
@pytest.mark.parametrize("steps", [(200, 1, 40, 15, 1), (63, 1, 1, 128, 3)])
def test_a_sliding_window_through_steps_of_any_size(bench, steps, in_place):
    layer = Sliding(bench, window=100)
    qkv = layer.inputs(sum(steps))
    found = []
    for number, count in enumerate(steps):
        buffers = (0, 0) if in_place else (number % 2, 1 - number % 2)
        found += layer.step(qkv[len(found) : len(found) + count], len(found), *buffers)
    np.testing.assert_allclose(found, layer.expected(qkv), atol=3e-3)


def test_a_page_of_tokens_in_place_can_be_taken_back(bench):
    """This window leaves its ring no more room than that page."""
    layer = Sliding(bench, window=PAGE + 1)
    qkv = layer.inputs(103)
    layer.step(qkv[:100], 0, 0, 0)
    layer.step(layer.inputs(PAGE, seed=1), 100, 0, 0)
    np.testing.assert_allclose(layer.step(qkv[100:], 100, 0, 0), layer.expected(qkv)[100:], atol=3e-3)


@pytest.mark.parametrize(("count", "target"), [(40, 0), (80, 0), (40, 1)], ids=["short", "long", "two buffers"])
def test_a_marked_ring_holds_only_what_the_next_token_sees(bench, count, target):
    layer = Sliding(bench, window=PAGE + 1)
    qkv = layer.inputs(100 + count)
    layer.step(qkv[:100], 0, 0, 0)
    layer.step(qkv[100:], 100, 0, target, marked_row=4)
    _, keys, values = layer.split(qkv)
    expected = np.zeros_like(layer.cells(2))
    expected[105 - PAGE : 105] = np.concatenate([keys, values], -1)[105 - PAGE : 105]
    np.testing.assert_array_equal(layer.cells(2), expected)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("count", [2, 33], ids=["short", "long"])
def test_queries_beyond_fp16_are_not_clipped(bench, count, sparse):
    conversations = Conversations(bench, [40], 128, key_size=2.0**-21)
    runs = [(0, 40 - count, count)]
    queries = random_queries(count, 2, 128)
    queries[:, ::2] *= 2.0**21
    assert np.abs(queries).max() > 2e5
    found = conversations.attend(runs, queries, sparse)
    np.testing.assert_allclose(found, conversations.expected(runs, queries), atol=3e-3)


def test_a_spoiled_sequence_leaves_its_neighbour_in_a_long_step_alone(bench):
    conversations = Conversations(bench, [5, 33], 128)
    queries = random_queries(40, 2, 128)
    found = conversations.attend([(0, 0, 7), (1, 0, 33)], queries)  # The first reads two cells of NaNs.
    assert np.isnan(found[6]).all()
    np.testing.assert_allclose(found[7:], conversations.expected([(1, 0, 33)], queries[7:]), atol=3e-3)


def test_deterministic_attention_is_the_same_in_a_long_step_and_alone(bench):
    conversations = Conversations(bench, [130], 128)
    queries = random_queries(33, 5, 128)
    together = conversations.attend([(0, 97, 33)], queries, deterministic=True)
    for row in (0, 17, 32):
        alone = conversations.attend([(0, 97 + row, 1)], queries[row : row + 1], deterministic=True)
        np.testing.assert_array_equal(alone[0], together[row])
