"""Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections in place of norms, sparse attention and an n-gram table."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.kernels.args import PAGE
from outcrop.kernels.specs import HyperSpec, IndexerSpec
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.architecture import Architecture, MtpFile
from outcrop.models.blocks.attention import SparseAttention
from outcrop.models.blocks.delta_net import DeltaNet
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe
from outcrop.models.blocks.hyper_connection import HyperConnection, HyperStreams
from outcrop.models.blocks.mtp import MtpHead, MtpParts
from outcrop.models.blocks.ngram import NgramEmbedding, NgramHash, NgramSpec
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.conversion import (
    Conversion,
    Floats,
    Keys,
    Source,
    Weight,
    all_rows,
    expect,
    sizes,
    slices,
)
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import (
    MAX_INDEXER_DIM,
    is_recurrent,
    read_attention,
    read_delta_net,
    read_eps,
    read_moe,
    read_three_axis_rope,
)
from outcrop.models.step import Block
from outcrop.models.text import qwen35moe

USUAL_BLOCK_TOKENS = 4  # Some fine-tunes keep the indexer, but were converted without the size of its blocks.

log = logging.getLogger("outcrop")


def build(layout: Layout) -> Decoder[HyperStreams]:
    settings = layout.settings
    if not any(settings.counts("attention.compress_ratios")):
        _announce_usual_blocks(layout.file.path)
    streams = read_streams(settings)
    width = streams.width
    attention_spec = read_attention(settings, gated=True)
    rope_spec = read_three_axis_rope(layout, attention_spec.head_dim)
    moe_spec = read_moe(settings, shared=True)
    ngram_layers = settings.counts("ple.layers") if "ple.layers" in settings else []
    settings.require(len(ngram_layers) <= 1, "it has n-gram embeddings in more than one layer")
    head_prefix = f"blk.{layout.layers}."

    def connection(name: str, writes: bool = True) -> HyperConnection:
        return HyperConnection(layout, name, streams, writes)

    def attention(index: int) -> SparseAttention:
        indexer = read_indexer(settings, index, layout.layers, rope_spec.pairs)
        return SparseAttention(layout, f"blk.{index}.", width, attention_spec, indexer)

    def mixer(index: int) -> Block:
        if is_recurrent(settings, index):
            return DeltaNet(layout, f"blk.{index}.", width, read_delta_net(settings, silu_gate=False))
        return attention(index)

    def experts(prefix: str) -> Sublayer[HyperStreams]:
        return Sublayer(connection(f"{prefix}hc_ffn"), Moe(layout, prefix, width, moe_spec))

    def layer(index: int) -> Layer[HyperStreams]:
        prefix = f"blk.{index}."
        sublayers = Sublayer(connection(f"{prefix}hc_attn"), mixer(index)), experts(prefix)
        if index in ngram_layers:
            return NgramEmbedding(layout, prefix, streams, read_ngrams(settings)), *sublayers
        return sublayers

    def head_parts() -> MtpParts[HyperStreams]:
        return MtpParts(
            attention_read=connection(f"{head_prefix}hc_attn"),
            attention=attention(layout.layers),
            feed_forward=experts(head_prefix),
            final_read=connection(f"{head_prefix}nextn.hc_head", writes=False),
        )

    rope = declare_rope(layout, rope_spec)
    final_read = connection("output_hc", writes=False)
    embedding = Embedding(layout, width, copies=streams.streams)
    layers = [layer(index) for index in layout.own_layers]
    open_residual = partial(HyperStreams, spec=streams)
    model = Decoder(embedding, rope, open_residual, layers, final_read, output_weights(layout, embedding))
    if not layout.has_mtp_head:
        return model
    head = MtpHead(layout, head_prefix, model, head_parts, streams.eps, follows_final_read=False)
    return replace(model, draft_head=head)


def read_streams(settings: Settings) -> HyperSpec:
    return HyperSpec(
        width=settings.count("embedding_length"),
        streams=settings.count("hyper_connection.count"),
        rank=settings.count("hyper_connection.low_rank"),
        eps=read_eps(settings),
    )


@cache
def _announce_usual_blocks(path: Path) -> None:
    """Planning builds a model several times, and this is said once."""
    log.warning("%s has only zeros in attention.compress_ratios. Taking Flash-Next's %d.", path, USUAL_BLOCK_TOKENS)


def read_indexer(settings: Settings, layer: int, depth: int, rope_pairs: int) -> IndexerSpec:
    """The MTP head's layer is numbered `depth`. If the file gives it no size of block, it takes the model's."""
    ratios = settings.counts("attention.compress_ratios", min(layer + 1, depth))
    if not any(ratios):
        ratios = [USUAL_BLOCK_TOKENS] * depth
    block_tokens = ratios[layer] if layer < len(ratios) else 0
    if layer == depth and not block_tokens:
        block_tokens = max(ratios[:depth])
    problem = f"its converter left sparse attention off in layer {layer} (attention.compress_ratios)"
    settings.require(block_tokens, problem)
    settings.require(PAGE % block_tokens == 0, f"its attention blocks of {block_tokens} tokens do not divide {PAGE}")
    return IndexerSpec(
        heads=settings.count("attention.indexer.head_count"),
        head_dim=settings.count("attention.indexer.key_length", least=2 * rope_pairs, most=MAX_INDEXER_DIM),
        block_tokens=block_tokens,
        top_blocks=settings.count("attention.indexer.top_k", least=block_tokens) // block_tokens,
        eps=read_eps(settings),
    )


def read_ngrams(settings: Settings) -> NgramSpec:
    longest = settings.count("ple.ngram_size", least=2)
    shape = longest - 1, settings.count("ple.heads_per_ngram")

    def numbers(key: str, count: int) -> NDArray[np.uint64]:
        return np.array(settings.counts(key, count)[:count], np.uint64)

    heads = shape[0] * shape[1]
    hashing = NgramHash(
        multipliers=numbers("ple.layer_multipliers", longest),
        sizes=numbers("ple.head_vocab_sizes", heads).reshape(shape),
        offsets=numbers("ple.head_offsets", heads).reshape(shape),
        end_of_text=settings.count("ple.eos_token_id", least=0, most=1 << 30),
    )
    return NgramSpec(
        hash=hashing,
        head_dim=settings.count("embedding_length_per_layer_input"),
        conv_taps=settings.count("ple.conv_kernel"),
    )


# Conversion

DEFAULT_IMAGE_TOKEN = 248056
SIZES = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}
NGRAM_SIZES = {
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
# These tensors hold integers that floats would round, so GGUF keeps them as metadata.
HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


def _connection_kinds(saved: str, kind: str, writes: bool = True) -> dict[str, str]:
    parts = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    if writes:
        parts["block_inject_weight"] = "inject"
    return {f"{saved}.{part}": f"{kind}_{name}" for part, name in parts.items()}


GLOBAL_KINDS = _connection_kinds("hyper_connection_mixer", "output_hc", writes=False)
LAYER_KINDS = {
    **_connection_kinds("attn_hyper_connection", "hc_attn"),
    **_connection_kinds("mlp_hyper_connection", "hc_ffn"),
    **_connection_kinds("mtp.hyper_connection_mixer", "nextn.hc_head", writes=False),
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.conv1d": "ple_conv1d",
    "ple.norm_key": "ple_norm_key",
    "ple.norm_query": "ple_norm_query",
    "ple.norm_conv": "ple_norm_conv",
    "ple.ple_embedding.ngram_embedding": "per_layer_token_embd",
}


def _keys(config: Fields, has_mtp: bool) -> Keys:
    keys = qwen35moe.hybrid_keys(config, has_mtp) | sizes(config, SIZES)
    ratios = np.where(keys["attention.recurrent_layers"], 0, config["indexer_compress_ratio"])
    keys["attention.compress_ratios"] = ratios.astype(np.int32)
    if config.get("ple_layer_ids"):
        keys |= sizes(config, NGRAM_SIZES)
        keys["ple.layers"] = np.array(config["ple_layer_ids"], np.int32) - 1  # config.json counts layers from 1.
        # Of several end tokens, transformers restarts the hash on the first. llama.cpp would write the last.
        keys["ple.eos_token_id"] = int(np.ravel(config["eos_token_id"])[0])
        keys["ple.image_token_id"] = int(config.get("image_token_id", DEFAULT_IMAGE_TOKEN))
    return keys


def _tensor_keys(saved: SavedTensor) -> Keys:
    key = HASH_KEYS.get(saved.name.rpartition(".")[2])
    if key:
        return {key: saved.read(range(saved.rows)).ravel().astype(np.uint64)}
    if ".ngram_embedding." in saved.name:
        return {"embedding_length_per_layer_input": saved.width}
    return {}


def _split_indexer(source: Source) -> Iterator[Weight]:
    """The rows of the query heads are followed by those of the one key head."""
    config = source.config
    saved = source.whole
    query_rows = config["indexer_n_heads"] * config["indexer_head_dim"]
    expect(saved, saved.shape == (query_rows + config["indexer_head_dim"], config["hidden_size"]))
    for kind, rows in (("indexer.q_proj", range(query_rows)), ("indexer.k_proj", range(query_rows, saved.rows))):
        yield Weight(source.name(kind), (len(rows), saved.width), slices([(saved, rows)]))


def _ngram_table(source: Source) -> Iterator[Weight]:
    """It may be saved in shards of different lengths. In a GGUF it belongs to no layer."""
    shards = [source.whole] if source.is_whole else source.numbered(source.config["split_ngram_parts"])
    width = shards[0].width
    for shard in shards:
        expect(shard, shard.shape == (shard.rows, width))
    yield Weight("per_layer_token_embd.weight", (sum(shard.rows for shard in shards), width), slices(all_rows(*shards)))


def _ngram_convolution(source: Source) -> Iterator[Weight]:
    """It loses an axis of length 1."""
    saved = source.whole
    yield Weight(source.name(), (saved.rows, saved.width), slices(all_rows(saved)))


def _mtp_projection(source: Source) -> Iterator[Weight]:
    """It may be saved as two square matrices, for the embedding and the hidden state, which go side by side."""
    if source.is_whole:
        yield Weight(source.name(), source.whole.shape, slices(all_rows(source.whole)))
        return
    width = source.config["hidden_size"]
    halves = source.numbered(2)
    for half in halves:
        expect(half, half.shape == (width, width))

    def joined() -> Floats:
        return np.hstack([half.read(range(width)) for half in halves], dtype=np.float32)

    yield Weight(source.name(), (width, 2 * width), [joined])


CONVERSION = Conversion(
    model_types={"qwen4_exp": qwen35moe.DEFAULTS | {"norm_topk_prob": True}},
    required={"norm_topk_prob": True, "output_gate_type": "sigmoid"},
    keys=_keys,
    tensor_keys=_tensor_keys,
    global_kinds=GLOBAL_KINDS,
    layer_kinds={**qwen35moe.LAYER_KINDS, **LAYER_KINDS, **{f"ple.ple_embedding.{name}": None for name in HASH_KEYS}},
    aliases={"mtp.fc_embedding": "mtp.fc.shard_0", "mtp.fc_hidden": "mtp.fc.shard_1"},
    transforms={
        **qwen35moe.CONVERSION.transforms,
        **{kind: qwen35moe.offset_norm for kind in (GLOBAL_KINDS | LAYER_KINDS).values() if "norm" in kind},
        "indexer.qk_proj": _split_indexer,
        "per_layer_token_embd": _ngram_table,
        "ple_conv1d": _ngram_convolution,
        "nextn.eh_proj": _mtp_projection,
    },
)

MTP = MtpFile(
    own_tensors=("eh_proj", "enorm", "hnorm", "hc_head_norm", "hc_head_down", "hc_head_up"),
    left_out=("ple_", "ple."),
    stacked={"_down_inject": ("_down", "_inject")},
    sizes=("hyper_connection.", "attention.indexer."),
)

ARCHITECTURE = Architecture("qwen4exp", build, CONVERSION, MTP)
