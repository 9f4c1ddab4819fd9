"""Says how each GGUF tensor is made from a checkpoint's, under llama.cpp's names and in its row order."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.convert.checkpoint import Stored
from outcrop.files.convert.settings import HYBRIDS, LLAMAS, Config

Floats = NDArray[np.float32]
Runs = list[tuple[Stored, range]]  # rows of the checkpoint, in their new order
SLICE = 1 << 18  # values read at a time: they and their temporaries stay in the processor's cache

_PROJECTIONS = ("gate", "up", "down")
_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_CONNECTION = _MIXER | {"block_inject_weight": "inject"}

# Both sides leave out ".weight", and inside a layer also its prefix.
GLOBAL_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    **{f"hyper_connection_mixer.{part}": f"output_hc_{name}" for part, name in _MIXER.items()},
}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PROJECTIONS},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in _PROJECTIONS},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **dict.fromkeys(("mlp.gate", "mlp.router", "mlp.router.layer"), "ffn_gate_inp"),
    **dict.fromkeys(("mlp.experts.gate_up_proj", "mlp.input_linear"), "ffn_gate_up_exps"),
    **dict.fromkeys(("mlp.experts.down_proj", "mlp.experts.w2", "mlp.output_linear"), "ffn_down_exps"),
    **dict.fromkeys(("mlp.experts.gate_proj", "mlp.experts.w1"), "ffn_gate_exps"),
    **dict.fromkeys(("mlp.experts.up_proj", "mlp.experts.w3"), "ffn_up_exps"),
    **{f"attn_hyper_connection.{part}": f"hc_attn_{name}" for part, name in _CONNECTION.items()},
    **{f"mlp_hyper_connection.{part}": f"hc_ffn_{name}" for part, name in _CONNECTION.items()},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("conv1d", "norm_key", "norm_query", "norm_conv")},
    "ple.ple_embedding.ngram_embedding": "per_layer_token_embd",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    **{f"mtp.hyper_connection_mixer.{part}": f"nextn.hc_head_{name}" for part, name in _MIXER.items()},
}
_HALVES = {"mtp.fc_embedding": "mtp.fc.shard_0", "mtp.fc_hidden": "mtp.fc.shard_1"}  # joined side by side
# Integers that floats would round, so GGUF keeps them as metadata.
HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_NOT_TEXT = re.compile(r"^(mtp|visual|vision_\w+|audio_\w+|\w*projector|connector|image_newline)\b|\.inv_freq$")
_PART = re.compile(r"(?:(?<=experts)\.|\.shard_)(\d+)")


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    slices: Iterable[Callable[[], Floats]]  # independent jobs whose results, joined, are the tensor


def _slices(
    runs: Runs, edit: Callable[[Floats], Floats] = lambda x: x, unit: int = 1
) -> Iterator[Callable[[], Floats]]:
    """`edit` is given whole groups of `unit` rows."""

    def read(stored: Stored, rows: range) -> Floats:
        return edit(stored.read(rows).astype(np.float32, copy=False))

    for stored, rows in runs:
        step = max(SLICE // stored.width // unit, 1) * unit
        for start in range(0, len(rows), step):
            yield partial(read, stored, rows[start : start + step])


def has_head(config: Config, tensors: list[Stored]) -> bool:
    return config["architecture"] in HYBRIDS and any("mtp.layers.0." in stored.name for stored in tensors)


def plan(folder: Path, config: Config, tensors: list[Stored]) -> tuple[list[Weight], dict[str, Any]]:
    """The GGUF's tensors, and the architecture's keys that come from tensors. Reads no weights."""
    groups: dict[tuple[int, str], dict[int | None, Stored]] = defaultdict(dict)
    keys: dict[str, Any] = {}
    depth, head = config["num_hidden_layers"], has_head(config, tensors)
    for stored in tensors:
        name = re.sub(r"^(model\.|language_model\.|text_model\.)+|\.weight$", "", stored.name)
        if head and re.match(r"mtp\.(?!layers\.[1-9])", name):  # the head becomes one more layer
            name = f"layers.{depth}.{_HALVES.get(name, name).removeprefix('mtp.layers.0.')}"
        if _NOT_TEXT.search(name):
            continue
        if key := HASH_KEYS.get(name.rpartition(".")[2]):
            keys[key] = stored.read(range(stored.rows)).ravel().astype(np.uint64)
            continue
        part = _PART.search(name)  # one expert, or one shard of the n-gram table
        layer = re.fullmatch(r"layers\.(\d+)\.(.*)", _PART.sub("", name).replace("block_sparse_moe", "mlp"))
        if not (kind := LAYER_NAMES.get(layer[2]) if layer else GLOBAL_NAMES.get(name)):
            raise ModelError(
                f"{stored.path} holds {stored.name}, which a {config['architecture']} model does not have. "
                "Use an unmodified checkpoint."
            )
        group = groups[int(layer[1]) if layer else -1, kind]
        if group.setdefault(int(part[1]) if part else None, stored) is not stored:
            raise ModelError(f"{folder} holds {stored.name} twice. Remove the files of the older copy.")
        if kind == "per_layer_token_embd":
            keys["embedding_length_per_layer_input"] = stored.width

    needed = {"embed_tokens": (-1, "token_embd")}
    if config.get("tie_word_embeddings") is False:  # a GGUF without a head is taken to be tied
        needed["lm_head"] = -1, "output"
    layers = {layer for layer, _ in groups} - {-1}
    if missing := [name for name, place in needed.items() if place not in groups]:
        raise ModelError(f"{folder} lacks the tensor {missing[0]}. Download the whole model.")
    if len(layers) != depth + head:
        raise _mismatch(folder, f"it has {len(layers) - head} layers")
    weights = [weight for place in sorted(groups) for weight in _weights(config, *place, groups[place])]
    if config["rope"]["rope_type"] == "llama3":
        weights.append(_llama3_factors(config))
    return weights, keys


def _mismatch(path: Path, why: str) -> ModelError:
    return ModelError(f"{path} does not match its config.json: {why}. Download the whole model again.")


def _weights(config: Config, layer: int, kind: str, parts: dict[int | None, Stored]) -> Iterator[Weight]:
    def name(kind: str) -> str:
        prefix = f"blk.{layer}." if layer >= 0 and kind != "per_layer_token_embd" else ""
        return prefix + kind + ("" if kind in ("ssm_a", "ssm_dt.bias") else ".weight")

    def expect(shape: tuple[int, ...], *wanted: int) -> None:
        if shape != wanted:
            raise _mismatch(stored.path, f"{stored.name} has shape {stored.shape}")

    stored = next(iter(parts.values()))
    architecture, whole = config["architecture"], [(stored, range(stored.rows))]
    shape = (stored.rows, stored.width) if kind.endswith("conv1d") else stored.shape

    if kind == "nextn.eh_proj" and None not in parts:
        width, halves = config["hidden_size"], [part for _, part in sorted(parts.items())]
        if [half.shape for half in halves] != [(width, width)] * 2:
            raise _mismatch(stored.path, f"{stored.name} is not one of two square matrices")
        joined = [lambda: np.hstack([half.read(range(width)) for half in halves], dtype=np.float32)]
        yield Weight(name(kind), (width, 2 * width), joined)
    elif None not in parts:
        count = config["num_experts" if kind.endswith("_exps") else "split_ngram_parts"]
        if len(parts) != count or set(parts) != set(range(count)):
            raise _mismatch(stored.path.parent, f"it has {len(parts)} of the {count} tensors like {stored.name}")
        runs = [(parts[index], range(parts[index].rows)) for index in range(count)]
        same = slice(0 if kind.endswith("_exps") else 1, None)  # the table's shards may differ in length
        for stored, _ in runs:
            expect(stored.shape[same], *shape[same])
        rows = sum(len(rows) for _, rows in runs)
        yield Weight(name(kind), (count, *shape) if kind.endswith("_exps") else (rows, stored.width), _slices(runs))
    elif kind == "ffn_gate_up_exps":
        count, rows = config["num_experts"], config.get("moe_intermediate_size") or config["intermediate_size"]
        expect(shape, count, 2 * rows, config["hidden_size"])
        for half, part in enumerate(("ffn_gate_exps", "ffn_up_exps")):
            runs = _runs(stored, np.arange(half, 2 * count, 2), rows)
            yield Weight(name(part), (count, rows, stored.width), _slices(runs))
    elif kind == "indexer.qk_proj":
        cut = config["indexer_n_heads"] * config["indexer_head_dim"]
        expect(shape, cut + config["indexer_head_dim"], config["hidden_size"])
        for part, span in (("indexer.q_proj", range(cut)), ("indexer.k_proj", range(cut, stored.rows))):
            yield Weight(name(part), (len(span), stored.width), _slices([(stored, span)]))
    elif kind in ("attn_q", "attn_k") and architecture in LLAMAS:
        # transformers rotates dimension i with i + half a head; these GGUFs put each such pair side by side.
        heads, size = config["num_attention_heads" if kind == "attn_q" else "num_key_value_heads"], config["head_dim"]
        expect(shape, heads * size, config["hidden_size"])
        paired = _slices(whole, lambda x: x.reshape(-1, 2, size // 2, x.shape[1]).swapaxes(1, 2), size)
        yield Weight(name(kind), shape, paired)
    elif ".linear_attn." in stored.name and kind != "ssm_norm":
        # transformers groups value heads by their key head; in a GGUF, value head j uses key head j mod their count.
        heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
        size = 1 if kind in ("ssm_a", "ssm_dt.bias", "ssm_alpha", "ssm_beta") else config["linear_value_head_dim"]
        skip = 2 * key_heads * config["linear_key_head_dim"] if kind in ("attn_qkv", "ssm_conv1d") else 0
        expect((stored.width if kind == "ssm_out" else stored.rows,), skip + heads * size)
        order = np.arange(heads).reshape(key_heads, -1).T.ravel()
        runs = [(stored, range(skip)), *_runs(stored, order, size, skip)]
        if kind == "ssm_out":
            yield Weight(name(kind), shape, _slices(whole, lambda x: x.reshape(-1, heads, size)[:, order]))
        else:
            yield Weight(name(kind), shape, _slices(runs, lambda x: -np.exp(x) if kind == "ssm_a" else x))
    elif "norm" in kind and kind != "ssm_norm" and architecture in HYBRIDS:  # stored there as offsets from one
        yield Weight(
            name("post_attention_norm" if kind == "ffn_norm" else kind), shape, _slices(whole, lambda x: x + 1)
        )
    else:
        yield Weight(name(kind), shape, _slices(whole))


def _runs(stored: Stored, groups: NDArray[np.integer], size: int, skip: int = 0) -> Runs:
    return [(stored, range(skip + group * size, skip + (group + 1) * size)) for group in groups.tolist()]


def _llama3_factors(config: Config) -> Weight:
    """What each RoPE frequency is divided by: slow ones by the whole factor, fast ones not at all."""
    rope, size = config["rope"], config["head_dim"]
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    )
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))
    return Weight("rope_freqs.weight", kept.shape, [lambda: (1 / kept).astype(np.float32)])
