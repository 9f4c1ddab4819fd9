"""The models that are on this machine: downloads in Hugging Face's cache, and conversions. It uses no network."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outcrop.convert import store
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile, shard_names
from outcrop.files.gguf.header import read_key
from outcrop.files.hub import cache
from outcrop.files.locate import hub_name
from outcrop.files.names import gguf_models, may_be_head, quant_name
from outcrop.models.registry import ARCHITECTURES


@dataclass(frozen=True)
class Pulled:
    """A model that runs as it is, without the network."""

    name: str  # `-m` takes it. A conversion of the user's own folder has that folder's path.
    path: Path  # This is its first GGUF file.
    size: int  # These are the bytes of all its shards.
    modified: float


def pulled() -> list[Pulled]:
    """In the order of their names. Only the first keys of each file are read, so this is quick."""
    found = {}
    for conversion in reversed(store.conversions()):  # The newest of a name comes last, and stays.
        if conversion.is_current() and is_runnable(conversion.path):
            with suppress(OSError):  # It may be removed at any moment.
                found[conversion.name] = _pulled(conversion.name, conversion.path)
    for repo in filter(hub_name, cache.repositories()):
        with suppress(OSError, ModelError):  # Another program's folder may be unreadable, or hold anything.
            found |= {model.name: model for model in downloads(repo).values()}
    return [found[name] for name in sorted(found, key=str.lower)]


def downloads(repo: str) -> dict[str, Pulled]:
    """A repository's complete GGUF models that Outcrop runs, by the names of their first files."""
    newest: dict[str, Path] = {}
    for snapshot, names in cache.snapshots(repo):
        for first in gguf_models(names):
            if cache.has_all_shards(first, names):
                newest.setdefault(first, snapshot / first)
    runnable = {first: path for first, path in newest.items() if is_runnable(path)}
    return {first: _pulled(_shortest_name(repo, first, path), path) for first, path in runnable.items()}


def _shortest_name(repo: str, first: str, path: Path) -> str:
    """Two files may have the same quant, and a file's name may show none."""
    quant = quant_name(first)
    if cache.cached(repo, quant) != path:
        return f"{repo}:{first}"
    return f"{repo}:{quant}" if quant else repo


def is_runnable(path: Path) -> bool:
    """Whether it is the first file of a model, of an architecture that Outcrop runs."""
    try:
        if may_be_head(path.name):
            with ModelFile(path) as file:
                if file.is_mtp_head:
                    return False
        architecture = read_key(path, "general.architecture")
    except (ModelError, OSError):
        return False
    return isinstance(architecture, str) and architecture in ARCHITECTURES


def _pulled(name: str, path: Path) -> Pulled:
    stats = [path.with_name(shard).stat() for shard in shard_names(path.name)]
    return Pulled(name, path, sum(stat.st_size for stat in stats), max(stat.st_mtime for stat in stats))
