"""GLM-5.3-Flash: delta nets with a decay per channel, and some latent attention to the blocks that an indexer picks.

Its residual has four streams, and nothing in it is rotated. Its MTP head has one stream.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from outcrop.files.safetensors import Fields
from outcrop.kernels.args import PAGE
from outcrop.kernels.specs import NO_ROPE, SINKHORN_STREAMS, CompressorSpec, DeltaNetSpec
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.compressor import KeyCompression, WeightedIndexer
from outcrop.models.blocks.delta_net import ChannelDeltaNet
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe, dense_network
from outcrop.models.blocks.latent_attention import LatentAttention, LatentSpec
from outcrop.models.blocks.mtp import MtpHead, MtpParts, final_norm_name
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.sinkhorn import SinkhornConnection, SinkhornStreams
from outcrop.models.conversion import Conversion, Keys, Source, Weight, all_rows, exact, expect, sizes, slices
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import (
    MAX_DELTA_KEY_DIM,
    MAX_HEAD_DIM,
    read_eps,
    read_sinkhorn,
    read_stream,
    read_swiglu_limits,
    read_weighted_indexer,
)
from outcrop.models.step import Block
from outcrop.models.text import deepseek2, deepseek4, glm4moe

KEY_NORM_EPS = 1e-6
LOWEST_LOG_DECAY = -5.0


def build(layout: Layout) -> Decoder[SinkhornStreams]:
    settings = layout.settings
    streams = read_sinkhorn(settings)
    width = streams.width
    experts = glm4moe.read_experts(settings)
    dense_layers = settings.count("leading_dense_block_count", 0, least=0)
    kv_heads = settings.counts("attention.head_count_kv", layout.layers)  # A delta net has none.
    head_prefix = f"blk.{layout.layers}."

    def mixer(index: int) -> Block:
        if kv_heads[index]:
            return _attention(layout, index, width)
        lowest = settings.real("kda.gate_lower_bound", least=-100)
        settings.require(lowest < 0, "kda.gate_lower_bound is not below 0")
        return ChannelDeltaNet(layout, f"blk.{index}.", width, _read_delta_net(settings), lowest)

    def network(index: int) -> Block:
        prefix = f"blk.{index}."
        routed_gate, dense_gate = read_swiglu_limits(settings, index)
        if index < dense_layers:
            return dense_network(layout, prefix, width, settings.count("feed_forward_length"), dense_gate)
        return Moe(layout, prefix, width, replace(experts, gate=routed_gate, shared_gate=dense_gate))

    def layer(index: int) -> Layer[SinkhornStreams]:
        prefix = f"blk.{index}."
        return (
            Sublayer(SinkhornConnection(layout, f"{prefix}hc_attn", f"{prefix}attn_norm", streams), mixer(index)),
            Sublayer(SinkhornConnection(layout, f"{prefix}hc_ffn", f"{prefix}ffn_norm", streams), network(index)),
        )

    def head_parts() -> MtpParts[Stream]:
        return MtpParts(
            attention=_attention(layout, layout.layers, width),
            attention_read=RmsNorm(layout, f"{head_prefix}attn_norm", width),
            feed_forward=Sublayer(RmsNorm(layout, f"{head_prefix}ffn_norm", width), network(layout.layers)),
            final_read=RmsNorm(layout, final_norm_name(layout, head_prefix), width),
            open_residual=read_stream(settings).open,
        )

    final_read = SinkhornConnection(layout, None, "output_norm", streams)
    embedding = Embedding(layout, width, copies=SINKHORN_STREAMS)
    layers = [layer(index) for index in layout.own_layers]
    open_residual = partial(SinkhornStreams, spec=streams)
    model = Decoder(embedding, NO_ROPE, open_residual, layers, final_read, output_weights(layout, embedding))
    if not layout.has_mtp_head:
        return model
    head = MtpHead(layout, head_prefix, model, head_parts, streams.norm_eps, follows_final_read=True)
    return replace(model, draft_head=head)


def _read_delta_net(settings: Settings) -> DeltaNetSpec:
    heads = settings.count("attention.head_count")
    dim = settings.count("kda.head_dim", most=MAX_DELTA_KEY_DIM)
    settings.require(dim % 4 == 0, "4 does not divide kda.head_dim")
    return DeltaNetSpec(
        key_heads=heads,
        key_dim=dim,
        value_heads=heads,
        value_dim=dim,
        conv_taps=settings.count("ssm.conv_kernel"),
        silu_gate=False,
        eps=read_eps(settings),
    )


def _attention(layout: Layout, index: int, width: int) -> LatentAttention:
    settings = layout.settings
    prefix = f"blk.{index}."
    spec = LatentSpec(
        heads=settings.count("attention.head_count"),
        query_rank=settings.count("attention.q_lora_rank"),
        rank=settings.count("attention.kv_lora_rank", most=MAX_HEAD_DIM),
        key_dim=settings.count("attention.key_length_mla"),
        rotated=settings.count("rope.dimension_count", 0, least=0, most=0),
        value_dim=settings.count("attention.value_length_mla"),
        eps=read_eps(settings),
    )
    deepseek2.check_sizes(settings, spec)

    if "attention.indexer.types" in settings and index < layout.layers:
        has_own = settings.counts("attention.indexer.types", layout.layers)[index]
        settings.require(has_own, f"layer {index} shares another layer's indexer")
    sees_tail = settings.count("attention.indexer.kpool_select_tail", 1, least=0)
    settings.require(sees_tail, "its indexer hides the latest tokens")
    block_tokens = settings.count("attention.indexer.kpool")
    settings.require(PAGE % block_tokens == 0, f"its attention blocks of {block_tokens} tokens do not divide {PAGE}")
    top_blocks = settings.count("attention.indexer.top_k", least=block_tokens) // block_tokens
    indexer = read_weighted_indexer(settings, block_tokens, top_blocks)
    key_eps = settings.real("attention.layer_norm_epsilon", KEY_NORM_EPS)
    entries = CompressorSpec(indexer.head_dim, block_tokens, overlaps=False, eps=key_eps)
    keys = KeyCompression(layout, prefix, width, entries)
    return LatentAttention(
        layout, prefix, width, spec, WeightedIndexer(layout, prefix, width, spec.query_rank, indexer, keys)
    )


# Conversion

DEFAULTS = {
    **glm4moe.DEFAULTS,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "qk_rope_head_dim": 0,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "index_kpool": 16,
    "index_kpool_always_select_tail": True,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": LOWEST_LOG_DECAY,
}
SIZES = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_nope_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.indexer.kpool": "index_kpool",
    "kda.head_dim": "linear_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
}
# The published config.json has these under `linear_attn_config`.
LINEAR_FIELDS = {
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
EXACT_KINDS = ("hc_attn_fn", "hc_ffn_fn", "indexer.proj", "indexer_compressor_ape", "indexer_compressor_gate")
DECAY_KINDS = {"f_a_proj": "ssm_f_a", "f_b_proj": "ssm_f_b", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a"}
LAYER_KINDS = {
    **deepseek2.CONVERSION.layer_kinds,
    **deepseek4.SINKHORN_KINDS,
    **{f"self_attn.{owner}{name}": kind for name, kind in DECAY_KINDS.items() for owner in ("", "forget_gate.")},
    **{f"self_attn.{name}_conv1d": f"ssm_conv1d_{name}" for name in "qkv"},
    "self_attn.conv1d": "ssm_conv1d",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.g_a_proj": "ssm_g_a",
    "self_attn.g_b_proj": "ssm_g_b",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.k_norm.bias": "indexer.k_norm.bias",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate",
}


def _normalise(config: Fields) -> Fields:
    linear = config.get("linear_attn_config", {})
    own = {field: linear[name] for name, field in LINEAR_FIELDS.items() if linear.get(name) is not None}
    return config | own | {"head_dim": config["kv_lora_rank"], "partial_rotary_factor": 0}


def _keys(config: Fields, has_mtp: bool) -> Keys:
    kv_heads = [0 if kind == "linear_attention" else 1 for kind in config["layer_types"]]
    if has_mtp:
        kv_heads.append(1)
    keys = glm4moe.expert_keys(config, has_mtp) | deepseek4.family_keys(config, has_mtp) | sizes(config, SIZES)
    if "mlp_layer_types" in config:
        keys["leading_dense_block_count"] = config["mlp_layer_types"].index("sparse")
    if "indexer_types" in config:
        keys["attention.indexer.types"] = np.array([kind == "full" for kind in config["indexer_types"]])
    return keys | {
        "attention.head_count_kv": np.array(kv_heads, np.int32),
        "attention.layer_norm_epsilon": KEY_NORM_EPS,
        "attention.indexer.kpool_select_tail": True,
        "kda.gate_lower_bound": float(config["linear_lower_bound"]),
    }


def _convolutions(source: Source) -> Iterator[Weight]:
    """Those of the queries, keys and values are saved apart, or as one."""
    saved = source.whole
    kinds = [f"ssm_conv1d_{name}" for name in "qkv"] if source.kind == "ssm_conv1d" else [source.kind]
    rows = saved.rows // len(kinds)
    for number, kind in enumerate(kinds):
        own_rows = range(number * rows, (number + 1) * rows)
        yield Weight(source.name(kind), (1, rows, 1, saved.width), slices([(saved, own_rows)]))


def _decay_rates(source: Source) -> Iterator[Weight]:
    saved = source.whole
    expect(saved, saved.rows * saved.width == source.config["num_attention_heads"])
    rates = slices(all_rows(saved), lambda logarithms: -np.exp(logarithms))
    yield Weight(f"{source.prefix}ssm_a", (saved.rows * saved.width,), rates)


CONVERSION = Conversion(
    model_types={"glm5_next": DEFAULTS},
    required=glm4moe.CONVERSION.required | {"qk_rope_head_dim": 0, "index_kpool_always_select_tail": True},
    normalise=_normalise,
    keys=_keys,
    layer_kinds=LAYER_KINDS,
    transforms={
        **deepseek2.CONVERSION.transforms,
        **dict.fromkeys(EXACT_KINDS, exact),
        **dict.fromkeys(("ssm_conv1d", "ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"), _convolutions),
        "ssm_a": _decay_rates,
    },
    split_names=glm4moe.CONVERSION.split_names,
)
MTP_FILE = replace(
    glm4moe.MTP_FILE, left_out=("hc_", "attention.indexer.types"), sizes=("attention.indexer.",), twin="attn_kv_a_mqa"
)

ARCHITECTURE = Architecture(
    "glm5-next", build, CONVERSION, MTP_FILE, turn_ends=glm4moe.TURN_ENDS, other_names=("glm5next",)
)
