"""Llama and its kin: dense, or with experts as in Mixtral."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outcrop.files.safetensors import Fields
from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.attention import Attention, Extras
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe, dense_network
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.conversion import (
    Conversion,
    Floats,
    Source,
    Weight,
    all_rows,
    expect,
    slices,
)
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import read_attention, read_moe, read_rope, read_stream
from outcrop.models.step import Block


@dataclass(frozen=True)
class Variant:
    """How a related architecture differs from Llama."""

    adjacent_rope: bool = True
    qk_norm: bool = False
    qkv_bias: bool = False
    temperature: float = 0.0
    temperature_tokens: int = 1
    yarn_log_multiplier: float = 0.0
    embedding_gain: float = 1.0
    residual_gain: float = 1.0
    logit_divisor: float = 1.0


def build(layout: Layout) -> Decoder[Stream]:
    return build_variant(layout, Variant())


def build_variant(layout: Layout, variant: Variant) -> Decoder[Stream]:
    settings = layout.settings
    stream = read_stream(settings, variant.residual_gain)
    width = stream.width
    head_dim = read_attention(settings.of_layer(0)).head_dim

    def feed_forward(index: int, prefix: str) -> Block:
        if settings.count("expert_count", 0, least=0):
            return Moe(layout, prefix, width, read_moe(settings))
        return dense_network(layout, prefix, width, settings.of_layer(index).count("feed_forward_length"))

    def layer(index: int) -> Layer[Stream]:
        prefix = f"blk.{index}."
        network = feed_forward(index, prefix)
        attention_spec = read_attention(settings.of_layer(index))
        settings.require(attention_spec.head_dim == head_dim, "its attention heads differ in size between layers")
        attention_spec = replace(
            attention_spec, temperature=variant.temperature, temperature_tokens=variant.temperature_tokens
        )
        attention = Attention(layout, prefix, width, attention_spec, Extras(variant.qk_norm, variant.qkv_bias))
        return (
            Sublayer(RmsNorm(layout, f"{prefix}attn_norm", width), attention),
            Sublayer(RmsNorm(layout, f"{prefix}ffn_norm", width), network),
        )

    rope = declare_rope(layout, read_rope(settings, head_dim, variant.adjacent_rope, variant.yarn_log_multiplier))
    final_norm = RmsNorm(layout, "output_norm", width, variant.logit_divisor)
    embedding = Embedding(layout, width, gain=variant.embedding_gain)
    layers = [layer(index) for index in layout.own_layers]
    return Decoder(embedding, rope, stream.open, layers, final_norm, output_weights(layout, embedding))


# Conversion


def _pair_rotary_rows(source: Source, heads_field: str) -> Iterator[Weight]:
    """transformers rotates a head's row i with row i + half a head. These GGUFs put each such pair side by side."""
    saved = source.whole
    head_dim = source.config["head_dim"]
    expect(saved, saved.shape == (source.config[heads_field] * head_dim, source.config["hidden_size"]))

    def pair(rows: Floats) -> Floats:
        return rows.reshape(-1, 2, head_dim // 2, saved.width).swapaxes(1, 2)

    yield Weight(source.name(), saved.shape, slices(all_rows(saved), pair, group=head_dim))


def _llama3_divisors(config: Fields) -> Weight:
    """What each RoPE frequency is divided by: slow ones by the whole factor, and fast ones not at all."""
    rope = config["rope"]
    head_dim = config["head_dim"]
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))
    return Weight("rope_freqs.weight", kept.shape, [lambda: (1 / kept).astype(np.float32)])


CONVERSION = Conversion(
    model_types={
        "llama": {"use_sliding_window": True},
        "mistral": {"use_sliding_window": True},
        "mixtral": {"use_sliding_window": True, "rope_theta": 1e6},
    },
    layer_kinds={
        "mlp.experts.w1": "ffn_gate_exps",
        "mlp.experts.w2": "ffn_down_exps",
        "mlp.experts.w3": "ffn_up_exps",
    },
    transforms={
        "attn_q": partial(_pair_rotary_rows, heads_field="num_attention_heads"),
        "attn_k": partial(_pair_rotary_rows, heads_field="num_key_value_heads"),
    },
    rope_tensors={"llama3": _llama3_divisors},
)

ARCHITECTURE = Architecture("llama", build, CONVERSION)
