#!/usr/bin/env python3
"""Write a GGUF with Qwen3-Coder-30B-A3B's shapes at Q4_K, and random weights. Its attention is dense.

It counts as the model of make_model.py does. Give race.py `--last-id 151000`, and no --reference.
"""

import argparse

from make_model import Embedding, Tensor, vocabulary, write

CODER = Embedding(width=2048, vocabulary=151936, first_special=151643)
WIDTH = CODER.width
HEADS = 32
KV_HEADS = 4
HEAD = 128
EXPERTS = 128
FF = 768


def tensors(layers: int) -> list[Tensor]:
    found = [
        Tensor("token_embd.weight", (WIDTH, CODER.vocabulary), "Q8_0"),
        Tensor("output.weight", (WIDTH, CODER.vocabulary), "Q5_0"),
    ]
    norms = {"output_norm": WIDTH}
    for i in range(layers):
        norms |= {
            f"blk.{i}.{name}_norm": size
            for name, size in {"attn": WIDTH, "ffn": WIDTH, "attn_q": HEAD, "attn_k": HEAD}.items()
        }
        matrices = {
            "attn_q": (WIDTH, HEADS * HEAD),
            "attn_k": (WIDTH, KV_HEADS * HEAD),
            "attn_v": (WIDTH, KV_HEADS * HEAD),
            "attn_output": (HEADS * HEAD, WIDTH),
            "ffn_gate_exps": (WIDTH, FF, EXPERTS),
            "ffn_up_exps": (WIDTH, FF, EXPERTS),
            "ffn_down_exps": (FF, WIDTH, EXPERTS),
        }
        found += [Tensor(f"blk.{i}.{name}.weight", shape, "Q4_K") for name, shape in matrices.items()]
        found.append(Tensor(f"blk.{i}.ffn_gate_inp.weight", (WIDTH, EXPERTS), "F32"))
    return found + [Tensor(f"{name}.weight", (size,), "F32", constant=1.0) for name, size in norms.items()]


def metadata(layers: int) -> dict:
    keys = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": WIDTH,
        "feed_forward_length": 6144,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": FF,
    }
    named = {f"qwen3moe.{key}": value for key, value in keys.items()}
    return {"general.architecture": "qwen3moe", "general.name": "coder yardstick", **named, **vocabulary(CODER)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--layers", type=int, choices=range(1, 49), metavar="1..48", default=48)
    args = parser.parse_args()
    table = tensors(args.layers)
    write({args.path: (metadata(args.layers), table)}, table, CODER, args.layers, "skewed")


if __name__ == "__main__":
    main()
