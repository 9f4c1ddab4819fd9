"""A large model before its download: its headers, in sparse files of the full size. That is enough to plan with."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outcrop.errors import ModelError
from outcrop.files.choose import gguf_models
from outcrop.files.disk import nearest
from outcrop.files.gguf import ModelFile
from outcrop.files.gguf.header import MAX_HEADER
from outcrop.files.locate import repository

log = logging.getLogger("outcrop")
LARGE = 5 * 10**9  # bytes still to fetch
USUAL_HEADER = 16 << 20  # nothing says where a header ends, short of parsing it


@contextmanager
def outline(model: str) -> Iterator[ModelFile | None]:
    """None unless opening the model would start a large download. Its weights read as zeros."""
    if not (named := repository(model)):
        yield None
        return
    from outcrop.files import hub  # local models never load the hub's library

    (repo, quant), shards = named, []
    if not hub.cached(cache := hub.cache_of(repo), quant):
        from outcrop.files import download

        commit, names = download.list_files(repo)
        if gguf_models(names):
            shards = download.describe(repo, commit, hub.chosen_shards(repo, names, quant), cache)
    if (missing := sum(shard.missing() for shard in shards)) < LARGE:
        yield None
        return
    free = shutil.disk_usage(nearest(cache)).free
    log.info("%s is a download of %.1f GB, and %s has %.1f GB free.", model, missing / 1e9, cache.parent, free / 1e9)

    def opened(length: int) -> ModelFile:
        for shard in shards:
            download.hollow_copy(repo, shard, length, folder / shard.name)
        return ModelFile(folder / shards[0].name)

    with tempfile.TemporaryDirectory() as scratch:
        folder, file = Path(scratch, repo), None
        try:
            with suppress(ModelError):
                file = opened(USUAL_HEADER)
            with file or opened(MAX_HEADER) as file:
                yield file
        except ModelError as error:
            raise ModelError(str(error).replace(f"{scratch}/", "")) from error
