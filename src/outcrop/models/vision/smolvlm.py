"""SmolVLM's tower, which reads square tiles of one size: the parts of a large image, and then all of it."""

import math

import PIL.Image

from outcrop.files.gguf import Quant
from outcrop.files.safetensors import Fields
from outcrop.kernels.memory import Array, ceil_div
from outcrop.kernels.ops import Ops
from outcrop.kernels.tower_ops import PatchAttention, Picture, add_positions, cut_patches, layer_norm
from outcrop.memory.tower_layout import TowerLayout
from outcrop.models.conversion import Keys, sizes
from outcrop.models.vision.conversion import USUAL_SIZES, TowerConversion
from outcrop.models.vision.tower import (
    Framing,
    Patches,
    Tile,
    Tower,
    VitLayer,
    declare_colours,
    declare_norm,
    merged,
    read_spec,
)

BORDER = "<fake_token_around_image>"
OVERVIEW = "<global-img>"
USUAL_TILES = 4  # So many lie along the longer side, unless the file says.
MAX_TILES = 6  # The vocabulary names rows and columns up to here.
LANCZOS = PIL.Image.Resampling.LANCZOS


class SmolVlmTower(Tower):
    architectures = ("llama",)
    placeholder = "<image>"
    markers = (BORDER,)

    def __init__(self, layout: TowerLayout, kv_type: Quant, max_tokens: int | None) -> None:
        super().__init__(layout, kv_type, max_tokens)
        settings = layout.settings
        self.spec = spec = read_spec(settings, settings.count("vision.projector.scale_factor", most=8))
        width = spec.width
        side = spec.patch_side
        self._tile_side = settings.count("vision.image_size", most=128 * side)
        settings.require(self._tile_side % spec.token_side == 0, "its tiles are no whole number of tokens")
        self._tile = Tile(self._tile_side // spec.token_side, self._tile_side // spec.token_side)
        longest = settings.count("vision.preproc_image_size", USUAL_TILES * self._tile_side)
        self._most_tiles = min(ceil_div(longest, self._tile_side), MAX_TILES)
        self.max_tokens = max(max_tokens or (self._most_tiles**2 + 1) * self._tile.tokens, self._tile.tokens)
        self._colours = declare_colours(layout)
        embedding = layout.floats("v.patch_embd.weight", width, 3, side, side)
        self._embedding = layout.computed_linear(width, 3 * side * side, embedding)
        self._embedding_bias = layout.vector("v.patch_embd.bias", width)
        self._positions = layout.table("v.position_embd.weight", (self._tile_side // side) ** 2, width)
        attention = PatchAttention(spec.heads, spec.head_dim, spec.head_dim**-0.5, spec.eps, kv_type)
        self._layers = [VitLayer(layout, index, spec, attention) for index in range(spec.layers)]
        self._final_norm = declare_norm(layout, "v.post_ln", width)
        self._output = layout.linear(spec.token_patches * width, {"mm.model.fc": spec.output_width})

    @property
    def max_tile_tokens(self) -> int:
        return self._tile.tokens

    def frame(self, width: int, height: int, max_tokens: int) -> Framing:
        """An image is enlarged only up to the next whole number of tiles."""
        side = self._tile_side
        longer = max(width, height)
        affordable = math.isqrt(max(max_tokens // self._tile.tokens - 1, 1))
        along = min(ceil_div(longer, side), self._most_tiles, affordable)
        overview: list[str | Tile] = [self._tile, BORDER]
        if along == 1:
            return Framing([BORDER + OVERVIEW, *overview], lambda image: [image.resize((side, side), LANCZOS)])
        rows = ceil_div(height * along, longer)
        cols = ceil_div(width * along, longer)
        places = [(row, col) for row in range(rows) for col in range(cols)]
        parts: list[str | Tile] = []
        for row, col in places:
            line_break = "\n" if row and not col else ""
            parts += [f"{line_break}{BORDER}<row_{row + 1}_col_{col + 1}>", self._tile]

        def cut(image: PIL.Image.Image) -> list[PIL.Image.Image]:
            whole = image.resize((cols * side, rows * side), LANCZOS)
            tiles = [whole.crop((col * side, row * side, (col + 1) * side, (row + 1) * side)) for row, col in places]
            return [*tiles, whole.resize((side, side), LANCZOS)]

        return Framing([*parts, f"\n\n{BORDER}{OVERVIEW}", *overview], cut)

    def choose_positions(self, patches: Patches, tile: Tile) -> None:
        patches["taps"][:, 0] = patches["row"] * tile.cols * self.spec.merge + patches["col"]
        patches["weights"][:, 0] = 1

    def record(self, ops: Ops, token_ops: Ops, picture: Picture) -> Array:
        spec = self.spec
        x = ops.new(spec.width)
        with ops.scope():
            ops.matmul(cut_patches(ops, picture, spec.patch_side, self._colours), self._embedding, x)
        ops.add_bias(x, self._embedding_bias)
        add_positions(ops, x, picture, self._positions)
        for layer in self._layers:
            layer(ops, x, angles=None)
        return token_ops.matmul(merged(layer_norm(ops, x, self._final_norm, spec.eps), spec), self._output)


# Conversion

DEFAULTS = {"num_hidden_layers": 12, "num_attention_heads": 16, "scale_factor": 2}


def _keys(config: Fields, processor: Fields) -> Keys:
    fields = USUAL_SIZES | {"image_size": "image_size", "projector.scale_factor": "scale_factor"}
    keys = sizes(DEFAULTS | config | config["vision_config"], fields)
    return keys | {
        "preproc_image_size": processor.get("size", {}).get("longest_edge", USUAL_TILES * keys["image_size"])
    }


CONVERSION = TowerConversion(
    model_types=("idefics3", "smolvlm"),
    prefixes=("vision_model.", "connector."),
    keys=_keys,
    names={
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        "encoder.layers.N.layer_norm1": "v.blk.N.ln1",
        "encoder.layers.N.layer_norm2": "v.blk.N.ln2",
        **{f"encoder.layers.N.self_attn.{name}_proj": f"v.blk.N.attn_{name}" for name in "qkv"},
        "encoder.layers.N.self_attn.out_proj": "v.blk.N.attn_out",
        "encoder.layers.N.mlp.fc1": "v.blk.N.ffn_up",
        "encoder.layers.N.mlp.fc2": "v.blk.N.ffn_down",
        "post_layernorm": "v.post_ln",
        "modality_projection.proj": "mm.model.fc",
    },
)
