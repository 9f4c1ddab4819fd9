"""Reads a transformers checkpoint: its JSON files and its safetensors weights."""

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
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blames `path` when its contents lack a field or hold the wrong kind of value."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{path} lacks the field {error}. Restore the model's original file.") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"{path} is malformed ({error!s:.200}). Restore the model's original file.") from error


def read_json(path: Path) -> dict[str, Any]:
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
        return {**json.loads(data)}  # given bytes, json finds the encoding and drops a byte order mark


@dataclass(frozen=True)
class Stored:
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

    def read(self, rows: range) -> NDArray[Any]:
        values = np.empty((len(rows), self.width), DTYPES[self.dtype])
        start = self.offset + rows.start * self.width * values.itemsize
        with self.path.open("rb") as file:
            file.seek(start)
            if file.readinto(values.data) < values.nbytes:
                raise incomplete(self.path, self.path.stat().st_size, start + values.nbytes)
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32) if self.dtype == "BF16" else values


def weight_files(folder: Path) -> list[Path]:
    if index := read_json(folder / INDEX):
        with parsing(folder / INDEX):
            return [folder / name for name in sorted(set(index["weight_map"].values()))]
    return [folder / name for name in weight_names([path.name for path in sorted(folder.glob("*.safetensors"))])]


def weight_names(names: list[str]) -> list[str]:
    """Leaves out adapters, and the second copy in another layout that some publishers add."""
    return [name for name in names if re.fullmatch(r"model([-.][^/]*)?\.safetensors", name)]


def model_name(folder: Path) -> str:
    folder = folder.resolve()
    return folder.parent.parent.name.split("--")[-1] if is_snapshots(folder.parent) else folder.name


def read_tensors(folder: Path) -> list[Stored]:
    if not (paths := weight_files(folder)):
        raise ModelError(f"{folder} has no model.safetensors. Download the whole model, in safetensors or GGUF form.")
    if missing := [path.name for path in paths if not path.is_file()]:
        raise ModelError(f"{folder} lacks {len(missing)} of its shards: {', '.join(missing[:8])}. Download them.")
    return [tensor for path in paths for tensor in _read_table(path)]


def _read_table(path: Path) -> Iterator[Stored]:
    size = path.stat().st_size
    with path.open("rb") as file, parsing(path):
        start = file.read(256)
        if start[8:9] != b"{":  # a real file starts with a length, whose first byte may be anything
            check_not_placeholder(path, start)
        base = 8 + int.from_bytes(start[:8], "little")
        if base > MAX_HEADER:
            raise damaged(path, "it does not start as a safetensors file does")
        if base > size:
            raise incomplete(path, size, base)
        file.seek(8)
        table = {name: entry for name, entry in json.loads(file.read(base - 8)).items() if name != "__metadata__"}
        if (end := base + max((entry["data_offsets"][1] for entry in table.values()), default=0)) > size:
            raise incomplete(path, size, end)
        for name, entry in table.items():
            dtype, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            if dtype not in DTYPES:
                raise ModelError(f"{path}: {name} has type {dtype}. Use the BF16, F16 or F32 model, or a GGUF of it.")
            whole = all(type(number) is int and number > 0 for number in (*shape, first + 1))
            if not whole or last - first != math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize:
                raise damaged(path, f"the shape of {name} does not match its size")
            yield Stored(name, dtype, shape, path, base + first)
