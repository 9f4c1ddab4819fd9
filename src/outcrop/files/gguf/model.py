"""A GGUF model, in one file or split over several."""

import re
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files.gguf.header import Header, Tensor, damaged, incomplete, read_header

MAX_LAYERS = 4096
MAX_SHARDS_NAMED = 8  # An error names no more of the missing ones.
_UNCOUNTED_ABSENT_HEADS = ("deepseek4",)  # If such a file lacks the head that it announces, `block_count` omits it.
_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


class ModelChangedError(ModelError):
    """A file of an open model has been written to. Nothing that is read from the model can be trusted again."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was overwritten or cut short while in use. Restart Outcrop once the file is whole. To replace "
            "a model that is in use, write the new file under another name and then rename it."
        )


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` is part of, in order."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


class ModelFile:
    """A model's metadata and tensors. Opening reads and checks the headers only.

    It owns an open file for each shard until `close`, so it goes on reading the same model if a shard is renamed,
    deleted or replaced by a rename. Any thread may read and call `check_unchanged`. Only the thread that opened it
    may add to it, before it is shared.

    In `metadata`, scalars are Python values, arrays of numbers are numpy arrays and arrays of strings are lists.
    """

    def __init__(self, path: Path) -> None:
        self._shards: dict[Path, system.File] = {}
        self._opened = ExitStack()
        self._watch: system.Watch | None = None
        self._watching = threading.Lock()
        self.tower: ModelFile | None = None
        self.adapters: list[ModelFile] = []
        weakref.finalize(self, self._opened.close)
        try:
            headers = self._open_shards(Path(path))
            self.path = headers[0].path
            self.metadata: Mapping[str, Any] = headers[0].metadata
            self.tensors = _all_tensors(headers)
            architecture = self.metadata.get("general.architecture")
            if not isinstance(architecture, str):
                raise ModelError(f"{self.path} names no architecture, so it is not a model. Give the model's own file.")
            self.architecture: str = architecture
        except BaseException:
            self.close()
            raise

    def _open_shards(self, path: Path) -> list[Header]:
        given = self._open(path)
        count = _split_key(given, "count", len(shard_names(path.name)))
        if count <= 1:  # Merging a set of shards leaves a count of 0.
            return [given]
        paths = _shard_paths(path, count)
        headers = []
        for number, shard in enumerate(paths):
            header = given if shard == path else self._open(shard)
            own_number = _split_key(header, "no", 0)
            own_count = _split_key(header, "count", 1)
            if own_number != number or own_count != len(paths):
                raise damaged(shard, f"it says that it is shard {own_number + 1} of {own_count}, unlike its name")
            headers.append(header)
        return headers

    def _open(self, path: Path) -> Header:
        try:
            if not path.is_file():
                raise ModelError(f"{path} is not a file. Check the path.")
            self._shards[path] = self._opened.enter_context(system.File.open(path))
            return read_header(path, self._shards[path])
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error

    def _layer_count(self, key: str) -> int:
        """Zero for a count that is absent or absurd, which building the model reports."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) and 0 < value <= MAX_LAYERS else 0

    @property
    def blocks(self) -> int:
        """The number of layers that the metadata announces, with those of an MTP head."""
        return self._layer_count("block_count")

    @property
    def mtp_layers(self) -> int:
        """The layers of the MTP head. Metadata may announce a head that the file lacks, which counts for none."""
        return self._layer_count("nextn_predict_layers") if self._has_head else 0

    @property
    def _has_head(self) -> bool:
        return any(".nextn." in name for name in self.tensors)

    @property
    def layers(self) -> int:
        """The number of layers before the MTP head."""
        is_counted = self._has_head or self.architecture not in _UNCOUNTED_ABSENT_HEADS
        head_layers = self._layer_count("nextn_predict_layers") if is_counted else 0
        return max(self.blocks - head_layers, 0)

    @property
    def is_mtp_head(self) -> bool:
        """Whether this is an MTP head without its model."""
        has_model = any(name.startswith("blk.0.") for name in self.tensors)
        return self.architecture.endswith("-assistant") or (self._has_head and not has_model)

    def adopt(self, other: Self, tensors: list[Tensor]) -> None:
        """Makes these tensors of another file its own. They stay readable when that file is closed."""
        for tensor in tensors:
            if tensor.path not in self._shards:
                self._shards[tensor.path] = self._opened.enter_context(other.shard(tensor).duplicate())
                self._watch = None  # The next check watches the new file too.
            self.tensors[tensor.name] = tensor

    def open_companion(self, path: Path) -> "ModelFile":
        """Opens a vision tower or an adapter, which is then watched and closed with the model.

        Its tensors can be read through either, and are not listed among the model's.
        """
        companion = self._opened.enter_context(ModelFile(path))
        self._shards |= companion._shards
        self._watch = None
        return companion

    def shard(self, tensor: Tensor) -> system.File:
        """The open file that holds the tensor, valid until `close`."""
        return self._shards[tensor.path]

    def read_into(self, tensor: Tensor, start: int, out: NDArray[np.uint8]) -> None:
        """Fills the contiguous `out` from byte `start` of the tensor."""
        if start < 0 or start + out.nbytes > tensor.nbytes:
            raise ValueError(f"bytes {start} to {start + out.nbytes} lie outside {tensor.name}")
        shard = self.shard(tensor)
        try:
            if shard.read_into(tensor.offset + start, out) < out.nbytes:
                raise incomplete(tensor.path, shard.size(), tensor.offset + tensor.nbytes)
        except OSError as error:
            raise ModelError(f"Cannot read {tensor.path}: {error.strerror}. Check the disk.") from error

    def check_unchanged(self) -> None:
        """Raises `ModelChangedError`, now and from then on, if any of the files has been written to since it opened.

        It costs a system call for each file. Call it after reading and before using what was read. The first call
        starts the watch that tells a touch from a write, so make that one early.
        """
        with self._watching:
            try:
                if not self._watch:
                    self._watch = system.Watch(self._shards.values())
                    self._opened.callback(self._watch.close)
                written = self._watch.written()
            except OSError as error:
                raise ModelError(f"Cannot read {self.path}: {error.strerror}. Check the disk.") from error
        for path, shard in self._shards.items():
            if shard is written:
                raise ModelChangedError(path)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _split_key(header: Header, key: str, default: int) -> int:
    value = header.metadata.get(f"split.{key}", default)
    if not isinstance(value, int):
        raise damaged(header.path, f"split.{key} is not a whole number")
    return value


def _shard_paths(given: Path, count: int) -> list[Path]:
    # Links are not resolved: in the hub's cache, shards are neighbours only by their links' names.
    paths = [given.parent / name for name in shard_names(given.name)]
    if len(paths) < count:
        raise ModelError(
            f"{given} is one of {count} shards, but its name does not say so. "
            f"Restore the original names, which end like -00001-of-{count:05}.gguf."
        )
    missing = [path.name for path in paths if not path.exists()]
    if missing:
        named = ", ".join(missing[:MAX_SHARDS_NAMED])
        if len(missing) > MAX_SHARDS_NAMED:
            named += " and more"
        raise ModelError(
            f"{given} is one of {len(paths)} shards, and its folder lacks {named}. "
            "Download every shard into that folder."
        )
    return paths


def _all_tensors(headers: list[Header]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for header in headers:
        for tensor in header.tensors:
            if tensor.name in tensors:
                raise damaged(header.path, f"tensor {tensor.name!r:.80} appears twice in the model")
            tensors[tensor.name] = tensor
    first = headers[0]
    promised = _split_key(first, "tensors.count", len(tensors))
    if promised != len(tensors) and len(shard_names(first.path.name)) > 1:
        raise ModelError(
            f"{first.path} promises {promised:,} tensors, and its shards hold {len(tensors):,}. "
            "Download them all again, from one upload."
        )
    return tensors
