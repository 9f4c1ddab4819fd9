"""Llama and its kin: dense, or with experts as in Mixtral."""

from outcrop.kernels.ops import Rope
from outcrop.memory.layout import Layout
from outcrop.models.attention import Attention
from outcrop.models.decoder import Decoder, Layer
from outcrop.models.feed_forward import Dense, Mixture
from outcrop.models.residual import Norm
from outcrop.models.rope import rope


def layer(layout: Layout, block: str, rotary: Rope, normed: bool = False) -> Layer:
    routed = layout.settings.count("expert_count", 0, least=0)
    network = Mixture(layout, block) if routed else Dense(layout, block, layout.settings.count("feed_forward_length"))
    attention = Attention(layout, block, rotary, normed=normed)
    return Layer(((Norm(layout, f"{block}attn_norm"), attention), (Norm(layout, f"{block}ffn_norm"), network)))


def build(layout: Layout) -> Decoder:
    rotary = rope(layout, adjacent=True)
    return Decoder(layout, rotary, lambda _, block: layer(layout, block, rotary), Norm(layout, "output_norm"))
