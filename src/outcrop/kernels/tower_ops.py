"""The operations that only vision towers use. A row is one patch of an image."""

from dataclasses import dataclass

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.args import PAGE
from outcrop.kernels.emitter import FLOAT_BYTES
from outcrop.kernels.memory import Array, ceil_div, round_up
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import AttentionSpec, KvCache, QkNorms, cached_bytes

HEAD_MULTIPLE = 64  # The fast kernels of attention take heads whose size is a multiple of this.


@dataclass(frozen=True)
class Affine:
    """x * gains + biases, column by column"""

    gains: Array
    biases: Array


@dataclass(frozen=True)
class Picture:
    """Where the device has the image that a tower is to read."""

    pixels: Array
    width: Array
    patches: Array  # A `Patch` for each row.


@dataclass(frozen=True)
class PatchRope:
    frequencies: Array  # Each serves one pair for the row, and one for the column.
    col_first: bool
    sections: int  # See `SplitHeads` in args.h.


@dataclass(frozen=True)
class PatchAttention:
    heads: int
    head_dim: int
    scale: float
    eps: float
    kv_type: Quant
    rope: PatchRope | None = None
    norms_values: bool = False


def cut_patches(ops: Ops, picture: Picture, side: int, colours: Affine) -> Array:
    out = ops.new(3 * side * side)
    args = structs.CutPatches(
        size=ops.size,
        patches=picture.patches,
        pixels=picture.pixels,
        image_width=picture.width,
        gains=colours.gains,
        biases=colours.biases,
        out=out,
        side=side,
    )
    ops.emitter.emit(table.CUT_PATCHES, args, (1, ops.emitter.rows))
    return out


def add_positions(ops: Ops, x: Array, picture: Picture, positions: Array) -> None:
    args = structs.AddPositions(size=ops.size, patches=picture.patches, table=positions, x=x, cols=x.cols)
    ops.emitter.emit(table.ADD_POSITIONS, args, (1, ops.emitter.rows))


def patch_angles(ops: Ops, picture: Picture, rope: PatchRope) -> Array:
    pairs = 2 * rope.frequencies.cols
    out = ops.new(2 * pairs)
    args = structs.PatchAngles(
        size=ops.size,
        patches=picture.patches,
        frequencies=rope.frequencies,
        out=out,
        pairs=pairs,
        col_first=rope.col_first,
    )
    ops.emitter.emit(table.PATCH_ANGLES, args, (1, ops.emitter.rows), pairs)
    return out


def layer_norm(ops: Ops, x: Array, affine: Affine, eps: float) -> Array:
    out = ops.new(x.cols)
    args = structs.LayerNorm(size=ops.size, x=x, out=out, weight=affine.gains, bias=affine.biases, cols=x.cols, eps=eps)
    ops.emitter.emit(table.LAYER_NORM, args, (1, ops.emitter.rows))
    return out


def attend_patches(ops: Ops, spec: PatchAttention, qkv: Array, angles: Array | None, norms: QkNorms | None) -> Array:
    """Every patch sees every other."""
    emitter = ops.emitter
    padded_dim = round_up(spec.head_dim, HEAD_MULTIPLE)
    page_bytes = PAGE * spec.heads * cached_bytes(spec.kv_type, 2 * padded_dim)
    cache = KvCache(emitter.buffers.take(ceil_div(emitter.rows, PAGE) * page_bytes), spec.kv_type)
    queries = ops.new(spec.heads * padded_dim)
    splitting = structs.SplitHeads(
        size=ops.size,
        qkv=qkv,
        queries=queries,
        angles=angles,
        q_norm=norms.query if norms else None,
        k_norm=norms.key if norms else None,
        cache=cache.pages,
        heads=spec.heads,
        dim=spec.head_dim,
        padded_dim=padded_dim,
        sections=spec.rope.sections if spec.rope else 1,
        norms_values=spec.norms_values,
        scale=spec.scale,
        eps=spec.eps,
    )
    shared = 2 * FLOAT_BYTES * padded_dim
    emitter.emit(table.SPLIT_HEADS.of(spec.kv_type), splitting, (spec.heads, emitter.rows), HEAD_MULTIPLE, shared)
    padded = AttentionSpec(spec.heads, spec.heads, padded_dim, spec.scale, spec.eps, two_way=True)
    attended = ops.attend(padded, cache, queries, gate=None)
    if padded_dim == spec.head_dim:
        return attended
    out = ops.new(spec.heads * spec.head_dim)
    joining = structs.JoinHeads(
        size=ops.size, x=attended, out=out, heads=spec.heads, dim=spec.head_dim, padded_dim=padded_dim
    )
    emitter.emit(table.JOIN_HEADS, joining, (1, emitter.rows))
    return out


def pool_rows(ops: Ops, x: Array, group: int, affine: Affine) -> Array:
    """x has `group` rows for each of the result's, which is their sum through `affine`."""
    out = ops.new(x.cols)
    args = structs.PoolRows(
        size=ops.size, x=x, out=out, gains=affine.gains, biases=affine.biases, cols=x.cols, group=group
    )
    ops.emitter.emit(table.POOL_ROWS, args, (1, ops.emitter.rows))
    return out
