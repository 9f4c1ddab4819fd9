# scripts/struct_stubs.py writes this file from common/args.h, which explains the fields.

from typing import Generic, TypeAlias, TypeVar, dataclass_transform

from outcrop.kernels.args import Struct
from outcrop.kernels.memory import Array

_Got = TypeVar("_Got")
_Given = TypeVar("_Given")

class _Field(Generic[_Got, _Given]):
    def __get__(self, instance: object, owner: type) -> _Got: ...
    def __set__(self, instance: object, value: _Given) -> None: ...

_Pointer: TypeAlias = _Field[int, Array | int | None]
_View: TypeAlias = _Field[View, View | Array | None]

@dataclass_transform(kw_only_default=True)
class _Struct(Struct): ...

class View(_Struct):
    data: _Pointer
    stride: int

class Row(_Struct):
    position: int
    sequence: int
    first: int
    count: int
    state_in: int
    state_out: int
    mark: int
    image_left: int
    grids: int

class ImageGrid(_Struct):
    start: int
    tokens: int
    cols: int
    rotary: int
    next_rotary: int

class Batch(_Struct):
    size: _Pointer
    rows: _Pointer
    sequences: _Pointer
    pages: _Pointer
    page_stride: int
    grids: _Pointer

class Copy(_Struct):
    source: _Pointer
    target: _Pointer
    bytes: int

class Unpack(_Struct):
    size: _Pointer
    source: _Pointer
    codebooks: _Pointer
    out: _View
    cols: int
    gain: float

class Gather(_Struct):
    size: _Pointer
    index: _Pointer
    x: _View
    out: _View
    cols: int

class Norm(_Struct):
    size: _Pointer
    x: _View
    addend: _View
    inject: _View
    out: _View
    weight: _Pointer
    cols: int
    streams: int
    gain: float
    eps: float

class Epilogue(_Struct):
    size: _Pointer
    order: _Pointer
    experts: _Pointer
    y: _View
    biases: _View
    gains: _View
    cols: int
    gain_cols: int
    function: int
    limit: float

class GatedNorm(_Struct):
    size: _Pointer
    x: _View
    gate: _View
    weight: _Pointer
    cols: int
    silu: int
    eps: float

class NgramGate(_Struct):
    size: _Pointer
    x: _View
    key: _View
    value: _View
    out: _View
    key_norm: _Pointer
    query_norm: _Pointer
    out_norm: _Pointer
    cols: int
    eps: float

class HyperMix(_Struct):
    size: _Pointer
    normed: _View
    gate: _View
    out: _View
    cols: int
    streams: int

class Hyper(_Struct):
    norm: _Field[Norm, Norm | None]
    down: _Pointer
    up: _Pointer
    out: _View
    rank: int
    down_rows: int

class ReadStreams(_Struct):
    size: _Pointer
    x: _View
    out: _View
    mixes: _View
    scales: _Pointer
    biases: _Pointer
    weight: _Pointer
    cols: int
    rounds: int
    eps: float
    norm_eps: float

class WriteStreams(_Struct):
    size: _Pointer
    x: _View
    delta: _View
    mixes: _View
    cols: int

class Conv(_Struct):
    batch: _Field[Batch, Batch | None]
    x: _View
    out: _View
    state: _View
    taps: _Pointer
    cols: int
    width: int
    dilation: int
    accumulate: int
    head_cols: int
    unit_cols: int

class Delta(_Struct):
    batch: _Field[Batch, Batch | None]
    qkv: _View
    beta: _View
    alpha: _View
    out: _View
    state: _View
    rate: _Pointer
    bias: _Pointer
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    group: int
    per_channel: int

class ChannelDecays(_Struct):
    size: _Pointer
    x: _View
    rate: _Pointer
    bias: _Pointer
    cols: int
    head_cols: int
    lowest: float

class DeltaNet(_Struct):
    conv: _Field[Conv, Conv | None]
    delta: _Field[Delta, Delta | None]
    norm: _Field[GatedNorm, GatedNorm | None]

class MtpInputs(_Struct):
    batch: _Field[Batch, Batch | None]
    embedded: _View
    x: _View
    state: _View
    out: _View
    embedding_norm: _Pointer
    norm: _Pointer
    cols: int
    eps: float

class SaveLastRow(_Struct):
    batch: _Field[Batch, Batch | None]
    x: _View
    state: _View
    cols: int

class KvMirror(_Struct):
    cache: _Pointer
    tags: _Pointer
    claims: _Pointer
    cells: int
    ratio: int

class SlidingWindow(_Struct):
    ring: _View
    fresh: _Pointer
    tokens: int
    ring_pages: int
    page_bytes: int

class KeepWindow(_Struct):
    batch: _Field[Batch, Batch | None]
    window: _Field[SlidingWindow, SlidingWindow | None]
    kv_heads: int

class KeptRows(_Struct):
    batch: _Field[Batch, Batch | None]
    window: _Field[SlidingWindow, SlidingWindow | None]
    x: _View
    out: _View
    cols: int

class Rope(_Struct):
    frequencies: _Pointer
    pairs: int
    adjacent: int
    gain: float
    row_pairs: int
    col_pairs: int

class Angles(_Struct):
    batch: _Field[Batch, Batch | None]
    rope: _Field[Rope, Rope | None]
    out: _View
    ahead: int

class Rotate(_Struct):
    batch: _Field[Batch, Batch | None]
    rope: _Field[Rope, Rope | None]
    angles: _View
    q: _View
    k: _View
    v: _View
    out: _View
    q_norm: _Pointer
    k_norm: _Pointer
    cache: _Pointer
    mirror: _Field[KvMirror, KvMirror | None]
    window: _Field[SlidingWindow, SlidingWindow | None]
    heads: int
    kv_heads: int
    dim: int
    norms_values: int
    q_step: int
    scale: float
    eps: float
    temperature: float
    temperature_tokens: int

class RotateLatent(_Struct):
    batch: _Field[Batch, Batch | None]
    rope: _Field[Rope, Rope | None]
    angles: _View
    q: _View
    kv: _View
    out: _View
    norm: _Pointer
    cache: _Pointer
    heads: int
    rank: int
    q_step: int
    scale: float
    eps: float

class IndexKeys(_Struct):
    batch: _Field[Batch, Batch | None]
    rope: _Field[Rope, Rope | None]
    x: _View
    state: _View
    norm: _Pointer
    keys: _Pointer
    dim: int
    ratio: int
    eps: float

class RotateIndexed(_Struct):
    rotate: _Field[Rotate, Rotate | None]
    keys: _Field[IndexKeys, IndexKeys | None]
    queries: _Field[Rotate, Rotate | None]

class IndexScores(_Struct):
    batch: _Field[Batch, Batch | None]
    q: _View
    scores: _View
    keys: _Pointer
    picks: _Pointer
    heads: int
    dim: int
    ratio: int
    budget: int
    first_row: int
    weights: _View

class Compress(_Struct):
    batch: _Field[Batch, Batch | None]
    rope: _Field[Rope, Rope | None]
    values: _View
    gates: _View
    state: _View
    biases: _Pointer
    norm: _Pointer
    cache: _Pointer
    dim: int
    ratio: int
    overlap: int
    eps: float

class RotateTails(_Struct):
    size: _Pointer
    x: _View
    angles: _View
    heads: int
    dim: int
    pairs: int
    sign: float
    norm_gain: float
    eps: float

class StoreShared(_Struct):
    batch: _Field[Batch, Batch | None]
    window: _Field[SlidingWindow, SlidingWindow | None]
    x: _View
    angles: _View
    norm: _Pointer
    dim: int
    pairs: int
    eps: float

class Attend(_Struct):
    batch: _Field[Batch, Batch | None]
    q: _View
    gate: _View
    out: _View
    cache: _Pointer
    mirror: _Field[KvMirror, KvMirror | None]
    window: _Field[SlidingWindow, SlidingWindow | None]
    sinks: _Pointer
    picks: _Pointer
    partial: _Pointer
    stats: _Pointer
    heads: int
    kv_heads: int
    dim: int
    splits: int
    ratio: int
    budget: int
    gate_step: int
    value_dim: int
    joined: int
    two_way: int

class Patch(_Struct):
    row: int
    col: int
    taps: None
    weights: None

class CutPatches(_Struct):
    size: _Pointer
    patches: _Pointer
    pixels: _Pointer
    image_width: _Pointer
    gains: _Pointer
    biases: _Pointer
    out: _View
    side: int

class AddPositions(_Struct):
    size: _Pointer
    patches: _Pointer
    table: _View
    x: _View
    cols: int

class PatchAngles(_Struct):
    size: _Pointer
    patches: _Pointer
    frequencies: _Pointer
    out: _View
    pairs: int
    col_first: int

class LayerNorm(_Struct):
    size: _Pointer
    x: _View
    out: _View
    weight: _Pointer
    bias: _Pointer
    cols: int
    eps: float

class SplitHeads(_Struct):
    size: _Pointer
    qkv: _View
    queries: _View
    angles: _View
    q_norm: _Pointer
    k_norm: _Pointer
    cache: _Pointer
    heads: int
    dim: int
    padded_dim: int
    sections: int
    norms_values: int
    scale: float
    eps: float

class JoinHeads(_Struct):
    size: _Pointer
    x: _View
    out: _View
    heads: int
    dim: int
    padded_dim: int

class PoolRows(_Struct):
    size: _Pointer
    x: _View
    out: _View
    gains: _Pointer
    biases: _Pointer
    cols: int
    group: int

class InsertImages(_Struct):
    batch: _Field[Batch, Batch | None]
    embeddings: _View
    x: _View
    cols: int

class LowRankSlice(_Struct):
    first_col: int
    cols: int
    first_low: int
    rank: int
    first_weight: int

class AddLowRank(_Struct):
    size: _Pointer
    slices: _Pointer
    up: _Pointer
    scale: _Pointer
    low: _View
    y: _View
    team_rows: int

class AddPairs(_Struct):
    size: _Pointer
    order: _Pointer
    scale: _Pointer
    delta: _View
    y: _View
    cols: int
    gain: float

class Job(_Struct):
    weights: _Pointer
    source: _Pointer
    first: int
    count: int
    early: _Pointer
    early_bytes: int

class Routes(_Struct):
    sizes: _Pointer
    jobs: _Pointer
    order: _Pointer
    weights: _Pointer

class ListHeads(_Struct):
    size: _Pointer
    routes: _Field[Routes, Routes | None]
    head_bytes: int
    heads: int
    job_tokens: int

class GemvShape(_Struct):
    block_rows: int
    round_rows: int
    input_bytes: int
    lane_bits: int

class GemmShape(_Struct):
    block_cols: int
    staged_cols: int
    pitch: int
    stages: int
    warp_bits: int
    splits: int

class Matmul(_Struct):
    size: _Pointer
    routes: _Field[Routes, Routes | None]
    weights: int
    codebooks: _Pointer
    x: _View
    y: _View
    mix: _View
    packed: _Pointer
    input_scales: _Pointer
    partial: _Pointer
    arrivals: _Pointer
    rows: int
    cols: int
    pairs_per_row: int
    swiglu: int
    silu_gain: float
    gemv: _Field[GemvShape, GemvShape | None]
    gemm: _Field[GemmShape, GemmShape | None]
    weights_ready: int
    inputs_ready: int

class Exchange(_Struct):
    pinned: _Pointer
    unpinned: _Pointer
    bytes: int

class Mailbox(_Struct):
    request: int
    program: int
    rows: int
    exchange_count: int
    exchanges: None
    abandoned: int
    read: int
    reply: int
    nanoseconds: float
    backlog: int

class Lanes(_Struct):
    hits: int
    pulls: int
    misses: int
    hit_bytes: int
    pull_bytes: int
    miss_bytes: int
    disk_bytes: int
    transfer_ns: int
    cpu_ns: int
    started: int
    arrived: int
    gpu_done: int
    ticket: int
    posted: int
    reading: int
    pulled: float
    moved: int
    failed: int
    cpu_work: float
    credit: float
    backlog: int

class Cost(_Struct):
    pull: float
    cpu: float
    precision: float

class Route(_Struct):
    size: _Pointer
    logits: _View
    ids: _Pointer
    weights: _Pointer
    bias: _Pointer
    experts: int
    top_k: int
    total: float

class ScoreExperts(_Struct):
    size: _Pointer
    logits: _View
    listed: _Pointer
    bias: _Pointer
    experts: int
    top_k: int

class CacheState(_Struct):
    frames: int
    extra_frames: int
    frozen_first: int
    frozen_end: int

class Read(_Struct):
    target: _Pointer
    expert: int

class Ahead(_Struct):
    listed: int
    claimed_pieces: int
    begun: int
    stopped: int

class Tiers(_Struct):
    frames: _Pointer
    stage: _Pointer
    extra: _Pointer
    ram: _Pointer
    transit: _Pointer
    pinned: _Pointer
    frame_of: _Pointer
    ram_of: _Pointer
    heat: _Pointer
    prefetched: _Pointer
    ahead: _Pointer
    listed_ahead: _Pointer
    bytes: int
    frame_stride: int
    stage_frames: int
    ram_frames: int
    pinned_frames: int
    transit_frames: int
    layer: int
    layers: int
    cached: int

class PullAhead(_Struct):
    tiers: _Field[Tiers, Tiers | None]
    cache_state: _Pointer
    experts: int

class Prediction(_Struct):
    experts: None
    count: int
    progress: None
    stopped: int

class ClearPredictions(_Struct):
    predictions: _Pointer
    count: int

class Predicted(_Struct):
    prediction: _Pointer
    stage: _Pointer

class Predict(_Struct):
    size: _Pointer
    x: _View
    scores: _View
    router: _Pointer
    logit_bias: _Pointer
    sigmoid_bias: _Pointer
    softplus_bias: _Pointer
    listed: _Pointer
    tiers: _Field[Tiers, Tiers | None]
    cache_state: _Pointer
    cost: _Pointer
    out: _Field[Predicted, Predicted | None]
    stage_bytes: int
    cols: int
    experts: int
    top_k: int

class Dispatch(_Struct):
    route: _Field[Route, Route | None]
    tiers: _Field[Tiers, Tiers | None]
    predicted: _Field[Predicted, Predicted | None]
    local: _Field[Routes, Routes | None]
    cpu: _Field[Routes, Routes | None]
    x: _View
    cpu_x: _View
    cpu_ids: _Pointer
    cache_state: _Pointer
    cost: _Pointer
    lanes: _Pointer
    mailbox: _Pointer
    pulls: _Pointer
    keeps: _Pointer
    moves: _Pointer
    reads: _Pointer
    read_count: _Pointer
    first_expert: int
    end_expert: int
    short_step: int
    job_tokens: int
    hit_job_tokens: int
    cols: int
    program: int
    pull_share: float

class AwaitExperts(_Struct):
    lanes: _Pointer
    mailbox: _Pointer
    timeout_ns: int

class Move(_Struct):
    size: _Pointer
    copies: _Pointer

class Combine(_Struct):
    size: _Pointer
    weights: _Pointer
    y: _View
    shared: _View
    shared_gate: _View
    cpu_out: _View
    out: _View
    cost: _Pointer
    lanes: _Pointer
    mailbox: _Pointer
    timeout_ns: int
    cols: int
    top_k: int

class Sampler(_Struct):
    key: int
    temperature: float
    top_p: float
    min_p: float
    top_k: int
    adjusted: int
    masked: int

class Adjustment(_Struct):
    token: int
    bias: float
    repeat: float
    penalty: float

class Sample(_Struct):
    size: _Pointer
    samplers: _Pointer
    adjustments: _Pointer
    masks: _Pointer
    logits: _View
    scratch: _View
    tokens: _Pointer
    chances: _Pointer
    vocabulary: int

class CachedRow(_Struct):
    row: int
    used: int
    state: int

class ReadRows(_Struct):
    index: _Pointer
    count: _Pointer
    out: _Pointer
    offset: int
    failed: _Pointer
    entries: _Pointer
    cached: _Pointer
    started: _Pointer
    sets: int
    file: int
    direct: int
    bytes: int

class Source(_Struct):
    offset: int
    bytes: int
    at: int
    file: int
    direct: int

class ReadExperts(_Struct):
    sources: _Pointer
    reads: _Pointer
    size: _Pointer
    failed: _Pointer
    parts: int
    ahead: int
    keep: int
