"""Every kernel, with what Python must know to compile and launch it. A test compares the table with the sources."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Generic, Self, TypeVar

from outcrop.files.gguf import QUANTS, Quant
from outcrop.kernels import structs
from outcrop.kernels.args import Struct
from outcrop.kernels.capabilities import Capabilities

Args = TypeVar("Args", bound=Struct)


class Requires(Enum):
    """What a kernel needs of its device."""

    NOTHING = auto()  # It is in common/, and runs anywhere.
    HOST = auto()  # It is in cpu/, and uses the CPU's vectors or files.
    WARPS = auto()  # It is in cuda/, and is written for warps of 32 threads.
    MATRIX_CORES = auto()  # It is in cuda/, and multiplies on tensor cores.

    def met_by(self, device: Capabilities) -> bool:
        match self:
            case Requires.NOTHING:
                return True
            case Requires.HOST:
                return not device.has_vram
            case Requires.WARPS:
                return device.warp_size == 32
            case Requires.MATRIX_CORES:
                return device.matrix_cores


class Branch(Enum):
    """A program has one branch, whose kernels run in order, and end before it does.

    A device that cannot run two kernels at once runs all launches in the order of their list.
    """

    NONE = auto()
    BESIDE = auto()  # The kernel follows all earlier launches, and runs on the branch, beside the later ones.
    ENDS = auto()  # The launch after this kernel waits for the branch too.


@dataclass(frozen=True)
class Kernel(Generic[Args]):
    """A function `void name(const Args&, Team)` of the native sources."""

    name: str
    args: type[Args]
    requires: Requires = Requires.NOTHING
    formats: tuple[str, ...] = ()
    """If there are any, its first template argument is one of these."""
    waits_itself: bool = False
    """It fetches weights first, and then calls `await_inputs` or its like. For others the GPU's entry point waits."""
    resident_blocks: int = 1
    """That many blocks of 256 threads must fit on one of the GPU's processors, which limits their registers."""
    max_registers: int | None = None
    """A limit for each thread in place of `resident_blocks`, so that it fits beside the kernels that it overlaps."""
    branch: Branch = Branch.NONE
    prefers_shared_memory: bool = False
    """A processor divides its memory between L1 and shared memory only when it is idle. This kernel asks for the
    smallest L1, so that those which need much shared memory can start beside it."""
    template: tuple[str | int, ...] = ()
    """The template arguments, which `of` fills in."""

    def takes(self, quant: Quant) -> bool:
        return quant.name in self.formats

    def of(self, *arguments: Quant | int) -> Self:
        """One instance of the template."""
        template = tuple(each.name if isinstance(each, Quant) else each for each in arguments)
        if self.formats and template[0] not in self.formats:
            raise ValueError(f"The kernel {self.name} does not take {template[0]}")
        return replace(self, template=template)

    @property
    def function(self) -> str:
        """Its name in C++, with the template arguments."""
        return f"{self.name}<{', '.join(map(str, self.template))}>" if self.template else self.name


@dataclass(frozen=True)
class Launch:
    kernel: Kernel[Any]
    args: Struct
    grid: tuple[int, ...]  # The number of teams along each axis.
    threads: int = 256  # A GPU runs each team on this many threads. The CPU runs it on one.
    shared: int = 0  # Each team gets this many bytes of shared memory.
    overlaps: bool = False  # It may start while the launch before it is ending, if the device can do that.

    def __post_init__(self) -> None:
        if type(self.args) is not self.kernel.args:
            raise TypeError(f"The kernel {self.kernel.name} does not take a {type(self.args).__name__}")

    @property
    def function(self) -> str:
        return self.kernel.function


_WEIGHTS = tuple(QUANTS)
_FLOATS = ("F32", "F16", "BF16")
_QUANTISED = tuple(name for name in _WEIGHTS if name not in _FLOATS)
_COARSE = tuple(name for name in _QUANTISED if name != "Q8_0")  # These have fewer than 8 bits.
_KV = ("F16", "F32", "Q8_0")
_HALF_KV = ("F16", "Q8_0")  # These are read as halves.
_PLAIN_KV = ("F16", "F32")

# ---- Copies and rows

COPY = Kernel("copy", structs.Copy)
MOVE = Kernel("move", structs.Move)
PROBE = Kernel("probe", structs.Copy)
UNPACK = Kernel("unpack", structs.Unpack, formats=_WEIGHTS)
GATHER = Kernel("gather", structs.Gather)
NORM = Kernel("norm", structs.Norm)
NORM_VEC4 = Kernel("norm_vec4", structs.Norm, Requires.WARPS, waits_itself=True)
HYPER_MIX = Kernel("hyper_mix", structs.HyperMix)
HYPER_DOWN = Kernel("hyper_down", structs.Hyper, Requires.WARPS, waits_itself=True, max_registers=96)
HYPER_UP = Kernel("hyper_up", structs.Hyper, Requires.WARPS, waits_itself=True, max_registers=96)
READ_STREAMS = Kernel("read_streams", structs.ReadStreams)
READ_STREAMS_VEC4 = Kernel("read_streams_vec4", structs.ReadStreams, Requires.WARPS, waits_itself=True)
WRITE_STREAMS = Kernel("write_streams", structs.WriteStreams)
NGRAM_GATE = Kernel("ngram_gate", structs.NgramGate)
EPILOGUE = Kernel("epilogue", structs.Epilogue)
SAMPLE = Kernel("sample", structs.Sample)
START_ROWS = Kernel("start_rows", structs.ReadRows, Requires.HOST)
FETCH_ROWS = Kernel("fetch_rows", structs.ReadRows, Requires.HOST)
READ_ROWS = Kernel("read_rows", structs.ReadRows, Requires.HOST)

# ---- Matmuls

CPU_PACK_INPUTS = Kernel("pack_inputs", structs.Matmul, Requires.HOST, _WEIGHTS)
CPU_MATMUL = Kernel("matmul", structs.Matmul, Requires.HOST, _WEIGHTS)
GEMV = Kernel("gemv", structs.Matmul, Requires.WARPS, _WEIGHTS, waits_itself=True, resident_blocks=4)
GEMV_ROUNDS = Kernel("gemv_rounds", structs.Matmul, Requires.WARPS, _WEIGHTS, waits_itself=True, resident_blocks=4)
GEMV_STREAM = Kernel("gemv_stream", structs.Matmul, Requires.WARPS, _QUANTISED, waits_itself=True, max_registers=88)
GEMM_SMALL = Kernel("gemm_small", structs.Matmul, Requires.MATRIX_CORES, _WEIGHTS, waits_itself=True, resident_blocks=3)
GEMM_FP16 = Kernel("gemm_fp16", structs.Matmul, Requires.MATRIX_CORES, _WEIGHTS, resident_blocks=2)
GEMM_INT8 = Kernel("gemm_int8", structs.Matmul, Requires.MATRIX_CORES, _COARSE, resident_blocks=2)
PACK_FP16_INPUTS = Kernel("pack_fp16_inputs", structs.Matmul, Requires.WARPS)
PACK_INT8_INPUTS = Kernel("pack_int8_inputs", structs.Matmul, Requires.WARPS)
SIMT_GEMM = Kernel("simt_gemm", structs.Matmul, Requires.WARPS, _WEIGHTS, resident_blocks=2)
PACK_SIMT_INPUTS = Kernel("pack_simt_inputs", structs.Matmul, Requires.WARPS)
SUM_SPLITS = Kernel("sum_splits", structs.Matmul, Requires.WARPS)
LIST_HEADS = Kernel("list_heads", structs.ListHeads)
MATMUL_EXACT = Kernel("matmul_exact", structs.Matmul, Requires.WARPS, _FLOATS, resident_blocks=2)

# ---- Recurrent layers

CONV = Kernel("conv", structs.Conv)
CONV_VEC4 = Kernel("conv_vec4", structs.Conv, Requires.WARPS, waits_itself=True)
CHANNEL_DECAYS = Kernel("channel_decays", structs.ChannelDecays)
DELTA = Kernel("delta", structs.Delta)
DELTA_VECTORS = Kernel("delta_vectors", structs.Delta, Requires.HOST)
DELTA_COLUMNS = Kernel("delta_columns", structs.Delta, Requires.WARPS, waits_itself=True)
DELTA_CHUNKS = Kernel("delta_chunks", structs.Delta, Requires.MATRIX_CORES)
CHANNEL_CHUNKS = Kernel("channel_chunks", structs.Delta, Requires.MATRIX_CORES)
DELTA_NET = Kernel("delta_net", structs.DeltaNet, Requires.WARPS, waits_itself=True, max_registers=112)
GATED_NORM = Kernel("gated_norm", structs.GatedNorm)
GATED_NORM_VEC4 = Kernel("gated_norm_vec4", structs.GatedNorm, Requires.WARPS, waits_itself=True)
MTP_INPUTS = Kernel("mtp_inputs", structs.MtpInputs)
SAVE_LAST_ROW = Kernel("save_last_row", structs.SaveLastRow)

# ---- Attention

ANGLES = Kernel("angles", structs.Angles)
ROTATE = Kernel("rotate", structs.Rotate, formats=_KV)
ROTATE_LATENT = Kernel("rotate_latent", structs.RotateLatent, formats=_KV)
OPEN_WINDOW = Kernel("open_window", structs.KeepWindow)
CLOSE_WINDOW = Kernel("close_window", structs.KeepWindow)
KEEP_ROWS = Kernel("keep_rows", structs.KeptRows)
JOIN_KEPT_ROWS = Kernel("join_kept_rows", structs.KeptRows)
ROTATE_INDEXED = Kernel("rotate_indexed", structs.RotateIndexed, Requires.WARPS, _KV)
INDEX_KEYS = Kernel("index_keys", structs.IndexKeys, formats=_PLAIN_KV)
INDEX_SCORES = Kernel("index_scores", structs.IndexScores, formats=_PLAIN_KV)
INDEX_TILES = Kernel("index_tiles", structs.IndexScores, Requires.MATRIX_CORES)
SIMT_INDEX_SCORES = Kernel("simt_index_scores", structs.IndexScores, Requires.WARPS, _PLAIN_KV)
INDEX_PICKS = Kernel("index_picks", structs.IndexScores)
ATTEND = Kernel("attend", structs.Attend, formats=_KV)
ATTEND_VECTORS = Kernel("attend_vectors", structs.Attend, Requires.HOST, _KV)
FLASH_ATTENTION = Kernel("flash_attention", structs.Attend, Requires.MATRIX_CORES, _HALF_KV)
SPARSE_ATTENTION = Kernel("sparse_attention", structs.Attend, Requires.MATRIX_CORES, _HALF_KV)
SIMT_ATTENTION = Kernel("simt_attention", structs.Attend, Requires.WARPS, _KV)
ATTEND_JOIN = Kernel("attend_join", structs.Attend)
ATTEND_JOIN_WARPS = Kernel("attend_join_warps", structs.Attend, Requires.WARPS)
CLAIM_MIRROR_BLOCKS = Kernel("claim_mirror_blocks", structs.Attend, Requires.WARPS)
MIRROR_BLOCKS = Kernel("mirror_blocks", structs.Attend, Requires.WARPS, _KV)
MIRROR_PAGES = Kernel("mirror_pages", structs.Attend, Requires.WARPS, _KV)

# ---- Attention to one shared vector, and its indexer

COMPRESS = Kernel("compress", structs.Compress, formats=_KV)
ROTATE_TAILS = Kernel("rotate_tails", structs.RotateTails)
STORE_SHARED = Kernel("store_shared", structs.StoreShared, formats=_KV)
INDEX_HEADS = Kernel("index_heads", structs.IndexScores, Requires.MATRIX_CORES)
INDEX_PICKS_SIGNED = Kernel("index_picks_signed", structs.IndexScores)
ATTEND_SHARED = Kernel("attend_shared", structs.Attend, formats=_KV)
ATTEND_SHARED_VECTORS = Kernel("attend_shared_vectors", structs.Attend, Requires.HOST, _KV)
SHARED_ATTENTION = Kernel("shared_attention", structs.Attend, Requires.MATRIX_CORES, _HALF_KV)
SIMT_SHARED_ATTENTION = Kernel("simt_shared_attention", structs.Attend, Requires.WARPS, _KV)

# ---- Vision towers

CUT_PATCHES = Kernel("cut_patches", structs.CutPatches)
ADD_POSITIONS = Kernel("add_positions", structs.AddPositions)
PATCH_ANGLES = Kernel("patch_angles", structs.PatchAngles)
LAYER_NORM = Kernel("layer_norm", structs.LayerNorm)
SPLIT_HEADS = Kernel("split_heads", structs.SplitHeads, formats=_PLAIN_KV)
JOIN_HEADS = Kernel("join_heads", structs.JoinHeads)
POOL_ROWS = Kernel("pool_rows", structs.PoolRows)
INSERT_IMAGES = Kernel("insert_images", structs.InsertImages)

# ---- LoRA adapters

ADD_LOW_RANK = Kernel("add_low_rank", structs.AddLowRank, waits_itself=True)
ADD_PAIRS = Kernel("add_pairs", structs.AddPairs)

# ---- Experts

SCORE_EXPERTS = Kernel("score_experts", structs.ScoreExperts)
ROUTE = Kernel("route", structs.Route)
PULL_AHEAD = Kernel("pull_ahead", structs.PullAhead, Requires.WARPS, branch=Branch.BESIDE)
STOP_PULLING_AHEAD = Kernel("stop_pulling_ahead", structs.PullAhead, Requires.WARPS, branch=Branch.ENDS)
CLEAR_PREDICTIONS = Kernel("clear_predictions", structs.ClearPredictions, Requires.WARPS)
PREDICT_ROUTES = Kernel(
    "predict_routes", structs.Predict, Requires.WARPS, _FLOATS, branch=Branch.BESIDE, prefers_shared_memory=True
)
PULL_PREDICTED = Kernel(
    "pull_predicted",
    structs.Predict,
    Requires.WARPS,
    max_registers=64,
    branch=Branch.BESIDE,
    prefers_shared_memory=True,
)
DISPATCH = Kernel("dispatch", structs.Dispatch, waits_itself=True)
READ_EXPERTS = Kernel("read_experts", structs.ReadExperts, Requires.HOST)
ANNOUNCE_READS = Kernel("announce_reads", structs.AwaitExperts, Requires.HOST)
AWAIT_READS = Kernel("await_reads", structs.AwaitExperts, Requires.HOST)
AWAIT_REPLY = Kernel("await_reply", structs.AwaitExperts, Requires.HOST)
END_GPU_LANE = Kernel("end_gpu_lane", structs.AwaitExperts)
AWAIT_EXPERTS = Kernel("await_experts", structs.AwaitExperts)
COMBINE = Kernel("combine", structs.Combine)
COMBINE_VEC4 = Kernel("combine_vec4", structs.Combine, Requires.WARPS, waits_itself=True)

KERNELS: tuple[Kernel[Any], ...] = tuple(value for value in globals().values() if isinstance(value, Kernel))
