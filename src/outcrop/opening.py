"""From what a user calls a model to its GGUF file: found or downloaded, and converted if need be."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from outcrop import system
from outcrop.config import Config
from outcrop.convert import store
from outcrop.convert.metadata import check_assistant, check_model, check_not_assistant
from outcrop.convert.store import conversion_of, converted
from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress, safetensors
from outcrop.files.locate import ANY_GGUF, hub_name, locate_model


def locate(model: str | Path, progress: Progress | None = None, with_tower: bool = False) -> Path:
    """A GGUF file for a file, a folder or `owner/repo[:quant]`, downloading and converting if it must.

    `with_tower` does the same for its vision tower, which then lies beside it.
    """
    progress = progress or no_progress
    with naming_faults(model):
        conversion = conversion_without_original(model)
        if conversion:
            return conversion
        path = locate_model(model, progress, check_model, with_tower)
        if not path.is_dir():
            return path
        check_not_assistant(path / "config.json")
        return converted(path, progress, with_tower)


def with_converted_head(config: Config, progress: Progress | None = None) -> Config:
    """If `config.mtp` names safetensors, the result names their conversion instead. They may be downloaded first."""
    head = head_in_safetensors(config)
    if not head:
        return config
    progress = progress or no_progress
    with naming_faults(head):
        path = conversion_without_original(head) or locate_model(head, progress, check_assistant)
        if path.is_dir():
            check_assistant(path / "config.json")
            path = converted(path, progress)
    return replace(config, mtp=str(path))


def head_in_safetensors(config: Config) -> str | None:
    """The value of --mtp, if that is a folder or a repository of safetensors, or was one before its conversion."""
    head = config.mtp
    if not head or config.spec == 0:
        return None
    with naming_faults(head):
        on_hub = hub_name(head)
        if not on_hub:
            is_saved = any(system.user_path(head).glob("*.safetensors"))
            return head if is_saved or conversion_without_original(head) else None
        from outcrop.files.hub.repository import cached_head, holds_only_safetensors

        if cached_head(on_hub.repo, on_hub.quant):
            return None
        return head if conversion_without_original(head) or holds_only_safetensors(on_hub.repo) else None


@contextmanager
def naming_faults(model: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # pathlib raises RuntimeError for a loop of links.
        raise ModelError(f"Cannot open {model}: {error}. Check the path and its permissions.") from error


def conversion_without_original(model: str | Path) -> Path | None:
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
        return conversion_of(on_hub.repo) or _unnamed_conversion(on_hub.repo)
    return None


def _unnamed_conversion(repo: str) -> Path | None:
    """A conversion may have no record of its original. If its file's name fits, the hub's commit confirms it."""
    file_name = repo.partition("/")[2] + store.SUFFIX
    alike = [each.path for each in store.conversions() if each.name == str(each.path) and each.path.name == file_name]
    if not alike:
        return None
    from outcrop.files.hub.remote import list_files

    try:
        conversion = conversion_of(list_files(repo).snapshot)
    except ModelError as error:
        raise ModelError(
            f"{error} A conversion of that name is stored: if it is this model's, give {alike[0]}."
        ) from error
    if conversion:
        store.record_name(store.Conversion(repo, conversion))
    return conversion
