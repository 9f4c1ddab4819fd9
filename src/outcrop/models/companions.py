"""Opens the files that go with a model: its MTP head, its vision tower and its LoRA adapters."""

import logging
from pathlib import Path

from outcrop import system
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress
from outcrop.files.gguf import ModelFile
from outcrop.files.gguf.adapter import Adapter
from outcrop.files.locate import locate_tower, towers_beside
from outcrop.models.bundle import attach_mtp_head
from outcrop.models.vision.registry import TOWERS, build_tower, check_suits

log = logging.getLogger("outcrop")


def attach_companions(model: ModelFile, config: Config, progress: Progress | None = None) -> None:
    attach_mtp_head(model, config, progress)
    _attach_tower(model, config, progress or no_progress)
    for path, _ in config.adapters:
        adapter = Adapter(model.open_companion(system.user_path(path)))
        if adapter.file.architecture != model.architecture:
            kinds = f"it is for {adapter.file.architecture!r:.40} models, and {model.path.name} is {model.architecture}"
            raise adapter.error(kinds)
        model.adapters.append(adapter.file)


def _attach_tower(model: ModelFile, config: Config, progress: Progress) -> None:
    if config.no_mmproj:
        return
    if config.mmproj is not None:
        _join_tower(model, locate_tower(config.mmproj, progress), config)
        return
    if not any(model.architecture in tower.architectures for tower in TOWERS.values()):
        return
    for path in towers_beside(model.path):
        try:
            _join_tower(model, path, config)
        except ModelError as error:
            log.warning("Skipping a vision tower. %s", error)
        else:
            log.info("Using the vision tower %s", path)
            return


def _join_tower(model: ModelFile, path: Path, config: Config) -> None:
    """Changes nothing unless the tower suits the model."""
    with ModelFile(path) as file:
        check_suits(build_tower(file, config), model)
    model.tower = model.open_companion(path)
