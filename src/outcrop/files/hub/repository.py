"""Chooses the files that `owner/repo[:quant]` means, and fetches those that the cache lacks.

What brings the HTTP client is imported only where the cache does not suffice.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress, safetensors
from outcrop.files.gguf import ModelFile, shard_names
from outcrop.files.hub.cache import cached, converts_to, has_all_shards, snapshots
from outcrop.files.names import choose, gguf_heads, gguf_models, gguf_towers, matching

if TYPE_CHECKING:
    from outcrop.files.hub.remote import Listing

log = logging.getLogger("outcrop")


def fetch(
    repo: str, quant: str | None, progress: Progress, check_config: Callable[[Path], object], with_tower: bool = False
) -> Path:
    """The first GGUF file of the model, or the folder of a safetensors one, whose config.json is checked first."""
    found = cached(repo, quant)
    if found:
        return found

    from outcrop.files.hub.download import download
    from outcrop.files.hub.remote import list_files

    listing = list_files(repo)
    snapshot = listing.snapshot
    if gguf_models(listing.names):
        shards = chosen_shards(listing, quant)
        tower = own_tower(listing) if with_tower else []
        download(listing, tower + shards, progress)  # The model comes last, and marks the copy complete.
        _offer_head(listing, snapshot / shards[0])
        return snapshot / shards[0]

    # The weights come last: a model that cannot be converted is refused before them, and they mark the copy complete.
    download(listing, small_files(listing, quant), no_progress)
    check_config(snapshot / "config.json")
    download(listing, weight_files(listing, snapshot), progress)
    return snapshot


def fetch_head(repo: str, quant: str | None, progress: Progress) -> Path:
    """The first file of the repository's smallest MTP head, or of its smallest one of that quant."""
    return cached_head(repo, quant) or _fetch_companion(repo, quant, progress, chosen_head)


def fetch_tower(repo: str, quant: str | None, progress: Progress) -> Path:
    """The repository's best vision tower, or its best one of that quant."""
    return cached_tower(repo, quant) or _fetch_companion(repo, quant, progress, chosen_tower)


def _fetch_companion(
    repo: str, quant: str | None, progress: Progress, chosen: Callable[["Listing", str | None], str]
) -> Path:
    from outcrop.files.hub.download import download
    from outcrop.files.hub.remote import list_files

    listing = list_files(repo)
    first = chosen(listing, quant)
    download(listing, shard_names(first), progress)
    return listing.snapshot / first


def fetch_own_tower(repo: str, progress: Progress) -> None:
    """Fetches the tower that a GGUF repository has, if the cache has none."""
    from outcrop.files.hub.download import download
    from outcrop.files.hub.remote import list_files

    if not cached_tower(repo, None):
        listing = list_files(repo)
        if own_tower(listing):
            download(listing, own_tower(listing), progress)


def holds_only_safetensors(repo: str) -> bool:
    """The hub is asked unless the cache has them all."""
    found = cached(repo, None)
    if found and found.is_dir():
        return True
    from outcrop.files.hub.remote import list_files

    names = list_files(repo).names
    return bool(safetensors.weight_names(names)) and not gguf_models(names) and not gguf_heads(names)


def cached_head(repo: str, quant: str | None) -> Path | None:
    return next((snapshot / head for snapshot, names in snapshots(repo) for head in _heads(names, quant)), None)


def cached_tower(repo: str, quant: str | None) -> Path | None:
    return next((snapshot / tower for snapshot, names in snapshots(repo) for tower in _towers(names, quant)), None)


def chosen_shards(listing: "Listing", quant: str | None) -> list[str]:
    shards = shard_names(choose(listing.repo, gguf_models(listing.names), quant))
    missing = [name for name in shards if name not in listing.files]
    if missing:
        raise ModelError(f"{listing.repo} lacks the shard {missing[0]}. Choose another quant, or wait for its upload.")
    return shards


def own_tower(listing: "Listing") -> list[str]:
    """The one that comes with a GGUF model, or none."""
    return gguf_towers(listing.names)[:1]


def chosen_head(listing: "Listing", quant: str | None) -> str:
    repo = listing.repo
    heads = _heads(listing.names, quant)
    if not heads:
        others = ", ".join(gguf_heads(listing.names))
        remedy = f"Write {repo}:CHOICE, with one of {others}" if others else "Give --mtp another repository, or a file"
        raise ModelError(f"{repo} has no {quant or 'separate'} MTP head. {remedy}.")
    return heads[0]


def chosen_tower(listing: "Listing", quant: str | None) -> str:
    towers = _towers(listing.names, quant)
    if not towers:
        raise ModelError(f"{listing.repo} has no {quant or 'separate'} vision tower. Give --mmproj another, or a file.")
    return towers[0]


def small_files(listing: "Listing", quant: str | None) -> list[str]:
    """What a conversion needs besides the weights. It refuses a repository that cannot be converted to that quant."""
    repo = listing.repo
    has_weights = bool(safetensors.weight_names(listing.names))
    if not has_weights and gguf_heads(listing.names):
        raise ModelError(f"{repo} holds an MTP head, not a model. Name the model itself, and give this to --mtp.")
    if not has_weights or not set(safetensors.REQUIRED) <= set(listing.names):
        raise ModelError(
            f"{repo} has no GGUF file, nor safetensors weights with {' and '.join(safetensors.REQUIRED)}. "
            "Look for a GGUF upload of the model."
        )
    if not converts_to(quant):
        raise ModelError(
            f"{repo} has no GGUF files to choose {quant} from. Leave out ':{quant}' to convert it to Q8_0."
        )
    return [name for name in safetensors.SMALL_FILES if name in listing.files]


def weight_files(listing: "Listing", folder: Path) -> list[str]:
    """`folder` already has the small files."""
    if safetensors.INDEX in listing.files:
        return [path.name for path in safetensors.weight_files(folder) if path.name in listing.files]
    return safetensors.weight_names(listing.names)


def _heads(names: list[str], quant: str | None) -> list[str]:
    heads = matching(gguf_heads(names), quant) if quant else gguf_heads(names)
    return [head for head in heads if has_all_shards(head, names)]


def _towers(names: list[str], quant: str | None) -> list[str]:
    return matching(gguf_towers(names), quant) if quant else gguf_towers(names)


def _offer_head(listing: "Listing", model: Path) -> None:
    """Logs that the repository has an MTP head, if neither the model nor the cache has one."""
    repo = listing.repo
    heads = _heads(listing.names, None)
    if not heads or cached_head(repo, None):
        return
    with suppress(ModelError), ModelFile(model) as file:  # Whoever opens the model next reports its faults.
        if not file.mtp_layers:
            size = sum(shard.size for shard in listing.describe(shard_names(heads[0])))
            log.info("%s has an MTP head for faster decoding (%.2f GB). --mtp %s downloads it.", repo, size / 1e9, repo)
