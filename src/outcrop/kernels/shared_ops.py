"""The operations of attention to one vector that is the key and the values of all heads. See common/shared_kv.h."""

from outcrop.kernels import structs, table
from outcrop.kernels.emitter import FLOAT_BYTES
from outcrop.kernels.memory import Array, ceil_div
from outcrop.kernels.ops import Ops, rope_args
from outcrop.kernels.specs import POOL_SUMS, Angles, AttentionSpec, Compressor, KvCache, Picks, Rope

TEAM_HEADS = 8  # A team rotates this many heads, with a warp for each.


def compress(ops: Ops, compressor: Compressor, rope: Rope, values: Array, gates: Array) -> None:
    """Caches the entries of the blocks that the step completes, and keeps the sums of the others."""
    spec = compressor.spec
    args = structs.Compress(
        batch=ops.batch,
        rope=rope_args(rope),
        values=values,
        gates=gates,
        state=compressor.open_entries,
        biases=compressor.biases,
        norm=compressor.norm,
        cache=compressor.cache.pages,
        dim=spec.dim,
        ratio=spec.block_tokens,
        overlap=spec.overlaps,
        eps=spec.eps,
    )
    shared = FLOAT_BYTES * (POOL_SUMS * spec.dim + 2 * args.rope.pairs)
    ops.emitter.emit(table.COMPRESS.of(compressor.cache.quant), args, (1, ops.emitter.rows), spec.dim, shared)


def rotate_tails(
    ops: Ops, angles: Angles, x: Array, dim: int, *, undo: bool = False, norm_gain: float = 0.0, eps: float = 0.0
) -> None:
    """Rotates the end of each head of `dim` values in place. Unless it is 0, each first gets an RMS of `norm_gain`."""
    args = structs.RotateTails(
        size=ops.size,
        x=x,
        angles=angles.values,
        heads=x.cols // dim,
        dim=dim,
        pairs=angles.rope.frequencies.cols,
        sign=-1.0 if undo else 1.0,
        norm_gain=norm_gain,
        eps=eps,
    )
    ops.emitter.emit(table.ROTATE_TAILS, args, (ceil_div(args.heads, TEAM_HEADS), ops.emitter.rows))


def store_in_window(
    ops: Ops, angles: Angles, x: Array, norm: Array, eps: float, ring: KvCache, window: structs.SlidingWindow
) -> None:
    """Norms each row of x, rotates its end, and caches it."""
    args = structs.StoreShared(
        batch=ops.batch,
        window=window,
        x=x,
        angles=angles.values,
        norm=norm,
        dim=x.cols,
        pairs=angles.rope.frequencies.cols,
        eps=eps,
    )
    ops.emitter.emit(table.STORE_SHARED.of(ring.quant), args, (1, ops.emitter.rows), 128, FLOAT_BYTES * x.cols)


def attend_shared(
    ops: Ops,
    spec: AttentionSpec,
    cache: KvCache,
    queries: Array,
    block_tokens: int,
    picks: Picks | None,
    sinks: Array | None = None,
    window: structs.SlidingWindow | None = None,
) -> None:
    """Replaces the queries by what they attend to. With a window, `cache` holds a compressor's entries, if any."""
    args = structs.Attend(
        batch=ops.batch,
        q=queries,
        gate=None,
        gate_step=0,
        out=queries,
        cache=cache.pages,
        mirror=None,
        heads=spec.heads,
        kv_heads=1,
        dim=spec.head_dim,
        value_dim=spec.head_dim,
        window=window,
        sinks=sinks,
        two_way=False,
        picks=picks.blocks if picks else None,
        ratio=block_tokens,
        budget=picks.spec.top_blocks if picks else 0,
        # The emitter fills in the rest.
        partial=None,
        stats=None,
        splits=0,
        joined=False,
    )
    ops.emitter.attend_shared(cache.quant, args)
