"""Keeps each model's conversion in the cache folder, until one of its source files changes.

A conversion's folder is `models/ORIGIN-STATE`: a digest of its original's path, and one of its files' sizes and times.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from outcrop import system
from outcrop.convert import converter
from outcrop.convert.tower import projector_type
from outcrop.errors import ModelError
from outcrop.files import Progress, safetensors
from outcrop.files.disk import is_snapshots
from outcrop.files.gguf import ModelFile
from outcrop.files.gguf.header import read_key

log = logging.getLogger("outcrop")

SOURCE = "source.txt"  # It lies beside a conversion, and holds `Conversion.name`.
VERSION_KEY = "outcrop.conversion_version"
_DIGEST = "[0-9a-f]" * 12


@dataclass(frozen=True)
class Conversion:
    name: str  # It is the original's `owner/repo` or folder. If neither is known, it is `path`.
    path: Path  # The file does not exist if its conversion was interrupted.

    @property
    def origin(self) -> str:
        return self.path.parent.name.partition("-")[0]

    def is_current(self) -> bool:
        """Whether it is finished, and of the format that the converter writes now."""
        try:
            return bool(read_key(self.path, VERSION_KEY) == converter.VERSION)
        except (ModelError, OSError):
            return False


def conversions() -> list[Conversion]:
    """All that are stored, the newest first."""
    found = []
    for folder in (system.home() / "models").glob(f"{_DIGEST}-{_DIGEST}/"):
        with suppress(OSError):  # It may be removed at any moment.
            files = [path for path in folder.glob("*-Q8_0.gguf*") if not path.name.startswith("mmproj-")]
            if files:
                path = folder / files[0].name.removesuffix(".partial")
                found.append((files[0].stat().st_mtime, Conversion(_name_of(path), path)))
    return [conversion for _, conversion in sorted(found, key=lambda pair: -pair[0])]


def conversion_of(original: Path | str) -> Path | None:
    """The newest usable conversion of a folder or of `owner/repo`, neither of which need exist any more."""
    for conversion in conversions():
        is_its = conversion.origin == _origin(original) if isinstance(original, Path) else conversion.name == original
        if is_its and _is_sound(conversion.path):
            return conversion.path
    return None


def converted(folder: Path, progress: Progress, with_tower: bool = False) -> Path:
    """The GGUF file of a folder of safetensors. Processes that ask at once convert it only once."""
    store = system.home() / "models"
    origin = _origin(folder)
    target = store / f"{origin}-{_digest(_stamps(folder))}" / f"{safetensors.model_name(folder)}-Q8_0.gguf"
    if not _is_sound(target):
        with _locked(store, origin):
            if not _is_sound(target):
                safetensors.list_tensors(folder)  # A damaged original must not cost the conversion that exists.
                for stale in store.glob(f"{origin}-*"):
                    shutil.rmtree(stale)
                converter.convert(folder, target, progress=progress)
    record_source(target, folder)
    tower = target.with_name(f"mmproj-{target.name}")
    if with_tower and not tower.exists() and projector_type(folder):
        try:
            with _locked(store, origin):
                if not tower.exists():
                    converter.convert_tower(folder, tower, progress=progress)
        except ModelError as error:
            log.warning("The model runs without its vision tower. %s", error)
    return target


def record_source(conversion: Path, original: Path) -> None:
    """Keeps the name by which a conversion is found once its original is gone."""
    if is_snapshots(original.parent):
        name = original.parent.parent.name.removeprefix("models--").replace("--", "/", 1)
    else:
        name = str(original.resolve())
    with suppress(OSError):  # A conversion on a read-only disk still runs.
        if not conversion.with_name(SOURCE).exists():
            system.write_atomically(conversion.with_name(SOURCE), os.fsencode(name))


def _name_of(conversion: Path) -> str:
    """Without a record, the digest in its folder's name still tells which of the cached repositories it came from."""
    with suppress(FileNotFoundError):
        return os.fsdecode(conversion.with_name(SOURCE).read_bytes())
    from outcrop.files.hub import cache

    for repo in cache.repositories():
        if conversion.name == f"{repo.partition('/')[2]}-Q8_0.gguf":
            folder = cache.cache_of(repo) / "snapshots"
            commits = [*folder.glob("*/"), folder / str(cache.newest_commit(repo))]
            if any(conversion.parent.name.startswith(_origin(commit)) for commit in commits):
                return repo
    return str(conversion)


def _origin(folder: Path) -> str:
    return _digest(str(folder.resolve()))


@contextmanager
def _locked(store: Path, origin: str) -> Iterator[None]:
    from filelock import FileLock  # It is slow to import.

    try:
        store.mkdir(parents=True, exist_ok=True)
        with FileLock(store / f"{origin}.lock"):  # The system releases it when its holder dies.
            yield
    except OSError as error:
        raise ModelError(f"Cannot write to {store}: {error.strerror}. Point OUTCROP_HOME at another folder.") from error


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of each file that the conversion is made from."""
    sources = [folder / name for name in (*safetensors.REQUIRED, *safetensors.OPTIONAL)]
    sources += safetensors.weight_files(folder)
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources if path.exists()]


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _is_sound(path: Path) -> bool:
    try:
        with ModelFile(path) as file:
            return file.metadata.get(VERSION_KEY) == converter.VERSION
    except ModelError:
        return False
