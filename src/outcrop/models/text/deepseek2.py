"""GLM-4.7-Flash: GLM's layers with latent attention. GGUF files name it after DeepSeek-V2, which brought that in."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from outcrop.files.safetensors import Fields
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.latent_attention import LatentAttention, LatentSpec
from outcrop.models.blocks.residual import Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.conversion import Floats, Keys, Source, Weight, all_rows, expect, sizes, slices
from outcrop.models.decoder import Decoder
from outcrop.models.metadata import MAX_HEAD_DIM, read_eps, read_rope
from outcrop.models.text import glm4moe


def build(layout: Layout) -> Decoder[Stream]:
    settings = layout.settings
    if settings.choice("rope.scaling.type", "linear", "yarn", "none") == "yarn":
        problem = "it stretches latent attention with YaRN, as DeepSeek V2 and V3 and Kimi do"
        raise settings.error(problem, "Of this architecture Outcrop runs only GLM-4.7-Flash, so choose another model.")
    key_dim = settings.count("attention.key_length_mla")
    rope = read_rope(settings, key_dim - 1, adjacent=True)
    spec = LatentSpec(
        heads=settings.count("attention.head_count"),
        query_rank=settings.count("attention.q_lora_rank"),
        rank=settings.count("attention.kv_lora_rank", most=MAX_HEAD_DIM - 2 * rope.pairs),
        key_dim=key_dim,
        rotated=2 * rope.pairs,
        value_dim=settings.count("attention.value_length_mla"),
        eps=read_eps(settings),
    )
    check_sizes(settings, spec)

    def attention(prefix: str, width: int) -> LatentAttention:
        return LatentAttention(layout, prefix, width, spec)

    return glm4moe.build_around(layout, attention, declare_rope(layout, rope), "ffn_norm")


def check_sizes(settings: Settings, spec: LatentSpec) -> None:
    lengths = spec.query_rank, spec.rank, spec.key_dim, spec.rotated, spec.value_dim
    settings.require(
        all(length % 4 == 0 for length in lengths), "its latent attention has a size that 4 does not divide"
    )


# Conversion

SIZES = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
}


def _keys(config: Fields, has_mtp: bool) -> Keys:
    keys = glm4moe.expert_keys(config, has_mtp) | sizes(config, SIZES)
    if "mlp_layer_types" in config:
        keys["leading_dense_block_count"] = config["mlp_layer_types"].index("sparse")
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.key_length_mla": int(config["qk_nope_head_dim"]) + config["qk_rope_head_dim"],
    }


def _split_heads(source: Source) -> Iterator[Weight]:
    """Each head has the rows of its keys, and then those of its values. The first are transposed, to act on queries."""
    saved = source.whole
    heads = source.config["num_attention_heads"]
    key_rows = source.config["qk_nope_head_dim"]
    value_rows = source.config["v_head_dim"]
    head_rows = key_rows + value_rows
    expect(saved, saved.rows == heads * head_rows)

    def keys(rows: Floats) -> Floats:
        return np.ascontiguousarray(rows.reshape(-1, head_rows, saved.width)[:, :key_rows].swapaxes(1, 2))

    def values(rows: Floats) -> Floats:
        return np.ascontiguousarray(rows.reshape(-1, head_rows, saved.width)[:, key_rows:])

    yield Weight(source.name("attn_k_b"), (heads, saved.width, key_rows), slices(all_rows(saved), keys, head_rows))
    yield Weight(source.name("attn_v_b"), (heads, value_rows, saved.width), slices(all_rows(saved), values, head_rows))


CONVERSION = replace(
    glm4moe.CONVERSION,
    model_types={"glm4_moe_lite": glm4moe.DEFAULTS | {"rope_interleave": True, "routed_scaling_factor": 1.8}},
    required=glm4moe.CONVERSION.required | {"rope_interleave": True},
    keys=_keys,
    layer_kinds={
        **glm4moe.LAYER_KINDS,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    },
    transforms={"attn_kv_b": _split_heads},
)

ARCHITECTURE = Architecture("deepseek2", build, CONVERSION, glm4moe.MTP_FILE, turn_ends=glm4moe.TURN_ENDS)
