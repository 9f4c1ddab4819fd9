"""Turns kernels' arguments into launches: which kernel runs, and on what grid."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.args import constant
from outcrop.kernels.capabilities import Capabilities
from outcrop.kernels.constants import Constants
from outcrop.kernels.matmul import Matmul
from outcrop.kernels.memory import Array, Linear, Region, ceil_div, round_up
from outcrop.kernels.table import Args, Kernel, Launch

SHORT_STEP_ROWS = 32  # A step of up to this many rows is bound by reading weights, and a longer one by arithmetic.
MAX_THREADS = 1024
FLOAT_BYTES = 4

_COPY_BYTES_PER_TEAM = 16384
_INDEX_PICKS_BYTES = constant("INDEX_PICKS_BYTES")
_DISPATCH_FIXED_BYTES = constant("DISPATCH_FIXED_BYTES")
_DISPATCH_EXPERT_BYTES = constant("DISPATCH_EXPERT_BYTES")


@dataclass(frozen=True)
class Emitter(ABC):
    """Owns the launches of one recording, and hands out its buffers. One thread uses it.

    The methods here choose the portable kernels of common/. Each backend overrides those that it has faster ones for.
    Arguments are not copied, so a later change to a struct reaches every launch that was given it.
    """

    capabilities: Capabilities
    rows: int  # The step's bucket. At most this many rows are in use.
    buffers: Region
    constants: Constants
    deterministic: bool
    launches: list[Launch] = field(default_factory=list)

    @property
    def short_step(self) -> bool:
        return self.rows <= SHORT_STEP_ROWS

    @property
    @abstractmethod
    def job_tokens(self) -> int:
        """The most rows of one expert that a job may hold."""

    def hit_job_tokens(self, experts: int, top_k: int) -> int:
        """The most rows in one job of an expert that is in VRAM already, which several jobs can read cheaply."""
        return self.job_tokens

    @abstractmethod
    def row_slices(self, cols: int) -> int:
        """The number of teams that share one row of elementwise work."""

    @abstractmethod
    def key_splits(self, kv_heads: int) -> int:
        """The number of teams that share one head's keys."""

    @abstractmethod
    def matmul(self, matmul: Matmul) -> None: ...

    def can_run(self, kernel: Kernel[Args]) -> bool:
        return kernel.requires.met_by(self.capabilities)

    def emit(
        self, kernel: Kernel[Args], args: Args, grid: tuple[int, ...], threads: int = 256, shared: int = 0
    ) -> None:
        if not self.can_run(kernel):
            raise ValueError(f"The kernel {kernel.name} cannot run on {self.capabilities}")
        threads = min(round_up(threads, self.capabilities.warp_size), MAX_THREADS)
        # In a long step, kernels that started early would crowd onto the first processors to fall idle.
        self.launches.append(Launch(kernel, args, grid, threads, shared, overlaps=self.short_step))

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Fewer kernels may do what is recorded inside. A result that is used there may then never be stored."""
        yield

    def new(self, cols: int, per_row: int = 1) -> Array:
        """A buffer of floats with `per_row` rows for each row of the step."""
        return self.buffers.rows(self.rows * per_row, cols)

    # ---- Copies and rows

    def copy(self, source: Array, target: Array, nbytes: int) -> None:
        args = structs.Copy(source=source, target=target, bytes=nbytes)
        self.emit(table.COPY, args, (ceil_div(nbytes, _COPY_BYTES_PER_TEAM),))

    def move(self, count: Array | int, copies: Array | int, teams_per_copy: int, at_once: int) -> None:
        """Does the copies of a list that is written only when the step runs."""
        self.emit(table.MOVE, structs.Move(size=count, copies=copies), (teams_per_copy, at_once), 512)

    def unpack(self, quant: Quant, args: structs.Unpack, copies: int) -> None:
        self.emit(table.UNPACK.of(quant), args, (copies, self.rows), 128)

    def insert_images(self, args: structs.InsertImages, copies: int) -> None:
        self.emit(table.INSERT_IMAGES, args, (copies, self.rows))

    def gather(self, args: structs.Gather) -> None:
        self.emit(table.GATHER, args, (1, self.rows), MAX_THREADS)

    def norm(self, args: structs.Norm) -> None:
        self.emit(table.NORM, args, (args.streams, self.rows), ceil_div(args.cols, 4))

    def epilogue(self, args: structs.Epilogue, rows: int) -> None:
        self.emit(table.EPILOGUE, args, (rows, self.row_slices(args.cols)))

    def add_low_rank(self, args: structs.AddLowRank, slices: int) -> None:
        self.emit(table.ADD_LOW_RANK, args, (slices, ceil_div(self.rows, args.team_rows)))

    def add_pairs(self, args: structs.AddPairs, pairs: int) -> None:
        self.emit(table.ADD_PAIRS, args, (pairs,))

    def list_heads(self, args: structs.ListHeads) -> None:
        self.emit(table.LIST_HEADS, args, (args.heads,), self.rows)

    def hyper_mix(self, size: Array, normed: Array, low: Array, up: Linear, out: Array) -> None:
        """out = the mean over the streams of normed * sigmoid(up(silu(low / streams)))"""
        streams = normed.cols // out.cols
        gate = self.new(normed.cols)
        self.matmul(Matmul(size, low, up, gate, silu_gain=1 / streams))
        self.mix_streams(size, normed, gate, out)

    def mix_streams(self, size: Array, normed: Array, gate: Array, out: Array) -> None:
        streams = normed.cols // out.cols
        args = structs.HyperMix(size=size, normed=normed, gate=gate, out=out, cols=out.cols, streams=streams)
        self._emit_sliced(table.HYPER_MIX, args, out.cols)

    def _emit_sliced(self, kernel: Kernel[Args], args: Args, cols: int) -> None:
        """Each team sums its slice of a row in shared memory."""
        slices = self.row_slices(cols)
        self.emit(kernel, args, (slices, self.rows), shared=FLOAT_BYTES * ceil_div(cols, slices))

    def read_streams(self, args: structs.ReadStreams) -> None:
        self.emit(table.READ_STREAMS, args, (1, self.rows), ceil_div(args.cols, 4))

    def write_streams(self, args: structs.WriteStreams) -> None:
        self.emit(table.WRITE_STREAMS, args, (self.row_slices(args.cols), self.rows))

    def ngram_gate(self, args: structs.NgramGate, streams: int) -> None:
        self.emit(table.NGRAM_GATE, args, (streams, self.rows), ceil_div(args.cols, 4))

    def sample(self, args: structs.Sample) -> None:
        shared = FLOAT_BYTES * (ceil_div(args.vocabulary, 256) + 1)
        self.emit(table.SAMPLE, args, (1, self.rows), MAX_THREADS, shared)

    # ---- Recurrent layers

    def conv(self, args: structs.Conv) -> None:
        grid = ceil_div(args.cols, args.head_cols), self.rows
        self.emit(table.CONV, args, grid, args.head_cols, FLOAT_BYTES * args.head_cols)

    def channel_decays(self, args: structs.ChannelDecays) -> None:
        self.emit(table.CHANNEL_DECAYS, args, (self.row_slices(args.cols), self.rows))

    def delta(self, args: structs.Delta, sequences: int) -> None:
        self.emit(table.DELTA, args, (args.value_heads, sequences))

    def gated_norm(self, args: structs.GatedNorm, heads: int) -> None:
        self.emit(table.GATED_NORM, args, (heads, self.rows), args.cols)

    def mtp_inputs(self, args: structs.MtpInputs, streams: int) -> None:
        self.emit(table.MTP_INPUTS, args, (streams, self.rows), ceil_div(args.cols, 4))

    def save_last_row(self, args: structs.SaveLastRow) -> None:
        self.emit(table.SAVE_LAST_ROW, args, (self.row_slices(args.cols), self.rows))

    # ---- Attention

    def angles(self, args: structs.Angles) -> None:
        self.emit(table.ANGLES, args, (1, self.rows), 64)

    def rotate(self, quant: Quant, args: structs.Rotate) -> None:
        grid = args.heads + args.kv_heads, self.rows
        self.emit(table.ROTATE.of(quant), args, grid, args.dim // 2, 2 * FLOAT_BYTES * args.dim)

    def rotate_latent(self, quant: Quant, args: structs.RotateLatent) -> None:
        shared = FLOAT_BYTES * (args.rank + 2 * args.rope.pairs)
        self.emit(table.ROTATE_LATENT.of(quant), args, (args.heads + 1, self.rows), 128, shared)

    def open_window(self, args: structs.KeepWindow, sequences: int) -> None:
        self.emit(table.OPEN_WINDOW, args, (args.kv_heads, sequences), MAX_THREADS)

    def close_window(self, args: structs.KeepWindow, sequences: int) -> None:
        self.emit(table.CLOSE_WINDOW, args, (args.window.ring_pages * args.kv_heads, sequences), MAX_THREADS)

    def keep_rows(self, args: structs.KeptRows) -> None:
        self.emit(table.KEEP_ROWS, args, (self.row_slices(args.cols), self.rows))

    def join_kept_rows(self, args: structs.KeptRows) -> None:
        self.emit(table.JOIN_KEPT_ROWS, args, (self.row_slices(args.cols), self.rows))

    def index_keys(self, quant: Quant, args: structs.IndexKeys) -> None:
        self.emit(table.INDEX_KEYS.of(quant), args, (1, self.rows), args.dim, 2 * FLOAT_BYTES * args.dim)

    def index_scores(self, quant: Quant, args: structs.IndexScores, rows: int) -> None:
        self.emit(table.INDEX_SCORES.of(quant), args, (self.key_splits(1), rows), 256, 32 * args.dim)

    def weighted_index_scores(self, quant: Quant, args: structs.IndexScores, rows: int) -> None:
        Emitter.index_scores(self, quant, args, rows)  # A backend's own kernels for that take no weights.

    def index_picks(self, args: structs.IndexScores, rows: int, signed: bool) -> None:
        kernel = table.INDEX_PICKS_SIGNED if signed else table.INDEX_PICKS
        self.emit(kernel, args, (1, rows), MAX_THREADS if self.short_step else 512, _INDEX_PICKS_BYTES)

    def attend(self, quant: Quant, args: structs.Attend, sequences: int) -> None:
        """Several teams may each take a share of the keys, and then a second kernel joins their results."""
        with self.buffers.scope():
            self.split_keys(args, self.key_splits(args.kv_heads))
            self.attend_splits(quant, args, sequences)
            if not args.joined:
                self.join_splits(args)

    def split_keys(self, args: structs.Attend, splits: int) -> None:
        """Takes the buffers for the splits' results. A deterministic step has one split, whatever is asked."""
        args.splits = 1 if self.deterministic else splits
        args.partial = self.new(args.heads * args.splits * args.value_dim)
        args.stats = self.new(args.heads * args.splits * 2)

    def join_splits(self, args: structs.Attend) -> None:
        self.emit(table.ATTEND_JOIN, args, (args.heads, self.rows), args.value_dim, FLOAT_BYTES * args.splits)

    def attend_splits(self, quant: Quant, args: structs.Attend, sequences: int) -> None:
        """Fills `partial` and `stats`, or else writes `out` and sets `joined`."""
        grid = args.splits * args.kv_heads, self.rows
        self.emit(table.ATTEND.of(quant), args, grid, 256, 64 * args.dim + 512)

    def attend_shared(self, quant: Quant, args: structs.Attend) -> None:
        """`attend` for one vector that is the key and the values of all heads."""
        with self.buffers.scope():
            self.split_keys(args, self.key_splits(1))
            self.attend_shared_splits(quant, args)
            self.join_splits(args)

    def attend_shared_splits(self, quant: Quant, args: structs.Attend) -> None:
        self.emit(table.ATTEND_SHARED.of(quant), args, (args.splits, self.rows), 256, 32 * args.dim + 512)

    # ---- Experts

    def score_experts(self, args: structs.ScoreExperts) -> None:
        self.emit(table.SCORE_EXPERTS, args, (1, self.rows), args.experts, FLOAT_BYTES * (args.experts + args.top_k))

    def dispatch(self, args: structs.Dispatch) -> None:
        """In a short step the one team of the dispatch kernel also chooses the experts, which saves a launch."""
        if not self.short_step:
            self.emit(table.ROUTE, args.route, (1, self.rows), 32)
        shared = _DISPATCH_FIXED_BYTES + _DISPATCH_EXPERT_BYTES * args.route.experts
        self.emit(table.DISPATCH, args, (1,), 512 if self.short_step else MAX_THREADS, shared)

    def await_experts(self, args: structs.AwaitExperts) -> None:
        self.emit(table.AWAIT_EXPERTS, args, (1,), 32)

    def combine(self, args: structs.Combine) -> None:
        self._emit_sliced(table.COMBINE, args, args.cols)
