"""A repository's model before its download, as hollow copies of the files that the download would bring."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from outcrop.files.gguf import shard_names
from outcrop.files.hub import repository
from outcrop.files.hub.hollow import hollow_copies
from outcrop.files.hub.remote import Listing, list_files
from outcrop.files.names import gguf_models, labels


@dataclass(frozen=True)
class Outline:
    path: Path  # This is the first GGUF file, or a folder of safetensors.
    missing: int  # So many bytes are still to be downloaded.
    savings: dict[str, int]  # The repository's smaller models by their names, with the bytes by which they are smaller.


def outline_model(
    listing: Listing, quant: str | None, scratch: Path, check_config: Callable[[Path], object], with_tower: bool
) -> Outline:
    folder = scratch / listing.repo
    if gguf_models(listing.names):
        shards = repository.chosen_shards(listing, quant)
        tower = repository.own_tower(listing) if with_tower else []
        remotes = hollow_copies(listing, shards + tower, folder)
        size = sum(remote.size for remote in remotes[: len(shards)])
        return Outline(folder / shards[0], sum(remote.missing() for remote in remotes), _savings(listing, size))
    remotes = hollow_copies(listing, repository.small_files(listing, quant), folder)
    check_config(folder / "config.json")
    remotes += hollow_copies(listing, repository.weight_files(listing, folder), folder)
    return Outline(folder, sum(remote.missing() for remote in remotes), {})


def outline_head(repo: str, quant: str | None, scratch: Path) -> Path:
    """A cached head serves as it is."""
    return repository.cached_head(repo, quant) or _outline_companion(repo, quant, scratch, repository.chosen_head)


def outline_tower(repo: str, quant: str | None, scratch: Path) -> Path:
    """A cached tower serves as it is."""
    return repository.cached_tower(repo, quant) or _outline_companion(repo, quant, scratch, repository.chosen_tower)


def _outline_companion(
    repo: str, quant: str | None, scratch: Path, choose: Callable[[Listing, str | None], str]
) -> Path:
    listing = list_files(repo)
    first = choose(listing, quant)
    hollow_copies(listing, shard_names(first), scratch / repo)
    return scratch / repo / first


def _savings(listing: Listing, size: int) -> dict[str, int]:
    """There are none if the listing gives no sizes."""
    savings = {}
    for first, label in labels(gguf_models(listing.names)).items():
        sizes = [(listing.files[name].size or 0) if name in listing.files else 0 for name in shard_names(first)]
        if all(sizes) and sum(sizes) < size:
            savings[f"{listing.repo}:{label}"] = size - sum(sizes)
    return savings
