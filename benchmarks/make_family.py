#!/usr/bin/env python3
"""Write a GGUF with the published shapes of a family's flagship, and random weights.

It counts as the model of make_model.py does. Give race.py `--last-id 127000`, and no --reference. GLM-5.3's MTP head
is random too, so race it with `--spec 0`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from giants import GIANTS
from make_model import COUNTING_TYPES, Embedding, Tensor, header, vocabulary, write
from shapes import Family, Layer, heads, mixture


def gpt_oss(layer: Layer) -> None:
    layer.norms("attn_norm", "post_attention_norm")
    layer.attention(4096, 512, 4096, "Q8_0")
    layer.biases(4096, 512)
    layer.fixed("attn_output.bias", layer.width, value=0.01)
    layer.fixed("attn_sinks.weight", 64)
    layer.experts(128, 2880, "MXFP4")
    layer.fixed("ffn_gate_inp.bias", 128, value=0.0)
    for name in ("gate", "up", "down"):
        layer.fixed(f"ffn_{name}_exps.bias", 2880, 128, value=0.01)


def glm_network(layer: Layer, dense: int, experts: int, hidden: int) -> None:
    if layer.index == 0:
        layer.network(dense)
        return
    layer.experts(experts, hidden)
    layer.fixed("exp_probs_b.bias", experts, value=0.0)
    layer.network(hidden, "_shexp")


def glm_air(layer: Layer) -> None:
    layer.norms("attn_norm", "post_attention_norm")
    layer.attention(12288, 1024, 12288)
    layer.biases(12288, 1024)
    glm_network(layer, 10944, 128, 1408)


def glm_flash(layer: Layer) -> None:
    layer.norms("attn_norm", "ffn_norm")
    layer.matrix("attn_q_a", layer.width, 768)
    layer.norms("attn_q_a_norm", size=768)
    layer.matrix("attn_q_b", 768, 5120)
    layer.matrix("attn_kv_a_mqa", layer.width, 576, kind="Q8_0")
    layer.norms("attn_kv_a_norm", size=512)
    layer.matrix("attn_k_b", 192, 512, 20, kind="Q8_0")
    layer.matrix("attn_v_b", 512, 256, 20, kind="Q8_0")
    layer.matrix("attn_output", 5120, layer.width)
    glm_network(layer, 10240, 64, 1536)


def gemma_slides(index: int) -> bool:
    return index % 6 != 5


def gemma_dense(layer: Layer, heads: int = 32, hidden: int = 21504) -> None:
    layer.norms("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    if gemma_slides(layer.index):
        layer.attention(256 * heads, 256 * heads // 2, 256 * heads)
    else:
        layer.attention(512 * heads, 512 * heads // 8, 512 * heads, parts="qk")
    layer.norms("attn_q_norm", "attn_k_norm", size=256 if gemma_slides(layer.index) else 512, value=0.25)
    layer.network(hidden)
    layer.fixed("layer_output_scale.weight", 1)


def gemma(layer: Layer) -> None:
    gemma_dense(layer, 16, 2112)
    layer.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    layer.experts(128, 704)
    layer.fixed("ffn_gate_inp.scale", layer.width, value=layer.width**0.5)
    layer.fixed("ffn_down_exps.scale", 128)


def qwen_mixer(layer: Layer, heads: int, kv_heads: int, value_heads: int, gates: dict[str, int]) -> None:
    layer.norms("attn_norm", "post_attention_norm")
    if layer.index % 4 == 3:
        layer.attention(512 * heads, 256 * kv_heads, 256 * heads)
        layer.norms("attn_q_norm", "attn_k_norm", size=256)
    else:
        layer.delta_net(value_heads, gates)


def qwen_dense(layer: Layer) -> None:
    qwen_mixer(layer, 24, 4, 48, {"ssm_alpha": 48, "ssm_beta": 48})
    layer.network(17408)


def qwen_next(layer: Layer) -> None:
    qwen_mixer(layer, 16, 2, 32, {"ssm_ba": 64})
    layer.experts(512, 512)
    layer.matrix("ffn_gate_inp_shexp", layer.width, kind="F32")
    layer.network(512, "_shexp")


def hybrid(value_heads: int) -> dict:
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": value_heads}
    keys = {f"ssm.{name}": size for name, size in sizes.items()} | {"ssm.inner_size": 128 * value_heads}
    return keys | {"full_attention_interval": 4, "rope.dimension_count": 64}


def gemma_keys(layers: int, count: int, hidden: int) -> dict:
    slides = np.array([gemma_slides(index) for index in range(layers)])
    return {
        **heads(count, np.where(slides, count // 2, count // 8).astype(np.int32), 512),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), 256),
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": hidden,
        "final_logit_softcapping": 30.0,
    }


GLM = {
    "expert_shared_count": 1,
    "leading_dense_block_count": 1,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "rope.dimension_count": 64,
}
LATENT = {"q_lora_rank": 768, "kv_lora_rank": 512, "key_length_mla": 256, "value_length_mla": 256}


FAMILIES = {
    "gpt-oss-120b": Family(
        "gpt-oss",
        36,
        2880,
        201088,
        gpt_oss,
        lambda _: (
            heads(64, 8, 64) | mixture(128, 4, 2880) | {"attention.sliding_window": 128, "feed_forward_length": 2880}
        ),
    ),
    "glm-4.5-air": Family(
        "glm4moe",
        46,
        4096,
        151552,
        glm_air,
        lambda _: heads(96, 8, 128) | mixture(128, 8, 1408) | GLM | {"feed_forward_length": 10944},
    ),
    "glm-4.7-flash": Family(
        "deepseek2",
        47,
        2048,
        154880,
        glm_flash,
        lambda _: (
            heads(20, 1, 576, 512)
            | mixture(64, 4, 1536)
            | GLM
            | {"feed_forward_length": 10240}
            | {f"attention.{name}": size for name, size in LATENT.items()}
        ),
    ),
    "gemma-4-26b": Family(
        "gemma4",
        30,
        2816,
        262144,
        gemma,
        lambda layers: gemma_keys(layers, 16, 2112) | mixture(128, 8, 704),
        other_tensors=[Tensor("rope_freqs.weight", (256,), "F32", constant=1.0)],
    ),
    "gemma-4-31b": Family(
        "gemma4",
        60,
        5376,
        262144,
        gemma_dense,
        lambda layers: gemma_keys(layers, 32, 21504),
        other_tensors=[Tensor("rope_freqs.weight", (256,), "F32", constant=1.0)],
    ),
    "qwen3.8-27b": Family(
        "qwen35",
        64,
        5120,
        248320,
        qwen_dense,
        lambda _: (
            heads(24, 4, 256)
            | hybrid(48)
            | {"feed_forward_length": 17408, "rope.dimension_sections": np.int32([11, 11, 10, 0])}
        ),
    ),
    "qwen3-next": Family(
        "qwen3next",
        48,
        2048,
        151936,
        qwen_next,
        lambda _: (
            heads(16, 2, 256)
            | hybrid(32)
            | mixture(512, 10, 512)
            | {"feed_forward_length": 5120, "expert_shared_feed_forward_length": 512}
        ),
    ),
    **GIANTS,
}


def tensors(family: Family, layers: int) -> list[Tensor]:
    found = [
        Tensor("token_embd.weight", (family.width, family.vocabulary), family.embedding_type),
        Tensor("output.weight", (family.width, family.vocabulary), family.output_type),
        Tensor("output_norm.weight", (family.width,), "F32", constant=1.0),
        *family.other_tensors,
    ]
    fills = [family.fill] * layers
    if family.fill_head:
        fills.append(family.fill_head)
    for index, fill in enumerate(fills):
        layer = Layer(index, family.width)
        fill(layer)
        found += layer.tensors
    return found


def metadata(family: Family, layers: int, sizes: Embedding) -> dict:
    keys = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": family.width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        **family.keys(layers),
    }
    named = {f"{family.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": family.architecture, "general.name": "yardstick", **named, **vocabulary(sizes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="default: as many as the published model has")
    parser.add_argument("--header-only", action="store_true", help="leave the weights as a hole, for `outcrop plan`")
    args = parser.parse_args()
    family = FAMILIES[args.family]
    layers = args.layers or family.layers
    sizes = Embedding(family.width, family.vocabulary, family.first_special)
    table = tensors(family, layers)
    keys = metadata(family, layers, sizes)
    if args.header_only:
        with args.path.open("wb") as file:
            file.truncate(file.write(header(keys, table)) + table[-1].start + table[-1].size)
    else:
        table[:2] = [each if each.type in COUNTING_TYPES else replace(each, type="Q8_0") for each in table[:2]]
        write({str(args.path): (keys, table)}, table, sizes, layers, "skewed")


if __name__ == "__main__":
    main()
