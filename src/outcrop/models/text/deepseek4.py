"""DeepSeek-V4-Flash: a short window with compressed history, on a residual of four streams.

Its first layers take their experts from a table, by the token's id.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.files.gguf import I32
from outcrop.files.safetensors import Fields
from outcrop.kernels.specs import SINKHORN_STREAMS
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.architecture import Architecture, MtpFile
from outcrop.models.blocks.compressed_attention import CompressedAttention, CompressedSpec
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe, MoeSpec
from outcrop.models.blocks.mtp import MtpHead, MtpParts, final_norm_name
from outcrop.models.blocks.rope import RopeSpec, declare_rope
from outcrop.models.blocks.sinkhorn import SinkhornConnection, SinkhornStreams
from outcrop.models.conversion import Conversion, Floats, Keys, Source, Weight, exact, expect, sizes
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import (
    read_attention,
    read_moe,
    read_rope,
    read_sinkhorn,
    read_swiglu_limits,
    read_weighted_indexer,
)

SQRT_SOFTPLUS = 4  # This is a value of `expert_gating_func`.
INDEXED_RATIO = 4  # Layers that compress so little see only the entries that an indexer picks.
HEAVY_RATIO = 128
CONNECTION_PARTS = ("fn", "base", "scale")


def build(layout: Layout) -> Decoder[SinkhornStreams]:
    settings = layout.settings
    streams = read_sinkhorn(settings)
    width = streams.width
    embedding = Embedding(layout, width, copies=SINKHORN_STREAMS)
    windowed = _read_attention(settings)
    rope = read_rope(settings, windowed.attention.head_dim, adjacent=True)
    experts = _read_experts(settings)
    listed_layers = settings.count("hash_layer_count", least=0, most=layout.layers)
    ratios = settings.counts("attention.compress_ratios", layout.layers)
    head_prefix = f"blk.{layout.layers}."

    def connection(prefix: str, part: str) -> SinkhornConnection:
        return SinkhornConnection(layout, f"{prefix}hc_{part}", f"{prefix}{part}_norm", streams)

    def attention(index: int) -> CompressedAttention:
        ratio = ratios[index]
        settings.require(ratio in (0, INDEXED_RATIO, HEAVY_RATIO), f"layer {index} compresses by {ratio}")
        indexer = None
        if ratio == INDEXED_RATIO:
            indexer = read_weighted_indexer(settings, ratio, settings.count("attention.indexer.top_k"), rope.pairs)
        spec = replace(windowed, block_tokens=ratio, indexer=indexer)
        return CompressedAttention(layout, f"blk.{index}.", width, spec)

    def network(index: int) -> Sublayer[SinkhornStreams]:
        prefix = f"blk.{index}."
        routed_gate, shared_gate = read_swiglu_limits(settings, index)
        listed = None
        if index < listed_layers:
            listed = layout.id_table(f"{prefix}ffn_gate_tid2eid.weight", embedding.vocabulary, experts.router.top_k)
        if layout.has(f"{prefix}exp_probs_b_vl.bias"):  # It chooses the experts of images, which are not read.
            layout.tensor(f"{prefix}exp_probs_b_vl.bias", experts.router.experts)
        spec = replace(experts, gate=routed_gate, shared_gate=shared_gate, listed=listed)
        return Sublayer(connection(prefix, "ffn"), Moe(layout, prefix, width, spec))

    def layer(index: int) -> Layer[SinkhornStreams]:
        return Sublayer(connection(f"blk.{index}.", "attn"), attention(index)), network(index)

    def head_parts() -> MtpParts[SinkhornStreams]:
        own_mix = f"{head_prefix}nextn.hc_head"
        mix = own_mix if layout.has(f"{own_mix}_fn.weight") else "output_hc"
        norm = final_norm_name(layout, head_prefix)
        return MtpParts(
            attention_read=connection(head_prefix, "attn"),
            attention=CompressedAttention(layout, head_prefix, width, windowed),
            feed_forward=network(layout.layers),
            final_read=SinkhornConnection(layout, mix, norm, streams, writes=False),
        )

    # Only the layers with compressed history are stretched by YaRN, and it leaves the size of their scores alone.
    compressed_base = settings.real("attention.compress_rope_freq_base", least=2)
    model = Decoder(
        embedding=embedding,
        rope=declare_rope(layout, replace(rope, base=compressed_base, gain=1.0)),
        sliding_rope=declare_rope(layout, RopeSpec(rope.pairs, rope.base, adjacent=True)),
        open_residual=partial(SinkhornStreams, spec=streams),
        layers=[layer(index) for index in layout.own_layers],
        final_read=SinkhornConnection(layout, "output_hc", "output_norm", streams, writes=False),
        output=output_weights(layout, embedding),
    )
    if not layout.has_mtp_head:
        return model
    head = MtpHead(layout, head_prefix, model, head_parts, streams.norm_eps, follows_final_read=False, one_norm=True)
    return replace(model, draft_head=head)


def _read_attention(settings: Settings) -> CompressedSpec:
    """That of a layer that has only its window."""
    attention = replace(read_attention(settings), window=settings.count("attention.sliding_window"))
    settings.require(attention.kv_heads == 1, "it has more than one head of keys")
    spec = CompressedSpec(
        attention=attention,
        query_rank=settings.count("attention.q_lora_rank"),
        output_groups=settings.count("attention.output_group_count"),
        output_rank=settings.count("attention.output_lora_rank"),
    )
    settings.require(attention.heads % spec.output_groups == 0, "its heads do not divide among its output groups")
    lengths = attention.head_dim, spec.query_rank, spec.output_rank
    settings.require(all(length % 4 == 0 for length in lengths), "its attention has a size that 4 does not divide")
    return spec


def _read_experts(settings: Settings) -> MoeSpec:
    settings.require(settings.count("expert_gating_func") == SQRT_SOFTPLUS, "its router is no root of a softplus")
    settings.require(settings.count("expert_weights_norm", least=0), "its experts' weights are not normalised")
    spec = read_moe(settings)
    return replace(
        spec,
        router=replace(spec.router, total=settings.real("expert_weights_scale")),
        shared_hidden=settings.count("expert_shared_count") * spec.hidden,
        gates_shared=False,
        by_softplus=True,
    )


# Conversion

DEFAULTS = {
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_hash_layers": 3,
    "compress_rope_theta": 160000.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
}
FAMILY_SIZES = {
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
SIZES = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "expert_shared_count": "n_shared_experts",
}

# Each kind has the name that DeepSeek publishes, and then the one that transformers gives it in memory.
SINKHORN_KINDS = {
    name: f"hc_{block}_{part}"
    for block in ("attn", "ffn")
    for part in CONNECTION_PARTS
    for name in (f"hc_{block}_{part}", f"{block}_hc.{part}")
}
COMPRESSOR_NAMES = {
    "kv": ("wkv", "kv_proj"),
    "gate": ("wgate", "gate_proj"),
    "ape": ("ape", "position_bias"),
    "norm": ("norm", "kv_norm"),
}
NETWORK_NAMES = {"gate": "w1", "down": "w2", "up": "w3"}
SAVED_NAMES = {
    "attn_norm": ("attn_norm",),
    "ffn_norm": ("ffn_norm",),
    "attn_sinks": ("attn.attn_sink", "self_attn.sinks"),
    "attn_q_a": ("attn.wq_a", "self_attn.q_a_proj"),
    "attn_q_a_norm": ("attn.q_norm", "self_attn.q_a_norm"),
    "attn_q_b": ("attn.wq_b", "self_attn.q_b_proj"),
    "attn_kv": ("attn.wkv", "self_attn.kv_proj"),
    "attn_kv_a_norm": ("attn.kv_norm", "self_attn.kv_norm", "attn.norm"),  # transformers saves it under the last.
    "attn_output_a": ("attn.wo_a", "self_attn.o_a_proj"),
    "attn_output_b": ("attn.wo_b", "self_attn.o_b_proj"),
    "indexer.attn_q_b": ("attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"),
    "indexer.proj": ("attn.indexer.weights_proj", "self_attn.compressor.indexer.scorer.weights_proj"),
    **{
        f"attn_compressor_{part}": (f"attn.compressor.{published}", f"self_attn.compressor.{in_memory}")
        for part, (published, in_memory) in COMPRESSOR_NAMES.items()
    },
    **{
        f"indexer_compressor_{part}": (
            f"attn.indexer.compressor.{published}",
            f"self_attn.compressor.indexer.{in_memory}",
        )
        for part, (published, in_memory) in COMPRESSOR_NAMES.items()
    },
    "ffn_gate_inp": ("ffn.gate",),
    "exp_probs_b.bias": ("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    "ffn_gate_tid2eid": ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
    **{f"ffn_{part}_exps": (f"ffn.experts.{name}",) for part, name in NETWORK_NAMES.items()},
    **{
        f"ffn_{part}_shexp": (f"ffn.shared_experts.{name}", f"mlp.shared_experts.{part}_proj")
        for part, name in NETWORK_NAMES.items()
    },
    **{f"nextn.{name}": (name,) for name in ("e_proj", "h_proj", "enorm", "hnorm")},
    **{f"nextn.hc_head_{part}": (f"hc_head_{part}",) for part in CONNECTION_PARTS},
    "nextn.shared_head_norm": ("norm",),
}
GLOBAL_KINDS = {
    "embed": "token_embd",
    "head": "output",
    **{name + part: f"output_hc_{part}" for part in CONNECTION_PARTS for name in ("hc_head_", "hc_head.hc_")},
}
MIX_KINDS = ("hc_attn_fn", "hc_ffn_fn", "output_hc_fn", "nextn.hc_head_fn")
EXACT_KINDS = (*MIX_KINDS, "indexer.proj", "attn_compressor_ape", "indexer_compressor_ape")
RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED_RATIO,
    "heavily_compressed_attention": HEAVY_RATIO,
}
USUAL_RATES = {kind: ratio for kind, ratio in RATIOS.items() if ratio}


def family_keys(config: Fields, has_mtp: bool) -> Keys:
    """Those of the streams, the indexer and the limit of SwiGLU, which GLM-5.3 has too."""
    mtp_layers = 1 if has_mtp else 0
    limits = np.full(config["num_hidden_layers"] + mtp_layers, config["swiglu_limit"], np.float32)
    return sizes(config, FAMILY_SIZES) | {
        "hyper_connection.epsilon": float(config["hc_eps"]),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def _normalise(config: Fields) -> Fields:
    """transformers lists each layer's kinds, and keeps the two sets of RoPE's fields apart."""
    config = {"compress_rates": USUAL_RATES} | config
    if "layer_types" in config:
        config["compress_ratios"] = [RATIOS[kind] for kind in config["layer_types"]]
    if "mlp_layer_types" in config:
        config["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
    if "qk_rope_head_dim" in config:
        config["partial_rotary_factor"] = config["qk_rope_head_dim"] / config["head_dim"]
    ropes = config.get("rope_parameters", {})
    if "compress" in ropes:
        config["compress_rope_theta"] = ropes["compress"]["rope_theta"]
        config["rope_parameters"] = ropes["compress"] | {"rope_theta": ropes["main"]["rope_theta"]}
    return config


def _keys(config: Fields, has_mtp: bool) -> Keys:
    ratios = config["compress_ratios"][: config["num_hidden_layers"]]
    if has_mtp:
        ratios.append(0)  # The head has only its window.
    return {
        **family_keys(config, has_mtp),
        **sizes(config, SIZES),
        "attention.compress_ratios": np.array(ratios, np.int32),
        "attention.compress_rope_freq_base": float(config["compress_rope_theta"]),
        "embedding_length_out": config["hc_mult"] * config["hidden_size"],
        "hash_layer_count": int(config["num_hash_layers"]),
        "expert_gating_func": SQRT_SOFTPLUS,
        "expert_weights_norm": True,
        "expert_weights_scale": float(config["routed_scaling_factor"]),
    }


def _listed_experts(source: Source) -> Iterator[Weight]:
    saved = source.whole

    def read() -> NDArray[np.int32]:
        return saved.read(range(saved.rows)).astype(np.int32)

    yield Weight(source.name(), saved.shape, [read], I32)


def _choice_bias(source: Source) -> Iterator[Weight]:
    """A layer whose experts are listed may have one too, and has no use for it."""
    if int(source.prefix.split(".")[1]) >= source.config["num_hash_layers"]:
        yield from exact(source)


def _mtp_projection(source: Source) -> Iterator[Weight]:
    """The matrices for the embedding and for the hidden state go side by side."""
    width = source.config["hidden_size"]
    halves = source.whole, source.sibling("nextn.h_proj")
    for half in halves:
        expect(half, half.shape == (width, width))

    def joined() -> Floats:
        return np.hstack([half.read(range(width)) for half in halves], dtype=np.float32)

    yield Weight(source.name("nextn.eh_proj"), (width, 2 * width), [joined])


CONVERSION = Conversion(
    model_types={"deepseek_v4": DEFAULTS | {"partial_rotary_factor": 1 / 8}},
    required={"scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "compress_rates": USUAL_RATES},
    normalise=_normalise,
    keys=_keys,
    global_kinds=GLOBAL_KINDS,
    layer_kinds=SINKHORN_KINDS | {name: kind for kind, names in SAVED_NAMES.items() for name in names},
    transforms={
        **dict.fromkeys(EXACT_KINDS, exact),
        "ffn_gate_tid2eid": _listed_experts,
        "exp_probs_b.bias": _choice_bias,
        "nextn.e_proj": _mtp_projection,
        "nextn.h_proj": lambda source: (),
    },
)
MTP_FILE = MtpFile(
    own_tensors=("eh_proj", "enorm", "hnorm"),
    left_out=("attn_compressor_", "indexer", "attention.compress_ratios"),
    sizes=("hyper_connection.",),
    twin="attn_kv",
    moved={f"output_hc_{part}.weight": f"nextn.hc_head_{part}.weight" for part in CONNECTION_PARTS},
)

ARCHITECTURE = Architecture("deepseek4", build, CONVERSION, MTP_FILE)
