"""The prompt cache's RAM, which holds blobs of two sizes, each once and for as long as anything refers to it."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from outcrop.cache.snapshot import Key, Shape
from outcrop.kernels.device import Bytes
from outcrop.kernels.memory import ceil_div, round_up
from outcrop.system import DIRECT_ALIGNMENT


class Arena:
    """One allocation in blocks. A block fits the larger kind of blob, and is cut into cells of one size while in use.

    A blob has a cell exactly while it has references. Cells are aligned so that the disk can read straight into them.
    Only the engine's thread may call it.
    """

    def __init__(self, ram: Bytes, shape: Shape) -> None:
        self.ram = ram
        self.shape = shape
        self.used_bytes = 0
        self.references = Counter[Key]()
        self.whole = set[Key]()  # The other blobs are still being written, or never will be.
        self._block_bytes = round_up(max(shape.page_bytes, shape.state_bytes, 1), DIRECT_ALIGNMENT)
        self.blocks = len(ram) // self._block_bytes
        # The last is taken first, so that the least RAM is touched.
        self._unused_blocks = list(reversed(range(self.blocks)))
        # For each size of blob: the blocks that have free cells, and the offsets of those cells.
        self._free_cells: dict[int, dict[int, list[int]]] = {shape.page_bytes: {}, shape.state_bytes: {}}
        self._offsets_and_sizes: dict[Key, tuple[int, int]] = {}

    def _cells(self, size: int) -> range:
        step = round_up(max(size, 1), DIRECT_ALIGNMENT)
        return range(0, self._block_bytes - step + 1, step)

    def states_beside(self, pages: int) -> int:
        """How many checkpoints would fit with that many pages and nothing else. Negative if the pages would not."""
        spare_blocks = self.blocks - ceil_div(pages, len(self._cells(self.shape.page_bytes)))
        return spare_blocks * len(self._cells(self.shape.state_bytes))

    def __contains__(self, key: Key) -> bool:
        return key in self._offsets_and_sizes

    def __getitem__(self, key: Key) -> Bytes:
        offset, size = self._offsets_and_sizes[key]
        return self.ram[offset : offset + size]

    def address(self, key: Key) -> int:
        return self[key].ctypes.data

    def is_being_written(self, key: Key) -> bool:
        return key in self and key not in self.whole

    def take(self, key: Key, size: int) -> bool:
        """Adds a reference, and finds a cell if the blob is new. Returns whether there was one."""
        if key not in self:
            blocks = self._free_cells[size]
            if not blocks:
                if not self._unused_blocks:
                    return False
                blocks[self._unused_blocks.pop()] = list(reversed(self._cells(size)))
            block, cells = next(iter(blocks.items()))
            self._offsets_and_sizes[key] = block * self._block_bytes + cells.pop(), size
            self.used_bytes += size
            if not cells:
                del blocks[block]
        self.references[key] += 1
        return True

    def hold(self, keys: Iterable[Key]) -> None:
        """Adds a reference to each of these blobs, which must have cells."""
        self.references.update(keys)

    def release(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.references[key] -= 1
            if not self.references[key]:
                self._free_cell(key)

    def _free_cell(self, key: Key) -> None:
        del self.references[key]
        self.whole.discard(key)
        offset, size = self._offsets_and_sizes.pop(key)
        self.used_bytes -= size
        block, cell = divmod(offset, self._block_bytes)
        cells = self._free_cells[size].setdefault(block, [])
        cells.append(cell)
        if len(cells) == len(self._cells(size)):
            del self._free_cells[size][block]
            self._unused_blocks.append(block)

    def free(self) -> None:
        """Lets go of the allocation. No blob may be used afterwards."""
        self.ram = np.zeros(0, np.uint8)

    def check(self) -> None:
        """Raises `AssertionError` if two blobs overlap, or one lies outside the allocation."""
        assert self._offsets_and_sizes.keys() == self.references.keys(), "A blob has a cell but no reference."
        end = 0
        for offset, size in sorted(self._offsets_and_sizes.values()):
            assert offset >= end, "Two blobs overlap."
            end = offset + size
        assert end <= len(self.ram), "A blob lies outside the allocation."
