"""Qwen3.5 and 3.6: delta nets with gated attention every few layers, and a shared expert."""

from outcrop.memory.layout import Layout
from outcrop.models.attention import Attention
from outcrop.models.decoder import Decoder, Layer
from outcrop.models.delta_net import DeltaNet, is_recurrent
from outcrop.models.feed_forward import Mixture
from outcrop.models.residual import Norm
from outcrop.models.rope import rope


def build(layout: Layout) -> Decoder:
    rotary = rope(layout)

    def layer(i: int, block: str) -> Layer:
        mixer = (
            DeltaNet(layout, block, silu_gate=True)
            if is_recurrent(layout, i)
            else Attention(layout, block, rotary, normed=True, gated=True)
        )
        before_mixer, before_experts = Norm(layout, f"{block}attn_norm"), Norm(layout, f"{block}post_attention_norm")
        return Layer(((before_mixer, mixer), (before_experts, Mixture(layout, block, shared=True))))

    def head_final(block: str) -> Norm:
        own = f"{block}nextn.shared_head_norm"
        return Norm(layout, own if layout.has(f"{own}.weight") else "output_norm")

    return Decoder(layout, rotary, layer, Norm(layout, "output_norm"), head_final=head_final)
