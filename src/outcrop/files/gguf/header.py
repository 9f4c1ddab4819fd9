"""Parses the header of one GGUF file, and checks that the file holds what the header promises."""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files.gguf.quants import I32, QUANTS, Quant, type_name

# Far above any real model, and low enough that a damaged count costs neither time nor memory.
MAX_HEADER = 256 << 20
MAX_ENTRIES = 1 << 18  # This holds for keys and for tensors.
MAX_ITEMS = 1 << 23  # This holds for all arrays together.
MAX_RANK = 4

READ_AHEAD = 1 << 20

MAGIC = b"GGUF"
ALIGNMENT = 32

# The types of metadata values. Those of numbers map to `struct`'s codes.
STRING = 8
ARRAY = 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_QUANT_OF_ID = {quant.id: quant for quant in (*QUANTS.values(), I32)}


@dataclass(frozen=True)
class Tensor:
    name: str
    quant: Quant
    shape: tuple[int, ...]  # The order is numpy's, so the row length is last.
    path: Path
    offset: int  # It counts from the start of the shard at `path`.

    @property
    def nbytes(self) -> int:
        return self.quant.nbytes(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: list[Tensor]


class IncompleteError(ModelError):
    """A file ends too early."""


def damaged(path: Path, why: str) -> ModelError:
    return ModelError(f"{path} is damaged: {why}. Download it again.")


def incomplete(path: Path, size: int, needed: int) -> ModelError:
    return IncompleteError(
        f"{path} is incomplete: it has {size:,} bytes and needs at least {needed:,}. "
        "Finish the download, or download it again."
    )


class _Cursor:
    """Reads a header from its start. `data` is all that has been read of the file, and `at` the place in it."""

    def __init__(self, path: Path, file: system.File) -> None:
        self.path = path
        self.file = file
        self.size = file.size()
        self.data = bytearray()
        self.at = 0
        self.array_items = 0

    def take(self, count: int) -> bytearray:
        start = self.at
        end = start + count
        if end > len(self.data):
            if end > MAX_HEADER:
                raise damaged(self.path, f"its header claims more than {MAX_HEADER >> 20} MiB")
            if end <= self.size:
                self.data += self.file.read(len(self.data), end - len(self.data) + READ_AHEAD)
            if end > len(self.data):
                raise incomplete(self.path, self.size, end)
        self.at = end
        return self.data[start:end]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` in a loop, inlined while the bytes are at hand, since a vocabulary has half a million."""
        unpack_length = struct.Struct("<Q").unpack_from
        found = []
        data = self.data
        at = self.at
        limit = 0
        for _ in range(count):
            end = at + 8 + unpack_length(data, at)[0] if at < limit else limit
            if end < limit:
                found.append(data[at + 8 : end].decode("utf-8", "replace"))
                at = end
            else:
                self.at = at
                found.append(self.string())
                at = self.at
                limit = len(data) - 8
        self.at = at
        return found

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == ARRAY:
            return self._array(key)
        if kind == STRING:
            return self.string()
        return self.number(self._number_code(key, kind))

    def _array(self, key: str) -> Any:
        kind = self.number("I")
        count = self.number("Q")
        self.array_items += count
        if self.array_items > MAX_ITEMS:
            raise damaged(self.path, f"{key!r:.80} claims {count:,} items, and the limit is {MAX_ITEMS:,} in all")
        if kind == ARRAY:
            raise damaged(self.path, f"{key!r:.80} has nested arrays, which no model uses")
        if kind == STRING:
            return self.strings(count)
        code = self._number_code(key, kind)
        return np.frombuffer(self.take(count * struct.calcsize(code)), code)

    def _number_code(self, key: str, kind: int) -> str:
        if kind not in NUMBERS:
            raise damaged(self.path, f"{key!r:.80} has the unknown value type {kind}")
        return NUMBERS[kind]

    def tensor(self) -> Tensor:
        """Its offset still counts from the end of the header."""
        name = self.string()
        rank = self.number("I")
        if rank > MAX_RANK:
            raise damaged(self.path, f"tensor {name!r:.80} claims {rank:,} dimensions, and the limit is {MAX_RANK}")
        shape = tuple(self.number("Q") for _ in range(rank))[::-1] or (1,)
        kind = self.number("I")
        offset = self.number("Q")
        quant = _QUANT_OF_ID.get(kind)
        if quant is None:
            raise ModelError(
                f"{self.path}: tensor {name!r:.80} has type {type_name(kind)}, which Outcrop cannot read. "
                f"Choose a quantisation that uses only {', '.join(QUANTS)}."
            )
        if 0 in shape or shape[-1] % quant.block:
            raise damaged(self.path, f"tensor {name!r:.80} of shape {shape} is not made of whole {quant.name} blocks")
        return Tensor(name, quant, shape, self.path, offset)


def check_not_placeholder(path: Path, start: bytes) -> None:
    """Recognises what a download that went wrong leaves in a file's place."""
    if not start:
        raise ModelError(f"{path} is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` in its folder.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ModelError(f"{path} is a web page, not a model. Download it from the file's /resolve/ link, not /blob/.")


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def read_header(path: Path, file: system.File) -> Header:
    cursor = _Cursor(path, file)
    metadata, listed = _parse(cursor)
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if not isinstance(alignment, int) or not 0 < alignment < 1 << 32 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment is not a power of two")
    base = padded(cursor.at, alignment)
    tensors = [replace(tensor, offset=base + tensor.offset) for tensor in listed]
    _check_extents(cursor, tensors, alignment)
    return Header(path, metadata, tensors)


def holds_whole_header(path: Path) -> bool:
    """Whether the start of a file, which is all that `path` has, reaches to the end of its header."""
    with system.File.open(path) as file:
        try:
            _parse(_Cursor(path, file))
        except IncompleteError:
            return False
    return True


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], list[Tensor]]:
    path = cursor.path
    _read_signature(cursor)
    tensor_count = cursor.number("Q")
    key_count = cursor.number("Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(path, f"it claims {tensor_count:,} tensors and {key_count:,} keys; the limit is {MAX_ENTRIES:,}")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise damaged(path, f"the key {key!r:.80} appears twice")
        metadata[key] = cursor.value(key)
    return metadata, [cursor.tensor() for _ in range(tensor_count)]


def read_key(path: Path, wanted: str) -> Any:
    """One value of the metadata, or None. It reads no further, so a key before the vocabulary costs next to nothing."""
    with system.File.open(path) as file:
        cursor = _Cursor(path, file)
        _read_signature(cursor)
        cursor.number("Q")  # This is the count of tensors.
        for _ in range(min(cursor.number("Q"), MAX_ENTRIES)):
            key = cursor.string()
            value = cursor.value(key)
            if key == wanted:
                return value
    return None


def _read_signature(cursor: _Cursor) -> None:
    start = cursor.file.read(0, 256)
    check_not_placeholder(cursor.path, start)
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise ModelError(f"{cursor.path} is not a GGUF file. Give a GGUF file, a safetensors folder or owner/repo.")
    cursor.take(len(MAGIC))
    version = cursor.number("I")
    if version not in (2, 3):  # The two differ only in that version 3 may be big-endian.
        what = "big-endian" if version == 3 << 24 else f"version {version}"
        raise ModelError(f"{cursor.path} is a {what} GGUF file. Get a little-endian file of version 3.")


def _check_extents(cursor: _Cursor, tensors: list[Tensor], alignment: int) -> None:
    """The tensors must lie apart, between the header and the end of the file, and no second file may follow them."""
    end = cursor.at
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise damaged(cursor.path, f"tensor {tensor.name!r:.80} overlaps another or is misaligned")
        end = tensor.offset + tensor.nbytes
    if end > cursor.size:
        raise incomplete(cursor.path, cursor.size, end)
    if any(cursor.file.read(at, len(MAGIC)) == MAGIC for at in (end, padded(end, alignment))):
        raise ModelError(
            f"{cursor.path} is several GGUF files joined end to end. Shards must stay apart: "
            "keep them in one folder under their original names, and give any one of them."
        )
