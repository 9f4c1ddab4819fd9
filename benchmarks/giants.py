"""The shapes of DeepSeek-V4-Flash and GLM-5.3-Flash, and the types that their published files give each tensor.

DeepSeek's files and GLM's UD-IQ3_XXS follow published lists of their tensors. For GLM's other files the same pattern is
filled with types that come within 0.1% of the published size.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from make_model import Tensor
from shapes import Family, Layer, heads, mixture

WIDTH = 4096
HIDDEN = 2048
STREAMS = 4
CONTEXT = 1 << 20


def connections(layer: Layer, kind: str) -> None:
    mixes = (2 + STREAMS) * STREAMS
    for part in ("attn", "ffn"):
        layer.matrix(f"hc_{part}_fn", STREAMS * WIDTH, mixes, kind=kind)
        layer.fixed(f"hc_{part}_base.weight", mixes, value=0.0)
        layer.fixed(f"hc_{part}_scale.weight", 3, value=0.5)


def network(layer: Layer, suffix: str, hidden: int, types: tuple[str, str], *experts: int) -> None:
    """The first type is that of the gate and up matrices."""
    gate_type, down_type = types
    for name in ("gate", "up"):
        layer.matrix(f"ffn_{name}{suffix}", WIDTH, hidden, *experts, kind=gate_type)
    layer.matrix(f"ffn_down{suffix}", hidden, WIDTH, *experts, kind=down_type)


def shared_keys(blocks: int, indexer_heads: int, top_k: int) -> dict:
    return {
        "context_length": CONTEXT,
        "attention.indexer.head_count": indexer_heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": top_k,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": np.full(blocks, 10, np.float32),
        "nextn_predict_layers": 1,
    }


# DeepSeek-V4-Flash, as in antirez/deepseek-v4-gguf. Its keys announce an MTP head that the file lacks.

DEEPSEEK_VOCABULARY = 129280
DEEPSEEK_EXPERTS = 256
DEEPSEEK_USED = 6
HASHED_LAYERS = 3


def compress_ratio(index: int) -> int:
    if index < 2:
        return 0
    return 128 if index % 2 else 4


def compressor(layer: Layer, owner: str, size: int, ratio: int) -> None:
    """Blocks of four tokens overlap, so each token has two halves."""
    rows = 2 * size if ratio == 4 else size
    for name in ("kv", "gate"):
        layer.matrix(f"{owner}_compressor_{name}", WIDTH, rows, kind="F16")
    layer.matrix(f"{owner}_compressor_ape", rows, ratio, kind="F16")
    layer.norms(f"{owner}_compressor_norm", size=size)


def deepseek_layer(expert_types: tuple[str, str], layer: Layer) -> None:
    connections(layer, "F16")
    layer.norms("attn_norm", "ffn_norm")
    layer.matrix("attn_q_a", WIDTH, 1024, kind="Q8_0")
    layer.norms("attn_q_a_norm", size=1024)
    layer.matrix("attn_q_b", 1024, 64 * 512, kind="Q8_0")
    layer.matrix("attn_kv", WIDTH, 512, kind="Q8_0")
    layer.norms("attn_kv_a_norm", size=512)
    layer.fixed("attn_sinks.weight", 64)
    layer.matrix("attn_output_a", 4096, 8192, kind="Q8_0")
    layer.matrix("attn_output_b", 8192, WIDTH, kind="Q8_0")
    ratio = compress_ratio(layer.index)
    if ratio:
        compressor(layer, "attn", 512, ratio)
    if ratio == 4:
        compressor(layer, "indexer", 128, ratio)
        layer.matrix("indexer.attn_q_b", 1024, 64 * 128, kind="F16")
        layer.matrix("indexer.proj", WIDTH, 64, kind="F16")
    layer.matrix("ffn_gate_inp", WIDTH, DEEPSEEK_EXPERTS, kind="F16")
    if layer.index < HASHED_LAYERS:
        name = f"blk.{layer.index}.ffn_gate_tid2eid.weight"
        layer.tensors.append(Tensor(name, (DEEPSEEK_USED, DEEPSEEK_VOCABULARY), "I32", id_count=DEEPSEEK_EXPERTS))
    else:
        layer.fixed("exp_probs_b.bias", DEEPSEEK_EXPERTS, value=0.0)
    network(layer, "_exps", HIDDEN, expert_types, DEEPSEEK_EXPERTS)
    network(layer, "_shexp", HIDDEN, ("Q8_0", "Q8_0"))


def deepseek_keys(layers: int) -> dict:
    return {
        **heads(64, 1, 512),
        **mixture(DEEPSEEK_EXPERTS, DEEPSEEK_USED, HIDDEN),
        **shared_keys(layers, indexer_heads=64, top_k=512),
        "attention.q_lora_rank": 1024,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "attention.sliding_window": 128,
        "attention.compress_ratios": np.int32([*map(compress_ratio, range(layers)), 0]),
        "attention.compress_rope_freq_base": 160000.0,
        "rope.dimension_count": 64,
        "rope.freq_base": 10000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "hash_layer_count": min(HASHED_LAYERS, layers),
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
    }


def deepseek(gate_type: str, down_type: str) -> Family:
    return Family(
        architecture="deepseek4",
        layers=43,
        width=WIDTH,
        vocabulary=DEEPSEEK_VOCABULARY,
        fill=partial(deepseek_layer, (gate_type, down_type)),
        keys=deepseek_keys,
        embedding_type="F16",
        output_type="Q8_0",
        other_tensors=[
            Tensor("output_hc_fn.weight", (STREAMS * WIDTH, STREAMS), "F16"),
            Tensor("output_hc_base.weight", (STREAMS,), "F32", constant=0.0),
            Tensor("output_hc_scale.weight", (1,), "F32", constant=0.5),
        ],
        first_special=128000,
    )


# GLM-5.3-Flash, as in unsloth/GLM-5.3-Flash-GGUF

GLM_EXPERTS = 288
DENSE_LAYERS = 3
FINEST_LAYER = 11
FINER_DOWN_LAYERS = (12, 44)


@dataclass(frozen=True)
class GlmMix:
    """A pair of types is for a network's gate and up matrices, and for its down matrix."""

    experts: tuple[str, str]
    finest_experts: tuple[str, str]
    dense: tuple[str, str]  # Attention has the first of these.
    ends: tuple[str, str]  # These are for the embedding and the output layer.

    def experts_of(self, index: int) -> tuple[str, str]:
        if index in FINER_DOWN_LAYERS:
            return self.experts[0], self.finest_experts[1]
        return self.finest_experts if index == FINEST_LAYER else self.experts


def has_attention(index: int) -> bool:
    return index % 4 == 3


def delta_net(layer: Layer, kind: str) -> None:
    size = 64 * 128
    layer.attention(size, size, size, kind)
    for name in "qkv":
        layer.matrix(f"ssm_conv1d_{name}", 4, 1, size, kind="F32")
    for name in "fg":
        layer.matrix(f"ssm_{name}_a", WIDTH, 128, kind="Q8_0")
        layer.matrix(f"ssm_{name}_b", 128, size, kind="Q8_0")
    layer.matrix("ssm_beta", WIDTH, 64, kind="Q8_0")
    layer.fixed("ssm_a", 64, value=-1.0)
    layer.fixed("ssm_dt.bias", size, value=-4.0)
    layer.norms("ssm_norm", size=128)


def latent_attention(layer: Layer, kind: str) -> None:
    layer.matrix("attn_q_a", WIDTH, 1536, kind=kind)
    layer.norms("attn_q_a_norm", size=1536)
    layer.matrix("attn_q_b", 1536, 64 * 256, kind="Q8_0")
    layer.matrix("attn_kv_a_mqa", WIDTH, 512, kind="Q8_0")
    layer.norms("attn_kv_a_norm", size=512)
    layer.matrix("attn_k_b", 256, 512, 64, kind="Q8_0")
    layer.matrix("attn_v_b", 512, 256, 64, kind="Q8_0")
    layer.matrix("attn_output", 64 * 256, WIDTH, kind=kind)
    layer.matrix("indexer.attn_q_b", 1536, 32 * 128, kind="Q8_0")
    layer.matrix("indexer.attn_k", WIDTH, 128, kind="Q8_0")
    layer.norms("indexer.k_norm", size=128)
    layer.fixed("indexer.k_norm.bias", 128, value=0.01)
    layer.matrix("indexer.proj", WIDTH, 32, kind="F32")
    layer.matrix("indexer_compressor_gate", WIDTH, 128, kind="Q8_0")
    layer.matrix("indexer_compressor_ape", 128, 4, kind="F32")


def glm_experts(layer: Layer, routed: tuple[str, str], shared: tuple[str, str]) -> None:
    layer.matrix("ffn_gate_inp", WIDTH, GLM_EXPERTS, kind="F32")
    layer.fixed("exp_probs_b.bias", GLM_EXPERTS, value=0.0)
    network(layer, "_exps", HIDDEN, routed, GLM_EXPERTS)
    network(layer, "_shexp", HIDDEN, shared)


def glm_layer(mix: GlmMix, layer: Layer) -> None:
    dense = ("Q8_0", "Q8_0") if layer.index == FINEST_LAYER else mix.dense
    connections(layer, "Q8_0")
    layer.norms("attn_norm", "ffn_norm")
    mixer = latent_attention if has_attention(layer.index) else delta_net
    mixer(layer, dense[0])
    if layer.index < DENSE_LAYERS:
        network(layer, "", 12288, dense)
    else:
        glm_experts(layer, mix.experts_of(layer.index), dense)


def glm_head(mix: GlmMix, expert_types: tuple[str, str], layer: Layer) -> None:
    layer.norms("attn_norm", "ffn_norm", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    layer.matrix("nextn.eh_proj", 2 * WIDTH, WIDTH, kind="Q8_0")
    latent_attention(layer, mix.dense[0])
    glm_experts(layer, expert_types, mix.dense)


def glm_keys(layers: int) -> dict:
    return {
        **heads(64, np.int32([*map(has_attention, range(layers)), 1]), 512),
        **mixture(GLM_EXPERTS, 8, HIDDEN),
        **shared_keys(layers + 1, indexer_heads=32, top_k=2048),
        "block_count": layers + 1,
        "feed_forward_length": 12288,
        "leading_dense_block_count": min(DENSE_LAYERS, layers),
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.indexer.kpool": 4,
        "rope.dimension_count": 0,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 128,
        "kda.gate_lower_bound": -5.0,
        "expert_gating_func": 2,
        "expert_weights_scale": 2.5,
    }


def glm(mix: GlmMix, head_experts: tuple[str, str]) -> Family:
    return Family(
        architecture="glm5-next",
        layers=45,
        width=WIDTH,
        vocabulary=154880,
        fill=partial(glm_layer, mix),
        keys=glm_keys,
        embedding_type=mix.ends[0],
        output_type=mix.ends[1],
        fill_head=partial(glm_head, mix, head_experts),
    )


GIANTS = {
    "deepseek-v4-flash-iq2_xxs": deepseek("IQ2_XXS", "Q2_K"),
    "deepseek-v4-flash-mxfp4": deepseek("MXFP4", "MXFP4"),
    "glm-5.3-flash-iq2_xxs": glm(
        GlmMix(("IQ2_XXS", "IQ3_XXS"), ("IQ2_S", "IQ4_XS"), ("Q5_K", "Q6_K"), ("Q4_K", "Q4_K")), ("Q2_K", "Q3_K")
    ),
    "glm-5.3-flash-iq3_xxs": glm(
        GlmMix(("IQ2_S", "IQ3_S"), ("IQ3_S", "IQ4_XS"), ("Q6_K", "Q6_K"), ("Q6_K", "Q6_K")), ("Q2_K", "Q3_K")
    ),
    "glm-5.3-flash-iq4_xs": glm(
        GlmMix(("IQ3_S", "IQ4_XS"), ("IQ4_XS", "Q6_K"), ("Q8_0", "Q8_0"), ("Q8_0", "Q6_K")), ("Q3_K", "Q4_K")
    ),
}
