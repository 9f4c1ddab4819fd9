"""Finds `owner/repo[:quant]` in Hugging Face's cache, or else fetches the files that it needs.

`download` is imported only where the cache does not suffice, since it brings the HTTP client.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress, safetensors
from outcrop.files.gguf import ModelFile, shard_names
from outcrop.files.hub.cache import cache_of, cached, converts_to, has_all_shards, snapshots
from outcrop.files.names import choose, gguf_heads, gguf_models, gguf_towers, matching

log = logging.getLogger("outcrop")


def fetch(
    repo: str, quant: str | None, progress: Progress, check_config: Callable[[Path], object], with_tower: bool = False
) -> Path:
    """The first GGUF file of the model, or the folder of a safetensors one, whose config.json is checked first."""
    found = cached(repo, quant)
    if found:
        return found

    from outcrop.files.hub.download import download, list_files

    commit, names = list_files(repo)
    cache = cache_of(repo)
    snapshot = cache / "snapshots" / commit
    if gguf_models(names):
        shards = chosen_shards(repo, names, quant)
        tower = gguf_towers(names)[:1] if with_tower else []
        download(repo, commit, tower + shards, cache, progress)  # The model comes last, and marks the copy complete.
        _offer_head(repo, commit, names, snapshot / shards[0])
        return snapshot / shards[0]

    weights = safetensors.weight_names(names)
    if not weights or not set(safetensors.REQUIRED) <= set(names):
        raise ModelError(
            f"{repo} has no GGUF file, nor safetensors weights with {' and '.join(safetensors.REQUIRED)}. "
            "Look for a GGUF upload of the model."
        )
    if not converts_to(quant):
        raise ModelError(
            f"{repo} has no GGUF files to choose {quant} from. Leave out ':{quant}' to convert it to Q8_0."
        )
    # The weights come last: a model that cannot be converted is refused before them, and they mark the copy complete.
    wanted = *safetensors.REQUIRED, *safetensors.OPTIONAL, *safetensors.FOR_IMAGES
    small_files = [name for name in wanted if name in names]
    download(repo, commit, small_files, cache, no_progress)
    check_config(snapshot / "config.json")
    if safetensors.INDEX in names:
        weights = [path.name for path in safetensors.weight_files(snapshot) if path.name in names]
    download(repo, commit, weights, cache, progress)
    return snapshot


def chosen_shards(repo: str, names: list[str], quant: str | None) -> list[str]:
    shards = shard_names(choose(repo, gguf_models(names), quant))
    missing = [name for name in shards if name not in names]
    if missing:
        raise ModelError(f"{repo} lacks the shard {missing[0]}. Choose another quant, or wait for its upload.")
    return shards


def fetch_head(repo: str, quant: str | None, progress: Progress) -> Path:
    """The first file of the repository's smallest MTP head, or of its smallest one of that quant."""
    for snapshot, names in snapshots(repo):
        head = _best_head(names, quant)
        if head:
            return snapshot / head

    from outcrop.files.hub.download import download, list_files

    commit, names = list_files(repo)
    head = _best_head(names, quant)
    if not head:
        heads = ", ".join(gguf_heads(names))
        remedy = f"Write {repo}:CHOICE, with one of {heads}" if heads else "Give --mtp another repository, or a file"
        raise ModelError(f"{repo} has no {quant or 'separate'} MTP head. {remedy}.")
    cache = cache_of(repo)
    download(repo, commit, shard_names(head), cache, progress)
    return cache / "snapshots" / commit / head


def fetch_tower(repo: str, quant: str | None, progress: Progress) -> Path:
    """The repository's best vision tower, or its best one of that quant."""

    def suiting(names: list[str]) -> list[str]:
        return matching(gguf_towers(names), quant) if quant else gguf_towers(names)

    for snapshot, names in snapshots(repo):
        for name in suiting(names):
            return snapshot / name

    from outcrop.files.hub.download import download, list_files

    commit, names = list_files(repo)
    towers = suiting(names)
    if not towers:
        raise ModelError(f"{repo} has no {quant or 'separate'} vision tower. Give --mmproj another, or a file.")
    cache = cache_of(repo)
    download(repo, commit, towers[:1], cache, progress)
    return cache / "snapshots" / commit / towers[0]


def _best_head(names: list[str], quant: str | None) -> str | None:
    heads = gguf_heads(names)
    if quant:
        heads = matching(heads, quant)
    return next((head for head in heads if has_all_shards(head, names)), None)


def _offer_head(repo: str, commit: str, names: list[str], model: Path) -> None:
    """Logs that the repository has an MTP head, if neither the model nor the cache has one."""
    from outcrop.files.hub.download import describe

    heads = gguf_heads(names)
    if not heads or any(gguf_heads(cached_names) for _, cached_names in snapshots(repo)):
        return
    with suppress(ModelError), ModelFile(model) as file:  # Whoever opens the model next reports its faults.
        if not file.mtp_layers:
            size = sum(shard.size for shard in describe(repo, commit, shard_names(heads[0]), cache_of(repo)))
            log.info("%s has an MTP head for faster decoding (%.2f GB). --mtp %s downloads it.", repo, size / 1e9, repo)
