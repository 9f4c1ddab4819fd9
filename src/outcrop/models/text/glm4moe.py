"""GLM-4.5, 4.6 and 4.7: a few dense layers, then experts that are chosen by sigmoids, and an MTP head."""

from collections.abc import Callable
from dataclasses import replace

from outcrop.files.safetensors import Fields
from outcrop.kernels.specs import Rope
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.architecture import Architecture, MtpFile
from outcrop.models.blocks.attention import Attention, Extras
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe, MoeSpec, dense_network
from outcrop.models.blocks.mtp import HeadAttention, MtpHead, MtpParts, final_norm_name
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.conversion import Conversion, Keys, renamed, sizes
from outcrop.models.decoder import Decoder, Sublayer
from outcrop.models.metadata import read_attention, read_moe, read_rope, read_stream
from outcrop.models.step import Block

UNSET = 0  # These are values of `expert_gating_func`.
SIGMOID = 2


def read_experts(settings: Settings) -> MoeSpec:
    settings.require(
        settings.count("expert_gating_func", UNSET, least=0) in (UNSET, SIGMOID), "its router is no sigmoid"
    )
    settings.require(settings.count("expert_weights_norm", 0, least=0), "its experts' weights are not normalised")
    spec = read_moe(settings)
    return replace(
        spec,
        router=replace(spec.router, total=settings.real("expert_weights_scale", 0, least=0) or 1.0),
        shared_hidden=settings.count("expert_shared_count", least=0) * spec.hidden or None,
        gates_shared=False,
        by_sigmoid=True,
    )


def build(layout: Layout) -> Decoder[Stream]:
    spec = read_attention(layout.settings)

    def attention(prefix: str, width: int) -> Attention:
        has_bias = layout.has(f"{prefix}attn_q.bias") or layout.has(f"{prefix}attn_qkv.bias")
        return Attention(layout, prefix, width, spec, Extras(layout.has(f"{prefix}attn_q_norm.weight"), has_bias))

    rope = declare_rope(layout, read_rope(layout.settings, spec.head_dim))
    return build_around(layout, attention, rope, "post_attention_norm")


def build_around(
    layout: Layout, attention: Callable[[str, int], HeadAttention], rope: Rope, second_norm: str
) -> Decoder[Stream]:
    """`attention` is given a layer's prefix, and the width."""
    settings = layout.settings
    stream = read_stream(settings)
    width = stream.width
    experts = read_experts(settings)
    dense_layers = settings.count("leading_dense_block_count", 0, least=0)
    head_prefix = f"blk.{layout.layers}."

    def norm(name: str) -> RmsNorm:
        return RmsNorm(layout, name, width)

    def feed_forward(index: int) -> Sublayer[Stream]:
        prefix = f"blk.{index}."
        network: Block
        if index < dense_layers:
            network = dense_network(layout, prefix, width, settings.count("feed_forward_length"))
        else:
            network = Moe(layout, prefix, width, experts)
        return Sublayer(norm(prefix + second_norm), network)

    def head_parts() -> MtpParts[Stream]:
        return MtpParts(
            attention=attention(head_prefix, width),
            attention_read=norm(f"{head_prefix}attn_norm"),
            feed_forward=feed_forward(layout.layers),
            final_read=norm(final_norm_name(layout, head_prefix)),
        )

    final_norm = norm("output_norm")
    embedding = Embedding(layout, width)
    layers = [
        (Sublayer(norm(f"blk.{index}.attn_norm"), attention(f"blk.{index}.", width)), feed_forward(index))
        for index in layout.own_layers
    ]
    model = Decoder(embedding, rope, stream.open, layers, final_norm, output_weights(layout, embedding))
    if not layout.has_mtp_head:
        return model
    head = MtpHead(layout, head_prefix, model, head_parts, stream.eps, follows_final_read=True)
    return replace(model, draft_head=head)


# Conversion

DEFAULTS = {"n_group": 1, "norm_topk_prob": True, "first_k_dense_replace": 1, "n_shared_experts": 1}
LAYER_KINDS = {
    **{f"self_attn.{name}_proj.bias": f"attn_{name}.bias" for name in "qkv"},
    **{f"mlp.shared_experts.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": None,  # These two are copies of the model's own.
    "embed_tokens": None,
}


def expert_keys(config: Fields, has_mtp: bool) -> Keys:
    return sizes(config, {"expert_shared_count": "n_shared_experts"}) | {
        "leading_dense_block_count": int(config["first_k_dense_replace"]),
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": True,
        "expert_weights_scale": float(config["routed_scaling_factor"]),
    }


CONVERSION = Conversion(
    model_types={"glm4_moe": DEFAULTS | {"partial_rotary_factor": 0.5, "routed_scaling_factor": 1.0}},
    required={"n_group": 1, "norm_topk_prob": True},
    keys=expert_keys,
    layer_kinds=LAYER_KINDS,
    transforms={"ffn_norm": renamed("post_attention_norm")},
    split_names={"llama-bpe": "glm4"},
)
MTP_FILE = MtpFile(own_tensors=("eh_proj", "enorm", "hnorm"))
TURN_ENDS = ("<|user|>", "<|observation|>", "<|endoftext|>")

ARCHITECTURE = Architecture("glm4moe", build, CONVERSION, MTP_FILE, turn_ends=TURN_ENDS)
