"""Allocates a layout on a device and fills in its dense weights."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from outcrop.files.gguf import Tensor
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Array
from outcrop.memory.layout import Layout
from outcrop.memory.weight_range import check_fp16_range

PIECE_BYTES = 16 << 20  # Each reader holds one piece in RAM at a time.


class _Piece(NamedTuple):
    tensor: Tensor
    place: Array
    start: int
    nbytes: int


def allocate(layout: Layout, device: Device) -> None:
    for region in (layout.weights, layout.kv, layout.state):
        region.base = device.allocate(region.size)
    if not layout.host_kv.size:
        return
    layout.host_kv.base = device.allocate_shared(layout.host_kv.size).ctypes.data
    if device.capabilities.has_vram:
        for region in (layout.kv_mirror, layout.mirror_tags):
            region.base = device.allocate(region.size)


def load(layout: Layout, device: Device, readers: ThreadPoolExecutor, advance: Callable[[int], None]) -> None:
    """`advance` is told the size of each piece that has been copied."""
    layout.constants.upload(device)
    for compute, array in (*layout.computed, *layout.adapters.computed):
        device.write(array.address, compute())

    def copy(piece: _Piece) -> int:
        data = np.empty(piece.nbytes, np.uint8)
        layout.file.read_into(piece.tensor, piece.start, data)
        if device.capabilities.matrix_cores:
            check_fp16_range(layout.file, piece.tensor, data)
        order = layout.row_orders.get(piece.tensor)
        if order is not None:
            data = data.reshape(len(order), -1)[order]
        device.write(piece.place.address + piece.start, data)
        return data.nbytes

    for nbytes in readers.map(copy, _pieces(layout)):
        advance(nbytes)


def _pieces(layout: Layout) -> Iterator[_Piece]:
    """A tensor whose rows change their order is read whole."""
    for tensor, place in layout.copied:
        size = tensor.nbytes if tensor in layout.row_orders else PIECE_BYTES
        for start in range(0, tensor.nbytes, size):
            yield _Piece(tensor, place, start, min(size, tensor.nbytes - start))
