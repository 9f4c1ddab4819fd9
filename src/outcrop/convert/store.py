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
SUFFIX = "-Q8_0.gguf"
VERSION_KEY = "outcrop.conversion_version"
SPARE_BYTES = 1 << 20  # A conversion needs a little more than its file: for its folder and its `SOURCE`.
_DIGEST = "[0-9a-f]" * 12


@dataclass(frozen=True)
class Conversion:
    name: str  # It is the original's `owner/repo` or folder. If neither is known, it is `path`.
    path: Path  # The file does not exist if its conversion was interrupted.

    @property
    def origin(self) -> str:
        return self.path.parent.name.partition("-")[0]

    def files(self) -> list[Path]:
        """Those that Outcrop has written."""
        names = [f"{start}{self.path.name}{end}" for start in ("", "mmproj-") for end in ("", ".partial")]
        return [path for path in map(self.path.with_name, (*names, SOURCE)) if path.exists()]

    def delete(self) -> None:
        from filelock import FileLock, Timeout  # It is slow to import.

        try:
            with FileLock(self.path.parents[1] / f"{self.origin}.lock", timeout=0):
                for path in self.files():
                    path.unlink()
        except Timeout:
            raise ModelError(f"{self.name} is being converted. Stop that first, or let it finish.") from None
        with suppress(OSError):  # It stays if the user has put anything there.
            self.path.parent.rmdir()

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
            conversion = _conversion_in(folder)
            if conversion:
                found.append((max(path.stat().st_mtime for path in conversion.files()), conversion))
    return [conversion for _, conversion in sorted(found, key=lambda pair: -pair[0])]


def _conversion_in(folder: Path) -> Conversion | None:
    files = [path for path in folder.glob(f"*{SUFFIX}*") if not path.name.startswith("mmproj-")]
    path = folder / (files[0].name.removesuffix(".partial") if files else f"unfinished{SUFFIX}")
    if (folder / SOURCE).exists():
        return Conversion(os.fsdecode((folder / SOURCE).read_bytes()), path)
    return Conversion(_name_from_digest(path), path) if files else None


def conversion_of(original: Path | str) -> Path | None:
    """The newest usable conversion of a folder or of `owner/repo`, neither of which need exist any more."""
    for conversion in conversions():
        is_its = conversion.origin == origin_of(original) if isinstance(original, Path) else conversion.name == original
        if is_its and _is_sound(conversion.path):
            return conversion.path
    return None


def converted(folder: Path, progress: Progress, with_tower: bool = False) -> Path:
    """The GGUF file of a folder of safetensors. Processes that ask at once convert it only once."""
    store = system.home() / "models"
    origin = origin_of(folder)
    stamps = _stamps(folder)
    target = store / f"{origin}-{_digest(stamps)}" / f"{safetensors.model_name(folder)}{SUFFIX}"
    conversion = Conversion(_name_of(folder), target)
    if not _is_sound(target):
        with _locked(store, origin):
            if not _is_sound(target):
                _convert_anew(folder, conversion, progress)
    record_name(conversion)
    if _earlier(conversion):
        with suppress(ModelError), _locked(store, origin):  # A conversion on a read-only disk still runs.
            if _stamps(folder) == stamps:  # Otherwise one of the others may be newer.
                _remove_earlier(conversion)
    tower = target.with_name(f"mmproj-{target.name}")
    if with_tower and not tower.exists() and projector_type(folder):
        try:
            with _locked(store, origin):
                if not tower.exists():
                    converter.convert_tower(folder, tower, progress=progress)
        except ModelError as error:
            log.warning("The model runs without its vision tower. %s", error)
    return target


def _convert_anew(folder: Path, conversion: Conversion, progress: Progress) -> None:
    """A folder that is refused leaves no record. Earlier conversions go first only if that makes room for this one."""
    place = conversion.path.parent
    size = converter.checked_size(folder)
    shutil.rmtree(place, ignore_errors=True)
    free = shutil.disk_usage(place.parent).free
    earlier_bytes = sum(path.stat().st_size for earlier in _earlier(conversion) for path in earlier.iterdir())
    fits_beside_earlier = size + SPARE_BYTES <= free
    fits_in_their_place = size <= free + earlier_bytes
    if fits_in_their_place and not fits_beside_earlier:
        _remove_earlier(conversion)
    record_name(conversion)  # If this is killed half way, the model can still be listed and removed.
    try:
        converter.convert(folder, conversion.path, progress=progress)
    except ModelError:
        shutil.rmtree(place, ignore_errors=True)
        raise


def _earlier(conversion: Conversion) -> set[Path]:
    """The folders of the original's other conversions."""
    place = conversion.path.parent
    return set(place.parent.glob(f"{conversion.origin}-*")) - {place}


def _remove_earlier(conversion: Conversion) -> None:
    """One that is in use may resist, and is then tried again at the next start."""
    for earlier in _earlier(conversion):
        shutil.rmtree(earlier, ignore_errors=True)


def record_name(conversion: Conversion) -> None:
    """Keeps the name by which a conversion is found once its original is gone."""
    with suppress(OSError):  # A conversion on a read-only disk still runs.
        if not conversion.path.with_name(SOURCE).exists():
            system.write_atomically(conversion.path.with_name(SOURCE), os.fsencode(conversion.name))


def _name_of(original: Path) -> str:
    if is_snapshots(original.parent):
        return original.parent.parent.name.removeprefix("models--").replace("--", "/", 1)
    return str(original.resolve())


def _name_from_digest(conversion: Path) -> str:
    """Without a record, the digest in its folder's name still tells which of the cached repositories it came from."""
    from outcrop.files.hub import cache

    for repo in cache.repositories():
        if conversion.name == f"{repo.partition('/')[2]}{SUFFIX}":
            folder = cache.cache_of(repo) / "snapshots"
            commits = [*folder.glob("*/"), folder / str(cache.newest_commit(repo))]
            if any(conversion.parent.name.startswith(origin_of(commit)) for commit in commits):
                return repo
    return str(conversion)


def origin_of(folder: Path) -> str:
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
