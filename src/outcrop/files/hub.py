"""Finds `owner/repo[:quant]` in Hugging Face's cache, or else fetches the files that it needs."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from outcrop.errors import ModelError
from outcrop.files.choose import choose, gguf_heads, gguf_models, matching
from outcrop.files.convert import checkpoint, settings
from outcrop.files.disk import Progress
from outcrop.files.gguf import ModelFile, shard_names

log = logging.getLogger("outcrop")


def fetch(repo: str, quant: str | None, progress: Progress) -> Path:
    """The first GGUF file of the model, or the folder of a safetensors one."""
    cache = cache_of(repo)
    if found := cached(cache, quant):
        return found

    from outcrop.files.download import download, list_files  # slow to import

    commit, names = list_files(repo)
    snapshot = cache / "snapshots" / commit
    if gguf_models(names):
        download(repo, commit, shards := chosen_shards(repo, names, quant), cache, progress)
        if heads := gguf_heads(names):
            _offer(repo, commit, heads[0], snapshot / shards[0])
        return snapshot / shards[0]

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


def chosen_shards(repo: str, names: list[str], quant: str | None) -> list[str]:
    shards = shard_names(choose(repo, gguf_models(names), quant))
    if missing := [name for name in shards if name not in names]:
        raise ModelError(f"{repo} lacks the shard {missing[0]}. Choose another quant, or wait for its upload.")
    return shards


def fetch_head(repo: str, quant: str | None, progress: Progress) -> Path:
    """The first file of the repository's smallest MTP head, or of its smallest one of that quant."""

    def best(names: list[str]) -> str | None:
        heads = gguf_heads(names)
        whole = [head for head in (matching(heads, quant) if quant else heads) if set(shard_names(head)) <= set(names)]
        return whole[0] if whole else None

    cache = cache_of(repo)
    for snapshot, names in _snapshots(cache):
        if first := best(names):
            return snapshot / first

    from outcrop.files.download import download, list_files

    commit, names = list_files(repo)
    if not (first := best(names)):
        heads = ", ".join(gguf_heads(names))
        remedy = f"Write {repo}:CHOICE, with one of {heads}" if heads else "Give --mtp another repository, or a file"
        raise ModelError(f"{repo} has no {quant or 'separate'} MTP head. {remedy}.")
    download(repo, commit, shard_names(first), cache, progress)
    return cache / "snapshots" / commit / first


def _offer(repo: str, commit: str, head: str, model: Path) -> None:
    from outcrop.files.download import describe

    if any(gguf_heads(names) for _, names in _snapshots(cache_of(repo))):
        return
    with suppress(ModelError), ModelFile(model) as file:  # whoever opens the model next reports its faults
        if not file.mtp_layers:
            size = sum(shard.size for shard in describe(repo, commit, shard_names(head), Path())) / 1e9
            log.info("%s has an MTP head for faster decoding (%.2f GB). --mtp %s downloads it.", repo, size, repo)


def cache_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _snapshots(cache: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each cached commit and its files, the newest first."""
    main = cache / "refs/main"
    newest = main.read_text().strip() if main.is_file() else None
    for snapshot in sorted(cache.glob("snapshots/*/"), key=lambda path: (path.name != newest, -path.stat().st_mtime)):
        yield snapshot, [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _converts_to(quant: str | None) -> bool:
    return quant is None or quant.upper() == "Q8_0"


def cached(cache: Path, quant: str | None) -> Path | None:
    """A complete copy, from the newest commit that has one. Without a quant, the only cached model will do."""
    for snapshot, names in _snapshots(cache):
        models = gguf_models(names)
        found = matching(models, quant)
        if len(found) == 1 and set(shard_names(found[0])) <= set(names):
            return snapshot / found[0]
        if not models and _converts_to(quant) and set(checkpoint.REQUIRED) <= set(names):
            weights = checkpoint.weight_files(snapshot)
            if weights and all(path.is_file() for path in weights):
                return snapshot
    return None
