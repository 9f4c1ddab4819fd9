"""Mistral Small 3, Ministral 3 and Devstral: Llama whose attention sharpens past the context that it first learnt."""

from dataclasses import replace

from outcrop.files.safetensors import Fields
from outcrop.memory.capacity import MAX_CONTEXT
from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.residual import Stream
from outcrop.models.conversion import Keys
from outcrop.models.decoder import Decoder
from outcrop.models.text import llama


def build(layout: Layout) -> Decoder[Stream]:
    settings = layout.settings
    context = settings.count("context_length", most=MAX_CONTEXT)
    variant = llama.Variant(
        temperature=settings.real("attention.temperature_scale", 0, least=0),
        temperature_tokens=settings.count("rope.scaling.original_context_length", context, most=MAX_CONTEXT),
        yarn_log_multiplier=settings.real("rope.scaling.yarn_log_multiplier", 0, least=0),
    )
    return llama.build_variant(layout, variant)


def _keys(config: Fields, has_mtp: bool) -> Keys:
    rope = config["rope"]
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": int(rope["original_max_position_embeddings"]),
        "rope.scaling.yarn_log_multiplier": float(rope.get("mscale_all_dim", 0) if rope.get("mscale") else 0),
    }


CONVERSION = replace(llama.CONVERSION, model_types={"ministral3": {"head_dim": 128}}, keys=_keys)

ARCHITECTURE = Architecture("mistral3", build, CONVERSION)
