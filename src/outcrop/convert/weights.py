"""Sorts the saved tensors into GGUF's kinds, and says how each GGUF tensor is made. No weights are read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from outcrop.convert.scaled import Fp4Matrix, check_readable, join_scales
from outcrop.errors import ModelError
from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.models.architecture import Architecture
from outcrop.models.conversion import MXFP4, Source, Transform, Weight, all_rows, expect, mismatch, row_groups, slices

NO_LAYER = -1

# The kinds that all architectures share, by their saved names.
GLOBAL_KINDS = {"embed_tokens": "token_embd", "lm_head": "output", "norm": "output_norm"}
LAYER_KINDS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}

_WRAPPING = re.compile(r"^(model\.|language_model\.|text_model\.)+|\.weight$")
_FIRST_MTP_HEAD = re.compile(r"mtp\.(?!(layers\.)?[1-9])")
_MTP_LAYER = re.compile(r"^mtp\.(layers\.)?0\.")
_NOT_NEEDED = re.compile(
    r"^(mtp|visual|vision_\w+|audio_\w+|embed_vision|embed_audio|\w*projector|connector|image_newline)\b"
    r"|^masked_embedding\b|\.inv_freq$"
)
_PART_NUMBER = re.compile(r"(?:(?<=experts)\.|\.shard_)(\d+)")
_IN_LAYER = re.compile(r"layers\.(?P<layer>\d+)\.(?P<name>.*)")

Place = tuple[int, str]
"""A layer, or `NO_LAYER`, and a kind."""


def has_mtp_head(architecture: Architecture, config: Fields, tensors: list[SavedTensor]) -> bool:
    """It is saved under a name of its own, or as one more layer."""
    marks = ("mtp.layers.0.", "mtp.0.e_proj.", f"layers.{config['num_hidden_layers']}.eh_proj")
    return architecture.mtp is not None and any(mark in saved.name for saved in tensors for mark in marks)


def plan_weights(folder: Path, architecture: Architecture, config: Fields, tensors: list[SavedTensor]) -> list[Weight]:
    conversion = architecture.conversion
    mtp_layer = config["num_hidden_layers"] if has_mtp_head(architecture, config, tensors) else None
    parts: dict[Place, dict[int | None, SavedTensor]] = defaultdict(dict)
    for saved in join_scales(tensors, config):
        name = _plain_name(saved, architecture, mtp_layer)
        place = _place(saved, name, architecture)
        if place is None:
            continue
        numbered = _PART_NUMBER.search(name)
        check_readable(saved, is_expert=numbered is not None and place[1].endswith("_exps"))
        part = int(numbered[1]) if numbered else None
        if part in parts[place]:
            raise ModelError(f"{folder} holds {saved.name} twice. Remove the files of the older copy.")
        parts[place][part] = saved
    _check_complete(folder, config, list(parts), mtp_layer)

    transforms: dict[str, Transform] = {**TRANSFORMS, **conversion.transforms}

    def sibling(layer: int, kind: str) -> SavedTensor:
        if None not in parts.get((layer, kind), {}):
            raise mismatch(folder, f"layer {layer} lacks {kind}")
        return parts[layer, kind][None]

    weights: list[Weight] = []
    for layer, kind in sorted(parts):
        prefix = "" if layer == NO_LAYER else f"blk.{layer}."
        source = Source(config, prefix, kind, parts[layer, kind], partial(sibling, layer))
        weights += transforms.get(kind, _copy)(source)
    rope_tensor = conversion.rope_tensors.get(config["rope"]["rope_type"])
    if rope_tensor:
        weights.append(rope_tensor(config))
    return weights


def _plain_name(saved: SavedTensor, architecture: Architecture, mtp_layer: int | None) -> str:
    """The name in one spelling, in which an MTP head is one more layer."""
    name = _WRAPPING.sub("", saved.name).replace("block_sparse_moe", "mlp")
    name = architecture.conversion.aliases.get(name, name)
    if mtp_layer is not None and _FIRST_MTP_HEAD.match(name):
        return f"layers.{mtp_layer}.{_MTP_LAYER.sub('', name)}"
    return name


def _place(saved: SavedTensor, name: str, architecture: Architecture) -> Place | None:
    """It is None for a tensor that the GGUF does without."""
    if _NOT_NEEDED.search(name):
        return None
    conversion = architecture.conversion
    in_layer = _IN_LAYER.fullmatch(_PART_NUMBER.sub("", name))
    kinds: dict[str, str | None]
    if in_layer:
        layer = int(in_layer["layer"])
        name = in_layer["name"]
        kinds = {**LAYER_KINDS, **conversion.layer_kinds}
    else:
        layer = NO_LAYER
        kinds = {**GLOBAL_KINDS, **conversion.global_kinds}
    if name not in kinds:
        raise ModelError(
            f"{saved.path} holds {saved.name}, which a {architecture.name} model does not have. "
            "Use an unmodified checkpoint."
        )
    kind = kinds[name]
    return (layer, kind) if kind else None


def _check_complete(folder: Path, config: Fields, places: list[Place], mtp_layer: int | None) -> None:
    needed = ["embed_tokens"]
    if config.get("tie_word_embeddings") is False:  # A GGUF without an output matrix would be taken to be tied.
        needed.append("lm_head")
    for name in needed:
        if (NO_LAYER, GLOBAL_KINDS[name]) not in places:
            raise ModelError(f"{folder} lacks the tensor {name}. Download the whole model.")
    layers = {layer for layer, _ in places} - {NO_LAYER, mtp_layer}
    if len(layers) != config["num_hidden_layers"]:
        raise mismatch(folder, f"it has {len(layers)} layers")


def _copy(source: Source) -> Iterator[Weight]:
    yield Weight(source.name(), source.whole.shape, slices(all_rows(source.whole)))


def _stack_experts(source: Source) -> Iterator[Weight]:
    """Experts are saved as one tensor, or as one for each."""
    if source.is_whole:
        yield from _copy(source)
        return
    experts = source.numbered(source.config["num_experts"])
    shape = experts[0].shape
    for expert in experts:
        expect(expert, expert.shape == shape and type(expert) is type(experts[0]))
    packed = [expert.blocks for expert in experts if isinstance(expert, Fp4Matrix)]
    if packed:
        rows, packed_cols = shape
        yield Weight(source.name(), (len(experts), rows, 2 * packed_cols), packed, MXFP4)
        return
    yield Weight(source.name(), (len(experts), *shape), slices(all_rows(*experts)))


def _split_gate_up(source: Source) -> Iterator[Weight]:
    """Each expert's gate rows are followed by its up rows."""
    config = source.config
    saved = source.whole
    experts = config["num_experts"]
    rows = config.get("moe_intermediate_size") or config["intermediate_size"]
    expect(saved, saved.shape == (experts, 2 * rows, config["hidden_size"]))
    for half, kind in enumerate(("ffn_gate_exps", "ffn_up_exps")):
        runs = row_groups(saved, range(half, 2 * experts, 2), rows)
        yield Weight(source.name(kind), (experts, rows, saved.width), slices(runs))


TRANSFORMS: dict[str, Transform] = {
    "ffn_gate_exps": _stack_experts,
    "ffn_up_exps": _stack_experts,
    "ffn_down_exps": _stack_experts,
    "ffn_gate_up_exps": _split_gate_up,
}
