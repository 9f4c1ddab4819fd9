"""A model to plan with before it is downloaded or converted. What is not on this machine yet is only headers."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from outcrop.config import Config
from outcrop.convert import converter
from outcrop.convert.metadata import check_assistant, check_model
from outcrop.convert.tower import projector_type
from outcrop.errors import ModelError
from outcrop.files import no_progress, safetensors
from outcrop.files.disk import nearest
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import HubName, hub_name, locate_model
from outcrop.files.names import gguf_models
from outcrop.models.companions import attach_companions
from outcrop.opening import conversion_without_original, head_in_safetensors, naming_faults

log = logging.getLogger("outcrop")

LARGE_DOWNLOAD = 5 * 10**9


@dataclass(frozen=True)
class Preview:
    file: ModelFile  # Its head, its tower and its adapters are attached. Its weights may read as zeros.
    savings: dict[str, int] = field(default_factory=dict)  # See `Outline`.


@contextmanager
def preview(model: str, config: Config) -> Iterator[Preview]:
    """It downloads no weights and converts none, and leaves nothing behind."""
    with _scratch_folder() as scratch:
        with naming_faults(model):
            path, savings = _model_path(model, config, scratch)
        with ModelFile(path) as file:
            attach_companions(file, _with_outlined_companions(config, scratch))
            yield Preview(file, savings)


def is_large_download(model: str) -> bool:
    """Whether opening it would start so long a download that its plan is worth seeing first."""
    with naming_faults(model):
        on_hub = _to_download(model)
    if not on_hub:
        return False
    from outcrop.files.hub.remote import list_files
    from outcrop.files.hub.repository import chosen_shards

    listing = list_files(on_hub.repo)
    is_gguf = gguf_models(listing.names)
    names = chosen_shards(listing, on_hub.quant) if is_gguf else safetensors.weight_names(listing.names)
    return sum(remote.missing() for remote in listing.describe(names)) >= LARGE_DOWNLOAD


def _to_download(model: str) -> HubName | None:
    on_hub = hub_name(model)
    if not on_hub:
        return None
    from outcrop.files.hub.cache import cached

    return None if cached(on_hub.repo, on_hub.quant) or conversion_without_original(model) else on_hub


def _model_path(
    model: str, config: Config, scratch: Path, check_config: Callable[[Path], object] = check_model
) -> tuple[Path, dict[str, int]]:
    on_hub = _to_download(model)
    savings = {}
    if on_hub:
        from outcrop.files.hub.outline import outline_model
        from outcrop.files.hub.remote import list_files

        listing = list_files(on_hub.repo)
        outline = outline_model(listing, on_hub.quant, scratch, check_config, config.wants_own_tower)
        _log_download(model, outline.missing, listing.snapshot.parents[2])
        path = outline.path
        savings = outline.savings
    else:
        path = conversion_without_original(model) or locate_model(model, no_progress, check_config)
    if path.is_dir():
        check_config(path / "config.json")
        path = _outline_conversion(path, scratch, config.wants_own_tower)
    return path, savings


def _log_download(model: str, missing: int, cache: Path) -> None:
    free = shutil.disk_usage(nearest(cache)).free
    log.info("%s is a download of %.1f GB, and %s has %.1f GB free.", model, missing / 1e9, cache, free / 1e9)


def _outline_conversion(folder: Path, scratch: Path, with_tower: bool) -> Path:
    target = scratch / f"{safetensors.model_name(folder)}-Q8_0.gguf"
    converter.outline(folder, target)
    if with_tower and projector_type(folder):
        try:
            converter.outline_tower(folder, target.with_name(f"mmproj-{target.name}"))
        except ModelError as error:
            log.warning("The model runs without its vision tower. %s", error)
    return target


def _with_outlined_companions(config: Config, scratch: Path) -> Config:
    """A head or a tower that would have to be downloaded or converted is replaced by its outline."""
    saved_head = head_in_safetensors(config)
    if saved_head:
        with naming_faults(saved_head):
            path, _ = _model_path(saved_head, replace(config, no_mmproj=True), scratch, check_assistant)
        config = replace(config, mtp=str(path))
    head = hub_name(config.mtp) if config.mtp and config.spec != 0 else None
    tower = hub_name(config.mmproj) if config.mmproj and not config.no_mmproj else None
    if not head and not tower:
        return config
    from outcrop.files.hub.outline import outline_head, outline_tower

    if head:
        config = replace(config, mtp=str(outline_head(head.repo, head.quant, scratch)))
    if tower:
        config = replace(config, mmproj=str(outline_tower(tower.repo, tower.quant, scratch)))
    return config


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Errors and the log leave out its path, and so name the repository's files and not their copies."""
    with tempfile.TemporaryDirectory(prefix="outcrop-") as scratch:

        def shorten(record: logging.LogRecord) -> bool:
            record.msg = record.getMessage().replace(scratch + os.sep, "")
            record.args = None
            return True

        log.addFilter(shorten)
        try:
            yield Path(scratch)
        except ModelError as error:
            raise ModelError(str(error).replace(scratch + os.sep, "")) from error
        finally:
            log.removeFilter(shorten)
