"""A large model before its download: its headers, in sparse files of the full size. That is enough to plan with."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outcrop.errors import ModelError
from outcrop.files.disk import nearest
from outcrop.files.gguf import ModelFile
from outcrop.files.gguf.header import MAX_HEADER
from outcrop.files.hub import download
from outcrop.files.hub.cache import cache_of
from outcrop.files.hub.repository import chosen_shards
from outcrop.files.names import gguf_models

log = logging.getLogger("outcrop")

LARGE_DOWNLOAD = 5 * 10**9
USUAL_HEADER = 16 << 20  # Nothing says where a header ends, short of parsing it.


@contextmanager
def outline(repo: str, quant: str | None) -> Iterator[ModelFile | None]:
    """None unless the model is a GGUF of which much is still to be fetched. Its weights read as zeros."""
    cache = cache_of(repo)
    commit, names = download.list_files(repo)
    shards = []
    if gguf_models(names):
        shards = download.describe(repo, commit, chosen_shards(repo, names, quant), cache)
    missing = sum(shard.missing() for shard in shards)
    if missing < LARGE_DOWNLOAD:
        yield None
        return
    free = shutil.disk_usage(nearest(cache)).free
    name = f"{repo}:{quant}" if quant else repo
    log.info("%s is a download of %.1f GB, and %s has %.1f GB free.", name, missing / 1e9, cache.parent, free / 1e9)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with _open_hollow(repo, shards, Path(scratch, repo)) as file:
                yield file
        except ModelError as error:  # The message should name the repository's file, and not the copy.
            raise ModelError(str(error).replace(f"{scratch}/", "")) from error


def _open_hollow(repo: str, shards: list[download.Remote], folder: Path) -> ModelFile:
    def open_with(header_bytes: int) -> ModelFile:
        for shard in shards:
            download.hollow_copy(repo, shard, header_bytes, folder / shard.name)
        return ModelFile(folder / shards[0].name)

    try:
        return open_with(USUAL_HEADER)
    except ModelError:
        return open_with(MAX_HEADER)
