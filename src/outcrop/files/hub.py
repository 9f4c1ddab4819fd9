"""Finds `owner/repo[:quant]` in Hugging Face's cache, or else fetches the files that it needs."""

from pathlib import Path

from huggingface_hub import constants

from outcrop.errors import ModelError
from outcrop.files.choose import choose, gguf_models, matching
from outcrop.files.convert import checkpoint, settings
from outcrop.files.disk import Progress
from outcrop.files.gguf import shard_names


def fetch(repo: str, quant: str | None, progress: Progress) -> Path:
    """The first GGUF file of the model, or the folder of a safetensors one."""
    cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    if found := _cached(cache, quant):
        return found

    from outcrop.files.download import download, list_files  # slow to import

    commit, names = list_files(repo)
    snapshot = cache / "snapshots" / commit
    if models := gguf_models(names):
        first = choose(repo, models, quant)
        if missing := [name for name in shard_names(first) if name not in names]:
            raise ModelError(f"{repo} lacks the shard {missing[0]}. Choose another quant, or wait for its upload.")
        download(repo, commit, shard_names(first), cache, progress)
        return snapshot / first

    weights = checkpoint.weight_names(names)
    if not weights or not set(checkpoint.REQUIRED) <= set(names):
        raise ModelError(
            f"{repo} has no GGUF file, nor safetensors weights with {' and '.join(checkpoint.REQUIRED)}. "
            "Look for a GGUF upload of the model."
        )
    if not _converts_to(quant):
        raise ModelError(
            f"{repo} has no GGUF files to choose {quant} from. Leave out ':{quant}' to convert it to Q8_0."
        )
    # The weights come last: a model that cannot be converted is refused before them, and they mark the copy complete.
    small = [name for name in (*checkpoint.REQUIRED, *checkpoint.OPTIONAL) if name in names]
    download(repo, commit, small, cache, lambda *_: None)
    settings.read_config(snapshot / "config.json")
    listed = [path.name for path in checkpoint.weight_files(snapshot)] if checkpoint.INDEX in names else weights
    download(repo, commit, [name for name in listed if name in names], cache, progress)
    return snapshot


def _converts_to(quant: str | None) -> bool:
    return quant is None or quant.upper() == "Q8_0"


def _cached(cache: Path, quant: str | None) -> Path | None:
    """A complete copy, from the newest commit that has one. Without a quant, the only cached model will do."""
    main = cache / "refs/main"
    newest = main.read_text().strip() if main.is_file() else None
    for snapshot in sorted(cache.glob("snapshots/*/"), key=lambda path: (path.name != newest, -path.stat().st_mtime)):
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        models = gguf_models(names)
        found = matching(models, quant)
        if len(found) == 1 and set(shard_names(found[0])) <= set(names):
            return snapshot / found[0]
        if not models and _converts_to(quant) and set(checkpoint.REQUIRED) <= set(names):
            weights = checkpoint.weight_files(snapshot)
            if weights and all(path.is_file() for path in weights):
                return snapshot
    return None
