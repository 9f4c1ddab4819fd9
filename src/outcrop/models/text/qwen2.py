"""Qwen2 and 2.5: Llama with biases on its queries, keys and values."""

from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.residual import Stream
from outcrop.models.conversion import Conversion
from outcrop.models.decoder import Decoder
from outcrop.models.text import llama


def build(layout: Layout) -> Decoder[Stream]:
    return llama.build_variant(layout, llama.Variant(adjacent_rope=False, qkv_bias=True))


CONVERSION = Conversion(
    model_types={"qwen2": {}},
    layer_kinds={f"self_attn.{name}_proj.bias": f"attn_{name}.bias" for name in "qkv"},
)

ARCHITECTURE = Architecture("qwen2", build, CONVERSION)
