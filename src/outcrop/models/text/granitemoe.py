"""Granite's mixtures: Mixtral with fixed scales on the embedding, on each block's output and on the logits."""

from outcrop.memory.layout import Layout
from outcrop.models.blocks.residual import Stream
from outcrop.models.decoder import Decoder
from outcrop.models.text import llama


def build(layout: Layout) -> Decoder[Stream]:
    settings = layout.settings
    variant = llama.Variant(
        embedding_gain=settings.real("embedding_scale", 1.0),
        residual_gain=settings.real("residual_scale", 1.0),
        logit_divisor=settings.real("logit_scale", 1.0),
    )
    return llama.build_variant(layout, variant)
