"""From what a user calls a model, an MTP head or a vision tower to its files on this machine."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files import Progress
from outcrop.files.disk import is_snapshots
from outcrop.files.gguf import ModelFile, shard_names
from outcrop.files.names import family_name, gguf_heads, gguf_models, gguf_towers, may_be_head

log = logging.getLogger("outcrop")

ANY_GGUF = "*.[gG][gG][uU][fF]"
ANY_MTP = "[mM][tT][pP]"
HOW_TO_NAME = "Name a GGUF file, a folder or owner/repo[:quant]."
_REPOSITORY = re.compile(r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)


class HubName(NamedTuple):
    repo: str
    quant: str | None


def hub_name(name: str | Path) -> HubName | None:
    """The repository and the quant, if that is what the name means. A path that exists wins."""
    match = _REPOSITORY.fullmatch(str(name))
    # Unlike `Path.exists`, this does not raise for a name that is too long.
    if not match or match[1].endswith((".gguf", ".safetensors")) or os.path.exists(name):  # noqa: PTH110
        return None
    return HubName(match[1], match[2])


def locate_model(
    name: str | Path, progress: Progress, check_config: Callable[[Path], object], with_tower: bool = False
) -> Path:
    """A GGUF file or a folder of safetensors, for a file, a folder or `owner/repo[:quant]`, which it may download.

    Before safetensors are downloaded, `check_config` is given their config.json, and may refuse the model.
    """
    if not str(name).strip():
        raise ModelError(f"No model was given. {HOW_TO_NAME}")
    path = system.user_path(name)
    if not path.exists():
        on_hub = hub_name(name)
        if not on_hub:
            raise ModelError(f"{name} does not exist. {HOW_TO_NAME}")
        from outcrop.files.hub.repository import fetch

        path = fetch(on_hub.repo, on_hub.quant, progress, check_config, with_tower)
        if path.is_dir():
            return path
    if path.is_dir():
        return _model_in_folder(path)
    if may_be_head(f"{path.parent.name}/{path.name}") and _is_readable_head(path):
        raise head_is_no_model(path)
    return path.parent if path.suffix == ".safetensors" else path


def head_is_no_model(path: Path) -> ModelError:
    return ModelError(f"{path} is an MTP head, not a model. Name the model's own file, and give this one to --mtp.")


def head_does_not_suit(head: str | Path, model: Path, problem: str) -> ModelError:
    return ModelError(f"{head} does not suit {model.name}: {problem}. Use the head made for this model.")


def _model_in_folder(folder: Path) -> Path:
    for pattern in (ANY_GGUF, f"*/{ANY_GGUF}"):  # Publishers give each large quant a folder of its own.
        names = [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]
        models = [name for name in gguf_models(names) if not _is_readable_head(folder / name)]
        if len(models) > 1:
            raise ModelError(f"{folder} holds several models. Name one of its files: {', '.join(models)}.")
        if models:  # Any shard that is there will do, since opening it lists the ones that are not.
            return folder / next(name for name in shard_names(models[0]) if name in names)
        if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
            return folder
    raise ModelError(f"{folder} holds no GGUF model, nor safetensors with a config.json. Name a model's own folder.")


def _is_readable_head(path: Path) -> bool:
    try:
        with ModelFile(path) as file:
            return file.is_mtp_head
    except ModelError:
        return False


def _file_or_hub_name(name: str, remedy: str) -> Path | HubName:
    path = system.user_path(name)
    try:
        if path.is_file():
            return path
    except OSError as error:
        raise ModelError(f"Cannot open {name}: {error.strerror}. Check the path and its permissions.") from error
    on_hub = hub_name(name)
    if not on_hub:
        raise ModelError(f"{name!r} is not a file. {remedy} GGUF file or owner/repo[:quant].")
    return on_hub


def locate_head(name: str, progress: Progress) -> Path:
    """The GGUF file that a value of --mtp names, which it may download."""
    found = _file_or_hub_name(name, "Give --mtp a head's folder of safetensors,")
    if isinstance(found, Path):
        return found
    from outcrop.files.hub.repository import fetch_head

    return fetch_head(found.repo, found.quant, progress)


def locate_tower(name: str, progress: Progress) -> Path:
    """The GGUF file that a value of --mmproj names, which it may download."""
    found = _file_or_hub_name(name, "Give --mmproj a vision tower's")
    if isinstance(found, Path):
        return found
    from outcrop.files.hub.repository import fetch_tower

    return fetch_tower(found.repo, found.quant, progress)


def towers_beside(model: Path) -> list[Path]:
    """Files that may be the model's vision tower, the best first.

    Another model's tower of the same size would give wrong answers. So a tower must have the model's name, or no name
    in a folder that has no other model.
    """
    model = model.absolute()
    folders = list(model.parents[:2])  # Publishers give each large quant a folder of its own.
    for snapshots in filter(is_snapshots, model.parents[:3]):  # It may have been downloaded under a newer commit.
        folders += _listed(snapshots, "*/")
    family = family_name(model.name)
    found = []
    for folder in dict.fromkeys(folders):
        names = [path.name for path in _listed(folder, ANY_GGUF)]
        towers = gguf_towers(names)
        if not towers:
            continue
        neighbours = gguf_models([*names, *(path.name for path in _listed(folder, f"*/{ANY_GGUF}"))])
        is_alone = all(family_name(name) == family for name in neighbours)
        for name in towers:
            named = family_name(name)
            if (named and family.startswith(named)) or (is_alone and (not named or named.startswith(family))):
                found.append(folder / name)
            elif folder == model.parent:
                log.info("%s may be another model's tower. If it is this one's, give it to --mmproj.", folder / name)
    return found


def heads_beside(model: Path) -> list[Path]:
    """Files that may be the model's MTP head, the best first. Links are not resolved, for the hub's cache's sake."""
    model = model.absolute()
    here = model.parent
    places = [
        (here, ANY_GGUF),
        (here.parent, f"{ANY_MTP}[-_.]{ANY_GGUF}"),
        (here, f"{ANY_MTP}/{ANY_GGUF}"),
        (here.parent, f"{ANY_MTP}/{ANY_GGUF}"),
    ]
    # A head that was downloaded later than its model may lie under a newer commit.
    places += [(folder, f"*/**/{ANY_GGUF}") for folder in here.parents[:2] if is_snapshots(folder)]
    found: dict[str, Path] = {}
    for folder, pattern in places:
        for path in _listed(folder, pattern):
            if path != model:
                name = f"mtp/{path.name}" if path.parent.name.lower() == "mtp" else path.name
                found.setdefault(name, path)
    return [found[name] for name in gguf_heads(list(found), surely=False) if name in found]


def _listed(folder: Path, pattern: str) -> list[Path]:
    """A folder that may not be listed offers nothing."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []
