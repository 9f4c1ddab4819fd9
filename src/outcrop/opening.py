"""From what a user calls a model to its GGUF file: found or downloaded, and converted if need be."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outcrop import system
from outcrop.convert.metadata import read_config
from outcrop.convert.store import conversion_of, converted
from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress, safetensors
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import ANY_GGUF, hub_name, locate_model


def locate(model: str | Path, progress: Progress | None = None, with_tower: bool = False) -> Path:
    """A GGUF file for a file, a folder or `owner/repo[:quant]`, downloading and converting if it must.

    `with_tower` does the same for its vision tower, which then lies beside it.
    """
    progress = progress or no_progress
    try:
        conversion = _conversion_without_original(model)
        if conversion:
            return conversion
        path = locate_model(model, progress, read_config, with_tower)
        return converted(path, progress, with_tower) if path.is_dir() else path
    except (OSError, RuntimeError) as error:  # pathlib raises RuntimeError for a loop of links.
        raise ModelError(f"Cannot open {model}: {error}. Check the path and its permissions.") from error


def _conversion_without_original(model: str | Path) -> Path | None:
    """The stored conversion of a folder or a repository whose safetensors have been deleted."""
    folder = system.user_path(model)
    if folder.suffix == ".safetensors":
        folder = folder.parent
    if "\0" in str(model) or folder.is_file() or safetensors.is_complete(folder) or any(folder.glob(ANY_GGUF)):
        return None
    conversion = conversion_of(folder)
    on_hub = hub_name(model)
    if conversion or not on_hub:
        return conversion
    from outcrop.files.hub.cache import cached, converts_to

    if converts_to(on_hub.quant) and not cached(on_hub.repo, on_hub.quant):
        return conversion_of(on_hub.repo)
    return None


@contextmanager
def outline(model: str) -> Iterator[ModelFile | None]:
    """The model's headers alone, to plan with, if opening it would start a large download. Otherwise it is None."""
    on_hub = hub_name(model)
    if not on_hub:
        yield None
        return
    from outcrop.files.hub.cache import cached

    if cached(on_hub.repo, on_hub.quant) or _conversion_without_original(model):
        yield None
        return
    from outcrop.files.hub.outline import outline as hub_outline

    with hub_outline(on_hub.repo, on_hub.quant) as file:
        yield file
