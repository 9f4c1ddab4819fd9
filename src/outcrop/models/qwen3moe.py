"""Qwen3's mixtures: Mixtral with a norm on each query and key head."""

from outcrop.memory.layout import Layout
from outcrop.models import llama
from outcrop.models.decoder import Decoder
from outcrop.models.residual import Norm
from outcrop.models.rope import rope


def build(layout: Layout) -> Decoder:
    rotary, final = rope(layout), Norm(layout, "output_norm")
    return Decoder(layout, rotary, lambda _, block: llama.layer(layout, block, rotary, normed=True), final)
