"""Allocates a layout on a device and fills in its dense weights."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from outcrop.files.gguf import Tensor
from outcrop.kernels.device import Device, Gpu
from outcrop.kernels.memory import Array
from outcrop.memory.layout import Layout

PIECE = 16 << 20


def allocate(layout: Layout, device: Device) -> None:
    for region in (layout.weights, layout.kv, layout.state):
        region.base = device.allocate(region.size)
    if layout.far_kv.size:
        layout.far_kv.base = device.allocate_shared(layout.far_kv.size).ctypes.data
        for region in (layout.hot_kv, layout.hot_tags) if isinstance(device, Gpu) else ():
            region.base = device.allocate(region.size)


def load(layout: Layout, device: Device, readers: ThreadPoolExecutor, advance: Callable[[int], None]) -> None:
    layout.constants.upload(device)
    for compute, array in layout.computed:
        device.write(array.address, compute())

    def copy(piece: tuple[Tensor, Array, int]) -> int:
        tensor, array, start = piece
        layout.file.read_into(tensor, start, data := np.empty(min(PIECE, tensor.nbytes - start), np.uint8))
        device.write(array.address + start, data)
        return data.nbytes

    pieces = [(tensor, array, start) for tensor, array in layout.copied for start in range(0, tensor.nbytes, PIECE)]
    for done in readers.map(copy, pieces):
        advance(done)
