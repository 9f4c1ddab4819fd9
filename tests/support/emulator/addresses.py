"""Which addresses each emulated GPU may use, and second addresses for pinned RAM, as Windows' driver gives them."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from outcrop.kernels import structs, table

MAP_FIXED = 0x10
_spaces = weakref.WeakSet()  # It holds the spaces of all open emulators.


def _mmap(*arguments):
    """The C library's, which Python's own cannot replace, since that takes no address."""
    function = ctypes.CDLL(None).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    return function(*arguments)


def _holds(spans, address, size=1):
    return any(span.start <= address and address + size <= span.stop for span in spans)


def _span(address, size):
    return range(address, address + max(size, 1))


class AddressSpace:
    """One emulator's VRAM and pinned RAM. Shared RAM is portable, so every emulator may use any of that."""

    def __init__(self):
        self._vram = []
        self._shared = []
        self._pinned = []  # These are the host's addresses, and `_mapped` the kernels'.
        self._mapped = []
        self._second_views = {}  # by the host's address
        _spaces.add(self)

    def add_vram(self, address, size):
        self._vram.append(_span(address, size))

    def add_shared(self, ram):
        self._shared.append(_span(ram.ctypes.data, ram.nbytes))

    def pin(self, ram, elsewhere):
        """Returns the kernels' address."""
        address = ram.ctypes.data
        self._pinned.append(_span(address, ram.nbytes))
        if elsewhere:
            known = [space._second_views[address] for space in _spaces if address in space._second_views]  # noqa: SLF001
            self._second_views[address] = known[0] if known else _map_twice(ram)
            address = self._second_views[address].ctypes.data
        self._mapped.append(_span(address, ram.nbytes))
        return address

    def close(self):
        _spaces.discard(self)
        self._second_views.clear()

    def _is_shared(self, address, size):
        return any(_holds(space._shared, address, size) for space in list(_spaces))  # noqa: SLF001

    def check_device(self, address, size=1):
        usable = _holds(self._vram + self._mapped, address, size) or self._is_shared(address, size)
        assert usable, f"The emulated GPU cannot reach {size} bytes at {address:#x}."

    def check_pinned(self, address, size):
        assert _holds(self._pinned, address, size) or self._is_shared(address, size), "That RAM is not pinned."

    def check_own(self, address):
        others = [space for space in list(_spaces) if space is not self]
        assert not any(_holds(space._vram, address) for space in others), "That is another GPU's VRAM."  # noqa: SLF001

    def check_before(self, launch):
        if len(_spaces) > 1:
            for word in np.frombuffer(bytes(launch.args), np.int64, ctypes.sizeof(launch.args) // 8).tolist():
                self.check_own(word)
        if launch.kernel == table.MOVE:
            for copy in _listed(structs.Copy, launch.args.copies, launch.args.size):
                self.check_device(int(copy["source"]), int(copy["bytes"]))
                self.check_device(int(copy["target"]), int(copy["bytes"]))

    def check_after(self, launch):
        if launch.kernel == table.DISPATCH:
            for job in _listed(structs.Job, launch.args.local.jobs, launch.args.local.sizes):
                for address in filter(None, job[["weights", "source", "early"]].tolist()):
                    self.check_device(address)


def _listed(struct, address, count_address):
    count = ctypes.c_int.from_address(count_address).value
    return np.frombuffer(ctypes.string_at(address, count * struct.dtype.itemsize), struct.dtype)


def _map_twice(ram):
    """Puts a file in memory under the pages of `ram`, which starts on one, and returns a second view of it."""
    with os.fdopen(os.memfd_create("pinned"), "w+b") as file:
        file.write(ctypes.string_at(ram.ctypes.data, -(-ram.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE))
        file.flush()
        access = mmap.PROT_READ | mmap.PROT_WRITE
        placed = _mmap(ram.ctypes.data, file.tell(), access, mmap.MAP_SHARED | MAP_FIXED, file.fileno(), 0)
        assert placed == ram.ctypes.data
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
