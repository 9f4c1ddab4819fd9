"""The tower of Flash-Next and of Qwen3.5 to 3.8, which reads an image at about its own size."""

import math
from itertools import product

import numpy as np

from outcrop.files.gguf import Quant
from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.kernels.memory import Array
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Function
from outcrop.kernels.tower_ops import PatchAttention, Picture, add_positions, cut_patches, layer_norm, patch_angles
from outcrop.memory.tower_layout import TowerLayout
from outcrop.models.conversion import Keys, Weight, all_rows, sizes, slices
from outcrop.models.vision.conversion import TowerConversion
from outcrop.models.vision.tower import (
    BiasedLinear,
    Framing,
    Patches,
    Tile,
    Tower,
    VitLayer,
    declare_colours,
    declare_norm,
    declare_patch_rope,
    merged,
    read_spec,
    resized,
)

MIN_TOKENS = 64
DEFAULT_TOKENS = 4096
ROPE_BASE = 1e4


class QwenTower(Tower):
    architectures = ("qwen4exp", "qwen35moe", "qwen35")
    placeholder = "<|image_pad|>"
    markers = ("<|vision_start|>", "<|vision_end|>")

    def __init__(self, layout: TowerLayout, kv_type: Quant, max_tokens: int | None) -> None:
        super().__init__(layout, kv_type, max_tokens)
        self.max_tokens = max_tokens or DEFAULT_TOKENS
        self.spec = spec = read_spec(layout.settings, layout.settings.count("vision.spatial_merge_size", 2, most=2))
        width = spec.width
        side = spec.patch_side
        self._colours = declare_colours(layout)
        # The two matrices are for two frames of a video. A still image stands for both.
        frames = [layout.floats(f"v.patch_embd.weight{frame}", width, 3, side, side) for frame in ("", ".1")]
        self._embedding = layout.computed_linear(width, 3 * side * side, lambda: frames[0]() + frames[1]())
        self._embedding_bias = layout.vector("v.patch_embd.bias", width)
        self._grid_side = math.isqrt(layout.tensor("v.position_embd.weight", -1, width).shape[0])
        self._positions = layout.table("v.position_embd.weight", self._grid_side**2, width)
        self._rope = declare_patch_rope(layout, spec, ROPE_BASE, col_first=False, sections=1)
        attention = PatchAttention(spec.heads, spec.head_dim, spec.head_dim**-0.5, spec.eps, kv_type, self._rope)
        self._layers = [VitLayer(layout, index, spec, attention) for index in range(spec.layers)]
        self._final_norm = declare_norm(layout, "v.post_ln", width)
        joined = spec.token_patches * width
        self._merger = BiasedLinear(layout, joined, {"mm.0": joined})
        self._output = BiasedLinear(layout, joined, {"mm.2": spec.output_width})

    def frame(self, width: int, height: int, max_tokens: int) -> Framing:
        side = self.spec.token_side
        rows = round(height / side)
        cols = round(width / side)
        min_tokens = min(MIN_TOKENS, max_tokens)
        if rows * cols < min_tokens:
            scale = math.sqrt(min_tokens * side * side / (width * height))
            rows = math.ceil(height * scale / side)
            cols = math.ceil(width * scale / side)
        if rows * cols > max_tokens:
            shrinkage = math.sqrt(width * height / (max_tokens * side * side))
            rows = min(max(math.floor(height / shrinkage / side), 1), max_tokens)
            cols = min(max(math.floor(width / shrinkage / side), 1), max_tokens)
        return resized(Tile(rows, cols), side, self.markers)

    def choose_positions(self, patches: Patches, tile: Tile) -> None:
        """The learnt grid is stretched over the image, corner to corner, and read bilinearly."""
        last = self._grid_side - 1
        rows = patches["row"] * last / max(tile.rows * self.spec.merge - 1, 1)
        cols = patches["col"] * last / max(tile.cols * self.spec.merge - 1, 1)
        for tap, (below, right) in enumerate(product((0, 1), repeat=2)):
            row = np.floor(rows) + below
            col = np.floor(cols) + right
            patches["taps"][:, tap] = np.minimum(row, last) * self._grid_side + np.minimum(col, last)
            patches["weights"][:, tap] = (1 - np.abs(rows - row)) * (1 - np.abs(cols - col))

    def record(self, ops: Ops, token_ops: Ops, picture: Picture) -> Array:
        spec = self.spec
        x = ops.new(spec.width)
        with ops.scope():
            ops.matmul(cut_patches(ops, picture, spec.patch_side, self._colours), self._embedding, x)
        ops.add_bias(x, self._embedding_bias)
        add_positions(ops, x, picture, self._positions)
        angles = patch_angles(ops, picture, self._rope)
        for layer in self._layers:
            layer(ops, x, angles)
        tokens = merged(layer_norm(ops, x, self._final_norm, spec.eps), spec)
        return self._output(token_ops, self._merger(token_ops, tokens, Function.EXACT_GELU))


# Conversion


def _keys(config: Fields, processor: Fields) -> Keys:
    vision = config["vision_config"]
    fields = {"block_count": "depth", "attention.head_count": "num_heads", "spatial_merge_size": "spatial_merge_size"}
    image_size = math.isqrt(vision["num_position_embeddings"]) * vision["patch_size"]
    return sizes(vision, fields) | {"image_size": image_size}


def _split_frames(name: str, saved: SavedTensor) -> list[Weight]:
    width, colours, frames, side, _ = saved.shape

    def frame(number: int) -> Weight:
        pieces = slices(all_rows(saved), lambda rows: rows.reshape(-1, frames, side, side)[:, number], frames * side)
        return Weight(f"{name}.{number}".removesuffix(".0"), (width, colours, side, side), pieces)

    return [frame(number) for number in range(frames)]


CONVERSION = TowerConversion(
    model_types=("qwen4_exp", "qwen3_5_moe", "qwen3_5"),
    prefixes=("visual.",),
    keys=_keys,
    names={
        "patch_embed.proj": "v.patch_embd",
        "pos_embed": "v.position_embd",
        "blocks.N.norm1": "v.blk.N.ln1",
        "blocks.N.norm2": "v.blk.N.ln2",
        "blocks.N.attn.qkv": "v.blk.N.attn_qkv",
        "blocks.N.attn.proj": "v.blk.N.attn_out",
        "blocks.N.mlp.linear_fc1": "v.blk.N.ffn_up",
        "blocks.N.mlp.linear_fc2": "v.blk.N.ffn_down",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
    },
    transforms={"v.patch_embd.weight": _split_frames},
)
