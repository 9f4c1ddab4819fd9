#!/usr/bin/env python3
"""Write a GGUF with Qwen3.8-Flash-Next's shapes, quant types and routing locality, and random weights.

The model counts: after token id i it predicts i + 1 under any sampler, so every engine decodes the same
tokens. The layers show only in the runners-up, which race.py compares. Routing follows the token id through four
components (fixed popularity, a slow topic, a fast topic, noise), weighted so that LRU hit rates are near those
published for the real model.
It says nothing about answer quality, draft acceptance or how well routes can be predicted a layer ahead.
"""

import argparse
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

WIDTH = 2560
VOCAB = 248320
EXPERTS = 512
FF = 640
STREAMS = 4
RANK = 320
FIRST_SPECIAL = 248044
EMBEDDING_RMS = 3.5  # times the root of the depth, so that the layers perturb the routing and do not drown it
ROUTING = {"skewed": (0.28, 0.19, 0.21, 0.32), "flat": (0.02, 0.35, 0.30, 0.33)}  # variance shares
SLOW_SPAN = 1024
FAST_SPAN = 4
ROWS_PER_JOB = 2048
COUNTING_TYPES = ("F16", "Q8_0", "Q5_0")  # An embedding or an output layer can be written in these.


@dataclass(frozen=True)
class Embedding:
    """The sizes that a model's embedding and output layer need."""

    width: int
    vocabulary: int
    first_special: int  # the first control token
    controls: tuple[str, ...] = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


IMAGE_MARKERS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
FLASH_NEXT = Embedding(WIDTH, VOCAB, FIRST_SPECIAL, Embedding.controls + IMAGE_MARKERS)


@dataclass(frozen=True)
class Quant:
    id: int
    values: int
    size: int
    rms: float = 1.0  # of a block of random bytes whose scale is 1
    scale_at: int = 0
    offset: float = 0.0  # the second scale that centres the values, as a multiple of the first


QUANTS = {
    "F32": Quant(0, 1, 4),
    "F16": Quant(1, 1, 2),
    "BF16": Quant(30, 1, 2),
    "I32": Quant(26, 1, 4),
    "Q5_0": Quant(6, 32, 22),
    "Q5_1": Quant(7, 32, 24, 9.2, offset=-15.5),
    "Q8_0": Quant(8, 32, 34, 73.9),
    "Q2_K": Quant(10, 256, 84, 13.9, scale_at=80, offset=1.5),
    "Q3_K": Quant(11, 256, 110, 43.3, scale_at=108),
    "Q4_K": Quant(12, 256, 144, 258, offset=7.5),
    "Q5_K": Quant(13, 256, 176, 527, offset=15.5),
    "Q6_K": Quant(14, 256, 210, 1365, scale_at=208),
    "IQ2_XXS": Quant(16, 256, 66, 53.4),
    "IQ2_XS": Quant(17, 256, 74, 55.9),
    "IQ3_XXS": Quant(18, 256, 98, 142.6),
    "IQ4_NL": Quant(20, 32, 18, 67.5),
    "IQ3_S": Quant(21, 256, 110, 140.1),
    "IQ2_S": Quant(22, 256, 82, 56.5),
    "IQ4_XS": Quant(23, 256, 136, 1246),
    "IQ1_M": Quant(29, 256, 56),  # only for headers: its scale is spread over the block
    "MXFP4": Quant(39, 32, 17, 2.93),
    "Q2_0": Quant(42, 64, 18, 1.22),
}


def spread(**counts: int) -> list[str]:
    """One type per layer, each spread evenly over the depth."""
    return [name for _, name in sorted(((i + 0.5) / n, name) for name, n in counts.items() for i in range(n))]


MIXES = {
    "iq3_xxs": {
        "gate": spread(IQ3_S=13, IQ2_XS=10, IQ2_S=10, IQ2_XXS=9, IQ3_XXS=6),
        "down": spread(Q2_0=30, IQ4_NL=18),
        "dense": ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_K"],
        "narrow": "IQ4_NL",
        "mixer": "BF16",
        "router": "BF16",
    },
    "q4_k_xl": {
        "gate": spread(Q4_K=47, Q5_K=1),
        "down": spread(Q5_1=43, Q8_0=5),
        "dense": ["Q8_0"],
        "narrow": "Q8_0",
        "mixer": "Q8_0",
        "router": "F32",
    },
}


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]  # row length first
    type: str
    gain: float = 1.0  # rms of its output for an input of rms 1
    constant: float | None = None
    id_count: int = 0  # Each row of an I32 tensor has different ids below this, which is a power of two.
    start: int = 0

    @property
    def size(self) -> int:
        quant = QUANTS[self.type]
        return int(np.prod(self.shape)) // quant.values * quant.size


def tensors(layers: int, mix: dict, table_rows: int) -> list[Tensor]:
    wide = STREAMS * WIDTH
    found = []

    def fixed(name: str, size: int, value: float = 1.0) -> None:
        found.append(Tensor(name, (size,), "F32", constant=value))

    def matrix(name: str, kind: str, *shape: int, gain: float = 1.0) -> None:
        found.append(Tensor(f"{name}.weight", shape, kind, gain))

    def mixer(name: str) -> None:
        fixed(f"{name}_norm.weight", wide, 2.0)
        matrix(f"{name}_down", mix["mixer"], wide, RANK)
        matrix(f"{name}_up", mix["mixer"], RANK, wide)

    matrix("token_embd", "Q8_0", WIDTH, VOCAB)
    matrix("output", "Q5_0", WIDTH, VOCAB)
    mixer("output_hc")
    matrix("per_layer_token_embd", "IQ4_NL", 160, table_rows, gain=12)
    for i in range(layers):
        b = f"blk.{i}."
        dense = mix["dense"][i % len(mix["dense"])]
        for part in ("hc_attn", "hc_ffn"):
            mixer(b + part)
            matrix(f"{b}{part}_inject", mix["router"], wide, STREAMS)
        if i % 4 == 3:
            for name, rows in (("q", 12288), ("k", 512), ("v", 512)):
                matrix(f"{b}attn_{name}", dense, WIDTH, rows)
            matrix(b + "attn_output", dense, 6144, WIDTH)
            matrix(b + "indexer.q_proj", "BF16", WIDTH, 512)
            matrix(b + "indexer.k_proj", "BF16", WIDTH, 128)
            for name in "qk":
                fixed(f"{b}attn_{name}_norm.weight", 256)
                fixed(f"{b}indexer.{name}_norm.weight", 128)
        else:
            matrix(b + "attn_qkv", dense, WIDTH, 10240)
            matrix(b + "attn_gate", dense, WIDTH, 6144)
            matrix(b + "ssm_alpha", mix["router"], WIDTH, 48)
            matrix(b + "ssm_beta", mix["router"], WIDTH, 48)
            matrix(b + "ssm_conv1d", "F32", 4, 10240)
            matrix(b + "ssm_out", dense, 6144, WIDTH)
            fixed(b + "ssm_a", 48, -0.1)
            fixed(b + "ssm_dt.bias", 48, 0.0)
            fixed(b + "ssm_norm.weight", 128)
        if i == 1:
            matrix(b + "ple_key", mix["mixer"], WIDTH, wide)
            matrix(b + "ple_value", mix["mixer"], WIDTH, WIDTH)
            matrix(b + "ple_conv1d", "F32", 4, wide)
            for name in ("key", "query", "conv"):
                fixed(f"{b}ple_norm_{name}.weight", wide)
        matrix(b + "ffn_gate_inp", mix["router"], WIDTH, EXPERTS)
        matrix(b + "ffn_gate_inp_shexp", mix["router"], WIDTH)
        for name in ("gate", "up"):
            matrix(f"{b}ffn_{name}_exps", mix["gate"][i], WIDTH, FF, EXPERTS)
            matrix(f"{b}ffn_{name}_shexp", dense, WIDTH, FF)
        matrix(b + "ffn_down_exps", mix["down"][i], FF, WIDTH, EXPERTS, gain=4)
        matrix(b + "ffn_down_shexp", mix["narrow"], FF, WIDTH)
    return found


def vocabulary(sizes: Embedding) -> dict:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [b for b in range(256) if b not in visible]
    tokens = [chr(b) if b in visible else chr(256 + hidden.index(b)) for b in range(256)]
    tokens += ["Ġw"] + [f"Ġw{i}" for i in range(257, sizes.vocabulary)]
    kinds = np.ones(sizes.vocabulary, np.int32)
    controls = slice(sizes.first_special, sizes.first_special + len(sizes.controls))
    tokens[controls] = sizes.controls
    kinds[controls] = 3
    keys = {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": tokens,
        "token_type": kinds,
        "merges": ["Ġ w"],
        "add_bos_token": False,
        "bos_token_id": sizes.first_special,
        "eos_token_id": sizes.first_special + 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def compress_ratios(layers: int) -> list[int]:
    """Every fourth layer has sparse attention, over blocks of four tokens."""
    return [4 if i % 4 == 3 else 0 for i in range(layers)]


def metadata(layers: int, head_rows: int) -> dict:
    keys = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": WIDTH,
        "full_attention_interval": 4,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.compress_ratios": np.array(compress_ratios(layers), np.int32),
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "rope.dimension_count": 64,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "rope.freq_base": 1e7,
        "expert_count": EXPERTS,
        "expert_used_count": 10,
        "expert_feed_forward_length": FF,
        "expert_shared_feed_forward_length": FF,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 6144,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": RANK,
        "ple.layers": np.array([1], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": FIRST_SPECIAL,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_offsets": np.arange(16, dtype=np.uint64) * np.uint64(head_rows),
        "ple.head_vocab_sizes": np.full(16, head_rows, np.uint64),
        "embedding_length_per_layer_input": 160,
    }
    named = {f"qwen4exp.{key}": value for key, value in keys.items()}
    return {"general.architecture": "qwen4exp", "general.name": "yardstick", **named, **vocabulary(FLASH_NEXT)}


def text(value: str) -> bytes:
    raw = value.encode()
    return struct.pack("<Q", len(raw)) + raw


def encode(value: object) -> bytes:
    match value:
        case bool():
            return struct.pack("<I?", 7, value)
        case np.uint16():
            return struct.pack("<IH", 2, value)
        case np.int32():
            return struct.pack("<Ii", 5, value)
        case int():
            return struct.pack("<II", 4, value)
        case float():
            return struct.pack("<If", 6, value)
        case str():
            return struct.pack("<I", 8) + text(value)
        case list():
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
        case np.ndarray() if value.dtype == bool:
            return struct.pack("<IIQ", 9, 7, len(value)) + value.tobytes()
        case np.ndarray() if value.dtype == np.float32:
            return struct.pack("<IIQ", 9, 6, len(value)) + value.tobytes()
        case np.ndarray():
            return struct.pack("<IIQ", 9, 5 if value.dtype == np.int32 else 10, len(value)) + value.tobytes()
    raise TypeError(value)


def header(keys: dict, table: list[Tensor]) -> bytes:
    """The file's head. Sets each tensor's start, counted from the head's end."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(table), len(keys))]
    parts += [text(key) + encode(value) for key, value in keys.items()]
    start = 0
    for t in table:
        t.start = start
        dims = len(t.shape)
        parts.append(text(t.name) + struct.pack(f"<I{dims}QIQ", dims, *t.shape, QUANTS[t.type].id, start))
        start += -(-t.size // 32) * 32
    raw = b"".join(parts)
    return raw + bytes(-len(raw) % 32)


def random_weights(t: Tensor, seed: int) -> np.ndarray:
    """The tensor's bytes, or a stretch of them that is to be repeated."""
    rng = np.random.default_rng([1, seed])
    quant = QUANTS[t.type]
    rms = t.gain / t.shape[0] ** 0.5
    if t.constant is not None:
        return np.full(t.shape, t.constant, np.float32).ravel().view(np.uint8)
    if t.type == "I32":
        first, stride = rng.integers(0, t.id_count, (2, t.shape[1], 1))
        return ((first + (stride | 1) * np.arange(t.shape[0])) % t.id_count).astype(np.int32).ravel().view(np.uint8)
    if quant.values == 1:
        values = rng.standard_normal(t.size // quant.size, np.float32) * np.float32(rms)
        if t.type == "BF16":
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(f"f{quant.size}").view(np.uint8)
    count = min(t.size // quant.size, 400009)  # a prime, so that no two experts are alike
    blocks = rng.integers(0, 256, (count, quant.size), np.uint8)
    if t.type == "MXFP4":  # Its scale is a power of two.
        blocks[:, 0] = 127 + round(np.log2(rms / quant.rms))
        return blocks.ravel()
    scale = rng.choice([-1.0, 1.0], (count, 1)) * rms / quant.rms
    scales = np.hstack([scale, scale * quant.offset] if quant.offset else [scale]).astype(np.float16).view(np.uint8)
    blocks[:, quant.scale_at : quant.scale_at + scales.shape[1]] = scales
    return blocks.ravel()


def direction(width: int, *key: int) -> np.ndarray:
    return np.random.default_rng([2, *key]).standard_normal(width, np.float32)


def topic(width: int, ids: np.ndarray, span: int) -> np.ndarray:
    """A unit-rms vector per id that turns into an unrelated one every `span` ids."""
    first = int(ids[0]) // span
    anchors = np.stack([direction(width, span, k) for k in range(first, int(ids[-1]) // span + 2)])
    angle = (ids % span * (np.pi / 2 / span)).astype(np.float32)[:, None]
    return anchors[ids // span - first] * np.cos(angle) + anchors[ids // span - first + 1] * np.sin(angle)


def quantise(rows: np.ndarray, kind: str) -> np.ndarray:
    if kind == "F16":
        return rows.astype(np.float16).view(np.uint8)
    blocks = rows.reshape(-1, 32)
    scale = (np.abs(blocks).max(1, keepdims=True) / (127 if kind == "Q8_0" else 15)).astype(np.float16)
    codes = np.rint(blocks / scale.astype(np.float32))
    if kind == "Q8_0":
        body = [codes.clip(-127, 127).astype(np.int8).view(np.uint8)]
    else:
        q = (codes + 16).clip(0, 31).astype(np.uint8)
        body = [np.packbits(q >> 4, axis=1, bitorder="little"), (q[:, :16] & 15) | (q[:, 16:] << 4)]
    return np.hstack([scale.view(np.uint8), *body]).reshape(len(rows), -1)


Shards = dict[str, tuple[dict, list[Tensor]]]  # each file's metadata and tensors


def as_published(path: str, keys: dict, table: list[Tensor]) -> Shards:
    """Two files, of which the second holds only the n-gram table."""
    ngrams = [t for t in table if t.name.startswith("per_layer_token_embd")]
    rest = [t for t in table if t not in ngrams]
    shards = {}
    for number, (own_keys, part) in enumerate([(keys, rest), ({}, ngrams)]):
        split = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(2),
            "split.tensors.count": np.int32(len(table)),
        }
        shards[f"{path.removesuffix('.gguf')}-{number + 1:05}-of-00002.gguf"] = own_keys | split, part
    return shards


def write(shards: Shards, table: list[Tensor], sizes: Embedding, layers: int, routing: str) -> None:
    """The first two tensors of `table` are the embedding and the output layer, which make the model count."""
    embedding, output = table[:2]
    files = []
    places = {}
    for path, (keys, part) in shards.items():
        head = header(keys, part)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        files.append(fd)
        os.ftruncate(fd, len(head) + part[-1].start + part[-1].size)
        os.pwrite(fd, head, 0)
        places |= {t.name: (path, fd, len(head) + t.start) for t in part}

    def put(raw: np.ndarray, t: Tensor, at: int) -> None:
        path, fd, start = places[t.name]
        if os.pwrite(fd, raw, start + at) != raw.nbytes:
            raise OSError(f"{path}: no room left")

    def write_weights(index: int) -> None:
        t = table[index]
        raw = random_weights(t, index)
        for done in range(0, t.size, len(raw)):
            put(raw[: t.size - done], t, done)

    def write_tokens(first: int) -> None:
        width = sizes.width
        count = sizes.vocabulary
        ids = np.arange(first, min(first + ROWS_PER_JOB, count))
        own = np.random.default_rng([3, first]).standard_normal((len(ids), width), np.float32)
        parts = direction(width, 0), topic(width, ids, SLOW_SPAN), topic(width, ids, FAST_SPAN), own
        rows = sum(
            part * np.float32(EMBEDDING_RMS * (layers * share) ** 0.5)
            for part, share in zip(parts, ROUTING[routing], strict=True)
        )
        put(quantise(rows, embedding.type), embedding, first * (embedding.size // count))
        scorers = quantise(own * np.float32(60 / width), output.type)
        row_bytes = output.size // count
        put(scorers[:-1], output, (first + 1) * row_bytes)  # row i + 1 recognises token i
        put(scorers[-1], output, (int(ids[-1]) + 1) % count * row_bytes)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_tokens, range(0, sizes.vocabulary, ROWS_PER_JOB)))
        list(pool.map(write_weights, range(2, len(table))))
    for fd in files[1:]:  # The n-gram table starts outside the page cache, as it does on a PC.
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    for fd in files:
        os.close(fd)
    experts = sum(t.size for t in table if "_exps" in t.name)
    print(f"{next(iter(shards))}: {sum(t.size for t in table) / 1e9:.2f} GB, of which experts {experts / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--mix", choices=MIXES, default="iq3_xxs")
    parser.add_argument("--layers", type=int, choices=range(4, 49, 4), default=48)
    parser.add_argument("--routing", choices=ROUTING, default="skewed")
    parser.add_argument("--head-rows", type=int, default=500009, help="n-gram rows per head (real: 20000003)")
    parser.add_argument("--split", action="store_true", help="put the n-gram table in a second shard, as published")
    args = parser.parse_args()

    table = tensors(args.layers, MIXES[args.mix], 16 * args.head_rows)
    keys = metadata(args.layers, args.head_rows)
    varied = [name for name in ("mix", "routing", "head_rows") if getattr(args, name) != parser.get_default(name)]
    if varied:
        keys["general.description"] = " ".join(f"{name}={getattr(args, name)}" for name in varied)
    shards = as_published(args.path, keys, table) if args.split else {args.path: (keys, table)}
    write(shards, table, FLASH_NEXT, args.layers, args.routing)


if __name__ == "__main__":
    main()
