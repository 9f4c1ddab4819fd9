"""Granite's mixtures: Mixtral with fixed scales on the embedding, each block's output and the logits."""

from outcrop.memory.layout import Layout
from outcrop.models import llama
from outcrop.models.decoder import Decoder
from outcrop.models.residual import Norm
from outcrop.models.rope import rope


def build(layout: Layout) -> Decoder:
    rotary, real = rope(layout, adjacent=True), layout.settings.real
    return Decoder(
        layout,
        rotary,
        lambda _, block: llama.layer(layout, block, rotary),
        Norm(layout, "output_norm", divisor=real("logit_scale", 1.0)),
        embedding_gain=real("embedding_scale", 1.0),
        residual_gain=real("residual_scale", 1.0),
    )
