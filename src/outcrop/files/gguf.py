"""A GGUF model, in one file or split over several."""

import os
import re
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.header import Tensor, damaged, incomplete, read_header

__all__ = ["ModelFile", "Tensor", "shard_names"]


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` is part of, in order."""
    match = re.fullmatch(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", name, re.IGNORECASE)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def _close(descriptors: dict[Path, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class ModelFile:
    """Opening reads and checks the headers only.

    In `metadata`, scalars are Python values, arrays of numbers are numpy arrays and arrays of strings are lists.
    """

    def __init__(self, path: Path) -> None:
        self._descriptors: dict[Path, int] = {}
        weakref.finalize(self, _close, self._descriptors)
        self.tensors: dict[str, Tensor] = {}
        try:
            self.path, metadata = self._open_shards(Path(path))
            self.metadata: Mapping[str, Any] = metadata
            if not isinstance(architecture := metadata.get("general.architecture"), str):
                raise ModelError(f"{self.path} names no architecture, so it is not a model. Give the model's own file.")
            self.architecture: str = architecture
        except BaseException:
            self.close()
            raise

    def _open_shards(self, given: Path) -> tuple[Path, dict[str, Any]]:
        # Links are not resolved: in the hub's cache, shards are neighbours only by their links' names.
        headers = {given: self._open(given)}
        names = shard_names(given.name)
        count = self._split(given, headers[given][0], "count", len(names))  # merging a set leaves 0 here
        paths = [given.parent / name for name in names] if count > 1 else [given]
        if len(paths) < count:
            raise ModelError(
                f"{given} is one of {count} shards, but its name does not say so. "
                f"Restore the original names, which end like -00001-of-{count:05}.gguf."
            )
        if missing := [path.name for path in paths if not path.exists()]:
            raise ModelError(
                f"{given} is one of {len(paths)} shards, and its folder lacks {', '.join(missing[:8])}"
                f"{' and more' * (len(missing) > 8)}. Download every shard into that folder."
            )
        for number, path in enumerate(paths):
            metadata, tensors = headers[path] = headers.get(path) or self._open(path)
            place = self._split(path, metadata, "no", 0), self._split(path, metadata, "count", 1)
            if count > 1 and place != (number, len(paths)):
                raise damaged(path, f"it says that it is shard {place[0] + 1} of {place[1]}, unlike its name")
            for tensor in tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise damaged(path, f"tensor {tensor.name!r:.80} appears twice in the model")
        metadata = headers[paths[0]][0]
        listed = self._split(paths[0], metadata, "tensors.count", len(self.tensors))
        if listed != len(self.tensors) and len(names) > 1:
            raise ModelError(
                f"{paths[0]} promises {listed:,} tensors, and its shards hold {len(self.tensors):,}. "
                "Download them all again, from one upload."
            )
        return paths[0], metadata

    def _open(self, path: Path) -> tuple[dict[str, Any], list[Tensor]]:
        try:
            if not path.is_file():  # opening a pipe would wait for ever
                raise ModelError(f"{path} is not a file. Check the path.")
            self._descriptors[path] = os.open(path, os.O_RDONLY)
            return read_header(path, self._descriptors[path])
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error

    @staticmethod
    def _split(path: Path, metadata: dict[str, Any], key: str, default: int) -> int:
        if not isinstance(value := metadata.get(f"split.{key}", default), int):
            raise damaged(path, f"split.{key} is not a whole number")
        return value

    def _layers(self, key: str) -> int:
        """Zero for a count that is absent or absurd, which building the model reports."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) and 0 < value <= 4096 else 0

    @property
    def head_layers(self) -> int:
        return self._layers("nextn_predict_layers")

    @property
    def depth(self) -> int:
        """The number of layers before the MTP head."""
        return max(self._layers("block_count") - self.head_layers, 0)

    @property
    def is_head(self) -> bool:
        """Whether this is an MTP head without its model."""
        names = self.tensors
        return any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)

    def adopt(self, other: Self, tensors: list[Tensor]) -> None:
        """Makes these tensors of another file its own. They stay readable when that file is closed."""
        for tensor in tensors:
            if tensor.path not in self._descriptors:
                self._descriptors[tensor.path] = os.dup(other.fileno(tensor))
            self.tensors[tensor.name] = tensor

    def fileno(self, tensor: Tensor) -> int:
        """An open descriptor of the tensor's shard, valid until `close`."""
        return self._descriptors[tensor.path]

    def read_into(self, tensor: Tensor, start: int, out: NDArray[np.uint8]) -> None:
        """Fills the contiguous `out` from byte `start` of the tensor. Safe to call from many threads."""
        if start < 0 or start + out.nbytes > tensor.nbytes:
            raise ValueError(f"bytes {start} to {start + out.nbytes} lie outside {tensor.name}")
        if not out.nbytes:
            return
        rest, at, fd = out.data.cast("B"), tensor.offset + start, self.fileno(tensor)
        try:
            while rest:  # one call reads 2 GiB at most
                if not (count := os.preadv(fd, [rest], at)):
                    raise incomplete(tensor.path, os.fstat(fd).st_size, tensor.offset + tensor.nbytes)
                rest, at = rest[count:], at + count
        except OSError as error:
            raise ModelError(f"Cannot read {tensor.path}: {error.strerror}. Check the disk.") from error

    def close(self) -> None:
        _close(self._descriptors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
