"""What models take up on the disk, the unfinished ones too, and how to free it. It uses no network."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import StrEnum
from pathlib import Path

from outcrop import system
from outcrop.convert import store
from outcrop.errors import ModelError
from outcrop.files import Progress, safetensors
from outcrop.files.gguf import shard_names
from outcrop.files.hub import cache, removal
from outcrop.files.locate import hub_name
from outcrop.files.names import gguf_heads, gguf_models, gguf_towers, matching
from outcrop.library import downloads, is_runnable
from outcrop.opening import naming_faults


class Kind(StrEnum):
    GGUF = "GGUF"
    CONVERSION = "conversion"
    TO_CONVERT = "to be converted"  # Its conversion was interrupted, or is of an older format.
    UNFINISHED = "unfinished download"
    TOWER = "vision tower"
    HEAD = "MTP head"


MODELS = (Kind.GGUF, Kind.CONVERSION, Kind.TO_CONVERT)


@dataclass(frozen=True)
class Stored:
    """Something that can be listed and removed."""

    name: str
    kind: Kind
    downloads: tuple[Path, ...] = ()  # These lie in the hub's cache. Those of a conversion are its original.
    conversions: tuple[store.Conversion, ...] = ()

    @property
    def repo(self) -> str:
        return self.name.partition(":")[0]

    @property
    def files(self) -> list[Path]:
        return [*self.downloads, *(path for conversion in self.conversions for path in conversion.files())]

    @property
    def size(self) -> int:
        return sum(_sizes(self.files).values())

    @property
    def original_size(self) -> int:
        return sum(_sizes(self.downloads).values()) if self.conversions else 0

    @property
    def modified(self) -> float:
        return max((path.stat().st_mtime for path in _sizes(self.files)), default=0)


def stored() -> list[Stored]:
    """In the order of their names."""
    found = list(_conversions())
    converted = {each.name for each in found}
    for repo in filter(hub_name, cache.repositories()):
        with suppress(OSError, ModelError):  # Another program's folder may be unreadable, or hold anything.
            found += [*_ggufs(repo), *_unfinished(repo, with_original=repo not in converted)]
    return sorted(found, key=lambda each: each.name.lower())


def find(name: str) -> list[Stored]:
    """What `name` means: one entry, with the towers, heads and unfinished files that nothing else would need."""
    if not name.strip():
        raise ModelError("No model was given. `outcrop list` shows their names.")
    everything = stored()
    on_hub = hub_name(name)
    if not on_hub or any(each.name == str(system.user_path(name).resolve()) for each in everything):
        return [_find_conversion(name, everything)]
    of_repo = {each.name: each for each in everything if each.repo == on_hub.repo}
    models = [each for each in of_repo.values() if each.kind in MODELS]
    if not on_hub.quant:
        chosen = models or list(of_repo.values())[:1]
    elif f"{on_hub.repo}:{on_hub.quant}" in of_repo:
        chosen = [of_repo[f"{on_hub.repo}:{on_hub.quant}"]]
    else:
        chosen = _of_quant(models, on_hub.quant)
    if len(chosen) > 1:
        raise ModelError(f"{name} could mean several models. Name one: {', '.join(each.name for each in chosen)}.")
    if not chosen:
        raise _not_stored(name, everything)
    rest = [each for each in of_repo.values() if each not in chosen]
    if on_hub.quant and (chosen != models or any(each.kind is Kind.UNFINISHED for each in rest)):
        return chosen  # It may be making room for that unfinished download.
    return chosen if models and _has_other_ggufs(on_hub.repo, chosen[0]) else chosen + rest


def remove(entry: Stored) -> int:
    """Returns the bytes that this freed. A conversion's original stays unless Outcrop downloaded it."""
    files = entry.downloads
    if entry.conversions and files and not cache.original_is_ours(entry.repo):
        files = ()
    return _delete(entry, files, entry.conversions)


def remove_original(entry: Stored, progress: Progress) -> int:
    """Deletes the safetensors that a model was converted from, once its conversion is complete."""
    if not entry.original_size:
        raise ModelError(
            f"{entry.name} has no downloaded original. --original is for a model that was converted from a "
            "repository of safetensors, and never deletes a folder of your own."
        )
    original = cache.cached(entry.repo, None)
    if original and original.is_dir():
        with naming_faults(entry.name):
            store.converted(original, progress, with_tower=True)
    elif entry.kind is Kind.TO_CONVERT:
        raise ModelError(f"{entry.name} is not converted yet. Run `outcrop pull {entry.name}` first.")
    else:
        store.record_name(entry.conversions[0])
    return _delete(entry, entry.downloads, ())


def _delete(entry: Stored, files: tuple[Path, ...], conversions: tuple[store.Conversion, ...]) -> int:
    own = [path for path in files if not removal.is_download(entry.repo, path)]
    if own:
        raise ModelError(f"{own[0]} was not downloaded, so Outcrop leaves it alone. Delete it yourself if you wish.")
    sizes = _sizes(entry.files)
    try:
        for conversion in conversions:
            conversion.delete()
        if files:
            removal.delete(entry.repo, files)
    except OSError as error:
        raise ModelError(f"Cannot delete {error.filename}: {error.strerror}. Check its permissions.") from error
    return sum(size for path, size in sizes.items() if not path.exists())


def _conversions() -> Iterator[Stored]:
    by_name = defaultdict(list)
    for conversion in store.conversions():
        by_name[conversion.name].append(conversion)
    for name, conversions in by_name.items():
        entry = Stored(name, _kind_of(conversions), conversions=tuple(conversions))
        yield replace(entry, downloads=_original(name)) if hub_name(name) else entry


def _kind_of(conversions: list[store.Conversion]) -> Kind:
    ready = [conversion.path for conversion in conversions if conversion.is_current()]
    if not ready:
        return Kind.TO_CONVERT
    return Kind.CONVERSION if is_runnable(ready[0]) else Kind.HEAD


def _original(repo: str) -> tuple[Path, ...]:
    """The small files count only if no other program may need them."""
    small = safetensors.SMALL_FILES if not cache.has_foreign_files(repo) else ()
    return tuple(
        snapshot / name
        for snapshot, names in cache.snapshots(repo)
        for name in names
        if (name in small or safetensors.weight_names([name])) and removal.is_download(repo, snapshot / name)
    )


def _ggufs(repo: str) -> Iterator[Stored]:
    copies = defaultdict(list)  # A file may lie under several commits.
    for snapshot, names in cache.snapshots(repo):
        for name in names:
            copies[name].append(snapshot / name)

    def files_of(first: str) -> tuple[Path, ...]:
        return tuple(path for shard in shard_names(first) for path in copies.get(shard, ()))

    complete = downloads(repo)
    models = gguf_models(list(copies))
    is_ours = not models
    for first in models:
        if first in complete:
            yield Stored(complete[first].name, Kind.GGUF, files_of(first))
        elif first in copies and is_runnable(copies[first][0]):
            yield Stored(f"{repo}:{first}", Kind.UNFINISHED, files_of(first))
        else:
            continue
        is_ours = True
    if is_ours:
        for kind, firsts in ((Kind.TOWER, gguf_towers(list(copies))), (Kind.HEAD, gguf_heads(list(copies)))):
            yield from (Stored(f"{repo}:{first}", kind, files_of(first)) for first in firsts)


def _unfinished(repo: str, with_original: bool) -> Iterator[Stored]:
    """A blob's name does not tell which model it is of, so a repository's unfinished ones are one entry."""
    files = tuple(cache.cache_of(repo).glob(f"blobs/*{cache.PARTIAL_SUFFIX}"))
    if with_original and cache.original_is_ours(repo):
        files += _original(repo)
    if files:
        yield Stored(f"{repo}:unfinished", Kind.UNFINISHED, files)


def _of_quant(models: list[Stored], quant: str) -> list[Stored]:
    """A quant is matched as `-m` matches it."""
    if models and cache.converts_to(quant) and all(each.conversions for each in models):
        return models
    by_file = {each.downloads[0].as_posix().partition("/snapshots/")[2]: each for each in models if each.downloads}
    return [by_file[name] for name in matching(gguf_models(list(by_file)), quant) if name in by_file]


def _has_other_ggufs(repo: str, entry: Stored) -> bool:
    """Whether another model of the repository, be it unfinished or another program's, may need its tower and head."""
    return any(
        not entry.downloads or not any(snapshot / shard in entry.downloads for shard in shard_names(first))
        for snapshot, names in cache.snapshots(repo)
        for first in gguf_models(names)
    )


def _find_conversion(name: str, everything: list[Stored]) -> Stored:
    """By its original's folder, or by its own file."""
    path = system.user_path(name).resolve()
    of_folder = store.origin_of(path)
    for entry in everything:
        if any(path == each.path.resolve() or of_folder == each.origin for each in entry.conversions):
            return entry
    if path.exists():
        raise ModelError(f"{name} is yours, and Outcrop has no conversion of it. `outcrop rm` leaves your files alone.")
    raise _not_stored(name, everything)


def _not_stored(name: str, everything: list[Stored]) -> ModelError:
    on_hub = hub_name(name)
    alike = get_close_matches(name, [each.name for each in everything], n=1, cutoff=0.8)
    remedy = f"Did you mean {alike[0]}?" if alike else "`outcrop list` shows those that are."
    if on_hub and not on_hub.quant and cache.cache_of(on_hub.repo).exists():
        remedy = (
            f"Another program keeps files of it in the shared cache; `hf cache rm model/{on_hub.repo}` deletes them."
        )
    return ModelError(f"{name} is not among Outcrop's models. {remedy}")


def _sizes(files: Iterable[Path]) -> dict[Path, int]:
    """By their real paths, so that links to one blob count once."""
    sizes = {}
    for path in files:
        with suppress(OSError):
            sizes[path.resolve()] = path.stat().st_size
    return sizes
