"""A pytest plugin for scripts/sanitize. AddressSanitizer knows no bounds of mapped memory, so this marks them."""

import ctypes
import weakref

from outcrop import system

_process = ctypes.CDLL(None)
_allocate = system.allocate
MARGIN = 4096


def _mark(how, address, size):
    _process[f"__asan_{how}_memory_region"](ctypes.c_void_p(address), ctypes.c_size_t(size))


def allocate(size):
    """With a forbidden margin on each side. The marks go with the mapping, since its addresses will be used again."""
    whole = _allocate(size + 2 * MARGIN)
    start = whole.ctypes.data
    _mark("poison", start, MARGIN)
    _mark("poison", start + MARGIN + size, MARGIN)
    weakref.finalize(whole, _mark, "unpoison", start, whole.size).atexit = False
    return whole[MARGIN : MARGIN + size]


system.allocate = allocate
