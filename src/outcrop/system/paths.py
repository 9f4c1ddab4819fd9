"""Where files go, and how they get their bytes and their names. This is the same on every system."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from outcrop.system.native import native


def user_path(text: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it takes an unknown `~name` as text."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def home() -> Path:
    """The cache folder: converted models, compiled kernels and expert profiles."""
    return user_path(os.environ.get("OUTCROP_HOME") or platformdirs.user_cache_dir("outcrop", appauthor=False))


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        native.replace(draft, path)


@contextmanager
def writing_private(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, and that gets its name when it is whole.

    Until then it is `outcrop-*.partial` in the same folder. A link at `path` is replaced, never followed.
    """
    descriptor, draft = native.create_partial(path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        native.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def sync(file: IO[bytes]) -> None:
    """Returns when what was written has reached the disk."""
    file.flush()
    os.fsync(file.fileno())


def discard_stdout() -> None:
    """After a write has failed, this keeps Python's last flush from complaining again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
