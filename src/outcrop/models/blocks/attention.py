"""Grouped-query attention: dense, over a sliding window, or sparse over the blocks that an indexer picks."""

from dataclasses import dataclass, replace

import numpy as np

from outcrop.kernels.memory import Array
from outcrop.kernels.specs import (
    AttentionInput,
    AttentionSpec,
    IndexCache,
    IndexerInput,
    IndexerSpec,
    KvCache,
    QkNorms,
)
from outcrop.memory.layout import Layout
from outcrop.models.step import Step


def _qk_norms(layout: Layout, prefix: str, head_dim: int) -> QkNorms:
    return QkNorms(
        query=layout.vector(f"{prefix}q_norm.weight", head_dim),
        key=layout.vector(f"{prefix}k_norm.weight", head_dim),
    )


def _qkv_rows(layout: Layout, prefix: str, spec: AttentionSpec) -> dict[str, int]:
    """Some converters fuse the three projections into one tensor."""
    if layout.has(f"{prefix}attn_qkv.weight"):
        return {f"{prefix}attn_qkv": sum(spec.widths)}
    return {f"{prefix}attn_{name}": rows for name, rows in zip("qkv", spec.widths, strict=True) if rows}


def _bias(layout: Layout, projections: dict[str, int]) -> Array:
    reads = [layout.floats(f"{name}.bias", rows) for name, rows in projections.items()]
    return layout.constant(sum(projections.values()), lambda: np.concatenate([read() for read in reads]))


def _gate(spec: AttentionSpec, qkv: Array) -> Array | None:
    """The first head's gate follows its query."""
    return qkv.split(spec.head_dim, spec.head_dim)[1] if spec.gated else None


@dataclass(frozen=True)
class Extras:
    """The tensors that only some families' attention has."""

    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    sinks: bool = False


class Attention:
    def __init__(self, layout: Layout, prefix: str, width: int, spec: AttentionSpec, extras: Extras) -> None:
        self.spec = spec
        projections = _qkv_rows(layout, prefix, spec)
        self._qkv = layout.linear(width, projections)
        self._qkv_bias = _bias(layout, projections) if extras.qkv_bias else None
        self._output = layout.linear(spec.heads * spec.head_dim, {f"{prefix}attn_output": width})
        self._output_bias = layout.vector(f"{prefix}attn_output.bias", width) if extras.output_bias else None
        self._norms = _qk_norms(layout, f"{prefix}attn_", spec.head_dim) if extras.qk_norm else None
        self._sinks = layout.vector(f"{prefix}attn_sinks.weight", spec.heads) if extras.sinks else None
        if spec.window:
            pages = layout.sliding_cache(spec.kv_heads, 2 * spec.head_dim, spec.window)
        else:
            pages, _ = layout.cache(spec.kv_heads, spec.head_dim)
        self.cache = KvCache(pages, layout.kv_type)

    def _project(self, step: Step, x: Array) -> AttentionInput:
        qkv = step.ops.matmul(x, self._qkv)
        if self._qkv_bias:
            step.ops.add_bias(qkv, self._qkv_bias)
        return AttentionInput(self.spec, qkv, self._norms, self.cache)

    def store(self, step: Step, x: Array) -> None:
        """Caches the keys and values of a layer without a window, and attends to nothing."""
        step.ops.store_kv(step.angles, self._project(step, x))

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        inputs = self._project(step, x)
        if self.spec.window:
            attended = ops.attend_sliding(step.sliding_angles, inputs, self._sinks)
        else:
            queries = ops.store_kv(step.angles, inputs)
            attended = ops.attend(self.spec, self.cache, queries, _gate(self.spec, inputs.qkv), sinks=self._sinks)
        ops.matmul(attended, self._output, out)
        if self._output_bias:
            ops.add_bias(out, self._output_bias)


class BorrowedAttention:
    """It has only queries, and attends to another layer's cache for the token after each row. Scores are not scaled."""

    def __init__(self, layout: Layout, prefix: str, width: int, heads: int, lender: Attention) -> None:
        spec = replace(lender.spec, heads=heads, two_way=False)
        layout.settings.require(heads % spec.kv_heads == 0, f"the query heads of {prefix} do not divide among the keys")
        layout.settings.require(spec.window != 1, "its sliding window holds no earlier token")
        self._spec = spec
        self._cache = lender.cache
        self._queries = layout.linear(width, {f"{prefix}attn_q": heads * spec.head_dim})
        self._norm = layout.vector(f"{prefix}attn_q_norm.weight", spec.head_dim)
        self._output = layout.linear(heads * spec.head_dim, {f"{prefix}attn_output": width})

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        spec = self._spec
        angles = step.sliding_angles if spec.window else step.angles
        queries = ops.rotate_queries(angles, spec, ops.matmul(x, self._queries), self._norm, self._cache.quant)
        ops.matmul(ops.attend_before(spec, self._cache, queries), self._output, out)


class SparseAttention:
    """The indexer has queries and keys of its own, which come from the same matmul. All queries and keys are normed."""

    def __init__(self, layout: Layout, prefix: str, width: int, spec: AttentionSpec, indexer: IndexerSpec) -> None:
        self._spec = spec
        self._indexer = indexer
        self._index_norms = _qk_norms(layout, f"{prefix}indexer.", indexer.head_dim)
        self._index_cache = IndexCache(
            keys=layout.index_keys(indexer.head_dim, indexer.block_tokens),
            quant=layout.index_type,
            open_block=layout.recurrent((indexer.block_tokens - 1) * indexer.head_dim),
            context=layout.capacity.pool_tokens,
        )
        index_rows = {f"{prefix}indexer.{name}_proj": rows for name, rows in zip("qk", indexer.widths, strict=True)}
        self._inputs = layout.linear(width, _qkv_rows(layout, prefix, spec) | index_rows)
        self._output = layout.linear(spec.heads * spec.head_dim, {f"{prefix}attn_output": width})
        self._norms = _qk_norms(layout, f"{prefix}attn_", spec.head_dim)
        pages, mirror = layout.cache(spec.kv_heads, spec.head_dim, indexer.block_tokens)
        self._cache = KvCache(pages, layout.kv_type, mirror)

    def _project(self, step: Step, x: Array) -> tuple[AttentionInput, IndexerInput]:
        projected = step.ops.matmul(x, self._inputs)
        qkv, index_qk = projected.split(sum(self._spec.widths), sum(self._indexer.widths))
        return (
            AttentionInput(self._spec, qkv, self._norms, self._cache),
            IndexerInput(self._indexer, index_qk, self._index_norms, self._index_cache),
        )

    def store(self, step: Step, x: Array) -> None:
        """Caches the keys and values and the indexer's keys, and attends to nothing."""
        step.ops.store_indexed_kv(step.angles, *self._project(step, x))

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        inputs, index_inputs = self._project(step, x)
        queries, index_queries = ops.store_indexed_kv(step.angles, inputs, index_inputs)
        picks = ops.pick_blocks(self._indexer, self._index_cache, index_queries)
        attended = ops.attend(self._spec, self._cache, queries, _gate(self._spec, inputs.qkv), picks)
        ops.matmul(attended, self._output, out)
