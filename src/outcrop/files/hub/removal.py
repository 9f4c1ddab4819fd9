"""Deletes files from Hugging Face's cache. It follows no link out of a repository's folder."""

import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import DeleteCacheStrategy
from huggingface_hub.file_download import are_symlinks_supported

from outcrop.errors import ModelError
from outcrop.files.hub.cache import OWN_WEIGHTS, PARTIAL_SUFFIX, cache_of, lock_of

BOOKKEEPING = ("refs", "trees", ".no_exist", OWN_WEIGHTS)  # These say nothing once a repository has no files.


def delete(repo: str, files: Collection[Path]) -> None:
    """`files` are names in its snapshots, and unfinished blobs. A blob stays if anything else links to it."""
    folder = cache_of(repo)
    others = [path for part in ("snapshots/**/*", "blobs/*") for path in folder.parent.glob(f"*/{part}")]
    still_used = {_target(path) for path in others if path not in files}
    targets = filter(None, {_target(path) for path in files} - still_used)
    blobs = [folder / "blobs" / target.name for target in targets if target.parent == (folder / "blobs").resolve()]
    with ExitStack() as locks:
        for path in files:
            if path.name.endswith(PARTIAL_SUFFIX):
                try:
                    locks.enter_context(FileLock(lock_of(path), timeout=0))
                except Timeout:
                    raise ModelError(f"{repo} is being downloaded. Stop that first, or let it finish.") from None
        _execute(folder, files=files, blobs=blobs)
    for path in files:
        if path.parent.parent.parent.name == "snapshots":  # It lay in a quant's own folder.
            with suppress(OSError):
                path.parent.rmdir()
    left = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    if not folder.is_symlink() and all(path.parts[0] in BOOKKEEPING for path in left):
        _execute(folder, repos=[folder])


def is_download(repo: str, file: Path) -> bool:
    """Whether a name in a snapshot is a link or a download, and not a file that the user has put there.

    Only on a disk without links are downloads plain files.
    """
    if file.is_symlink() or file.name.endswith(PARTIAL_SUFFIX):
        return True
    with warnings.catch_warnings(action="ignore"):  # It warns that such a disk wastes space.
        return not are_symlinks_supported(cache_of(repo))


def _target(path: Path) -> Path | None:
    """What a link points at, which may be another link."""
    if not path.is_symlink():
        return None
    target = path.parent / path.readlink()
    return target.parent.resolve() / target.name


def _execute(
    folder: Path, files: Collection[Path] = (), blobs: Collection[Path] = (), repos: Collection[Path] = ()
) -> None:
    """huggingface_hub also frees the blobs that it shares between repositories, once the last link to one has gone."""
    DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset(blobs),
        refs=frozenset(),
        repos=frozenset(repos),
        snapshots=frozenset(),
        files=frozenset(files),
        cache_dir=folder.parent,
    ).execute()
