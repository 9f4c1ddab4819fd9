"""Compressors, which pool each block of tokens into one cached entry, and the indexer that scores such entries."""

from outcrop.files.gguf import Quant
from outcrop.kernels.memory import Array
from outcrop.kernels.shared_ops import compress, rotate_tails
from outcrop.kernels.specs import Compressor, CompressorSpec, IndexCache, IndexerSpec, KvCache, Picks
from outcrop.kernels.tower_ops import Affine, layer_norm
from outcrop.memory.layout import Layout
from outcrop.models.step import Step


def _declare(layout: Layout, name: str, spec: CompressorSpec, quant: Quant, norm: Array | None) -> Compressor:
    return Compressor(
        spec=spec,
        biases=layout.dequantised(f"{name}_ape.weight", spec.block_tokens, spec.cols),
        norm=norm,
        open_entries=layout.recurrent(spec.state_cols),
        cache=KvCache(layout.compressed_cache(quant, spec.dim, spec.block_tokens), quant),
    )


class EntryCompression:
    """DeepSeek's form, which norms and rotates each entry."""

    def __init__(self, layout: Layout, name: str, width: int, spec: CompressorSpec, quant: Quant) -> None:
        self._inputs = layout.linear(width, {f"{name}_kv": spec.cols, f"{name}_gate": spec.cols})
        self.compressor = _declare(layout, name, spec, quant, layout.vector(f"{name}_norm.weight", spec.dim))

    def __call__(self, step: Step, x: Array) -> None:
        cols = self.compressor.spec.cols
        values, gates = step.ops.matmul(x, self._inputs).split(cols, cols)
        compress(step.ops, self.compressor, step.angles.rope, values, gates)


class KeyCompression:
    """GLM's form, for its indexer, which gives each token's key a layer norm before it is pooled."""

    def __init__(self, layout: Layout, prefix: str, width: int, spec: CompressorSpec) -> None:
        name = f"{prefix}indexer_compressor"
        self._inputs = layout.linear(width, {f"{prefix}indexer.attn_k": spec.cols, f"{name}_gate": spec.cols})
        self._key_norm = Affine(
            gains=layout.vector(f"{prefix}indexer.k_norm.weight", spec.cols),
            biases=layout.vector(f"{prefix}indexer.k_norm.bias", spec.cols),
        )
        self.compressor = _declare(layout, name, spec, layout.index_type, norm=None)

    def __call__(self, step: Step, x: Array) -> None:
        spec = self.compressor.spec
        keys, gates = step.ops.matmul(x, self._inputs).split(spec.cols, spec.cols)
        normed = layer_norm(step.ops, keys, self._key_norm, spec.eps)
        compress(step.ops, self.compressor, step.angles.rope, normed, gates)


class WeightedIndexer:
    """Its keys are a compressor's entries. Each token weights the heads' scores in its own way."""

    def __init__(
        self,
        layout: Layout,
        prefix: str,
        width: int,
        query_rank: int,
        spec: IndexerSpec,
        keys: EntryCompression | KeyCompression,
    ) -> None:
        self._spec = spec
        self.store = keys
        self._weights = layout.linear(width, {f"{prefix}indexer.proj": spec.heads})
        self._queries = layout.linear(query_rank, {f"{prefix}indexer.attn_q_b": spec.heads * spec.head_dim})
        self._cache = IndexCache(
            keys=keys.compressor.cache.pages,
            quant=keys.compressor.cache.quant,
            open_block=keys.compressor.open_entries,
            context=layout.capacity.pool_tokens,
        )

    def pick(self, step: Step, x: Array, low_q: Array) -> Picks:
        """Stores the step's keys first. `low_q` is the normed vector from which the attention's queries are made."""
        ops = step.ops
        self.store(step, x)
        weights = ops.matmul(x, self._weights)
        queries = ops.matmul(low_q, self._queries)
        if step.angles.values.cols:
            rotate_tails(ops, step.angles, queries, self._spec.head_dim)
        return ops.pick_blocks(self._spec, self._cache, queries, weights)
