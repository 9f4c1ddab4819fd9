"""Gemma 4: sliding windows in most layers, norms on both sides of a block, and experts beside a dense network."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from outcrop.files.locate import head_is_no_model
from outcrop.files.safetensors import Fields
from outcrop.kernels.memory import Array
from outcrop.kernels.specs import NO_EPILOGUE, AttentionSpec, Epilogue, Function
from outcrop.memory.layout import Layout
from outcrop.memory.settings import Settings
from outcrop.models.architecture import ASSISTANT_KEYS, Architecture
from outcrop.models.blocks.assistant import Assistant
from outcrop.models.blocks.attention import Attention, BorrowedAttention, Extras
from outcrop.models.blocks.embedding import Embedding, output_weights
from outcrop.models.blocks.feed_forward import FeedForward, Moe, dense_network
from outcrop.models.blocks.residual import RmsNorm, Stream, StreamSpec
from outcrop.models.blocks.rope import RopeSpec, declare_rope
from outcrop.models.conversion import Conversion, Keys, Weight, sizes, sliding_keys
from outcrop.models.decoder import Decoder, Layer, Sublayer
from outcrop.models.metadata import MAX_HEAD_DIM, read_attention, read_moe, read_rope, read_stream, sliding_window
from outcrop.models.step import Block, Step

PERIOD = 6
GEGLU = Epilogue(Function.GEGLU)
BRANCH_NORMS = ("ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_2")


class Normed:
    """A block whose output is normed."""

    def __init__(self, layout: Layout, name: str, stream: StreamSpec, block: Block) -> None:
        self._weight = layout.vector(f"{name}.weight", stream.width)
        self._eps = stream.eps
        self._block = block

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        result = step.ops.new(out.cols)
        self._block(step, x, result)
        step.ops.add_norm(result, None, self._weight, self._eps, out=out)


class Branches:
    """A dense network and the experts. They and the router have norms of their own, so x is the residual itself."""

    def __init__(self, layout: Layout, prefix: str, stream: StreamSpec, dense: Block) -> None:
        width = stream.width
        self._eps = stream.eps
        self._dense = Normed(layout, f"{prefix}post_ffw_norm_1", stream, dense)
        self._experts = Moe(layout, prefix, width, replace(read_moe(layout.settings), gate=GEGLU))
        self._norms = {name: layout.vector(f"{prefix}{name}.weight", width) for name in BRANCH_NORMS}
        read_scale = layout.floats(f"{prefix}ffn_gate_inp.scale", width)
        self._norms["router"] = layout.constant(width, lambda: read_scale() / np.float32(math.sqrt(width)))

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        def normed(values: Array, name: str) -> Array:
            return step.ops.add_norm(values, None, self._norms[name], self._eps)

        self._dense(step, normed(x, "ffn_norm"), out)
        routed = step.ops.new(out.cols)
        self._experts(step, normed(x, "pre_ffw_norm_2"), routed, router_input=normed(x, "router"))
        step.ops.add_norm(out, normed(routed, "post_ffw_norm_2"), None, self._eps)


class Scale:
    """Multiplies the whole residual."""

    def __init__(self, layout: Layout, name: str) -> None:
        self._scaling = Epilogue(gains=layout.vector(f"{name}.weight", 1))

    def __call__(self, step: Step, residual: Stream) -> None:
        step.ops.epilogue(residual.settle(), self._scaling)


def _sliding_dim(settings: Settings) -> int:
    return settings.count("attention.key_length_swa", most=MAX_HEAD_DIM)


def _read_attention(layout: Layout, index: int) -> AttentionSpec:
    settings = layout.settings
    spec = read_attention(settings.of_layer(index))
    window = sliding_window(settings, index, PERIOD)
    has_values = layout.has(f"blk.{index}.attn_v.weight") or layout.has(f"blk.{index}.attn_qkv.weight")
    head_dim = _sliding_dim(settings) if window else spec.head_dim
    spec = replace(spec, head_dim=head_dim, scale=1.0, norms_values=True, values_are_keys=not has_values)
    return replace(spec, window=window, two_way=bool(window) and layout.sees_images)


def _layer(layout: Layout, prefix: str, stream: StreamSpec, attention: Block, network: Block) -> Layer[Stream]:
    width = stream.width
    attention_output = Normed(layout, f"{prefix}post_attention_norm", stream, attention)
    read = Stream.settle if isinstance(network, Branches) else RmsNorm(layout, f"{prefix}ffn_norm", width)
    return (
        Sublayer(RmsNorm(layout, f"{prefix}attn_norm", width), attention_output),
        Sublayer(read, Normed(layout, f"{prefix}post_ffw_norm", stream, network)),
        Scale(layout, f"{prefix}layer_output_scale"),
    )


def _assistant(layout: Layout, model: Decoder[Stream], attentions: Mapping[int, Attention]) -> Assistant:
    """Each of its layers reads the KV of the model's last layer of the same kind: with a sliding window, or without."""
    settings = layout.settings.of_group(ASSISTANT_KEYS)
    stream = read_stream(settings)
    last_of_kind = {bool(attention.spec.window): index for index, attention in attentions.items()}
    layout.last_layers = range(min(last_of_kind.values()), layout.layers)

    def layer(index: int) -> Layer[Stream]:
        own = settings.of_layer(index)
        prefix = f"blk.{layout.layers + index}."
        slides = bool(sliding_window(settings, index, PERIOD))
        settings.require(slides in last_of_kind, f"it has no layer whose KV {prefix} can read")
        lender = attentions[last_of_kind[slides]]
        attention = BorrowedAttention(layout, prefix, stream.width, own.count("attention.head_count"), lender)
        network = FeedForward(layout, prefix, stream.width, own.count("feed_forward_length"), gate=GEGLU)
        return _layer(layout, prefix, stream, attention, network)

    return Assistant(layout, model, stream, lambda: [layer(index) for index in range(layout.file.mtp_layers)])


def build(layout: Layout) -> Decoder[Stream]:
    layout.declare_only_rings()
    settings = layout.settings
    settings.refuse_keys("attention.shared_kv_layers", "embedding_length_per_layer_input")  # E2B and E4B have these.
    stream = read_stream(settings)
    width = stream.width
    attentions: dict[int, Attention] = {}

    def layer(index: int) -> Layer[Stream]:
        prefix = f"blk.{index}."
        attentions[index] = Attention(layout, prefix, width, _read_attention(layout, index), Extras(qk_norm=True))
        hidden = settings.of_layer(index).count("feed_forward_length")
        network = dense_network(layout, prefix, width, hidden, gate=GEGLU)
        if layout.has(f"{prefix}ffn_gate_inp.weight"):
            network = Branches(layout, prefix, stream, network)
        return _layer(layout, prefix, stream, attentions[index], network)

    sliding_dim = _sliding_dim(settings)
    sliding_pairs = settings.count("rope.dimension_count_swa", sliding_dim, least=2, most=sliding_dim) // 2
    sliding_rope = RopeSpec(sliding_pairs, settings.real("rope.freq_base_swa", 1e4, least=1), adjacent=False)
    cap = settings.real("final_logit_softcapping", 0, least=0)
    embedding = Embedding(layout, width, gain=math.sqrt(width))
    model = Decoder(
        embedding=embedding,
        rope=declare_rope(layout, read_rope(settings, settings.count("attention.key_length", most=MAX_HEAD_DIM))),
        sliding_rope=declare_rope(layout, sliding_rope, divided=False),
        open_residual=stream.open,
        layers=[layer(index) for index in layout.own_layers],
        final_read=RmsNorm(layout, "output_norm", width),
        output=output_weights(layout, embedding),
        after_output=Epilogue(Function.SOFT_CAP, cap) if cap else NO_EPILOGUE,
    )
    return replace(model, draft_head=_assistant(layout, model, attentions)) if layout.has_mtp_head else model


# Conversion

NO_ROTATION = 1e30  # A frequency that is divided by this turns nothing.


def _normalise(config: Fields) -> Fields:
    """The shared code sees the global layers. Newer versions of transformers list those layers' sizes one by one."""
    own: Fields = next(iter(config.get("per_layer_config", {}).values()), {})
    kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    return config | {
        "head_dim": own.get("head_dim", config["global_head_dim"]),
        "sliding_head_dim": config["head_dim"],
        "global_kv_heads": own.get("num_key_value_heads", kv_heads or config["num_key_value_heads"]),
        "rope_parameters": config["rope_parameters"]["full_attention"],
        "sliding_theta": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        "num_experts_per_tok": config.get("top_k_experts"),
    }


def _keys(config: Fields, has_mtp: bool) -> Keys:
    keys = sliding_keys(config, PERIOD)
    pattern = keys["attention.sliding_window_pattern"]
    kv_heads = [config["num_key_value_heads" if slides else "global_kv_heads"] for slides in pattern]
    sliding_sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return keys | {
        **dict.fromkeys(sliding_sizes, int(config["sliding_head_dim"])),
        "attention.head_count_kv": np.array(kv_heads, np.int32) if len(set(kv_heads)) > 1 else int(kv_heads[0]),
        "attention.shared_kv_layers": 0,
        "rope.dimension_count": config["head_dim"],
        "rope.freq_base_swa": float(config["sliding_theta"]),
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": float(config.get("final_logit_softcapping", 0)),
    }


def _proportional_divisors(config: Fields) -> Weight:
    """Only the fastest pairs of a global head turn."""
    pairs = config["head_dim"] // 2
    turning = int(pairs * config["rope"]["partial_rotary_factor"])
    divisors = np.where(np.arange(pairs) < turning, 1, NO_ROTATION).astype(np.float32)
    return Weight("rope_freqs.weight", divisors.shape, [lambda: divisors])


REQUIRED = {"hidden_activation": "gelu_pytorch_tanh", "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
TOOL_TOKENS = "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'
CONVERSION = Conversion(
    model_types={"gemma4": REQUIRED | {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256}},
    required=REQUIRED,
    normalise=_normalise,
    keys=_keys,
    layer_kinds={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm{branch}": f"post_ffw_norm{branch}" for branch in ("", "_1", "_2")},
        "layer_scalar": "layer_output_scale",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
    },
    rope_tensors={"proportional": _proportional_divisors},
    tokenizer_model="gemma4",
    needs_bos=True,
    text_tokens=("<|channel>", "<channel|>", *TOOL_TOKENS),
)


def _assistant_keys(config: Fields, has_mtp: bool) -> Keys:
    own = {"embedding_length_out": "backbone_hidden_size", "nextn_predict_layers": "num_hidden_layers"}
    return _keys(config, has_mtp) | sizes(config, own | {"attention.shared_kv_layers": "num_hidden_layers"})


def _refuse_alone(layout: Layout) -> Decoder[Stream]:
    raise head_is_no_model(layout.file.path)


TIED = {"tie_word_embeddings": True}
ASSISTANT_CONVERSION = replace(
    CONVERSION,
    model_types={"gemma4_assistant": CONVERSION.model_types["gemma4"] | TIED},
    required={"hidden_activation": REQUIRED["hidden_activation"]} | TIED,
    keys=_assistant_keys,
    global_kinds={name: f"nextn.{name}" for name in ("pre_projection", "post_projection")},
)

ARCHITECTURE = Architecture(
    "gemma4",
    build,
    CONVERSION,
    assistant=Architecture("gemma4-assistant", _refuse_alone, ASSISTANT_CONVERSION),
    turn_ends=("<turn|>", "<|tool_response>", "<eos>"),
)
