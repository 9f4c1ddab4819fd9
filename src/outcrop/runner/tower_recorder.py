"""Records a vision tower for tiles of one size, and tells the planner what it needs."""

from dataclasses import dataclass

from outcrop.kernels import structs
from outcrop.kernels.args import PAGE
from outcrop.kernels.backend import Backend
from outcrop.kernels.memory import ALIGNMENT, SLACK, Array, Region, ceil_div, round_up
from outcrop.kernels.ops import Ops
from outcrop.kernels.table import Launch
from outcrop.kernels.tower_ops import Picture
from outcrop.memory.plan.vram import doublings
from outcrop.models.vision.tower import Tower

MIN_BUCKET_TOKENS = 64
STAGING_BYTES = 64 << 20  # The weights pass through a buffer of this size, unless one piece is larger.
INT_BYTES = 4


@dataclass(frozen=True)
class TowerRecording:
    """A tower's launches for tiles of up to some number of tokens, and the places of their inputs and results."""

    launches: list[Launch]
    sizes: Array  # The numbers of patches and of tokens, and then the image's width.
    rows: Array
    pages: Array
    picture: Picture
    embeddings: Array
    scratch_bytes: int


def bucket_tokens(tower: Tower) -> list[int]:
    return doublings(MIN_BUCKET_TOKENS, max(tower.max_tile_tokens, MIN_BUCKET_TOKENS))


def record_tower(tower: Tower, tokens: int, backend: Backend, base: int, deterministic: bool) -> TowerRecording:
    """Its scratch memory starts at the address `base`."""
    spec = tower.spec
    scratch = Region(base)
    patches = tokens * spec.token_patches
    sizes = scratch.take(3 * INT_BYTES)
    rows = scratch.take(patches * structs.Row.dtype.itemsize)
    pages = scratch.take(ceil_div(patches, PAGE) * INT_BYTES)
    picture = Picture(
        pixels=scratch.take(3 * tokens * spec.token_side**2),
        width=sizes.at(2 * INT_BYTES),
        patches=scratch.take(patches * structs.Patch.dtype.itemsize),
    )
    batch = structs.Batch(size=sizes, rows=rows, sequences=rows, pages=pages, page_stride=0, grids=None)
    ops = Ops(backend.emitter(patches, scratch, tower.layout.constants, deterministic), sizes, batch)
    embeddings = tower.record(ops, ops.with_rows(tokens, sizes.at(INT_BYTES)), picture)
    return TowerRecording(ops.emitter.launches, sizes, rows, pages, picture, embeddings, scratch.size)


def device_bytes(tower: Tower, tokens: int, backend: Backend, deterministic: bool) -> int:
    """The size of its weights, and of its buffers for a bucket of so many tokens."""
    return weight_bytes(tower) + record_tower(tower, tokens, backend, 0, deterministic).scratch_bytes + SLACK


def staging_bytes(tower: Tower) -> int:
    largest = max(piece.nbytes for piece in tower.layout.pieces)
    return min(max(largest, STAGING_BYTES), tower.layout.region.size)


def weight_bytes(tower: Tower) -> int:
    return round_up(tower.layout.region.size, ALIGNMENT)
