"""Reads the groups of keys that GGUF defines for all architectures. Each architecture asks for those that it has."""

from dataclasses import replace

from outcrop.kernels.specs import (
    NO_EPILOGUE,
    SINKHORN_STREAMS,
    AttentionSpec,
    DeltaNetSpec,
    Epilogue,
    Function,
    IndexerSpec,
    RouterSpec,
    SinkhornSpec,
)
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.blocks.feed_forward import MoeSpec
from outcrop.models.blocks.residual import StreamSpec
from outcrop.models.blocks.rope import RopeSpec, Yarn, yarn_gain

# The kernels hold these in registers or shared memory.
MAX_HEAD_DIM = 576
MAX_DELTA_KEY_DIM = 1024
MAX_INDEXER_DIM = 512
MAX_EXPERTS = 1024
MAX_TOP_K = 64

MAX_SINKHORN_ROUNDS = 1000
USUAL_ATTENTION_INTERVAL = 4  # Many published files of Qwen3-Next do not state it.


def read_eps(settings: Settings) -> float:
    return settings.real("attention.layer_norm_rms_epsilon")


def read_stream(settings: Settings, gain: float = 1.0) -> StreamSpec:
    return StreamSpec(settings.count("embedding_length"), read_eps(settings), gain)


def read_sinkhorn(settings: Settings) -> SinkhornSpec:
    has_usual_streams = settings.count("hyper_connection.count") == SINKHORN_STREAMS
    settings.require(has_usual_streams, f"its residual does not have {SINKHORN_STREAMS} streams")
    return SinkhornSpec(
        width=settings.count("embedding_length"),
        rounds=settings.count("hyper_connection.sinkhorn_iterations", most=MAX_SINKHORN_ROUNDS),
        eps=settings.real("hyper_connection.epsilon"),
        norm_eps=read_eps(settings),
    )


def read_weighted_indexer(settings: Settings, block_tokens: int, top_blocks: int, rope_pairs: int = 0) -> IndexerSpec:
    dim = settings.count("attention.indexer.key_length", least=max(2 * rope_pairs, 1), most=MAX_INDEXER_DIM)
    settings.require(dim % 8 == 0, "8 does not divide attention.indexer.key_length")
    return IndexerSpec(
        heads=settings.count("attention.indexer.head_count"),
        head_dim=dim,
        block_tokens=block_tokens,
        top_blocks=top_blocks,
        eps=read_eps(settings),
    )


def read_attention(settings: Settings, gated: bool = False) -> AttentionSpec:
    heads = settings.count("attention.head_count")
    kv_heads = settings.count("attention.head_count_kv", heads)
    settings.require(heads % kv_heads == 0, "its query heads do not divide among its key heads")
    head_dim = settings.count("attention.key_length", settings.count("embedding_length") // heads, most=MAX_HEAD_DIM)
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=settings.real("attention.scale", head_dim**-0.5),
        eps=read_eps(settings),
        gated=gated,
    )


def read_rope(
    settings: Settings, head_dim: int, adjacent: bool = False, log_multiplier: float = 0.0, truncates: bool = True
) -> RopeSpec:
    """YaRN makes scores larger. A model takes `log_multiplier` times as much of that back. `truncates` is a default."""
    pairs = settings.count("rope.dimension_count", head_dim, least=2, most=head_dim) // 2
    base = settings.real("rope.freq_base", 10000.0)
    settings.require(base > 1, "rope.freq_base is not above 1")
    scaling = settings.choice("rope.scaling.type", "linear", "yarn", "none")
    factor = 1.0 if scaling == "none" else _read_rope_factor(settings)
    yarn = None
    gain = settings.real("rope.scaling.attn_factor", 1.0)
    if scaling == "yarn":
        yarn = Yarn(
            trained_context=settings.count("rope.scaling.original_context_length", most=1 << 30),
            beta_fast=settings.real("rope.scaling.yarn_beta_fast", 32.0),
            beta_slow=settings.real("rope.scaling.yarn_beta_slow", 1.0),
            truncate=bool(settings.count("rope.scaling.yarn_truncate", truncates, least=0, most=1)),
        )
        usual_gain = yarn_gain(factor, 1) / yarn_gain(factor, log_multiplier)
        gain *= settings.real("rope.scaling.yarn_attn_factor", usual_gain)
    return RopeSpec(pairs, base, adjacent, factor, yarn, gain)


def read_three_axis_rope(layout: Layout, head_dim: int) -> RopeSpec:
    """For text the three axes are the same."""
    spec = read_rope(layout.settings, head_dim)
    if not layout.sees_images:
        return spec
    _, row_pairs, col_pairs, *_ = layout.settings.counts("rope.dimension_sections", 3)
    layout.settings.require(0 < row_pairs <= spec.pairs >= col_pairs, "rope.dimension_sections does not fit its heads")
    return replace(spec, image_pairs=(row_pairs, col_pairs))


def _read_rope_factor(settings: Settings) -> float:
    """Older files have another key for it, or write 0 for no scaling."""
    older = settings.real("rope.scale_linear", 0, least=0)
    factor = settings.real("rope.scaling.factor", older, least=0) or 1.0
    settings.require(factor >= 1e-3, "its rope scaling factor is nearly 0")
    return factor


def read_moe(settings: Settings, shared: bool = False) -> MoeSpec:
    experts = settings.count("expert_count", most=MAX_EXPERTS)
    top_k = settings.count("expert_used_count", most=min(experts, MAX_TOP_K))
    hidden_key = "expert_feed_forward_length" if "expert_feed_forward_length" in settings else "feed_forward_length"
    return MoeSpec(
        router=RouterSpec(experts, top_k),
        hidden=settings.count(hidden_key),
        shared_hidden=settings.count("expert_shared_feed_forward_length") if shared else None,
    )


def read_swiglu_limits(settings: Settings, layer: int) -> tuple[Epilogue, Epilogue]:
    """The gate of a layer's routed experts, and that of its shared expert or dense network. 0 means no limit."""
    own = settings.of_layer(layer)
    routed = own.real("swiglu_clamp_exp", 0, least=0)
    shared = own.real("swiglu_clamp_shexp", routed, least=0)

    def gate(limit: float) -> Epilogue:
        return Epilogue(Function.LIMITED_SWIGLU, limit) if limit else NO_EPILOGUE

    return gate(routed), gate(shared)


def read_delta_net(settings: Settings, silu_gate: bool) -> DeltaNetSpec:
    """GGUF stores a delta net's sizes under the keys of Mamba."""
    value_heads = settings.count("ssm.time_step_rank")
    value_cols = settings.count("ssm.inner_size")
    settings.require(value_cols % value_heads == 0, "its delta net's width does not divide among its heads")
    return DeltaNetSpec(
        key_heads=settings.count("ssm.group_count"),
        key_dim=settings.count("ssm.state_size", most=MAX_DELTA_KEY_DIM),
        value_heads=value_heads,
        value_dim=value_cols // value_heads,
        conv_taps=settings.count("ssm.conv_kernel"),
        silu_gate=silu_gate,
        eps=read_eps(settings),
    )


def sliding_window(settings: Settings, layer: int, period: int) -> int:
    """How many tokens this layer sees, or 0 for all. Unless the file says otherwise, every `period`th sees all."""
    key = "attention.sliding_window_pattern"
    if settings.is_list(key):
        slides = bool(settings.counts(key, layer + 1)[layer])
    else:
        slides = (layer + 1) % settings.count(key, period) != 0
    window = settings.count("attention.sliding_window")
    return window if slides else 0


def is_recurrent(settings: Settings, layer: int) -> bool:
    """Whether this layer of a hybrid model has a delta net in place of attention."""
    if "attention.recurrent_layers" in settings:
        return bool(settings.counts("attention.recurrent_layers", layer + 1)[layer])
    return (layer + 1) % settings.count("full_attention_interval", USUAL_ATTENTION_INTERVAL) != 0
