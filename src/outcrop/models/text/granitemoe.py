"""Granite's mixtures: Mixtral with fixed scales on the embedding, on each block's output and on the logits."""

from dataclasses import replace

from outcrop.files.safetensors import Fields
from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.residual import Stream
from outcrop.models.conversion import Keys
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


# Conversion

SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _keys(config: Fields, has_mtp: bool) -> Keys:
    return {key: float(config.get(field, 1)) for key, field in SCALES.items()}


CONVERSION = replace(
    llama.CONVERSION,
    model_types={"granitemoe": {}},
    keys=_keys,
    layer_kinds={
        "mlp.router": "ffn_gate_inp",
        "mlp.router.layer": "ffn_gate_inp",
        "mlp.input_linear": "ffn_gate_up_exps",
        "mlp.output_linear": "ffn_down_exps",
    },
)

# llama.cpp's converter names Granite's rule "refact", but its own tokenizer does not split off digits.
ARCHITECTURE = Architecture("granitemoe", build, CONVERSION, true_splits={"refact": "gpt-2"})
