#!/usr/bin/env python3
"""Write a full-size MTP head, with random experts, for a model from make_model.py.

The model counts, and the head names the next id about four times in five: its input projection is a faint copy of the
token's embedding under a random mixture of that embedding and the hidden state. The mixture is linear, so routing stays
as local as the trunk's. Both inputs are normalised, so neither the model's depth nor the draft's changes the rate.
A speed measured with it is synthetic: it says nothing about how often a trained head is right.
"""

import argparse
from pathlib import Path

import numpy as np
from make_model import (
    EMBEDDING_RMS,
    RANK,
    STREAMS,
    WIDTH,
    Tensor,
    compress_ratios,
    header,
    metadata,
    quantise,
    random_weights,
    tensors,
)

from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile

# These are amplitudes in the projection, whose total is 1.
COPY = 0.192  # The faint copy of the embedding. It sets how often drafts are right.
HIDDEN = 0.3
SHARPNESS = 4.5  # of the logits, so that a draft's probability is near its chance of being right
MIX = {  # Q4_K_M
    "gate": ["Q4_K"] * 4,
    "down": ["Q8_0"] * 4,
    "dense": ["Q4_K"],
    "narrow": "Q8_0",
    "mixer": "Q8_0",
    "router": "F32",
}


def head_tensors(depth: int) -> list[Tensor]:
    wide = STREAMS * WIDTH
    nextn = f"blk.{depth}.nextn."
    block = [t for t in tensors(4, MIX, 1) if t.name.startswith("blk.3.")]
    for t in block:
        t.name = t.name.replace("blk.3.", f"blk.{depth}.")
    return [
        Tensor(nextn + "eh_proj.weight", (2 * WIDTH, WIDTH), "Q8_0"),
        Tensor(nextn + "enorm.weight", (WIDTH,), "F32", constant=1.0),
        Tensor(nextn + "hnorm.weight", (wide,), "F32", constant=1.0),
        Tensor(nextn + "hc_head_norm.weight", (wide,), "F32", constant=2 * SHARPNESS),
        Tensor(nextn + "hc_head_down.weight", (wide, RANK), "Q8_0", gain=1 / SHARPNESS),
        Tensor(nextn + "hc_head_up.weight", (RANK, wide), "Q8_0"),
        *block,
    ]


def head_metadata(depth: int) -> dict:
    return {key: value for key, value in metadata(depth, 1).items() if ".ple." not in key} | {
        "qwen4exp.block_count": depth + 1,
        "qwen4exp.nextn_predict_layers": 1,
        "qwen4exp.nextn_shared_target_tensors": True,
        "qwen4exp.attention.compress_ratios": np.array([*compress_ratios(depth), 4], np.int32),
    }


def projection() -> np.ndarray:
    """eh_proj, with the embedding's columns first. Its output is as large as a 4-layer model's embedding."""
    rows = np.random.default_rng(4).standard_normal((WIDTH, 2 * WIDTH), np.float32)
    rows *= np.repeat([(1 - COPY**2 - HIDDEN**2) ** 0.5, HIDDEN], WIDTH) / WIDTH**0.5
    np.fill_diagonal(rows, COPY)
    return rows * np.float32(2 * EMBEDDING_RMS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("head", type=Path)
    args = parser.parse_args()
    try:
        with ModelFile(args.model) as model:
            depth = model.layers
            if model.metadata.get("general.name") != "yardstick" or model.is_mtp_head:
                parser.error(f"{args.model} is not a model from make_model.py")
    except ModelError as error:
        parser.error(str(error))
    if args.head.exists() and args.head.samefile(args.model):
        parser.error("the head needs a file of its own")

    table = head_tensors(depth)
    args.head.parent.mkdir(parents=True, exist_ok=True)
    with args.head.open("wb") as file:
        base = file.write(header(head_metadata(depth), table))
        for index, t in enumerate(table):
            raw = random_weights(t, 10_000 + index) if index else quantise(projection(), t.type).ravel()
            file.seek(base + t.start)
            for done in range(0, t.size, len(raw)):
                file.write(raw[: t.size - done])
        print(f"{args.head}: {file.tell() / 1e9:.2f} GB, after {depth} layers")


if __name__ == "__main__":
    main()
