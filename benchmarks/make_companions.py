#!/usr/bin/env python3
"""Write a vision tower and a LoRA adapter, both with random weights, for a model from make_model.py.

The tower has the shapes and types of Flash-Next's mmproj file. The adapter has rank 16, on every dense matrix of the
attention, the delta rule and the shared experts.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from make_model import WIDTH, Tensor, header, random_weights

from outcrop.files.gguf import ModelFile

TOWER_WIDTH = 1152
TOWER_HIDDEN = 4304
PATCH_SIDE = 16
RANK = 16
ADAPTED = re.compile(r"\.(attn_(q|k|v|qkv|gate|output)|ssm_(alpha|beta|out)|ffn_(gate|up|down)_shexp)\.weight")


def tower_tensors(layers: int) -> list[Tensor]:
    found = [Tensor("v.position_embd.weight", (TOWER_WIDTH, 2304), "F32")]

    def bias(name: str, size: int) -> None:
        found.append(Tensor(f"{name}.bias", (size,), "F32", constant=0.0))

    def linear(name: str, cols: int, rows: int) -> None:
        found.append(Tensor(f"{name}.weight", (cols, rows), "BF16"))
        bias(name, rows)

    def norm(name: str) -> None:
        found.append(Tensor(f"{name}.weight", (TOWER_WIDTH,), "F32", constant=1.0))
        bias(name, TOWER_WIDTH)

    for frame in ("", ".1"):
        found.append(Tensor(f"v.patch_embd.weight{frame}", (PATCH_SIDE, PATCH_SIDE, 3, TOWER_WIDTH), "F32", gain=0.1))
    bias("v.patch_embd", TOWER_WIDTH)
    for layer in range(layers):
        norm(f"v.blk.{layer}.ln1")
        norm(f"v.blk.{layer}.ln2")
        linear(f"v.blk.{layer}.attn_qkv", TOWER_WIDTH, 3 * TOWER_WIDTH)
        linear(f"v.blk.{layer}.attn_out", TOWER_WIDTH, TOWER_WIDTH)
        linear(f"v.blk.{layer}.ffn_up", TOWER_WIDTH, TOWER_HIDDEN)
        linear(f"v.blk.{layer}.ffn_down", TOWER_HIDDEN, TOWER_WIDTH)
    norm("v.post_ln")
    linear("mm.0", 4 * TOWER_WIDTH, 4 * TOWER_WIDTH)
    linear("mm.2", 4 * TOWER_WIDTH, WIDTH)
    return found


def tower_metadata(layers: int) -> dict:
    keys = {
        "embedding_length": TOWER_WIDTH,
        "feed_forward_length": TOWER_HIDDEN,
        "block_count": layers,
        "attention.head_count": 16,
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": PATCH_SIDE,
        "spatial_merge_size": 2,
        "projection_dim": WIDTH,
        "image_mean": np.full(3, 0.5, np.float32),
        "image_std": np.full(3, 0.5, np.float32),
    }
    named = {f"clip.vision.{key}": value for key, value in keys.items()}
    return {"general.architecture": "clip", "clip.projector_type": "qwen3vl_merger", **named}


def adapter_tensors(model: ModelFile) -> list[Tensor]:
    found = []
    for name in filter(ADAPTED.search, model.tensors):
        rows, cols = model.tensors[name].shape
        found.append(Tensor(f"{name}.lora_a", (cols, RANK), "BF16"))
        found.append(Tensor(f"{name}.lora_b", (RANK, rows), "BF16", gain=0.05))
    return found


def write(path: Path, keys: dict, table: list[Tensor]) -> None:
    with path.open("wb") as file:
        base = file.write(header(keys, table))
        for index, tensor in enumerate(table):
            file.seek(base + tensor.start)
            file.write(random_weights(tensor, 20_000 + index))
        print(f"{path}: {file.tell() / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="it gets tower.gguf and adapter.gguf")
    parser.add_argument("--tower-layers", type=int, default=27)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write(args.folder / "tower.gguf", tower_metadata(args.tower_layers), tower_tensors(args.tower_layers))
    with ModelFile(args.model) as model:
        keys = {"general.architecture": model.architecture, "general.type": "adapter", "adapter.type": "lora"}
        write(args.folder / "adapter.gguf", keys | {"adapter.lora.alpha": float(RANK)}, adapter_tensors(model))


if __name__ == "__main__":
    main()
