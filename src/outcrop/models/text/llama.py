"""Llama and its kin: dense, or with experts as in Mixtral."""

from dataclasses import dataclass

from outcrop.memory.layout import Layout
from outcrop.models.blocks.attention import Attention
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import FeedForward, Moe
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import read_attention, read_moe, read_rope, read_stream
from outcrop.models.step import Block


@dataclass(frozen=True)
class Variant:
    """How a related architecture differs from Llama."""

    adjacent_rope: bool = True
    qk_norm: bool = False
    embedding_gain: float = 1.0
    residual_gain: float = 1.0
    logit_divisor: float = 1.0


def build(layout: Layout) -> Decoder[Stream]:
    return build_variant(layout, Variant())


def build_variant(layout: Layout, variant: Variant) -> Decoder[Stream]:
    settings = layout.settings
    stream = read_stream(settings, variant.residual_gain)
    width = stream.width
    attention_spec = read_attention(settings)

    def feed_forward(prefix: str) -> Block:
        if settings.count("expert_count", 0, least=0):
            return Moe(layout, prefix, width, read_moe(settings))
        return FeedForward(layout, prefix, width, settings.count("feed_forward_length"))

    def layer(prefix: str) -> Layer[Stream]:
        network = feed_forward(prefix)
        attention = Attention(layout, prefix, width, attention_spec, variant.qk_norm)
        return (
            Sublayer(RmsNorm(layout, f"{prefix}attn_norm", width), attention),
            Sublayer(RmsNorm(layout, f"{prefix}ffn_norm", width), network),
        )

    rope = declare_rope(layout, read_rope(settings, attention_spec.head_dim, variant.adjacent_rope))
    final_norm = RmsNorm(layout, "output_norm", width, variant.logit_divisor)
    embedding = Embedding(layout, width, gain=variant.embedding_gain)
    layers = [layer(f"blk.{index}.") for index in range(layout.layers)]
    return Decoder(embedding, rope, stream.open, layers, final_norm, output_weights(layout, embedding))
