"""Qwen3.5 and 3.6: delta nets with gated attention every few layers, a shared expert, and an MTP head."""

from dataclasses import replace

from outcrop.memory.layout import Layout
from outcrop.models.blocks.attention import Attention
from outcrop.models.blocks.delta_net import DeltaNet
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe
from outcrop.models.blocks.mtp import MtpHead, MtpParts
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import is_recurrent, read_attention, read_delta_net, read_moe, read_rope, read_stream
from outcrop.models.step import Block


def build(layout: Layout) -> Decoder[Stream]:
    settings = layout.settings
    stream = read_stream(settings)
    width = stream.width
    attention_spec = read_attention(settings, gated=True)
    moe_spec = read_moe(settings, shared=True)
    head_prefix = f"blk.{layout.layers}."

    def norm(name: str) -> RmsNorm:
        return RmsNorm(layout, name, width)

    def attention(prefix: str) -> Attention:
        return Attention(layout, prefix, width, attention_spec, qk_norm=True)

    def experts(prefix: str) -> Sublayer[Stream]:
        return Sublayer(norm(f"{prefix}post_attention_norm"), Moe(layout, prefix, width, moe_spec))

    def layer(index: int) -> Layer[Stream]:
        prefix = f"blk.{index}."
        mixer: Block
        if is_recurrent(settings, index):
            mixer = DeltaNet(layout, prefix, width, read_delta_net(settings, silu_gate=True))
        else:
            mixer = attention(prefix)
        return Sublayer(norm(f"{prefix}attn_norm"), mixer), experts(prefix)

    def head_parts() -> MtpParts[Stream]:
        own_norm = f"{head_prefix}nextn.shared_head_norm"
        return MtpParts(
            attention=attention(head_prefix),
            attention_read=norm(f"{head_prefix}attn_norm"),
            feed_forward=experts(head_prefix),
            final_read=norm(own_norm if layout.has(f"{own_norm}.weight") else "output_norm"),
        )

    rope = declare_rope(layout, read_rope(settings, attention_spec.head_dim))
    final_norm = norm("output_norm")
    embedding = Embedding(layout, width)
    layers = [layer(index) for index in range(layout.layers)]
    model = Decoder(embedding, rope, stream.open, layers, final_norm, output_weights(layout, embedding))
    if not layout.has_head:
        return model
    head = MtpHead(layout, head_prefix, model, head_parts, stream.eps, follows_final_read=True)
    return replace(model, draft_head=head)
