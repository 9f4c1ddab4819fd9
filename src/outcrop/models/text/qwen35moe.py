"""Qwen3.5 and 3.6: delta nets with gated attention every few layers, a shared expert, and an MTP head."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from outcrop.files.safetensors import Fields
from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture, MtpFile
from outcrop.models.blocks.attention import Attention, Extras
from outcrop.models.blocks.delta_net import DeltaNet
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe
from outcrop.models.blocks.mtp import MtpHead, MtpParts, final_norm_name
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.conversion import (
    Conversion,
    Keys,
    Runs,
    Source,
    Weight,
    all_rows,
    expect,
    row_groups,
    sizes,
    slices,
)
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import (
    is_recurrent,
    read_attention,
    read_delta_net,
    read_moe,
    read_stream,
    read_three_axis_rope,
)
from outcrop.models.step import Block

MakeBlock = Callable[[Layout, str, int], Block]  # It is given the layer's prefix, and the width.


def delta_net(layout: Layout, prefix: str, width: int) -> Block:
    return DeltaNet(layout, prefix, width, read_delta_net(layout.settings, silu_gate=True))


def experts(layout: Layout, prefix: str, width: int) -> Block:
    return Moe(layout, prefix, width, read_moe(layout.settings, shared=True))


def build(layout: Layout, recurrent: MakeBlock = delta_net, network: MakeBlock = experts) -> Decoder[Stream]:
    settings = layout.settings
    stream = read_stream(settings)
    width = stream.width
    attention_spec = read_attention(settings, gated=True)
    head_prefix = f"blk.{layout.layers}."

    def norm(name: str) -> RmsNorm:
        return RmsNorm(layout, name, width)

    def attention(prefix: str) -> Attention:
        return Attention(layout, prefix, width, attention_spec, Extras(qk_norm=True))

    def feed_forward(prefix: str) -> Sublayer[Stream]:
        return Sublayer(norm(f"{prefix}post_attention_norm"), network(layout, prefix, width))

    def layer(index: int) -> Layer[Stream]:
        prefix = f"blk.{index}."
        mixer = recurrent(layout, prefix, width) if is_recurrent(settings, index) else attention(prefix)
        return Sublayer(norm(f"{prefix}attn_norm"), mixer), feed_forward(prefix)

    def head_parts() -> MtpParts[Stream]:
        return MtpParts(
            attention=attention(head_prefix),
            attention_read=norm(f"{head_prefix}attn_norm"),
            feed_forward=feed_forward(head_prefix),
            final_read=norm(final_norm_name(layout, head_prefix)),
        )

    rope = declare_rope(layout, read_three_axis_rope(layout, attention_spec.head_dim))
    final_norm = norm("output_norm")
    embedding = Embedding(layout, width)
    layers = [layer(index) for index in layout.own_layers]
    model = Decoder(embedding, rope, stream.open, layers, final_norm, output_weights(layout, embedding))
    if not layout.has_mtp_head:
        return model
    head = MtpHead(layout, head_prefix, model, head_parts, stream.eps, follows_final_read=True)
    return replace(model, draft_head=head)


# Conversion

DEFAULTS = {"full_attention_interval": 4, "partial_rotary_factor": 0.25}
DEFAULT_ROPE_SECTIONS = (11, 11, 10)
DELTA_NET_SIZES = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
LAYER_KINDS = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
# These are all the norms but the delta net's.
OFFSET_NORMS = (
    "output_norm",
    "attn_norm",
    "attn_q_norm",
    "attn_k_norm",
    "nextn.enorm",
    "nextn.hnorm",
    "nextn.shared_head_norm",
)


def hybrid_keys(config: Fields, has_mtp: bool) -> Keys:
    keys = sizes(config, DELTA_NET_SIZES)
    if "layer_types" in config:
        recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
    else:
        interval = config["full_attention_interval"]
        recurrent = [(layer + 1) % interval != 0 for layer in range(config["num_hidden_layers"])]
    if has_mtp:
        recurrent.append(False)
    sections = config["rope"].get("mrope_section", DEFAULT_ROPE_SECTIONS)
    return keys | {
        "attention.recurrent_layers": np.array(recurrent, bool),
        "ssm.inner_size": int(config["linear_num_value_heads"] * config["linear_value_head_dim"]),
        "rope.dimension_sections": np.array([*sections, 0][:4], np.int32),  # GGUF always lists four.
    }


def offset_norm(source: Source, kind: str | None = None) -> Iterator[Weight]:
    """transformers saves a norm's weights as offsets from one."""
    yield Weight(source.name(kind), source.whole.shape, slices(all_rows(source.whole), lambda offsets: offsets + 1))


def _value_head_order(config: Fields) -> list[int]:
    """transformers groups value heads by their key head. In most GGUFs, they take the key heads in turn."""
    if config.get("keeps_head_order"):
        return list(range(config["linear_num_value_heads"]))
    grouped = np.arange(config["linear_num_value_heads"]).reshape(config["linear_num_key_heads"], -1)
    order: list[int] = grouped.T.ravel().tolist()
    return order


def _reordered_rows(source: Source, rows_per_head: int, start: int = 0) -> Runs:
    """The rows before `start`, and then those of the value heads in GGUF's order."""
    saved = source.whole
    expect(saved, saved.rows == start + source.config["linear_num_value_heads"] * rows_per_head)
    return [(saved, range(start)), *row_groups(saved, _value_head_order(source.config), rows_per_head, start)]


def _queries_keys_values(source: Source) -> Iterator[Weight]:
    """This is the projection or its convolution, which loses an axis of length 1."""
    config = source.config
    queries_and_keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    runs = _reordered_rows(source, config["linear_value_head_dim"], queries_and_keys)
    yield Weight(source.name(), (source.whole.rows, source.whole.width), slices(runs))


def _output_gate(source: Source) -> Iterator[Weight]:
    runs = _reordered_rows(source, source.config["linear_value_head_dim"])
    yield Weight(source.name(), source.whole.shape, slices(runs))


def _row_per_head(source: Source) -> Iterator[Weight]:
    yield Weight(source.name(), source.whole.shape, slices(_reordered_rows(source, 1)))


def _decay_bias(source: Source) -> Iterator[Weight]:
    yield Weight(source.name(), source.whole.shape, slices(_reordered_rows(source, 1)))


def _decay_rate(source: Source) -> Iterator[Weight]:
    rates = slices(_reordered_rows(source, 1), lambda logarithms: -np.exp(logarithms))
    yield Weight(f"{source.prefix}ssm_a", source.whole.shape, rates)


def _output_projection(source: Source) -> Iterator[Weight]:
    """Here the value heads are columns."""
    saved = source.whole
    heads = source.config["linear_num_value_heads"]
    head_dim = source.config["linear_value_head_dim"]
    expect(saved, saved.width == heads * head_dim)
    order = _value_head_order(source.config)
    reordered = slices(all_rows(saved), lambda rows: rows.reshape(-1, heads, head_dim)[:, order])
    yield Weight(source.name(), saved.shape, reordered)


CONVERSION = Conversion(
    model_types={"qwen3_5_moe": DEFAULTS},
    keys=hybrid_keys,
    layer_kinds=LAYER_KINDS,
    transforms={
        **dict.fromkeys(OFFSET_NORMS, offset_norm),
        "ffn_norm": partial(offset_norm, kind="post_attention_norm"),
        "attn_qkv": _queries_keys_values,
        "ssm_conv1d": _queries_keys_values,
        "attn_gate": _output_gate,
        "ssm_alpha": _row_per_head,
        "ssm_beta": _row_per_head,
        "ssm_dt.bias": _decay_bias,
        "ssm_a": _decay_rate,
        "ssm_out": _output_projection,
    },
)
MTP_FILE = MtpFile(own_tensors=("eh_proj", "enorm", "hnorm"))

ARCHITECTURE = Architecture("qwen35moe", build, CONVERSION, MTP_FILE)
