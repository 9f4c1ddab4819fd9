"""What a vision tower declares: weights that stay in their file, and are brought to a device for each use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outcrop.files.gguf import QUANTS, ModelFile, Tensor
from outcrop.files.gguf.values import read_floats
from outcrop.kernels.constants import Constants, codebooks
from outcrop.kernels.device import Bytes
from outcrop.kernels.memory import Array, Linear, Matrix, Region, round_up
from outcrop.memory.layout import FLOAT_BYTES, Floats, declare_tensor
from outcrop.memory.settings import Settings

PIECE_BYTES = 4 << 20  # A large tensor is read in pieces of about this size, by several threads.
AUDIO_TENSORS = ("a.", "mm.a.")


@dataclass(frozen=True)
class Piece:
    """Some bytes of the region, and the function that writes all of them into a buffer of that size."""

    offset: int
    nbytes: int
    fill: Callable[[Bytes], None]


class TowerLayout:
    """Collects a tower's declarations, and gives each its place in one region. The pieces are in the region's order.

    One thread builds the tower and calls `finish`. After that only the region's base changes.
    """

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.settings = Settings(file)
        self.region = Region()
        self.constants = Constants(self.region)
        self.pieces = [Piece(0, self.region.used, _fill_constants)]
        self._declared: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._declared.add(name)
        return declare_tensor(self.file, self.settings, name, shape)

    def floats(self, name: str, *shape: int) -> Callable[[], Floats]:
        """Declares an unquantised tensor, and returns the function that reads it."""
        tensor = self.tensor(name, *shape)
        self.settings.require(tensor.quant.block == 1, f"{name} is quantised, and must be F32, F16 or BF16")
        return partial(read_floats, self.file, tensor)

    def constant(self, length: int, compute: Callable[[], Floats]) -> Array:
        """Declares F32 values. If `compute` gives fewer, zeros follow them."""
        array = self.region.rows(1, length)

        def fill(out: Bytes) -> None:
            values = np.ravel(compute())
            out.view(np.float32)[: len(values)] = values
            out.view(np.float32)[len(values) :] = 0

        self.pieces.append(Piece(array.offset, FLOAT_BYTES * length, fill))
        return array

    def vector(self, name: str, length: int) -> Array:
        return self.constant(length, self.floats(name, length))

    def table(self, name: str, *shape: int) -> Array:
        """Declares an unquantised tensor as rows of floats."""
        tensor = self.tensor(name, *shape)
        cols = shape[-1]
        rows = int(np.prod(tensor.shape)) // cols
        if tensor.quant.name != "F32":
            array = self.constant(rows * cols, self.floats(name, *shape))
        else:
            array = self.region.take(tensor.nbytes)
            self._copy(tensor, array.offset, rows, rows, FLOAT_BYTES * cols)
        return replace(array, cols=cols, stride=cols)

    def computed_linear(self, rows: int, cols: int, compute: Callable[[], Floats]) -> Linear:
        return (Matrix(self.constant(rows * cols, compute), QUANTS["F32"], rows, cols),)

    def linear(self, cols: int, parts: Mapping[str, int], row_multiple: int = 1, col_multiple: int = 1) -> Linear:
        """Declares matrices that share an input. Zeros pad each one's rows and columns to those multiples."""
        matrices: list[Matrix] = []
        for name, rows in parts.items():
            tensor = self.tensor(f"{name}.weight", rows, cols)
            padded_rows = round_up(rows, row_multiple)
            padded_cols = round_up(cols, col_multiple)
            row_bytes = tensor.quant.nbytes(padded_cols)
            matrix = Matrix(self.region.take(padded_rows * row_bytes), tensor.quant, padded_rows, padded_cols)
            self._copy(tensor, matrix.data.offset, rows, padded_rows, row_bytes)
            matrices.append(matrix)
        return tuple(matrices)

    def _copy(self, tensor: Tensor, offset: int, rows: int, padded_rows: int, padded_bytes: int) -> None:
        row_bytes = tensor.nbytes // rows

        def fill(first: int, out: Bytes) -> None:
            lines = out.reshape(-1, padded_bytes)
            count = min(len(lines), rows - first)
            if row_bytes == padded_bytes:
                self.file.read_into(tensor, first * row_bytes, out[: count * row_bytes])
            else:
                raw = np.empty(count * row_bytes, np.uint8)
                self.file.read_into(tensor, first * row_bytes, raw)
                lines[:count, :row_bytes] = raw.reshape(count, row_bytes)
                lines[:count, row_bytes:] = 0
            lines[count:] = 0

        step = max(PIECE_BYTES // padded_bytes, 1)
        for first in range(0, rows, step):
            end = first + step if first + step < rows else padded_rows
            self.pieces.append(Piece(offset + first * padded_bytes, (end - first) * padded_bytes, partial(fill, first)))

    def finish(self) -> None:
        """Refuses what the file holds for images and the tower has not used, since its results would be wrong."""
        for name in sorted(self.file.tensors.keys() - self._declared):
            self.settings.require(name.startswith(AUDIO_TENSORS), f"Outcrop has no use for its tensor {name!r:.80}")


def _fill_constants(out: Bytes) -> None:
    """The codebooks come first, and the counters after them start at 0."""
    out[:] = 0
    out[: codebooks().nbytes] = codebooks()
