"""Allocates a layout on a device and fills in its dense weights."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from outcrop.files.gguf import Tensor
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Array
from outcrop.memory.layout import Layout
from outcrop.memory.weight_range import check_fp16_range

PIECE_BYTES = 16 << 20  # Each reader holds one piece in RAM at a time.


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
    for compute, array in layout.computed:
        device.write(array.address, compute())

    def copy(piece: tuple[Tensor, Array, int]) -> int:
        tensor, array, start = piece
        data = np.empty(min(PIECE_BYTES, tensor.nbytes - start), np.uint8)
        layout.file.read_into(tensor, start, data)
        if device.capabilities.matrix_cores:
            check_fp16_range(layout.file, tensor, data)
        device.write(array.address + start, data)
        return data.nbytes

    pieces = [
        (tensor, array, start) for tensor, array in layout.copied for start in range(0, tensor.nbytes, PIECE_BYTES)
    ]
    for nbytes in readers.map(copy, pieces):
        advance(nbytes)
