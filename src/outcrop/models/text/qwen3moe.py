"""Qwen3's mixtures: Mixtral with a norm on each query and key head."""

from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.residual import Stream
from outcrop.models.conversion import Conversion
from outcrop.models.decoder import Decoder
from outcrop.models.text import llama


def build(layout: Layout) -> Decoder[Stream]:
    return llama.build_variant(layout, llama.Variant(adjacent_rope=False, qk_norm=True))


CONVERSION = Conversion(model_types={"qwen3_moe": {"norm_topk_prob": False}}, required={"norm_topk_prob": True})

ARCHITECTURE = Architecture("qwen3moe", build, CONVERSION)
