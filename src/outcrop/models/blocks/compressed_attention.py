"""DeepSeek V4's attention. One vector for each token is the key and the values of all heads.

A token sees a short window of those, and in most layers compressed entries of all that came before: every entry, or
the ones that an indexer picks. The end of the vector is rotated, and so that is undone on each head's result.
"""

from dataclasses import dataclass

from outcrop.kernels.memory import Array
from outcrop.kernels.shared_ops import attend_shared, rotate_tails, store_in_window
from outcrop.kernels.specs import AttentionSpec, CompressorSpec, IndexerSpec, KvCache
from outcrop.memory.layout import Layout
from outcrop.models.blocks.compressor import EntryCompression, WeightedIndexer
from outcrop.models.step import Step


@dataclass(frozen=True)
class CompressedSpec:
    attention: AttentionSpec
    query_rank: int
    output_groups: int  # The heads' results are projected in so many groups, each to `output_rank` values.
    output_rank: int
    block_tokens: int = 0  # Each entry stands for so many tokens. With 0 there is only the window.
    indexer: IndexerSpec | None = None  # With an indexer, the entries overlap.


class CompressedAttention:
    def __init__(self, layout: Layout, prefix: str, width: int, spec: CompressedSpec) -> None:
        self._spec = spec
        attention = spec.attention
        dim = attention.head_dim
        all_heads = attention.heads * dim
        groups = spec.output_groups
        self._down = layout.linear(width, {f"{prefix}attn_q_a": spec.query_rank, f"{prefix}attn_kv": dim})
        self._query_norm = layout.vector(f"{prefix}attn_q_a_norm.weight", spec.query_rank)
        self._queries = layout.linear(spec.query_rank, {f"{prefix}attn_q_b": all_heads})
        self._kv_norm = layout.vector(f"{prefix}attn_kv_a_norm.weight", dim)
        self._sinks = layout.vector(f"{prefix}attn_sinks.weight", attention.heads)
        self._grouped = layout.per_head(f"{prefix}attn_output_a", groups, spec.output_rank, all_heads // groups)
        self._output = layout.linear(groups * spec.output_rank, {f"{prefix}attn_output_b": width})
        self._ring = KvCache(layout.sliding_cache(1, dim, attention.window), layout.kv_type)

        self._history = None
        if spec.block_tokens:
            entries = CompressorSpec(dim, spec.block_tokens, overlaps=spec.indexer is not None, eps=attention.eps)
            self._history = EntryCompression(layout, f"{prefix}attn_compressor", width, entries, layout.kv_type)
        self._indexer = None
        if spec.indexer:
            entries = CompressorSpec(spec.indexer.head_dim, spec.block_tokens, overlaps=True, eps=attention.eps)
            keys = EntryCompression(layout, f"{prefix}indexer_compressor", width, entries, layout.index_type)
            self._indexer = WeightedIndexer(layout, prefix, width, spec.query_rank, spec.indexer, keys)

    def _project(self, step: Step, x: Array) -> list[Array]:
        return step.ops.matmul(x, self._down).split(self._spec.query_rank, self._spec.attention.head_dim)

    def store(self, step: Step, x: Array) -> None:
        """Brings the window of a layer without entries up to date, and attends to nothing."""
        attention = self._spec.attention
        _, kv = self._project(step, x)
        with step.ops.sliding_window(self._ring, attention.window, 1, kv.cols) as window:
            store_in_window(step.ops, step.sliding_angles, kv, self._kv_norm, attention.eps, self._ring, window)

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        spec = self._spec
        attention = spec.attention
        angles = step.angles if self._history else step.sliding_angles
        low_q, kv = self._project(step, x)
        low_q = ops.add_norm(low_q, None, self._query_norm, attention.eps)
        if self._history:
            self._history(step, x)
        entries = self._history.compressor.cache if self._history else self._ring
        picks = self._indexer.pick(step, x, low_q) if self._indexer else None

        heads = ops.matmul(low_q, self._queries)
        rotate_tails(ops, angles, heads, attention.head_dim, norm_gain=attention.scale, eps=attention.eps)
        with ops.sliding_window(self._ring, attention.window, 1, kv.cols) as window:
            store_in_window(ops, angles, kv, self._kv_norm, attention.eps, self._ring, window)
            attend_shared(ops, attention, entries, heads, spec.block_tokens, picks, self._sinks, window)
        rotate_tails(ops, angles, heads, attention.head_dim, undo=True)

        grouped = ops.new(spec.output_groups * spec.output_rank)
        ops.matmul_heads(heads, self._grouped, spec.output_groups, grouped)
        ops.matmul(grouped, self._output, out)
