"""Keeps each model's conversion in the cache folder, until one of its source files changes."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outcrop import system
from outcrop.convert import converter
from outcrop.convert.tower import projector_type
from outcrop.errors import ModelError
from outcrop.files import Progress, safetensors
from outcrop.files.gguf import ModelFile

log = logging.getLogger("outcrop")


def converted(folder: Path, progress: Progress, with_tower: bool = False) -> Path:
    """The GGUF file of a folder of safetensors. Processes that ask at once convert it only once."""
    store = system.home() / "models"
    origin = _digest(str(folder.resolve()))
    target = store / f"{origin}-{_digest(_stamps(folder))}" / f"{safetensors.model_name(folder)}-Q8_0.gguf"
    if not _is_current(target):
        with _locked(store, origin):
            if not _is_current(target):
                for stale in store.glob(f"{origin}-*"):
                    shutil.rmtree(stale)
                converter.convert(folder, target, progress=progress)
    tower = target.with_name(f"mmproj-{target.name}")
    if with_tower and not tower.exists() and projector_type(folder):
        try:
            with _locked(store, origin):
                if not tower.exists():
                    converter.convert_tower(folder, tower, progress=progress)
        except ModelError as error:
            log.warning("The model runs without its vision tower. %s", error)
    return target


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


def _is_current(path: Path) -> bool:
    try:
        with ModelFile(path) as file:
            return file.metadata.get("outcrop.conversion_version") == converter.VERSION
    except ModelError:
        return False
