"""Joins a separate MTP head to its model, which then looks as if the head had been in its own file."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress
from outcrop.files.gguf import ModelFile, Tensor
from outcrop.files.locate import head_does_not_suit, head_is_no_model, heads_beside, locate_head
from outcrop.models.architecture import ASSISTANT_KEYS, Architecture, MtpFile
from outcrop.models.registry import ARCHITECTURES

log = logging.getLogger("outcrop")

# Some files of heads hold copies of the model's embedding and output matrix, which are not used.
COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")
# In any architecture, a head agrees with its model in the keys that start so, and may stack gate and up matrices.
COMMON_SIZES = ("embedding_length", "expert_", "attention.head_count", "attention.key_length")
COMMON_STACKED = {"_gate_up": ("_gate", "_up")}
# An assistant's tensors outside its layers, each with its name in the head's first layer. It uses the model's RoPE.
ASSISTANT_ENDS = {
    f"{name}.weight": f"nextn.{name.removeprefix('nextn.')}.weight"
    for name in ("nextn.pre_projection", "nextn.post_projection", "output_norm", "token_embd")
}


def attach_mtp_head(model: ModelFile, config: Config, progress: Progress | None = None) -> None:
    """Joins the head that `config.mtp` names. Without that, a model that lacks a head takes one from beside it."""
    if config.spec == 0:
        return
    if model.is_mtp_head:
        raise head_is_no_model(model.path)
    if config.mtp is not None:
        if model.architecture in ARCHITECTURES and not _takes_head(model):
            raise ModelError(f"Outcrop uses no MTP head with a {model.architecture} model. Leave out --mtp.")
        with ModelFile(locate_head(config.mtp, progress or no_progress)) as head:
            _join(model, head)
    elif not model.mtp_layers and _takes_head(model):
        for path in heads_beside(model.path):
            if _try_to_join(model, path):
                return


def _mtp_file(model: ModelFile) -> MtpFile | None:
    architecture = ARCHITECTURES.get(model.architecture)
    return architecture.mtp if architecture else None


def _assistant(model: ModelFile) -> Architecture | None:
    architecture = ARCHITECTURES.get(model.architecture)
    return architecture.assistant if architecture else None


def _takes_head(model: ModelFile) -> bool:
    return bool(_mtp_file(model) or _assistant(model))


def _try_to_join(model: ModelFile, path: Path) -> bool:
    try:
        with ModelFile(path) as head:
            if not head.is_mtp_head:  # It is a whole model, such as Model-MTP-Q8_0.gguf.
                return False
            _join(model, head)
    except ModelError as error:
        log.warning("Skipping an MTP head. %s", error)
        return False
    log.info("Using the MTP head %s", path)
    return True


def _join(model: ModelFile, head: ModelFile) -> None:
    """Changes nothing unless the head suits the model."""

    def refuse(problem: str) -> ModelError:
        return head_does_not_suit(head.path, model.path, problem)

    assistant = _assistant(model)
    if assistant and head.architecture == assistant.name:
        problem = _unfit_assistant(model, head)
        if problem:
            raise refuse(problem)
        _join_assistant(model, head)
        return

    expected = _mtp_file(model)
    is_respelt = expected is not None and ARCHITECTURES.get(head.architecture) is ARCHITECTURES[model.architecture]
    if head.architecture != model.architecture and not is_respelt:
        raise refuse(f"it is for {head.architecture!r:.40} models")
    if not head.mtp_layers or not expected:
        raise refuse("it holds no MTP head")
    problem = _other_sizes(model, head, expected) or _other_tensors(model, head, expected)
    if problem:
        raise refuse(problem)

    layers = model.layers
    changed_keys = _keys_with_head(model, expected)  # A model's count of layers may depend on whether it has a head.
    for number in range(layers, layers + model.mtp_layers):
        for tensor in _tensors_of_layer(model, number).values():
            del model.tensors[tensor.name]
    own = [tensor for name, tensor in _tensors_of_layer(head, layers).items() if not name.startswith(COPIES)]
    for name, own_name in expected.moved.items():
        if name in head.tensors and f"blk.{layers}.{own_name}" not in head.tensors:
            own.append(replace(head.tensors[name], name=f"blk.{layers}.{own_name}"))
    model.adopt(head, own)
    model.metadata = {**model.metadata, **changed_keys}


def _unfit_assistant(model: ModelFile, assistant: ModelFile) -> str | None:
    """Its layers' tensors are checked when the model is built."""
    missing = ASSISTANT_ENDS.keys() - assistant.tensors.keys()
    if missing:
        return f"it lacks {min(missing)}"
    if not assistant.blocks:
        return "it has no layers"
    width = assistant.tensors["nextn.post_projection.weight"].shape[0]
    wanted = model.metadata.get(f"{model.architecture}.embedding_length")
    if isinstance(wanted, int) and width != wanted:
        return f"it is for a model of width {width}, not {wanted}"
    return _other_vocabulary(model, assistant)


def _join_assistant(model: ModelFile, assistant: ModelFile) -> None:
    """Its layers follow the model's, and the first of them takes the tensors that belong to no layer."""
    layers = model.layers
    count = assistant.blocks
    own = [replace(assistant.tensors[name], name=f"blk.{layers}.{new}") for name, new in ASSISTANT_ENDS.items()]
    for number in range(count):
        for name, tensor in _tensors_of_layer(assistant, number).items():
            own.append(replace(tensor, name=f"blk.{layers + number}.{name}"))
    prefix = f"{model.architecture}."
    own_prefix = f"{assistant.architecture}."
    changes = {
        prefix + ASSISTANT_KEYS + key.removeprefix(own_prefix): value
        for key, value in assistant.metadata.items()
        if key.startswith(own_prefix)
    }
    changes |= {f"{prefix}block_count": layers + count, f"{prefix}nextn_predict_layers": count}
    model.adopt(assistant, own)
    model.metadata = {**model.metadata, **changes}


def _keys_with_head(model: ModelFile, expected: MtpFile) -> dict[str, object]:
    """The keys that change. In those that have a value for each layer, the head takes the last attention layer's."""
    prefix = f"{model.architecture}."
    changes: dict[str, object] = {f"{prefix}block_count": model.layers + 1, f"{prefix}nextn_predict_layers": 1}
    not_per_layer = tuple(prefix + start for start in ("rope.", *expected.left_out))
    twin = _last_attention_layer(model, expected)
    for key, value in model.metadata.items():
        may_be_per_layer = key.startswith(prefix) and not key.startswith(not_per_layer)
        if may_be_per_layer and isinstance(value, np.ndarray) and len(value) == model.layers + model.mtp_layers:
            changes[key] = np.append(value[: model.layers], value[twin])
    return changes


def _other_sizes(model: ModelFile, head: ModelFile, expected: MtpFile) -> str | None:
    if head.layers != model.layers or not model.layers:
        return f"it follows {head.layers} layers, and the model has {model.layers}"
    sizes = tuple(f"{head.architecture}.{start}" for start in (*COMMON_SIZES, *expected.sizes))
    for key, value in head.metadata.items():
        wanted = model.metadata.get(model.architecture + key.removeprefix(head.architecture))
        if key.startswith(sizes) and isinstance(value, int) and isinstance(wanted, int) and value != wanted:
            return f"its {key} is {value}, not {wanted}"
    return _other_vocabulary(model, head)


def _other_vocabulary(model: ModelFile, head: ModelFile) -> str | None:
    tokens = head.metadata.get("tokenizer.ggml.tokens")
    model_tokens = model.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and isinstance(model_tokens, list) and len(tokens) != len(model_tokens):
        return f"its vocabulary has {len(tokens):,} tokens, not {len(model_tokens):,}"
    return None


def _other_tensors(model: ModelFile, head: ModelFile, expected: MtpFile) -> str | None:
    own = _tensors_of_layer(head, model.layers)
    twin = _tensors_of_layer(model, _last_attention_layer(model, expected))
    needed = {name for name in _unstacked(twin, expected) if not name.startswith(expected.left_out)}
    needed |= {f"nextn.{name}.weight" for name in expected.own_tensors}
    missing = needed - _unstacked(own, expected)
    if missing:
        return f"it lacks blk.{model.layers}.{min(missing)}"
    for name in sorted(own.keys() & twin.keys()):
        if _squeezed(own[name]) != _squeezed(twin[name]):
            return f"{own[name].name} has shape {own[name].shape}, not {twin[name].shape}"
    return None


def _last_attention_layer(model: ModelFile, expected: MtpFile) -> int:
    return max((i for i in range(model.layers) if f"blk.{i}.{expected.twin}.weight" in model.tensors), default=0)


def _tensors_of_layer(file: ModelFile, number: int) -> dict[str, Tensor]:
    """They are under their names without the layer's prefix."""
    prefix = f"blk.{number}."
    return {name.removeprefix(prefix): tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}


def _unstacked(layer: dict[str, Tensor], expected: MtpFile) -> set[str]:
    """The names that the layer's tensors would have if no matrices were stacked."""
    names = set(layer)
    for stacked, parts in {**expected.stacked, **COMMON_STACKED}.items():
        names = {name.replace(stacked, part) for name in names for part in parts}
    return names


def _squeezed(tensor: Tensor) -> list[int]:
    return [length for length in tensor.shape if length > 1]
