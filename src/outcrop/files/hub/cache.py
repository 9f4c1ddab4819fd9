"""Reads Hugging Face's cache, which other programs share. Nothing here uses the network.

A repository's folder has `blobs/CHECKSUM` for each file's bytes, and `snapshots/COMMIT/NAME` as links to those.
"""

from collections.abc import Iterator
from pathlib import Path

from outcrop.files import safetensors
from outcrop.files.gguf import shard_names
from outcrop.files.names import gguf_models, matching

PARTIAL_SUFFIX = ".outcrop.incomplete"  # A blob has it until it is whole.
OWN_WEIGHTS = ".outcrop"  # This file in a repository's folder says that Outcrop downloaded its safetensors.


def _root() -> Path:
    from huggingface_hub import constants  # It is slow to import, and a local model does not need it.

    return Path(constants.HF_HUB_CACHE)


def cache_of(repo: str) -> Path:
    return _root() / f"models--{repo.replace('/', '--')}"


def lock_of(blob: Path) -> Path:
    """Whoever writes the blob holds this. huggingface_hub takes the same locks."""
    cache = blob.parents[1]
    return cache.parent / ".locks" / cache.name / f"{blob.name.removesuffix(PARTIAL_SUFFIX)}.lock"


def repositories() -> list[str]:
    """Each `owner/repo` that has a folder, whichever program made it."""
    folders = _root().glob("models--*--*/")
    return sorted(folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)


def newest_commit(repo: str) -> str | None:
    main = cache_of(repo) / "refs/main"
    return main.read_text().strip() if main.is_file() else None


def snapshots(repo: str) -> Iterator[tuple[Path, list[str]]]:
    """Each cached commit's folder and its files, the newest first."""
    newest = newest_commit(repo)
    folders = cache_of(repo).glob("snapshots/*/")
    for snapshot in sorted(folders, key=lambda path: (path.name != newest, -path.stat().st_mtime)):
        yield snapshot, [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def cached(repo: str, quant: str | None) -> Path | None:
    """A complete copy, from the newest commit that has one. Without a quant, the only cached model will do."""
    for snapshot, names in snapshots(repo):
        models = gguf_models(names)
        found = matching(models, quant)
        if len(found) == 1 and has_all_shards(found[0], names):
            return snapshot / found[0]
        if not models and converts_to(quant) and safetensors.is_complete(snapshot):
            return snapshot
    return None


def has_foreign_files(repo: str) -> bool:
    """Whether a repository of safetensors shows that another program has fetched from it too."""
    if (cache_of(repo) / ".no_exist").exists():  # transformers notes there which files it looked for in vain.
        return True
    names = {name for _, names in snapshots(repo) for name in names}
    return not names <= {*safetensors.SMALL_FILES, *safetensors.weight_names(list(names))}


def original_is_ours(repo: str) -> bool:
    """The files cannot tell, since other programs may fetch just those that Outcrop does."""
    return (cache_of(repo) / OWN_WEIGHTS).exists()


def has_all_shards(first: str, names: list[str]) -> bool:
    return set(shard_names(first)) <= set(names)


def converts_to(quant: str | None) -> bool:
    """Whether a repository of safetensors can give this quant."""
    return quant is None or quant.upper() == "Q8_0"
