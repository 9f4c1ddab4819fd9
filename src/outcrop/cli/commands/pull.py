"""`outcrop pull`: downloads a model, and converts it if need be, so that it starts without the network."""

import logging
from argparse import Namespace

from outcrop.cli import flags
from outcrop.cli.sizes import file_size
from outcrop.cli.terminal import bars, plain
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files import Progress
from outcrop.files.gguf import ModelFile, shard_names
from outcrop.files.hub.cache import cached
from outcrop.files.hub.repository import fetch_own_tower
from outcrop.files.locate import hub_name
from outcrop.models.companions import attach_companions
from outcrop.models.registry import check_architecture
from outcrop.opening import locate, with_converted_head
from outcrop.preview import is_large_download, preview
from outcrop.storage import stored

log = logging.getLogger("outcrop")


def main(args: Namespace) -> None:
    config = flags.options(Config, args)
    if is_large_download(args.model):
        with preview(args.model, config) as headers:
            check_architecture(headers.file)
    with bars(in_bytes=True) as progress:
        if config.wants_own_tower:
            _add_tower(args.model, progress)
        path = locate(args.model, progress, config.wants_own_tower)
        with ModelFile(path) as file:
            check_architecture(file)
            attach_companions(file, with_converted_head(config, progress), progress)
    size = sum(path.with_name(shard).stat().st_size for shard in shard_names(path.name))
    print(plain(f"{args.model} is ready ({file_size(size)}): {path}"))
    for entry in stored():
        if entry.original_size and path in entry.files:
            print(
                f"It runs without its original: `outcrop rm --original {entry.name}` frees "
                f"{file_size(entry.original_size)}."
            )


def _add_tower(model: str, progress: Progress) -> None:
    """A GGUF model may have been downloaded without its vision tower. Starting it never asks the hub for one."""
    on_hub = hub_name(model)
    if not on_hub:
        return
    found = cached(on_hub.repo, on_hub.quant)
    if found and found.is_file():
        try:
            fetch_own_tower(on_hub.repo, progress)
        except ModelError as error:
            log.warning("Could not look for a vision tower. %s", error)
