"""One piece of RAM, holding immutable blobs of two sizes, each once and for as long as anything refers to it."""

from collections import Counter
from collections.abc import Iterable

from outcrop.cache.snapshot import Key, Shape
from outcrop.kernels.device import Bytes
from outcrop.kernels.memory import ceil_div, round_up

SECTOR = 4096  # blobs start on one, so that the disk can read straight into them


class Arena:
    """A block fits the larger kind of blob, and is cut into cells of one size until they are all free again."""

    def __init__(self, ram: Bytes, shape: Shape) -> None:
        self.ram, self.shape = ram, shape
        self.references = Counter[Key]()
        self.whole = set[Key]()  # the others are still being written, or never will be
        self._block = round_up(max(shape.page_bytes, shape.state_bytes, 1), SECTOR)
        self.blocks = len(ram) // self._block
        self._unused = list(range(self.blocks))[::-1]  # the last is taken first, which touches the least RAM
        self._open: dict[int, dict[int, list[int]]] = {shape.page_bytes: {}, shape.state_bytes: {}}  # free cells
        self._places: dict[Key, tuple[int, int]] = {}  # offset and size

    def _cells(self, size: int) -> range:
        step = round_up(max(size, 1), SECTOR)
        return range(0, self._block - step + 1, step)

    def states_beside(self, pages: int) -> int:
        """How many checkpoints would fit with that many pages and nothing else. Negative if the pages would not."""
        spare = self.blocks - ceil_div(pages, len(self._cells(self.shape.page_bytes)))
        return spare * len(self._cells(self.shape.state_bytes))

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def __getitem__(self, key: Key) -> Bytes:
        offset, size = self._places[key]
        return self.ram[offset : offset + size]

    def address(self, key: Key) -> int:
        return self[key].ctypes.data

    def take(self, key: Key, size: int) -> bool:
        """Adds a reference, and finds a cell if the blob is new."""
        if key not in self:
            blocks = self._open[size]
            if not blocks:
                if not self._unused:
                    return False
                blocks[self._unused.pop()] = list(reversed(self._cells(size)))
            block, cells = next(iter(blocks.items()))
            self._places[key] = block * self._block + cells.pop(), size
            if not cells:
                del blocks[block]
        self.references[key] += 1
        return True

    def hold(self, keys: Iterable[Key]) -> None:
        self.references.update(keys)

    def release(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.references[key] -= 1
            if not self.references[key]:
                del self.references[key]
                self.whole.discard(key)
                offset, size = self._places.pop(key)
                block, cell = divmod(offset, self._block)
                (cells := self._open[size].setdefault(block, [])).append(cell)
                if len(cells) == len(self._cells(size)):
                    del self._open[size][block]
                    self._unused.append(block)
