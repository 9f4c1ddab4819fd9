"""What every vision tower is: a way to frame an image, and a transformer over its patches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from outcrop.files.gguf import Quant
from outcrop.kernels import structs
from outcrop.kernels.matmul import GROUP
from outcrop.kernels.memory import Array, round_up
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Epilogue, Function
from outcrop.kernels.tower_ops import Affine, PatchAttention, PatchRope, Picture, attend_patches, layer_norm
from outcrop.memory.settings import Settings
from outcrop.memory.tower_layout import TowerLayout

MAX_LAYERS = 256
MAX_HEAD_DIM = 256

Patches = NDArray[np.void]


class Tile(NamedTuple):
    """What a tower reads at once. It becomes this many rows and columns of tokens."""

    rows: int
    cols: int

    @property
    def tokens(self) -> int:
        return self.rows * self.cols


@dataclass(frozen=True)
class Framing:
    """How an image of one size stands in a prompt."""

    parts: Sequence[str | Tile]  # The texts are the model's markers.
    cut: Callable[[PIL.Image.Image], list[PIL.Image.Image]]  # It gives each tile's pixels.


@dataclass(frozen=True)
class TowerSpec:
    width: int
    hidden: int
    layers: int
    heads: int
    patch_side: int
    merge: int  # A token stands for a square of patches with this many along each side.
    eps: float
    output_width: int

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_side * self.merge

    @property
    def token_patches(self) -> int:
        return self.merge * self.merge


def read_spec(settings: Settings, merge: int) -> TowerSpec:
    spec = TowerSpec(
        width=settings.count("vision.embedding_length", most=8192),
        hidden=settings.count("vision.feed_forward_length"),
        layers=settings.count("vision.block_count", most=MAX_LAYERS),
        heads=settings.count("vision.attention.head_count"),
        patch_side=settings.count("vision.patch_size", most=64),
        merge=merge,
        eps=settings.real("vision.attention.layer_norm_epsilon"),
        output_width=settings.count("vision.projection_dim"),
    )
    usual_heads = spec.width % (4 * spec.heads) == 0 and spec.head_dim <= MAX_HEAD_DIM
    settings.require(usual_heads, f"the size of its heads is not a multiple of 4 up to {MAX_HEAD_DIM}")
    return spec


class Tower(ABC):
    """It declares its weights when it is made, and never changes afterwards. Any thread may call it."""

    architectures: ClassVar[tuple[str, ...]]  # It serves the language models of these.
    placeholder: ClassVar[str]  # This token fills the positions of a tile.
    markers: ClassVar[tuple[str, ...]]  # The model's vocabulary must have these too.
    two_way: ClassVar[bool] = False  # In the language model, a tile's tokens see each other.
    spec: TowerSpec
    max_tokens: int  # An image gets no more than this.

    def __init__(self, layout: TowerLayout, kv_type: Quant, max_tokens: int | None) -> None:
        """Without `max_tokens`, the family's default counts."""
        self.layout = layout

    @property
    def max_tile_tokens(self) -> int:
        return self.max_tokens

    @abstractmethod
    def frame(self, width: int, height: int, max_tokens: int) -> Framing:
        """`max_tokens` is at most the tower's own."""

    def patches(self, tile: Tile) -> Patches:
        """The patches of one token are adjacent. Attention takes them in any order."""
        merge = self.spec.merge
        token_row, token_col, row, col = np.indices((*tile, merge, merge)).reshape(4, -1)
        patches = np.zeros(len(row), structs.Patch.dtype)
        patches["row"] = token_row * merge + row
        patches["col"] = token_col * merge + col
        self.choose_positions(patches, tile)
        return patches

    @abstractmethod
    def choose_positions(self, patches: Patches, tile: Tile) -> None:
        """Fills in the patches' `taps` and `weights`."""

    @abstractmethod
    def record(self, ops: Ops, token_ops: Ops, picture: Picture) -> Array:
        """Returns the embeddings. `ops` has a row for each patch, and `token_ops` one for each token."""


def resized(tile: Tile, token_side: int, markers: tuple[str, str]) -> Framing:
    """The whole image as one tile, between two markers."""
    size = tile.cols * token_side, tile.rows * token_side
    return Framing([markers[0], tile, markers[1]], lambda image: [image.resize(size, PIL.Image.Resampling.BICUBIC)])


def declare_colours(layout: TowerLayout) -> Affine:
    """What turns bytes into the numbers that the tower was trained on."""
    mean = np.array(layout.settings.reals("vision.image_mean", 3), np.float32)
    deviation = np.array(layout.settings.reals("vision.image_std", 3), np.float32)
    layout.settings.require((deviation > 0).all(), "vision.image_std is not positive")
    gains = np.asarray(1 / (255 * deviation), np.float32)
    return Affine(layout.constant(3, lambda: gains), layout.constant(3, lambda: -mean / deviation))


def declare_patch_rope(layout: TowerLayout, spec: TowerSpec, base: float, col_first: bool, sections: int) -> PatchRope:
    count = spec.head_dim // 4
    frequencies = np.asarray(base ** (-np.arange(count) / count), np.float32)
    return PatchRope(layout.constant(count, lambda: frequencies), col_first, sections)


def declare_norm(layout: TowerLayout, name: str, width: int) -> Affine:
    return Affine(layout.vector(f"{name}.weight", width), layout.vector(f"{name}.bias", width))


def merged(x: Array, spec: TowerSpec) -> Array:
    """The same memory, with each token's patches side by side in one row."""
    cols = spec.token_patches * spec.width
    return Array(x.region, x.offset, cols, cols)


class BiasedLinear:
    def __init__(
        self, layout: TowerLayout, cols: int, parts: Mapping[str, int], row_multiple: int = 1, col_multiple: int = 1
    ) -> None:
        """Only one matrix on its own can have its rows padded."""
        reads = [layout.floats(f"{name}.bias", rows) for name, rows in parts.items()]
        self._weights = layout.linear(cols, parts, row_multiple, col_multiple)
        rows = round_up(sum(parts.values()), row_multiple)
        self._biases = layout.constant(rows, lambda: np.concatenate([read() for read in reads]))

    def __call__(self, ops: Ops, x: Array, function: Function = Function.NONE) -> Array:
        return ops.epilogue(ops.matmul(x, self._weights), Epilogue(function, biases=self._biases))


class VitLayer:
    """The usual layer of a vision transformer, with layer norms, biases and GELU."""

    def __init__(self, layout: TowerLayout, index: int, spec: TowerSpec, attention: PatchAttention) -> None:
        prefix = f"v.blk.{index}."
        width = spec.width
        self._eps = spec.eps
        self._attention = attention
        self._norms = [declare_norm(layout, prefix + name, width) for name in ("ln1", "ln2")]
        is_fused = layout.has(f"{prefix}attn_qkv.weight")
        projections = {f"{prefix}attn_qkv": 3 * width} if is_fused else {f"{prefix}attn_{n}": width for n in "qkv"}
        self._qkv = BiasedLinear(layout, width, projections)
        self._output = BiasedLinear(layout, width, {f"{prefix}attn_out": width})
        up = f"{prefix}ffn_up"
        down = f"{prefix}ffn_down"
        if layout.tensor(f"{up}.bias", -1).shape != (spec.hidden,):  # Early converters swapped the two names.
            up, down = down, up
        # The fast matmuls take rows of whole groups, which Qwen's 4,304 are not.
        self._up = BiasedLinear(layout, width, {up: spec.hidden}, row_multiple=GROUP)
        self._down = BiasedLinear(layout, spec.hidden, {down: width}, col_multiple=GROUP)

    def __call__(self, ops: Ops, x: Array, angles: Array | None) -> None:
        attention_norm, network_norm = self._norms
        with ops.scope():
            qkv = self._qkv(ops, layer_norm(ops, x, attention_norm, self._eps))
            attended = attend_patches(ops, self._attention, qkv, angles, norms=None)
            ops.add_norm(x, self._output(ops, attended), None, self._eps)
        with ops.scope():
            hidden = self._up(ops, layer_norm(ops, x, network_norm, self._eps), Function.GELU)
            ops.add_norm(x, self._down(ops, hidden), None, self._eps)
