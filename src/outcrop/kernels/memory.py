"""Memory as offsets. Everything is laid out before anything is allocated, so that a plan can count it first."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from outcrop.files.gguf import Quant

ALIGNMENT = 256
SLACK = 256  # Kernels may read this far past the end of a matrix.


def round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def ceil_div(n: int, step: int) -> int:
    return -(-n // step)


@dataclass(eq=False)
class Region:
    """One allocation, handed out from its start, by the thread that loads the model.

    `base` is 0 until the memory exists. `size` is the most that was ever in use, and so what must be allocated.
    """

    base: int = 0
    size: int = 0
    used: int = 0
    stride: int = 0  # Its arrays that have no stride of their own take this one.

    def take(self, nbytes: int) -> "Array":
        start = round_up(self.used, ALIGNMENT)
        self.used = start + nbytes
        self.size = max(self.size, round_up(self.used, ALIGNMENT) + SLACK)
        return Array(self, start)

    def rows(self, rows: int, cols: int) -> "Array":
        """Rows of 4-byte values, each starting on a multiple of 16 bytes."""
        stride = round_up(cols, 4)
        return replace(self.take(4 * rows * stride), cols=cols, stride=stride)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is taken inside is free again afterwards."""
        used = self.used
        yield
        self.used = used


@dataclass(frozen=True)
class Array:
    """A place in a region. If it holds rows, they have `cols` values of 4 bytes, and start `stride` values apart."""

    region: Region
    offset: int
    cols: int = 0
    stride: int = 0

    @property
    def address(self) -> int:
        return self.region.base + self.offset

    def at(self, nbytes: int) -> "Array":
        return Array(self.region, self.offset + nbytes, self.cols, self.stride)

    def split(self, *widths: int) -> list["Array"]:
        """Adjacent runs of columns."""
        runs = []
        offset = self.offset
        for width in widths:
            runs.append(Array(self.region, offset, width, self.stride))
            offset += 4 * width
        return runs


@dataclass(frozen=True)
class Matrix:
    data: Array
    quant: Quant
    rows: int
    cols: int
    gain: Array | None = None  # It holds one number, by which all weights are multiplied.
    low_ranks: tuple["LowRank", ...] = ()  # The first matrix of a `Linear` has them for all of it.

    @property
    def nbytes(self) -> int:
        return self.rows * self.quant.nbytes(self.cols)


Linear = tuple[Matrix, ...]  # Matrices of different types share an input, and their outputs are adjacent.


@dataclass(frozen=True)
class LowRank:
    """What one LoRA adapter adds to a `Linear`. See `AddLowRank` in args.h."""

    adapter: int
    down: Matrix
    up: Array
    slices: Array
    slice_count: int


@dataclass(frozen=True)
class ExpertFactors:
    """What one LoRA adapter adds to an expert's results, from the column `first_col` on: gain * up(down(x))."""

    adapter: int
    down: Matrix
    up: Matrix
    first_col: int
    gain: float
