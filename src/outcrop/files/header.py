"""Parses the header of one GGUF file, and checks that the file holds what the header promises."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.errors import ModelError
from outcrop.files.quants import QUANTS, Quant

# Far above any real model, and low enough that a damaged count costs neither time nor memory.
MAX_HEADER = 256 << 20
MAX_ENTRIES = 1 << 18  # keys, and tensors
MAX_ITEMS = 1 << 23  # of all arrays together

MAGIC = b"GGUF"
ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_QUANT_OF_ID = {quant.id: quant for quant in QUANTS.values()}


@dataclass(frozen=True)
class Tensor:
    name: str
    quant: Quant
    shape: tuple[int, ...]  # in numpy's order: the row length is last
    path: Path
    offset: int  # from the start of its shard

    @property
    def nbytes(self) -> int:
        return self.quant.nbytes(math.prod(self.shape))


def damaged(path: Path, why: str) -> ModelError:
    return ModelError(f"{path} is damaged: {why}. Download it again.")


def incomplete(path: Path, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{path} is incomplete: it has {size:,} bytes and needs at least {needed:,}. "
        "Finish the download, or download it again."
    )


class _Cursor:
    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd, self.size = path, fd, os.fstat(fd).st_size
        self.data, self.at, self.items = bytearray(), 0, 0

    def take(self, count: int) -> bytearray:
        end = self.at + count
        if end > len(self.data):
            if end > MAX_HEADER:
                raise damaged(self.path, f"its header claims more than {MAX_HEADER >> 20} MiB")
            if end <= self.size:
                self.data += os.pread(self.fd, end - len(self.data) + (1 << 20), len(self.data))
            if end > len(self.data):
                raise incomplete(self.path, self.size, end)
        start, self.at = self.at, end
        return self.data[start:end]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` in a loop, unrolled while the bytes are at hand: a vocabulary has half a million."""
        found, data, at, length = [], self.data, self.at, struct.Struct("<Q").unpack_from
        limit = 0
        for _ in range(count):
            if at < limit and (end := at + 8 + length(data, at)[0]) < limit:
                found.append(data[at + 8 : end].decode("utf-8", "replace"))
                at = end
            else:
                self.at = at
                found.append(self.string())
                at, limit = self.at, len(data) - 8
        self.at = at
        return found

    def value(self, key: str) -> Any:
        kind, count = self.number("I"), None
        if kind == ARRAY:
            kind, count = self.number("I"), self.number("Q")
            self.items += count
            if self.items > MAX_ITEMS:
                raise damaged(self.path, f"{key!r:.80} claims {count:,} items, and the limit is {MAX_ITEMS:,} in all")
        if kind == STRING:
            return self.string() if count is None else self.strings(count)
        if kind not in NUMBERS:
            what = "nested arrays, which no model uses" if kind == ARRAY else f"the unknown value type {kind}"
            raise damaged(self.path, f"{key!r:.80} has {what}")
        code = NUMBERS[kind]
        return self.number(code) if count is None else np.frombuffer(self.take(count * struct.calcsize(code)), code)

    def tensor(self) -> tuple[str, Quant, tuple[int, ...], int]:
        name, rank = self.string(), self.number("I")
        if rank > 4:
            raise damaged(self.path, f"tensor {name!r:.80} claims {rank:,} dimensions, and the limit is 4")
        shape = tuple(self.number("Q") for _ in range(rank))[::-1] or (1,)
        kind, offset = self.number("I"), self.number("Q")
        if (quant := _QUANT_OF_ID.get(kind)) is None:
            raise ModelError(
                f"{self.path}: tensor {name!r:.80} has type {kind}, which Outcrop cannot read. "
                f"Choose a quantisation that uses only {', '.join(QUANTS)}."
            )
        if 0 in shape or shape[-1] % quant.block:
            raise damaged(self.path, f"tensor {name!r:.80} of shape {shape} is not made of whole {quant.name} blocks")
        return name, quant, shape, offset


def check_not_placeholder(path: Path, start: bytes) -> None:
    """Recognises what a download that went wrong leaves in a file's place."""
    if not start:
        raise ModelError(f"{path} is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` in its folder.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ModelError(f"{path} is a web page, not a model. Download it from the file's /resolve/ link, not /blob/.")


def read_header(path: Path, fd: int) -> tuple[dict[str, Any], list[Tensor]]:
    start = os.pread(fd, 256, 0)
    check_not_placeholder(path, start)
    if not MAGIC.startswith(start[:4]):
        raise ModelError(f"{path} is not a GGUF file. Give a GGUF file, a safetensors folder or owner/repo.")
    cursor = _Cursor(path, fd)
    cursor.take(len(MAGIC))
    if (version := cursor.number("I")) not in (2, 3):  # the two differ only in that 3 may be big-endian
        what = "big-endian" if version == 3 << 24 else f"version {version}"
        raise ModelError(f"{path} is a {what} GGUF file. Get a little-endian file of version 3.")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(path, f"it claims {tensor_count:,} tensors and {key_count:,} keys; the limit is {MAX_ENTRIES:,}")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise damaged(path, f"the key {key!r:.80} appears twice")
        metadata[key] = cursor.value(key)
    table = [cursor.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", ALIGNMENT)
    if not isinstance(alignment, int) or not 0 < alignment < 1 << 32 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment is not a power of two")
    end = cursor.at
    base = end + -end % alignment
    tensors = [Tensor(name, quant, shape, path, base + offset) for name, quant, shape, offset in table]
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise damaged(path, f"tensor {tensor.name!r:.80} overlaps another or is misaligned")
        end = tensor.offset + tensor.nbytes
    if end > cursor.size:
        raise incomplete(path, cursor.size, end)
    if any(os.pread(fd, len(MAGIC), at) == MAGIC for at in (end, end + -end % alignment)):
        raise ModelError(
            f"{path} is several GGUF files joined end to end. Shards must stay apart: "
            "keep them in one folder under their original names, and give any one of them."
        )
    return metadata, tensors
