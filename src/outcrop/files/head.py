"""Joins a separate MTP head to its model, which then looks as if the head had been in its own file."""

import logging
import re
from pathlib import Path

import numpy as np

from outcrop import system
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files.choose import REPO, gguf_heads
from outcrop.files.disk import Progress, is_snapshots
from outcrop.files.gguf import ModelFile, Tensor

log = logging.getLogger("outcrop")

# The architectures that can have a head, and what it holds beside an ordinary attention layer.
_EXTRAS = {
    "qwen4exp": ("eh_proj", "enorm", "hnorm", "hc_head_norm", "hc_head_down", "hc_head_up"),
    "qwen35moe": ("eh_proj", "enorm", "hnorm"),
}
_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")  # of the model's embedding and output
_SIZES = re.compile(r"\.(embedding_length|expert_|hyper_connection\.|attention\.(head_count|key_length|indexer\.))")
_STACKED = {"_down_inject": ("_down", "_inject"), "_gate_up": ("_gate", "_up")}


def attach(file: ModelFile, config: Config, progress: Progress | None = None) -> None:
    """Joins the head that `config.mtp` names. Without that, a model that lacks a head takes one from beside it."""
    if config.spec == 0:
        return
    if file.is_mtp_head:
        raise not_a_model(file.path)
    if config.mtp is not None:
        _join(file, _chosen(config.mtp, progress or (lambda *_: None)))
    elif not file.mtp_layers and file.architecture in _EXTRAS:
        _join_a_neighbour(file)


def _join_a_neighbour(file: ModelFile) -> None:
    for path in _beside(file.path):
        try:
            if is_head(path, unreadable=True):  # not a whole model, such as Model-MTP-Q8_0.gguf
                _join(file, path)
                log.info("Using the MTP head %s", path)
                return
        except ModelError as error:
            log.warning("Skipping an MTP head. %s", error)


def is_head(path: Path, unreadable: bool = False) -> bool:
    try:
        with ModelFile(path) as file:
            return file.is_mtp_head
    except ModelError:
        return unreadable


def not_a_model(path: Path) -> ModelError:
    return ModelError(f"{path} is an MTP head, not a model. Name the model's own file, and give this one to --mtp.")


def _chosen(choice: str, progress: Progress) -> Path:
    path = system.user_path(choice)
    try:
        if path.is_file():
            return path
        repo = None if path.exists() else REPO.fullmatch(choice)
    except OSError as error:
        raise ModelError(f"Cannot open {choice}: {error.strerror}. Check the path and its permissions.") from error
    if not repo or repo[1].endswith(".gguf"):
        raise ModelError(f"{choice!r} is not a file. Give --mtp a head's GGUF file or owner/repo[:quant].")
    from outcrop.files.hub import fetch_head  # local files never load the hub's library

    return fetch_head(repo[1], repo[2], progress)


def _beside(model: Path) -> list[Path]:
    """Files that may be heads, the best first. Links are not resolved, for the sake of the hub's cache."""
    here, gguf = model.absolute().parent, "*.[gG][gG][uU][fF]"
    places = [(here, gguf), (here.parent, f"[mM][tT][pP][-_.]{gguf}")]
    places += [(folder, f"[mM][tT][pP]/{gguf}") for folder in (here, here.parent)]
    # A head that was downloaded later than its model may lie under a newer commit.
    places += [(folder, f"*/**/{gguf}") for folder in here.parents[:2] if is_snapshots(folder)]
    found: dict[str, Path] = {}
    for folder, pattern in places:
        try:
            for path in sorted(folder.glob(pattern)):
                name = f"mtp/{path.name}" if path.parent.name.lower() == "mtp" else path.name
                if path != model.absolute():
                    found.setdefault(name, path)
        except OSError:  # a folder that may not be listed offers nothing
            continue
    return [found[name] for name in gguf_heads(list(found), surely=False) if name in found]


def _layer(file: ModelFile, number: int) -> dict[str, Tensor]:
    prefix = f"blk.{number}."
    return {name.removeprefix(prefix): tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}


def _unstacked(layer: dict[str, Tensor]) -> set[str]:
    names = set(layer)
    for stacked, parts in _STACKED.items():
        names = {name.replace(stacked, part) for name in names for part in parts}
    return names


def _join(file: ModelFile, path: Path) -> None:
    """Changes nothing unless the head suits the model."""
    with ModelFile(path) as head:
        depth = file.layers
        # A head is an attention layer, and has the settings of the model's last one.
        twin = max((i for i in range(depth) if f"blk.{i}.attn_output.weight" in file.tensors), default=0)
        if problem := _misfit(file, head, twin):
            raise ModelError(f"{path} does not suit {file.path.name}: {problem}. Use the head made for this model.")
        own = [tensor for name, tensor in _layer(head, depth).items() if not name.startswith(_COPIES)]
        for number in range(depth, depth + file.mtp_layers):
            for tensor in _layer(file, number).values():
                del file.tensors[tensor.name]
        file.adopt(head, own)
    prefix, blocks = f"{file.architecture}.", depth + file.mtp_layers
    changes: dict[str, object] = {f"{prefix}block_count": depth + 1, f"{prefix}nextn_predict_layers": 1}
    for key, value in file.metadata.items():
        per_layer = key.startswith(prefix) and not key.startswith((f"{prefix}rope.", f"{prefix}ple."))
        if per_layer and isinstance(value, np.ndarray) and len(value) == blocks:
            changes[key] = np.append(value[:depth], value[twin])
    file.metadata = {**file.metadata, **changes}


def _misfit(file: ModelFile, head: ModelFile, twin: int) -> str | None:
    if head.architecture != file.architecture:
        return f"it is for {head.architecture!r:.40} models"
    if not head.mtp_layers or file.architecture not in _EXTRAS:
        return "it holds no MTP head"
    if head.layers != file.layers or not file.layers:
        return f"it follows {head.layers} layers, and the model has {file.layers}"
    for key, value in head.metadata.items():
        wanted = file.metadata.get(key)
        if _SIZES.search(key) and isinstance(value, int) and isinstance(wanted, int) and value != wanted:
            return f"its {key} is {value}, not {wanted}"
    theirs, ours = (each.metadata.get("tokenizer.ggml.tokens") for each in (head, file))
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) != len(ours):
        return f"its vocabulary has {len(theirs):,} tokens, not {len(ours):,}"
    own, like = _layer(head, file.layers), _layer(file, twin)
    needed = {name for name in _unstacked(like) if not name.startswith("ple_")}
    needed |= {f"nextn.{name}.weight" for name in _EXTRAS[file.architecture]}
    if missing := needed - _unstacked(own):
        return f"it lacks blk.{file.layers}.{min(missing)}"
    for name in sorted(own.keys() & like.keys()):
        if [size for size in own[name].shape if size > 1] != [size for size in like[name].shape if size > 1]:
            return f"{own[name].name} has shape {own[name].shape}, not {like[name].shape}"
    return None
