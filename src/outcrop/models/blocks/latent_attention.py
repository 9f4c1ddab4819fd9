"""Latent attention (MLA): all heads' keys and values are projections of one short vector, which is all that is cached.

Those projections are never computed. Each head's query is taken into the latent space, attends there, and its result is
taken back out.
"""

from dataclasses import dataclass

from outcrop.kernels.memory import Array
from outcrop.kernels.shared_ops import attend_shared
from outcrop.kernels.specs import AttentionSpec, KvCache, LatentInput
from outcrop.memory.layout import Layout
from outcrop.models.blocks.compressor import WeightedIndexer
from outcrop.models.step import Step


@dataclass(frozen=True)
class LatentSpec:
    heads: int
    query_rank: int
    rank: int
    key_dim: int  # The last `rotated` of these are rotated, and come from a key that all heads share.
    rotated: int
    value_dim: int
    eps: float

    @property
    def attention(self) -> AttentionSpec:
        return AttentionSpec(
            heads=self.heads,
            kv_heads=1,
            head_dim=self.rank + self.rotated,
            scale=self.key_dim**-0.5,
            eps=self.eps,
            latent_rank=self.rank,
        )


class LatentAttention:
    """Either a part of each key is rotated, and a token sees all others, or none is, and an indexer picks for it."""

    def __init__(
        self, layout: Layout, prefix: str, width: int, spec: LatentSpec, indexer: WeightedIndexer | None = None
    ) -> None:
        self._spec = spec
        self._indexer = indexer
        cached = spec.attention.head_dim
        self._down = layout.linear(width, {f"{prefix}attn_q_a": spec.query_rank, f"{prefix}attn_kv_a_mqa": cached})
        self._query_norm = layout.vector(f"{prefix}attn_q_a_norm.weight", spec.query_rank)
        self._queries = layout.linear(spec.query_rank, {f"{prefix}attn_q_b": spec.heads * spec.key_dim})
        self._latent_norm = layout.vector(f"{prefix}attn_kv_a_norm.weight", spec.rank)
        self._into_latent = layout.per_head(f"{prefix}attn_k_b", spec.heads, spec.rank, spec.key_dim - spec.rotated)
        self._out_of_latent = layout.per_head(f"{prefix}attn_v_b", spec.heads, spec.value_dim, spec.rank)
        self._output = layout.linear(spec.heads * spec.value_dim, {f"{prefix}attn_output": width})
        self._cache = KvCache(layout.latent_cache(cached), layout.kv_type)

    def _project(self, step: Step, x: Array) -> list[Array]:
        return step.ops.matmul(x, self._down).split(self._spec.query_rank, self._spec.attention.head_dim)

    def store(self, step: Step, x: Array) -> None:
        """Caches the latent vectors, and attends to nothing."""
        low_q, kv = self._project(step, x)
        inputs = LatentInput(self._spec.attention, low_q, kv, self._latent_norm, self._cache)
        step.ops.store_latent(step.angles, inputs, queries=None)
        if self._indexer:
            self._indexer.store(step, x)

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        spec = self._spec
        low_q, kv = self._project(step, x)
        low_q = ops.add_norm(low_q, None, self._query_norm, spec.eps)
        picks = self._indexer.pick(step, x, low_q) if self._indexer else None
        q = ops.matmul(low_q, self._queries)
        queries = ops.new(spec.heads * spec.attention.head_dim)
        ops.matmul_heads(q, self._into_latent, spec.heads, queries)
        ops.store_latent(step.angles, LatentInput(spec.attention, q, kv, self._latent_norm, self._cache), queries)
        if picks:
            attend_shared(ops, spec.attention, self._cache, queries, picks.spec.block_tokens, picks)
            attended = queries
        else:
            attended = ops.attend(spec.attention, self._cache, queries, gate=None)
        values = ops.new(spec.heads * spec.value_dim)
        ops.matmul_heads(attended, self._out_of_latent, spec.heads, values)
        ops.matmul(values, self._output, out)
