"""What models tell the operations: specs, which are plain numbers, and records of the arrays that belong together."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from outcrop.files.gguf import Quant
from outcrop.kernels.args import PAGE, constant
from outcrop.kernels.memory import Array, Linear, Region, ceil_div, round_up

POOL_SUMS = constant("POOL_SUMS")
SINKHORN_STREAMS = constant("HYPER_STREAMS")


class Activation(Enum):
    """What a matmul applies to its input first."""

    NONE = auto()
    SWIGLU = auto()  # The input is [gate | up], and becomes silu(gate) * up.


class Function(IntEnum):
    """What an epilogue does last. args.h has the formulas."""

    NONE = 0
    GEGLU = constant("GEGLU")
    CLAMPED_SWIGLU = constant("CLAMPED_SWIGLU")
    LIMITED_SWIGLU = constant("LIMITED_SWIGLU")
    SOFT_CAP = constant("SOFT_CAP")
    GELU = constant("GELU")
    EXACT_GELU = constant("EXACT_GELU")


@dataclass(frozen=True)
class Epilogue:
    """What is done to a matmul's results: function(y * gain + bias). For experts, the arrays have a row for each."""

    function: Function = Function.NONE
    limit: float = 0.0
    biases: Array | None = None
    gains: Array | None = None  # It has one column, or one for the gate and one for up.

    @property
    def next_activation(self) -> Activation:
        """What a gated network's second matmul has left to do, if this follows its first."""
        return Activation.NONE if self.gates else Activation.SWIGLU

    @property
    def gates(self) -> bool:
        """Whether it turns [gate | up] into half as many values, so that the next matmul needs no activation."""
        return self.function in (Function.GEGLU, Function.CLAMPED_SWIGLU, Function.LIMITED_SWIGLU)


NO_EPILOGUE = Epilogue()

# ---- Attention


@dataclass(frozen=True)
class Rope:
    frequencies: Array
    adjacent: bool  # The pairs are (2i, 2i + 1), and otherwise (i, i + pairs).
    gain: float = 1.0
    row_pairs: int = 0  # These two give an image's tokens positions on three axes. See `Rope` in args.h.
    col_pairs: int = 0
    ahead: int = 0  # A row is rotated as if it stood so many positions later.


NO_ROPE = Rope(Array(Region(), 0), adjacent=True)  # It has no pairs.


@dataclass(frozen=True)
class Angles:
    """The cosines and then the sines of each row's position."""

    rope: Rope
    values: Array


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # It multiplies the scores.
    eps: float  # It belongs to the norms of queries and keys, if there are any.
    gated: bool = False  # Each head's query is followed by as many values, whose sigmoids scale its output.
    # Scores are also multiplied by 1 + temperature * log(1 + position // temperature_tokens).
    temperature: float = 0.0
    temperature_tokens: int = 1
    window: int = 0  # Unless it is 0, a token sees only so many, itself among them.
    norms_values: bool = False  # Each head's values get an RMS norm without weights.
    values_are_keys: bool = False  # One projection gives both, before their norms.
    latent_rank: int = 0  # Unless it is 0, the values are the first so many numbers of the key.
    two_way: bool = False  # A token of an image also sees the rest of that image.

    @property
    def value_dim(self) -> int:
        return self.latent_rank or self.head_dim

    @property
    def query_stride(self) -> int:
        """The number of values from one head's query to the next."""
        return 2 * self.head_dim if self.gated else self.head_dim

    @property
    def widths(self) -> tuple[int, int, int]:
        """The number of columns of the queries, the keys and the values."""
        kv_cols = self.kv_heads * self.head_dim
        return self.heads * self.query_stride, kv_cols, 0 if self.values_are_keys else kv_cols


@dataclass(frozen=True)
class IndexerSpec:
    """Sparse attention scores each complete block of tokens by its pooled key, and reads only the best blocks."""

    heads: int
    head_dim: int
    block_tokens: int
    top_blocks: int
    eps: float

    @property
    def widths(self) -> tuple[int, int]:
        """The number of columns of the queries and of the key, which all heads share."""
        return self.heads * self.head_dim, self.head_dim


@dataclass(frozen=True)
class QkNorms:
    """The weights of the norm of each query head, and of each key head."""

    query: Array
    key: Array


@dataclass(frozen=True)
class KvMirror:
    """Copies in VRAM of the recently read blocks of a KV cache that lies in RAM. See `KvMirror` in args.h."""

    cache: Array
    tags: Array
    claims: Array
    cells: int
    ratio: int


@dataclass(frozen=True)
class KvCache:
    pages: Array  # Under a sliding window they are a ring in the recurrent state.
    quant: Quant
    mirror: KvMirror | None = None


ROW_RING_WINDOW = 2  # In a ring of rows, a token sees its own and the one before.


def ring_pages(window: int) -> int:
    """The pages that hold what the next token can see, and a page's worth of tokens from that one on."""
    return ceil_div(window - 1, PAGE) + 1


def cached_bytes(quant: Quant, values: int) -> int:
    """The size of one head's entry of so many numbers for one token. See `KvEntry` in common/kv_cache.h."""
    if quant.block == 1:
        return quant.nbytes(values)
    scales = ceil_div(values, 32)
    return round_up(values + 2 * scales, 8)


def compressed_bytes(quant: Quant, values: int) -> int:
    """The room for one of a compressor's entries. See common/compressor.h."""
    return round_up(cached_bytes(quant, values), constant("COMPRESSED_ALIGNMENT"))


@dataclass(frozen=True)
class IndexCache:
    keys: Array  # The pages hold one key for each complete block.
    quant: Quant
    open_block: Array  # The keys of the incomplete block are recurrent state.
    context: int  # A sequence has at most this many tokens.


@dataclass(frozen=True)
class AttentionInput:
    spec: AttentionSpec
    qkv: Array  # Its columns are divided as `spec.widths` says.
    norms: QkNorms | None
    cache: KvCache


@dataclass(frozen=True)
class LatentInput:
    spec: AttentionSpec
    q: Array  # Each head ends with its rotated part.
    kv: Array  # The latent vector, and then the rotated part of the key.
    norm: Array
    cache: KvCache


@dataclass(frozen=True)
class IndexerInput:
    spec: IndexerSpec
    qk: Array  # Its columns are divided as `spec.widths` says.
    norms: QkNorms
    cache: IndexCache


@dataclass(frozen=True)
class Picks:
    """The blocks that each row attends to."""

    spec: IndexerSpec
    blocks: Array


@dataclass(frozen=True)
class CompressorSpec:
    """A compressor pools each block of tokens into one entry. See common/compressor.h."""

    dim: int
    block_tokens: int
    overlaps: bool  # An entry also pools the block before its own.
    eps: float

    @property
    def cols(self) -> int:
        """A token has so many values, and as many gates."""
        return 2 * self.dim if self.overlaps else self.dim

    @property
    def state_cols(self) -> int:
        return POOL_SUMS * self.cols


@dataclass(frozen=True)
class Compressor:
    spec: CompressorSpec
    biases: Array  # They are added to the gates, by a token's place in its block.
    norm: Array | None
    open_entries: Array  # The sums of the unfinished entries are recurrent state.
    cache: KvCache


# ---- Recurrent layers


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each column, followed by SiLU."""

    taps: Array  # [column, tap], with the oldest tap first.
    recent: Array  # The inputs that later rows still need are recurrent state.
    dilation: int = 1


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_taps: int
    silu_gate: bool  # The output's gate is a SiLU, and otherwise a sigmoid.
    eps: float
    group: int = 1  # So many neighbouring value heads share a key head. With 1, they take the key heads in turn.

    @property
    def qk_cols(self) -> int:
        return 2 * self.key_heads * self.key_dim

    @property
    def value_cols(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """The number of columns of [queries | keys | values], of the output's gate, of beta and of alpha."""
        return self.qk_cols + self.value_cols, self.value_cols, self.value_heads, self.value_heads


@dataclass(frozen=True)
class DeltaRule:
    """Each head's state decays by exp(rate * softplus(alpha + bias)) before a token is written into it.

    With `lowest`, alpha and the bias have a number for each key of each head, and that key's part of the state decays
    by exp(lowest * sigmoid(-rate * (alpha + bias))).
    """

    rate: Array
    bias: Array
    state: Array  # [value head, value, key]
    lowest: float | None = None


# ---- Residual streams


@dataclass(frozen=True)
class HyperSpec:
    """A residual of several streams, which hyper-connections read and write."""

    width: int  # Each stream has this many columns.
    streams: int
    rank: int
    eps: float

    @property
    def cols(self) -> int:
        return self.streams * self.width

    @property
    def low_cols(self) -> int:
        """The down projection gives the low-rank values, and then each stream's weight for the next write."""
        return self.rank + self.streams


@dataclass(frozen=True)
class HyperWeights:
    norm: Array
    down: Linear
    up: Linear


@dataclass(frozen=True)
class SinkhornSpec:
    """A residual of four streams, which Sinkhorn hyper-connections read and write. See common/sinkhorn.h."""

    width: int  # Each stream has this many columns.
    rounds: int
    eps: float
    norm_eps: float

    @property
    def cols(self) -> int:
        return SINKHORN_STREAMS * self.width

    @property
    def mix_cols(self) -> int:
        return (2 + SINKHORN_STREAMS) * SINKHORN_STREAMS


@dataclass(frozen=True)
class SinkhornWeights:
    """What gives a row's mixes. A connection that no block follows has only those for reading."""

    matrix: Linear
    scales: Array
    biases: Array


@dataclass(frozen=True)
class NgramNorms:
    key: Array
    query: Array
    output: Array


@dataclass(frozen=True)
class MtpNorms:
    embedding: Array
    hidden: Array


# ---- Experts


@dataclass(frozen=True)
class RouterSpec:
    """Each token takes the `top_k` experts with the highest logits, weighted by the softmax of those logits."""

    experts: int
    top_k: int
    total: float = 1.0  # The weights add up to this.
    bias: Array | None = None  # With it, sigmoid(logit) + bias chooses the experts, and the sigmoid weights them.


@dataclass(frozen=True)
class SharedExpert:
    """An expert that every token uses. If there is a `gate`, the sigmoid of its one column scales the output."""

    gate_up: Linear
    down: Linear
    gate: Array | None
    after_gate_up: Epilogue = NO_EPILOGUE


# ---- Sampling


@dataclass(frozen=True)
class SampleBuffers:
    """Each has an entry for every row of the logits. See `Sample` in args.h."""

    samplers: Array
    adjustments: Array
    masks: Array | None  # It may be None only if no sampler is masked.
    tokens: Array
    probabilities: Array | None = None
