"""From what a user calls a model to a GGUF file on this machine."""

import hashlib
import os
import shutil
from pathlib import Path

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files import convert
from outcrop.files.choose import REPO, gguf_models, may_be_head
from outcrop.files.convert import checkpoint
from outcrop.files.disk import Progress
from outcrop.files.gguf import ModelFile, shard_names
from outcrop.files.head import is_head, not_a_model


def locate(model: str | Path, progress: Progress | None = None) -> Path:
    """A GGUF file for a file, a folder or `owner/repo[:quant]`, downloading and converting if it must."""
    progress = progress or (lambda *_: None)
    if not str(model).strip():
        raise ModelError("No model was given. Name a GGUF file, a folder or owner/repo[:quant].")
    try:
        path = system.user_path(model)
        if not path.exists():
            if not (repo := repository(model)):
                raise ModelError(f"{model} does not exist. Name a GGUF file, a folder or owner/repo[:quant].")
            from outcrop.files.hub import fetch  # local models never load the hub's library

            path = fetch(*repo, progress)
            if path.is_dir():
                return _converted(path, progress)
        if path.is_dir():
            return _in_folder(path, progress)
        if may_be_head(f"{path.parent.name}/{path.name}") and is_head(path):
            raise not_a_model(path)
        return _converted(path.parent, progress) if path.suffix == ".safetensors" else path
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise ModelError(f"Cannot open {model}: {error}. Check the path and its permissions.") from error


def repository(model: str | Path) -> tuple[str, str | None] | None:
    """The repository and the quant, if that is what the name means."""
    repo = REPO.fullmatch(str(model))
    if not repo or repo[1].endswith((".gguf", ".safetensors")) or os.path.exists(model):  # noqa: PTH110
        return None
    return repo[1], repo[2]


def _in_folder(folder: Path, progress: Progress) -> Path:
    for pattern in ("*", "*/*"):  # publishers give each large quant a folder of its own
        names = [path.relative_to(folder).as_posix() for path in folder.glob(f"{pattern}.[gG][gG][uU][fF]")]
        models = [name for name in gguf_models(names) if not is_head(folder / name)]
        if len(models) > 1:
            raise ModelError(f"{folder} holds several models. Name one of its files: {', '.join(models)}.")
        if models:  # any shard that is there, so that opening it lists the ones that are not
            return folder / next(name for name in shard_names(models[0]) if name in names)
        if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
            return _converted(folder, progress)
    raise ModelError(f"{folder} holds no GGUF model, nor safetensors with a config.json. Name a model's own folder.")


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _is_sound(path: Path) -> bool:
    try:
        with ModelFile(path) as file:
            return file.metadata.get("outcrop.conversion_version") == convert.VERSION
    except ModelError:
        return False


def _converted(folder: Path, progress: Progress) -> Path:
    """The folder's conversion, kept under a name that changes whenever one of its sources does."""
    sources = [folder / name for name in (*checkpoint.REQUIRED, *checkpoint.OPTIONAL)] + checkpoint.weight_files(folder)
    state = _digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources if path.exists()])
    store, origin = system.home() / "models", _digest(str(folder.resolve()))
    target = store / f"{origin}-{state}" / f"{checkpoint.model_name(folder)}-Q8_0.gguf"
    if _is_sound(target):
        return target

    from filelock import FileLock  # slow to import

    try:
        store.mkdir(parents=True, exist_ok=True)
        with FileLock(store / f"{origin}.lock"):  # the kernel releases it when its holder dies
            if not _is_sound(target):
                for stale in store.glob(f"{origin}-*"):
                    shutil.rmtree(stale)
                convert.convert(folder, target, progress=progress)
    except OSError as error:
        raise ModelError(f"Cannot write to {store}: {error.strerror}. Point OUTCROP_HOME at another folder.") from error
    return target
