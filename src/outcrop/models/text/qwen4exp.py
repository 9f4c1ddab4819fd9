"""Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections in place of norms, sparse attention and an n-gram table."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.args import PAGE
from outcrop.kernels.specs import HyperSpec, IndexerSpec
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.blocks.attention import SparseAttention
from outcrop.models.blocks.delta_net import DeltaNet
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe
from outcrop.models.blocks.hyper_connection import HyperConnection, HyperStreams
from outcrop.models.blocks.mtp import MtpHead, MtpParts
from outcrop.models.blocks.ngram import NgramEmbedding, NgramHash, NgramSpec
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import is_recurrent, read_attention, read_delta_net, read_eps, read_moe, read_rope
from outcrop.models.step import Block

MAX_INDEXER_DIM = 512


def build(layout: Layout) -> Decoder[HyperStreams]:
    settings = layout.settings
    streams = read_streams(settings)
    width = streams.width
    attention_spec = read_attention(settings, gated=True)
    rope_spec = read_rope(settings, attention_spec.head_dim)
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
    layers = [layer(index) for index in range(layout.layers)]
    open_residual = partial(HyperStreams, spec=streams)
    model = Decoder(embedding, rope, open_residual, layers, final_read, output_weights(layout, embedding))
    if not layout.has_head:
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


def read_indexer(settings: Settings, layer: int, depth: int, rope_pairs: int) -> IndexerSpec:
    """The MTP head's layer is numbered `depth`. If the file gives it no size of block, it takes the model's."""
    ratios = settings.counts("attention.compress_ratios", min(layer + 1, depth))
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
