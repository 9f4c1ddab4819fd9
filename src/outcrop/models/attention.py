"""Grouped-query attention: dense, or sparse over the blocks that an indexer picks."""

from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Rope
from outcrop.memory.layout import Layout
from outcrop.models.rope import head_dim
from outcrop.models.step import Step


class Indexer:
    """Scores each complete block of `ratio` tokens by its pooled key, and picks the best."""

    def __init__(self, layout: Layout, block: str, rope: Rope, ratio: int) -> None:
        settings, self.layout, self.rope, self.ratio = layout.settings, layout, rope, ratio
        settings.require(PAGE % ratio == 0, f"its attention blocks of {ratio} tokens do not divide {PAGE}")
        self.heads = settings.count("attention.indexer.head_count")
        self.dim = settings.count("attention.indexer.key_length", least=2 * rope.frequencies.cols, most=512)
        self.budget = settings.count("attention.indexer.top_k", least=ratio) // ratio
        self.eps = settings.real("attention.layer_norm_rms_epsilon")
        self.projections = {f"{block}indexer.q_proj": self.heads * self.dim, f"{block}indexer.k_proj": self.dim}
        self.q_norm, self.k_norm = (layout.vector(f"{block}indexer.{name}_norm.weight", self.dim) for name in "qk")
        self.keys, self.open_block = layout.index_keys(self.dim, ratio), layout.recurrent((ratio - 1) * self.dim)

    def store(self, step: Step, q: Array, k: Array) -> Array:
        """Caches the keys, and returns the queries."""
        ops, kv, dim = step.ops, self.layout.index_type, self.dim
        ops.index_keys(
            kv, self.rope, x=k, state=self.open_block, norm=self.k_norm, keys=self.keys, dim=dim, ratio=self.ratio,
            eps=self.eps,
        )  # fmt: skip
        return ops.rotate(
            kv, self.rope, angles=step.angles, q=q, q_norm=self.q_norm, heads=self.heads, dim=dim, q_step=dim,
            scale=1.0, eps=self.eps,
        )  # fmt: skip

    def __call__(self, step: Step, q: Array) -> Array:
        shape = {"heads": self.heads, "dim": self.dim, "ratio": self.ratio, "budget": self.budget}
        return step.ops.index_picks(self.layout.index_type, self.layout.context, q=q, keys=self.keys, **shape)


class Attention:
    def __init__(
        self,
        layout: Layout,
        block: str,
        rope: Rope,
        *,
        normed: bool = False,
        gated: bool = False,
        indexer: Indexer | None = None,
    ) -> None:
        settings, self.kv, self.rope, self.gated, self.indexer = layout.settings, layout.kv_type, rope, gated, indexer
        width, self.heads, self.dim = (
            settings.count("embedding_length"),
            settings.count("attention.head_count"),
            head_dim(layout),
        )
        self.kv_heads = settings.count("attention.head_count_kv", self.heads)
        settings.require(self.heads % self.kv_heads == 0, "its query heads do not divide among its key heads")
        self.scale = settings.real("attention.scale", self.dim**-0.5)
        self.eps = settings.real("attention.layer_norm_rms_epsilon")
        self.q_step = self.dim * (1 + gated)  # each head's query is followed by its gate
        keys = self.kv_heads * self.dim
        self.projections = {f"{block}attn_q": self.heads * self.q_step, f"{block}attn_k": keys, f"{block}attn_v": keys}
        self.projections |= indexer.projections if indexer else {}
        self.inputs = layout.linear(width, self.projections)
        self.output = layout.linear(self.heads * self.dim, {f"{block}attn_output": width})
        self.norms = {f"{n}_norm": layout.vector(f"{block}attn_{n}_norm.weight", self.dim) for n in "qk" if normed}
        self.cache, self.mirror = layout.cache(self.kv_heads, self.dim, indexer.ratio if indexer else 0)

    def _shape(self, step: Step) -> dict[str, object]:
        mirror = step.ops.mirror(self.mirror)
        return {"heads": self.heads, "kv_heads": self.kv_heads, "dim": self.dim, "cache": self.cache, "mirror": mirror}

    def store(self, step: Step, x: Array) -> tuple[Array, Array | None, list[Array]]:
        """Caches the keys and values. Returns the queries, their gates, and the indexer's queries if there is one."""
        q, k, v, *index = step.ops.matmul(x, self.inputs).split(*self.projections.values())
        gate = q.split(self.dim, self.dim)[1] if self.gated else None
        with step.ops.fusing():
            q = step.ops.rotate(
                self.kv, self.rope, angles=step.angles, q=q, k=k, v=v, q_step=self.q_step, scale=self.scale,
                eps=self.eps, **self.norms, **self._shape(step),
            )  # fmt: skip
            return q, gate, [self.indexer.store(step, *index)] if self.indexer else []

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        (q, gate, index), shape = self.store(step, x), self._shape(step)
        if indexer := self.indexer:
            shape |= {"picks": indexer(step, *index), "ratio": indexer.ratio, "budget": indexer.budget}
        step.ops.matmul(step.ops.attend(self.kv, q=q, gate=gate, gate_step=self.q_step, **shape), self.output, out)
