"""Where files go, and how they get their names. This is the same on every system."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs


def user_path(text: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it takes an unknown `~name` as text."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def home() -> Path:
    """The cache folder: converted models, compiled kernels and expert profiles."""
    return user_path(os.environ.get("OUTCROP_HOME") or platformdirs.user_cache_dir("outcrop"))


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)


@contextmanager
def writing_private(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, and that gets its name when it is whole.

    Until then it is `outcrop-*.partial` in the same folder. A link at `path` is replaced, never followed.
    """
    descriptor, name = tempfile.mkstemp(".partial", "outcrop-", path.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
