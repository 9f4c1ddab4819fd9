"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's mixtures, with a delta net whose rows are grouped by key head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from outcrop.files.safetensors import Fields
from outcrop.memory.layout import Ids, Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.delta_net import DeltaNet
from outcrop.models.conversion import Keys, Source, Weight, expect, slices
from outcrop.models.metadata import read_delta_net
from outcrop.models.step import Block
from outcrop.models.text import qwen35moe


def _ungrouped(key_heads: int, parts: Sequence[int]) -> list[range]:
    """Each key head has a run of rows for each part. This lists all the runs of one part before the next's."""
    starts = np.cumsum([0, *parts]).tolist()
    firsts = range(0, key_heads * sum(parts), sum(parts))
    return [range(first + starts[part], first + starts[part + 1]) for part in range(len(parts)) for first in firsts]


def _row_order(key_heads: int, parts: Sequence[int]) -> Ids:
    return np.concatenate([np.arange(run.start, run.stop) for run in _ungrouped(key_heads, parts)])


def _delta_net(layout: Layout, prefix: str, width: int) -> Block:
    spec = read_delta_net(layout.settings, silu_gate=True)
    group, left_over = divmod(spec.value_heads, spec.key_heads)
    layout.settings.require(not left_over, "its delta net's value heads do not divide among its key heads")
    qkv_cols, gate_cols, beta_cols, alpha_cols = spec.widths
    is_fused = layout.has(f"{prefix}ssm_in.weight")  # Older files have it as transformers does.
    rows = {"ssm_in": qkv_cols + gate_cols} if is_fused else {"attn_qkv": qkv_cols, "attn_gate": gate_cols}
    rows["ssm_ba"] = beta_cols + alpha_cols
    inputs = layout.linear(width, {prefix + name: count for name, count in rows.items()})
    layout.reorder_rows(f"{prefix}ssm_ba", _row_order(spec.key_heads, (group, group)))
    if is_fused:
        parts = spec.key_dim, spec.key_dim, group * spec.value_dim, group * spec.value_dim
        layout.reorder_rows(f"{prefix}ssm_in", _row_order(spec.key_heads, parts))
    return DeltaNet(layout, prefix, width, replace(spec, group=group), inputs)


# Conversion


def _keys(config: Fields, has_mtp: bool) -> Keys:
    keys = qwen35moe.hybrid_keys(config, has_mtp)
    del keys["rope.dimension_sections"]
    return keys


def _split_inputs(source: Source) -> Iterator[Weight]:
    config = source.config
    saved = source.whole
    key_heads = config["linear_num_key_heads"]
    key_dim = config["linear_key_head_dim"]
    value_rows = config["linear_num_value_heads"] // key_heads * config["linear_value_head_dim"]
    expect(saved, saved.rows == 2 * key_heads * (key_dim + value_rows))
    runs = [(saved, rows) for rows in _ungrouped(key_heads, (key_dim, key_dim, value_rows, value_rows))]
    gate_rows = key_heads * value_rows
    yield Weight(source.name("attn_qkv"), (saved.rows - gate_rows, saved.width), slices(runs[:-key_heads]))
    yield Weight(source.name("attn_gate"), (gate_rows, saved.width), slices(runs[-key_heads:]))


CONVERSION = replace(
    qwen35moe.CONVERSION,
    model_types={"qwen3_next": qwen35moe.DEFAULTS | {"keeps_head_order": True, "norm_topk_prob": True}},
    required={"norm_topk_prob": True},
    keys=_keys,
    layer_kinds=qwen35moe.LAYER_KINDS | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"},
    transforms={**qwen35moe.CONVERSION.transforms, "ssm_in": _split_inputs},
)

ARCHITECTURE = Architecture("qwen3next", partial(qwen35moe.build, recurrent=_delta_net), CONVERSION, qwen35moe.MTP_FILE)
