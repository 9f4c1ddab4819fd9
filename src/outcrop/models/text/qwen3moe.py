"""Qwen3's mixtures: Mixtral with a norm on each query and key head."""

from outcrop.memory.layout import Layout
from outcrop.models.blocks.residual import Stream
from outcrop.models.decoder import Decoder
from outcrop.models.text import llama


def build(layout: Layout) -> Decoder[Stream]:
    return llama.build_variant(layout, llama.Variant(adjacent_rope=False, qk_norm=True))
