"""gpt-oss: every other layer has a sliding window, heads have sinks, and nearly every matrix has a bias."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.kernels.specs import Epilogue, Function
from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.attention import Attention, Extras
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import Moe
from outcrop.models.blocks.residual import RmsNorm, Stream
from outcrop.models.blocks.rope import declare_rope
from outcrop.models.conversion import (
    MXFP4,
    Conversion,
    Floats,
    Keys,
    Source,
    Weight,
    all_rows,
    expect,
    mxfp4_blocks,
    renamed,
    slices,
    sliding_keys,
)
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import read_attention, read_moe, read_rope, read_stream, sliding_window

SWIGLU_LIMIT = 7.0
EXTRAS = Extras(qkv_bias=True, output_bias=True, sinks=True)


def build(layout: Layout) -> Decoder[Stream]:
    layout.declare_only_rings()
    settings = layout.settings
    stream = read_stream(settings)
    width = stream.width
    attention = read_attention(settings)
    experts = replace(read_moe(settings), biased=True, gate=Epilogue(Function.CLAMPED_SWIGLU, SWIGLU_LIMIT))

    def layer(index: int) -> Layer[Stream]:
        prefix = f"blk.{index}."
        spec = replace(attention, window=sliding_window(settings, index, period=2))
        return (
            Sublayer(RmsNorm(layout, f"{prefix}attn_norm", width), Attention(layout, prefix, width, spec, EXTRAS)),
            Sublayer(RmsNorm(layout, f"{prefix}post_attention_norm", width), Moe(layout, prefix, width, experts)),
        )

    rope = declare_rope(layout, read_rope(settings, attention.head_dim, truncates=False))
    final_norm = RmsNorm(layout, "output_norm", width)
    embedding = Embedding(layout, width)
    layers = [layer(index) for index in layout.own_layers]
    return Decoder(embedding, rope, stream.open, layers, final_norm, output_weights(layout, embedding))


# Conversion

# The saved gate and up rows take turns.
PARTS = {
    "gate_up": {"ffn_gate_exps": slice(0, None, 2), "ffn_up_exps": slice(1, None, 2)},
    "down": {"ffn_down_exps": slice(None)},
}


def _keys(config: Fields, has_mtp: bool) -> Keys:
    return sliding_keys(config, period=2) | {
        "expert_feed_forward_length": int(config["intermediate_size"]),
        "rope.scaling.yarn_truncate": bool(config["rope"].get("truncate", True)),
    }


def _of_expert(saved: SavedTensor, expert: int) -> NDArray[np.generic]:
    rows = saved.rows // saved.shape[0]
    return saved.read(range(expert * rows, (expert + 1) * rows)).reshape(saved.shape[1:])


def _biases(source: Source, parts: dict[str, slice]) -> Iterator[Weight]:
    saved = source.whole
    for kind, part in parts.items():
        picked = slices(all_rows(saved), partial(_columns, part=part))
        yield Weight(source.name(f"{kind}.bias"), (saved.rows, saved.width // len(parts)), picked)


def _columns(rows: Floats, part: slice) -> Floats:
    return np.ascontiguousarray(rows[:, part])


def _floats(source: Source, parts: dict[str, slice]) -> Iterator[Weight]:
    """Each expert's matrix is saved transposed."""
    saved = source.whole
    expect(saved, len(saved.shape) == 3)
    experts, cols, rows = saved.shape

    def read(expert: int, part: slice) -> Floats:
        return np.ascontiguousarray(_of_expert(saved, expert).T[part], np.float32)

    for kind, part in parts.items():
        jobs = [partial(read, expert, part) for expert in range(experts)]
        yield Weight(source.name(kind), (experts, rows // len(parts), cols), jobs)


def _mxfp4(source: Source, parts: dict[str, slice]) -> Iterator[Weight]:
    blocks = source.whole
    scales = source.sibling(source.kind.replace("blocks", "scales"))
    expect(blocks, len(scales.shape) == 3 and blocks.shape == (*scales.shape, MXFP4.block // 2))
    expect(blocks, blocks.dtype == scales.dtype == "U8")
    experts, rows, groups = scales.shape

    def read(expert: int, part: slice) -> NDArray[np.uint8]:
        packed = _of_expert(blocks, expert).view(np.uint8)[part]
        return mxfp4_blocks(packed, _of_expert(scales, expert).view(np.uint8)[part])

    for kind, part in parts.items():
        jobs = [partial(read, expert, part) for expert in range(experts)]
        yield Weight(source.name(kind), (experts, rows // len(parts), groups * MXFP4.block), jobs, MXFP4)


FORMS = {"": _floats, "_bias": _biases, "_blocks": _mxfp4, "_scales": lambda source, parts: ()}
EXPERT_TRANSFORMS = {
    f"{name}_proj{suffix}": partial(transform, parts=parts)
    for name, parts in PARTS.items()
    for suffix, transform in FORMS.items()
}
CONVERSION = Conversion(
    model_types={"gpt_oss": {"rope_theta": 150000.0, "head_dim": 64, "swiglu_limit": SWIGLU_LIMIT}},
    required={"swiglu_limit": SWIGLU_LIMIT},
    keys=_keys,
    layer_kinds={
        **{f"self_attn.{name}_proj.bias": f"attn_{name}.bias" for name in "qkv"},
        "self_attn.o_proj.bias": "attn_output.bias",
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
        "mlp.router.bias": "ffn_gate_inp.bias",
        **{f"mlp.experts.{kind}": kind for kind in EXPERT_TRANSFORMS},
    },
    transforms={"ffn_norm": renamed("post_attention_norm"), **EXPERT_TRANSFORMS},
    quantised_by="mxfp4",
)

ARCHITECTURE = Architecture("gpt-oss", build, CONVERSION, turn_ends=("<|return|>", "<|call|>", "<|endoftext|>"))
