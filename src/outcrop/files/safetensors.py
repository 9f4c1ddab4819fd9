"""Reads a model in the form that transformers saves: a folder of JSON files and safetensors weights."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files.disk import is_snapshots
from outcrop.files.gguf.header import MAX_HEADER, check_not_placeholder, damaged, incomplete

INDEX = "model.safetensors.index.json"
REQUIRED = ("config.json", "tokenizer.json")
OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)
FOR_IMAGES = ("preprocessor_config.json", "processor_config.json")
SMALL_FILES = (*REQUIRED, *OPTIONAL, *FOR_IMAGES)
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1"}
DTYPES |= {"F8_E4M3": "u1", "F8_E8M0": "u1"}  # numpy has no such floats, so these are read as their codes.
LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON table.

Fields = dict[str, Any]
"""A JSON object."""


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blames `path` when its contents lack a field or hold the wrong kind of value."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{path} lacks the field {error}. Restore the model's original file.") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"{path} is malformed ({error!s:.200}). Restore the model's original file.") from error


def read_json(path: Path) -> Fields:
    """An optional file that is absent reads as empty."""
    if not path.is_file():
        if path.name in REQUIRED:
            raise ModelError(f"{path.parent} lacks {path.name}. Download the whole model.")
        return {}
    if path.stat().st_size > MAX_HEADER:
        raise damaged(path, f"it is larger than {MAX_HEADER >> 20} MiB")
    data = path.read_bytes()
    check_not_placeholder(path, data[:256])
    with parsing(path):
        return {**json.loads(data)}  # Given bytes, json finds the encoding and drops a byte order mark.


@dataclass(frozen=True)
class SavedTensor:
    """A tensor in a safetensors file, seen as a list of rows. A vector has rows of one value."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.width

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    def read(self, rows: range) -> NDArray[Any]:
        values = np.empty((len(rows), self.width), DTYPES[self.dtype])
        start = self.offset + rows.start * self.width * values.itemsize
        with system.File.open(self.path) as file:
            if file.read_into(start, values.view(np.uint8)) < values.nbytes:
                raise incomplete(self.path, file.size(), start + values.nbytes)
        if self.dtype == "BF16":
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values


def weight_files(folder: Path) -> list[Path]:
    index = read_json(folder / INDEX)
    if index:
        with parsing(folder / INDEX):
            return [folder / name for name in sorted(set(index["weight_map"].values()))]
    return [folder / name for name in weight_names([path.name for path in sorted(folder.glob("*.safetensors"))])]


def is_complete(folder: Path) -> bool:
    """Whether all the files that a conversion needs are there."""
    if not all((folder / name).is_file() for name in REQUIRED):
        return False
    weights = weight_files(folder)
    return bool(weights) and all(path.is_file() for path in weights)


def weight_names(names: list[str]) -> list[str]:
    """Leaves out adapters, and the second copy in another layout that some publishers add."""
    return [name for name in names if re.fullmatch(r"model([-.][^/]*)?\.safetensors", name)]


def model_name(folder: Path) -> str:
    folder = folder.resolve()
    if is_snapshots(folder.parent):  # The hub's cache has models--OWNER--NAME/snapshots/COMMIT.
        return folder.parent.parent.name.split("--")[-1]
    return folder.name


def list_tensors(folder: Path) -> list[SavedTensor]:
    paths = weight_files(folder)
    if not paths:
        raise ModelError(f"{folder} has no model.safetensors. Download the whole model, in safetensors or GGUF form.")
    missing = [path.name for path in paths if not path.is_file()]
    if missing:
        raise ModelError(f"{folder} lacks {len(missing)} of its shards: {', '.join(missing[:8])}. Download them.")
    return [tensor for path in paths for tensor in tensors_in(path)]


def tensors_in(path: Path) -> list[SavedTensor]:
    with system.File.open(path) as file, parsing(path):
        size = file.size()
        start = file.read(0, 256)
        if not start.startswith(b"{", LENGTH_BYTES):  # A real file's first byte may be anything, even "<".
            check_not_placeholder(path, start)
        table_bytes = int.from_bytes(start[:LENGTH_BYTES], "little")
        base = LENGTH_BYTES + table_bytes
        if base > MAX_HEADER:
            raise damaged(path, "it does not start as a safetensors file does")
        if base > size:
            raise incomplete(path, size, base)
        table = json.loads(file.read(LENGTH_BYTES, table_bytes))
        table.pop("__metadata__", None)
        end = base + max((entry["data_offsets"][1] for entry in table.values()), default=0)
        if end > size:
            raise incomplete(path, size, end)
        return [_tensor(path, base, name, entry) for name, entry in table.items()]


def _tensor(path: Path, base: int, name: str, entry: Fields) -> SavedTensor:
    dtype = entry["dtype"]
    if dtype not in DTYPES:
        raise ModelError(f"{path}: {name} has type {dtype}. Use the BF16, F16 or F32 model, or a GGUF of it.")
    shape = tuple(entry["shape"])
    start, end = entry["data_offsets"]
    has_start = type(start) is int and start >= 0
    has_shape = all(type(length) is int and length > 0 for length in shape)
    if not has_start or not has_shape or end - start != math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize:
        raise damaged(path, f"the shape of {name} does not match its size")
    return SavedTensor(name, dtype, shape, path, base + start)
