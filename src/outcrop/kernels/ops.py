"""The operations that models are written in. Each call records launches; nothing runs until a device replays them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from outcrop.files.quants import Quant
from outcrop.kernels.args import struct
from outcrop.kernels.codebooks import codebooks
from outcrop.kernels.device import Device, Launch
from outcrop.kernels.memory import Array, Linear, Matrix, Region, ceil_div, round_up

THIN_ROWS = 32  # steps up to this size are bound by reading weights; longer ones by arithmetic
SCORED_ROWS = 256  # rows whose indexer scores are held at once


def cached_bytes(kv: Quant, dim: int) -> int:
    """Of one head's key and values: see `KvEntry` in attention.h."""
    return kv.nbytes(2 * dim) if kv.block == 1 else round_up(2 * dim + 2 * ceil_div(2 * dim, 32), 8)


class Constants:
    """What kernels need besides their arguments."""

    def __init__(self, region: Region) -> None:
        self.codebooks = region.take(codebooks().nbytes)
        self.arrivals = region.rows(8, 512)  # counters that return to 0, a row for each product in flight

    def upload(self, device: Device) -> None:
        device.write(self.codebooks.address, codebooks())


@dataclass(frozen=True)
class Rope:
    frequencies: Array
    adjacent: bool  # pairs are (2i, 2i + 1), not (i, i + pairs)
    gain: float = 1.0

    def struct(self) -> Any:
        pairs = self.frequencies.cols
        return struct("Rope", frequencies=self.frequencies, pairs=pairs, adjacent=self.adjacent, gain=self.gain)


@dataclass(frozen=True)
class KvMirror:
    """See `KvMirror` in args.h."""

    cache: Array
    tags: Array
    claims: Array
    cells: int
    ratio: int


@dataclass(frozen=True)
class Routed:
    """Work lists that make a product run over experts."""

    routes: Any
    experts: int
    top_k: int
    per_token: bool  # the input has a row per token, not per pair


@dataclass
class Ops(ABC):
    rows: int  # the bucket: at most this many are in use
    size: Array  # how many are
    buffers: Region
    constants: Constants
    deterministic: bool
    batch: Any = None
    sequences: int = 1  # in the batch, at most
    launches: list[Launch] = field(default_factory=list)

    @property
    def thin(self) -> bool:
        return self.rows <= THIN_ROWS

    @property
    @abstractmethod
    def job_tokens(self) -> int:
        """The most rows of one expert that a job may hold."""

    @abstractmethod
    def slices(self, cols: int) -> int:
        """Teams that share one row of elementwise work."""

    @abstractmethod
    def splits(self, kv_heads: int) -> int:
        """Teams that share one head's keys."""

    @abstractmethod
    def multiply(self, parts: list[tuple[Matrix, Any]], routed: Routed | None) -> None:
        """Records products that share an input, given their `Matmul` structs."""

    def emit(self, kernel: str, args: Any, grid: tuple[int, ...], threads: int = 256, shared: int = 0) -> None:
        self.launches.append(Launch(kernel, args, grid, min(round_up(threads, 32), 1024), shared, self.thin))

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Fewer kernels may do what is recorded inside. A result that is used there may then never be stored."""
        yield

    def new(self, cols: int, per_row: int = 1) -> Array:
        return self.buffers.rows(self.rows * per_row, cols)

    def copy(self, source: Array, target: Array, nbytes: int) -> None:
        self.emit("copy", struct("Copy", source=source, target=target, bytes=nbytes), (ceil_div(nbytes, 16384),))

    def unpack(self, packed: Array, quant: Quant, cols: int, copies: int = 1, gain: float = 1.0) -> Array:
        """Rows of a table, which lie in shared RAM, as floats."""
        out = self.new(cols * copies)
        with self.buffers.scope():
            near = self.buffers.take(nbytes := self.rows * quant.nbytes(cols))
            self.copy(packed, near, nbytes)
            args = struct(
                "Unpack", size=self.size, source=near, codebooks=self.constants.codebooks, out=out, cols=cols, gain=gain
            )
            self.emit(f"unpack<{quant.name}>", args, (copies, self.rows), 128)
        return out

    def gather(self, x: Array, index: Array) -> Array:
        out = self.new(x.cols)
        self.emit(
            "gather", struct("Gather", size=self.size, index=index, x=x, out=out, cols=x.cols), (1, self.rows), 1024
        )
        return out

    def matmul(
        self,
        x: Array,
        weights: Linear,
        out: Array | None = None,
        *,
        swiglu: bool = False,
        silu: float = 0.0,
        beside: bool = False,
        routed: Routed | None = None,
        mix: Array | None = None,
    ) -> Array:
        """activation(x) times the transposed weights. `swiglu` takes x as [gate | up], and `silu` scales x first.

        With `beside` it may overlap the previous launch, so x must be older than that. `mix` is for `hyper_mix`.
        """
        widths = [matrix.rows for matrix in weights]
        out = out or self.new(sum(widths), routed.top_k if routed else 1)
        parts, routes = list[tuple[Matrix, Any]](), routed and routed.routes
        for matrix, y in zip(weights, out.split(*widths), strict=True):
            args = struct(
                "Matmul", size=self.size, weights=matrix.data, codebooks=self.constants.codebooks, x=x, y=y,
                rows=matrix.rows, cols=matrix.cols, swiglu=swiglu, silu_gain=silu,
                inputs_ready=beside or bool(parts), routes=routes, mix=mix,
                pairs_per_row=routed.top_k if routed and routed.per_token else 1,
            )  # fmt: skip
            parts.append((matrix, args))
        self.multiply(parts, routed)
        return out

    product = matmul  # until models/feed_forward.py has moved

    def norm(
        self,
        x: Array,
        weight: Array | None,
        eps: float,
        streams: int = 1,
        delta: Array | None = None,
        gain: float = 1.0,
        inject: Array | None = None,
    ) -> Array:
        """Adds `delta` to each stream of x in place. Returns each stream's rms norm, or x if there is no weight."""
        out, cols = self.new(x.cols) if weight else x, x.cols // streams
        args = struct(
            "Norm", size=self.size, x=x, addend=delta, inject=inject, out=out, weight=weight, cols=cols,
            streams=streams, gain=gain, eps=eps,
        )  # fmt: skip
        self.emit_norm(args)
        return out

    def emit_norm(self, args: Any) -> None:
        self.emit("norm", args, (args.streams, self.rows), ceil_div(args.cols, 4))

    def hyper_mix(self, normed: Array, low: Array, up: Linear, out: Array) -> None:
        """The mean of the streams, each gated by the sigmoid of a product."""
        gate = self.matmul(low, up, silu=out.cols / normed.cols)
        streams, slices = normed.cols // out.cols, self.slices(out.cols)
        args = struct("HyperMix", size=self.size, normed=normed, gate=gate, out=out, cols=out.cols, streams=streams)
        self.emit("hyper_mix", args, (slices, self.rows), shared=4 * ceil_div(out.cols, slices))

    def ngram_gate(self, x: Array, key: Array, value: Array, norms: list[Array], eps: float) -> Array:
        out = self.new(x.cols)
        args = struct(
            "NgramGate", size=self.size, x=x, key=key, value=value, out=out, key_norm=norms[0], query_norm=norms[1],
            out_norm=norms[2], cols=value.cols, eps=eps,
        )  # fmt: skip
        self.emit("ngram_gate", args, (x.cols // value.cols, self.rows), ceil_div(value.cols, 4))
        return out

    def conv(
        self,
        x: Array,
        taps: Array,
        state: Array,
        dilation: int = 1,
        head: int = 256,
        unit_cols: int = 0,
        add_to: Array | None = None,
    ) -> Array:
        """SiLU of a causal convolution per column. Each `head` columns below `unit_cols` are scaled to length 1."""
        out = add_to or self.new(x.cols)
        args = struct(
            "Conv", batch=self.batch, x=x, out=out, state=state, taps=taps, cols=x.cols, width=taps.cols // x.cols,
            dilation=dilation, accumulate=bool(add_to), head_cols=head, unit_cols=unit_cols,
        )  # fmt: skip
        self.emit_conv(args)
        return out

    def emit_conv(self, args: Any) -> None:
        self.emit("conv", args, (ceil_div(args.cols, args.head_cols), self.rows), args.head_cols, 4 * args.head_cols)

    def delta(self, **fields: Any) -> Array:
        """The gated delta rule; the fields are those of the `Delta` struct."""
        out = self.new(fields["value_heads"] * fields["value_dim"])
        self.emit_delta(struct("Delta", batch=self.batch, out=out, **fields))
        return out

    def emit_delta(self, args: Any) -> None:
        self.emit("delta", args, (args.value_heads, self.sequences))

    def join(self, embedded: Array, x: Array | None, state: Array, norms: list[Array], eps: float) -> Array:
        out = self.new(2 * state.cols)
        args = struct(
            "MtpInputs", batch=self.batch, embedded=embedded, x=x, state=state, out=out, embedding_norm=norms[0],
            norm=norms[1], cols=embedded.cols, eps=eps,
        )  # fmt: skip
        self.emit("mtp_inputs", args, (state.cols // embedded.cols, self.rows), ceil_div(embedded.cols, 4))
        return out

    def remember(self, x: Array, state: Array) -> None:
        """Makes each sequence's last row its state."""
        self.emit(
            "save_last_row",
            struct("SaveLastRow", batch=self.batch, x=x, state=state, cols=x.cols),
            (self.slices(x.cols), self.rows),
        )

    def gated_norm(self, x: Array, gate: Array, weight: Array, eps: float, silu: bool) -> None:
        args = struct("GatedNorm", size=self.size, x=x, gate=gate, weight=weight, cols=weight.cols, silu=silu, eps=eps)
        self.emit_gated_norm(args, x.cols // weight.cols)

    def emit_gated_norm(self, args: Any, heads: int) -> None:
        self.emit("gated_norm", args, (heads, self.rows), args.cols)

    def angles(self, rope: Rope) -> Array:
        out = self.new(2 * rope.frequencies.cols)
        self.emit("angles", struct("Angles", batch=self.batch, rope=rope.struct(), out=out), (1, self.rows), 64)
        return out

    def rotate(self, kv: Quant, rope: Rope, **fields: Any) -> Array:
        """Norms and rotates queries, which it returns, and keys, which it caches. See the `Rotate` struct."""
        out = self.new(fields["heads"] * fields["dim"])
        args = struct("Rotate", batch=self.batch, rope=rope.struct(), out=out, **fields)
        self.emit(f"rotate<{kv.name}>", args, (args.heads + args.kv_heads, self.rows), args.dim // 2, 8 * args.dim)
        return out

    def index_keys(self, kv: Quant, rope: Rope, **fields: Any) -> None:
        args = struct("IndexKeys", batch=self.batch, rope=rope.struct(), **fields)
        self.emit(f"index_keys<{kv.name}>", args, (1, self.rows), args.dim, 8 * args.dim)

    def index_picks(self, kv: Quant, context: int, **fields: Any) -> Array:
        """Each row's best blocks; the fields are those of the `IndexScores` struct."""
        picks = self.new(fields["budget"])
        with self.buffers.scope():
            scores = self.buffers.rows(rows := min(self.rows, SCORED_ROWS), context // fields["ratio"])
            for first in range(0, self.rows, rows):
                args = struct("IndexScores", batch=self.batch, scores=scores, picks=picks, first_row=first, **fields)
                self.emit_scores(kv, args, rows)
                self.emit("index_picks", args, (1, rows), 1024 if self.thin else 512, 4112)
        return picks

    def emit_scores(self, kv: Quant, args: Any, rows: int) -> None:
        self.emit(f"index_scores<{kv.name}>", args, (self.splits(1), rows), 256, 32 * args.dim)

    def attend(self, kv: Quant, **fields: Any) -> Array:
        """Attention over the cache; the fields are those of the `Attend` struct."""
        heads, dim = fields["heads"], fields["dim"]
        out, splits = self.new(heads * dim), 1 if self.deterministic else self.splits(fields["kv_heads"])
        with self.buffers.scope():
            partial, stats = self.new(heads * splits * dim), self.new(heads * splits * 2)
            args = struct("Attend", batch=self.batch, out=out, partial=partial, stats=stats, splits=splits, **fields)
            self.emit_attend(kv, args)
            if not args.joined:
                self.emit("attend_join", args, (heads, self.rows), dim, 4 * splits)
        return out

    def mirror(self, mirror: KvMirror | None) -> Any:
        """As an argument. The CPU has no use for copies."""
        return None

    def emit_attend(self, kv: Quant, args: Any) -> None:
        self.emit(f"attend<{kv.name}>", args, (args.splits * args.kv_heads, self.rows), 256, 128 * args.dim + 512)

    def combine(self, out: Array, **fields: Any) -> None:
        self.emit_combine(struct("Combine", size=self.size, out=out, cols=out.cols, **fields))

    def emit_combine(self, args: Any) -> None:
        slices = self.slices(args.cols)
        self.emit("combine", args, (slices, self.rows), shared=4 * ceil_div(args.cols, slices))

    def sample(self, logits: Array, **fields: Any) -> None:
        scratch = self.new(4 * logits.cols)
        args = struct("Sample", size=self.size, logits=logits, scratch=scratch, vocabulary=logits.cols, **fields)
        self.emit("sample", args, (1, self.rows), 1024, 4 * ceil_div(logits.cols, 256) + 4)


Hot = KvMirror  # until memory/layout.py has moved
