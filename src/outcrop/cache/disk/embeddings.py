"""Keeps what a vision tower made of each image, since clients send all their images again with every turn."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.cache.disk import record
from outcrop.cache.identity import Tokens
from outcrop.cache.snapshot import CacheError, Snapshot

log = logging.getLogger("outcrop")

SHARE_OF_BUDGET = 16  # Embeddings may take a sixteenth as much of the disk as conversations may.
OURS = re.compile(r"[0-9a-f]{32}\.image|outcrop-\w+\.partial")  # No file with another name is ever deleted.


class EmbeddingStore:
    """A folder with a file for each tile, which any number of models and servers share. Any thread may call it.

    A tile goes by the ids that its positions have in the prompt cache, so a conversation's own ids lead to its tiles.
    A failure of the disk only makes the tower run again.
    """

    def __init__(self, parent: Path, fingerprint: str = "", budget: int = 0) -> None:
        self._path = parent / "images"
        self._fingerprint = fingerprint
        self._budget = budget // SHARE_OF_BUDGET

    def _file(self, ids: Tokens, scope: str) -> Path:
        digest = hashlib.sha256(f"{self._fingerprint} {scope!a} ".encode() + ids.tobytes())
        return self._path / f"{digest.hexdigest()[:32]}.image"

    def has(self, ids: Tokens, scope: str) -> bool:
        return os.path.isfile(self._file(ids, scope))  # noqa: PTH113 - This does not raise for a closed folder.

    def read(self, ids: Tokens, scope: str, width: int) -> NDArray[np.float32] | None:
        path = self._file(ids, scope)
        embeddings = np.empty((len(ids), width), np.float32)
        data = embeddings.reshape(-1).view(np.uint8)
        try:
            with record.open_plain(path) as file:
                for start in range(0, data.size, record.PIECE):
                    record.read_piece(file, 0, path.name.encode(), data, start)
            system.touch(path)
        except (OSError, CacheError):
            return None
        return embeddings

    def write(self, ids: Tokens, scope: str, embeddings: NDArray[np.float32]) -> None:
        size = record.stored_size(embeddings.nbytes)
        if size > self._budget:
            return
        path = self._file(ids, scope)
        try:
            system.make_private_folder(self._path.parent)
            system.make_private_folder(self._path)
            self._shrink_to(self._budget - size)
            with system.writing_private(path) as file:
                record.write(file, path.name.encode(), embeddings.reshape(-1).view(np.uint8))
        except OSError as error:
            log.warning("Cannot store an image's embeddings in %s: %s.", self._path, record.reason(error))

    def _shrink_to(self, nbytes: int) -> None:
        """The least recently used go first."""
        files = []
        for path in self._path.iterdir():
            with suppress(FileNotFoundError):  # Another server may be deleting too.
                if OURS.fullmatch(path.name):
                    files.append((path.lstat(), path))
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            total += status.st_size
            if total > nbytes:
                path.unlink(missing_ok=True)

    def of_model(self, fingerprint: str) -> "EmbeddingStore":
        """The same folder as another model sees it, with no room to write."""
        return EmbeddingStore(self._path.parent, fingerprint)

    def erase(self, snapshot: Snapshot) -> None:
        """Deletes the embeddings of a conversation's images."""
        edges = np.flatnonzero(np.diff(snapshot.tokens < 0, prepend=False, append=False))
        try:
            for start, end in edges.reshape(-1, 2):
                self._file(snapshot.tokens[start:end], snapshot.namespace.scope).unlink(missing_ok=True)
        except OSError as error:
            raise CacheError(f"Cannot erase from {self._path}: {record.reason(error)}. Check who owns it.") from error

    def clear(self) -> None:
        try:
            if self._path.is_dir():
                self._shrink_to(-1)
        except OSError as error:
            raise CacheError(f"Cannot clear {self._path}: {record.reason(error)}. Check who owns it.") from error
