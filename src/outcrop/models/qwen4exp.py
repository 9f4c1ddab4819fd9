"""Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections for norms, sparse attention and an n-gram table."""

from outcrop.memory.layout import Layout
from outcrop.models.attention import Attention, Indexer
from outcrop.models.decoder import Decoder, Layer
from outcrop.models.delta_net import DeltaNet, is_recurrent
from outcrop.models.feed_forward import Mixture
from outcrop.models.ngram import Ngrams
from outcrop.models.residual import HyperConnection
from outcrop.models.rope import rope
from outcrop.models.step import Block


def build(layout: Layout) -> Decoder:
    rotary, settings = rope(layout), layout.settings
    with_ngrams = settings.counts("ple.layers") if "ple.layers" in settings else []
    settings.require(len(with_ngrams) <= 1, "it has n-gram embeddings in more than one layer")

    def mixer(i: int, block: str) -> Block:
        if is_recurrent(layout, i):
            return DeltaNet(layout, block, silu_gate=False)
        ratios = settings.counts("attention.compress_ratios", min(i + 1, layout.layers))
        ratio = ratios[i] if i < layout.layers else max(ratios[i : i + 1], default=0) or max(ratios[:i])
        settings.require(ratio, f"its converter left sparse attention off in layer {i} (attention.compress_ratios)")
        return Attention(layout, block, rotary, normed=True, gated=True, indexer=Indexer(layout, block, rotary, ratio))

    def layer(i: int, block: str) -> Layer:
        first = HyperConnection(layout, f"{block}hc_attn"), mixer(i, block)
        second = HyperConnection(layout, f"{block}hc_ffn"), Mixture(layout, block, shared=True)
        return Layer((first, second), Ngrams(layout, block) if i in with_ngrams else None)

    def final(name: str) -> HyperConnection:
        return HyperConnection(layout, name, writes=False)

    return Decoder(layout, rotary, layer, final("output_hc"), head_final=lambda block: final(f"{block}nextn.hc_head"))
