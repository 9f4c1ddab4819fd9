"""Gemma 4's tower, which scales every image to a budget of tokens."""

import math

import numpy as np

from outcrop.files.gguf import Quant
from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.kernels.matmul import GROUP
from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Epilogue, Function, QkNorms
from outcrop.kernels.tower_ops import (
    Affine,
    PatchAttention,
    Picture,
    add_positions,
    attend_patches,
    cut_patches,
    patch_angles,
    pool_rows,
)
from outcrop.memory.tower_layout import TowerLayout
from outcrop.models.conversion import Floats, Keys, Weight, all_rows, sizes, slices
from outcrop.models.vision.conversion import USUAL_SIZES, TowerConversion
from outcrop.models.vision.tower import (
    Framing,
    Patches,
    Tile,
    Tower,
    TowerSpec,
    declare_patch_rope,
    read_spec,
    resized,
)

DEFAULT_TOKENS = 280
MAX_TOKENS = 1120
ROPE_BASE = 100.0
POOLED_SIDE = 3
NORMS = ("ln1", "attn_post_norm", "ln2", "ffn_post_norm")


class _Layer:
    """It is built like the language model's layers, with an RMS norm on both sides of each block."""

    def __init__(self, layout: TowerLayout, index: int, spec: TowerSpec, attention: PatchAttention) -> None:
        prefix = f"v.blk.{index}."
        width = spec.width
        self._eps = spec.eps
        self._attention = attention
        self._norms = {name: layout.vector(f"{prefix}{name}.weight", width) for name in NORMS}
        self._qk_norms = QkNorms(*(layout.vector(f"{prefix}attn_{name}_norm.weight", spec.head_dim) for name in "qk"))
        self._qkv = layout.linear(width, {f"{prefix}attn_{name}": width for name in "qkv"})
        self._output = layout.linear(width, {f"{prefix}attn_out": width})
        gate_up = {f"{prefix}ffn_{name}": spec.hidden for name in ("gate", "up")}
        self._gate_up = layout.linear(width, gate_up, row_multiple=GROUP)
        self._down = layout.linear(spec.hidden, {f"{prefix}ffn_down": width}, col_multiple=GROUP)

    def __call__(self, ops: Ops, x: Array, angles: Array) -> None:
        def normed(values: Array, name: str) -> Array:
            return ops.add_norm(values, None, self._norms[name], self._eps)

        with ops.scope():
            qkv = ops.matmul(normed(x, "ln1"), self._qkv)
            attended = attend_patches(ops, self._attention, qkv, angles, self._qk_norms)
            ops.add_norm(x, normed(ops.matmul(attended, self._output), "attn_post_norm"), None, self._eps)
        with ops.scope():
            hidden = ops.epilogue(ops.matmul(normed(x, "ln2"), self._gate_up), Epilogue(Function.GEGLU))
            ops.add_norm(x, normed(ops.matmul(hidden, self._down), "ffn_post_norm"), None, self._eps)


def _filled(layout: TowerLayout, length: int, value: float) -> Array:
    return layout.constant(length, lambda: np.full(length, value, np.float32))


def _declare_pooling(layout: TowerLayout, spec: TowerSpec) -> Affine:
    """From the sum of a token's patches to their mean, times the root of the width, and then standardised."""
    width = spec.width
    gain = np.float32(math.sqrt(width) / spec.token_patches)
    if not layout.has("v.std_scale"):
        return Affine(_filled(layout, width, float(gain)), _filled(layout, width, 0))
    scale = layout.floats("v.std_scale", width)
    bias = layout.floats("v.std_bias", width)
    return Affine(layout.constant(width, lambda: gain * scale()), layout.constant(width, lambda: -bias() * scale()))


class GemmaTower(Tower):
    architectures = ("gemma4",)
    placeholder = "<|image|>"
    markers = ("<|image>", "<image|>")
    two_way = True

    def __init__(self, layout: TowerLayout, kv_type: Quant, max_tokens: int | None) -> None:
        super().__init__(layout, kv_type, max_tokens)
        merge = layout.settings.count("vision.projector.scale_factor", POOLED_SIDE, most=POOLED_SIDE)
        self.spec = spec = read_spec(layout.settings, merge)
        width = spec.width
        side = spec.patch_side
        self._colours = Affine(_filled(layout, 3, 2 / 255), _filled(layout, 3, -1))
        embedding = layout.floats("v.patch_embd.weight", width, 3, side, side)
        self._embedding = layout.computed_linear(width, 3 * side * side, embedding)
        self._table_rows = layout.tensor("v.position_embd.weight", 2, -1, width).shape[-2]
        self._positions = layout.table("v.position_embd.weight", 2, self._table_rows, width)
        self.max_tokens = min(max_tokens or DEFAULT_TOKENS, MAX_TOKENS, self._table_rows // merge)
        self._rope = declare_patch_rope(layout, spec, ROPE_BASE, col_first=True, sections=2)
        attention = PatchAttention(spec.heads, spec.head_dim, 1.0, spec.eps, kv_type, self._rope, norms_values=True)
        self._layers = [_Layer(layout, index, spec, attention) for index in range(spec.layers)]
        self._pooling = _declare_pooling(layout, spec)
        self._ones = _filled(layout, width, 1)
        self._output = layout.linear(width, {"mm.input_projection": spec.output_width})

    def frame(self, width: int, height: int, max_tokens: int) -> Framing:
        side = self.spec.token_side
        scale = math.sqrt(max_tokens * side * side / (width * height))
        rows = math.floor(scale * height / side)
        cols = math.floor(scale * width / side)
        return resized(Tile(min(max(rows, 1), max_tokens), min(max(cols, 1), max_tokens)), side, self.markers)

    def choose_positions(self, patches: Patches, tile: Tile) -> None:
        """The table has the columns' embeddings, and then the rows'."""
        patches["taps"][:, 0] = patches["col"]
        patches["taps"][:, 1] = patches["row"] + self._table_rows
        patches["weights"][:, :2] = 1

    def record(self, ops: Ops, token_ops: Ops, picture: Picture) -> Array:
        spec = self.spec
        x = ops.new(spec.width)
        with ops.scope():
            ops.matmul(cut_patches(ops, picture, spec.patch_side, self._colours), self._embedding, x)
        add_positions(ops, x, picture, self._positions)
        angles = patch_angles(ops, picture, self._rope)
        for layer in self._layers:
            layer(ops, x, angles)
        tokens = pool_rows(token_ops, x, spec.token_patches, self._pooling)
        return token_ops.matmul(token_ops.add_norm(tokens, None, self._ones, spec.eps), self._output)


# Conversion


def _keys(config: Fields, processor: Fields) -> Keys:
    vision = config["vision_config"]
    fields = USUAL_SIZES | {"projector.scale_factor": "pooling_kernel_size"}
    return sizes({"pooling_kernel_size": POOLED_SIDE} | vision, fields) | {"image_size": 224}


def _colours_first(name: str, saved: SavedTensor) -> list[Weight]:
    """transformers has each pixel's three colours side by side."""
    side = math.isqrt(saved.width // 3)

    def reorder(rows: Floats) -> Floats:
        return rows.reshape(len(rows), side * side, 3).swapaxes(1, 2)

    return [Weight(name, (saved.rows, 3, side, side), slices(all_rows(saved), reorder))]


CONVERSION = TowerConversion(
    model_types=("gemma4",),
    prefixes=("vision_tower.", "embed_vision."),
    keys=_keys,
    names={
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": "v.position_embd.weight",
        "encoder.layers.N.input_layernorm": "v.blk.N.ln1",
        "encoder.layers.N.post_attention_layernorm": "v.blk.N.attn_post_norm",
        "encoder.layers.N.pre_feedforward_layernorm": "v.blk.N.ln2",
        "encoder.layers.N.post_feedforward_layernorm": "v.blk.N.ffn_post_norm",
        **{f"encoder.layers.N.self_attn.{name}_proj.linear": f"v.blk.N.attn_{name}" for name in "qkv"},
        **{f"encoder.layers.N.self_attn.{name}_norm": f"v.blk.N.attn_{name}_norm" for name in "qk"},
        "encoder.layers.N.self_attn.o_proj.linear": "v.blk.N.attn_out",
        **{f"encoder.layers.N.mlp.{name}_proj.linear": f"v.blk.N.ffn_{name}" for name in ("gate", "up", "down")},
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embedding_projection": "mm.input_projection",
    },
    transforms={"v.patch_embd.weight": _colours_first},
)
