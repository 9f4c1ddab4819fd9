"""What kernels need in a device's memory, besides their arguments."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from outcrop.config import MAX_ADAPTERS
from outcrop.files.gguf import Quant
from outcrop.kernels.memory import Array, Region

# A kernel copies its format's codebook into shared memory. The sizes are checked against common/formats.h by a test.
_CODEBOOK_BYTES = {
    "IQ4_NL": 16,
    "IQ4_XS": 16,
    "MXFP4": 16,
    "NVFP4": 16,
    "IQ2_XXS": 2048,
    "IQ2_XS": 4096,
    "IQ2_S": 8192,
    "IQ3_XXS": 1024,
    "IQ3_S": 2048,
    "IQ1_S": 16384,
    "IQ1_M": 16384,
}
MAX_SPLIT_BLOCKS = 512  # A matmul that splits its columns has a counter for each block of rows.
MATMULS_IN_FLIGHT = 8


def codebook_bytes(quant: Quant) -> int:
    return _CODEBOOK_BYTES.get(quant.name, 0)


@cache
def codebooks() -> NDArray[np.uint8]:
    """The codebooks of the IQ and MXFP4 formats, in the order and with the biases that common/formats.h expects."""
    from gguf import quants

    def grid(kind: Any) -> Any:
        kind.init_grid()
        return kind.grid.ravel()

    tables = [
        np.array(quants.IQ4_NL.kvalues) + 128,
        np.array(quants.MXFP4.kvalues) + 12,
        grid(quants.IQ2_XXS),
        grid(quants.IQ2_XS),
        grid(quants.IQ2_S),
        grid(quants.IQ3_XXS),
        grid(quants.IQ3_S),
        8 * (grid(quants.IQ1_S) + 1),
    ]
    return np.concatenate(tables).astype(np.uint8)


class Writable(Protocol):
    def write(self, address: int, data: NDArray[Any]) -> None: ...


class Constants:
    def __init__(self, region: Region) -> None:
        self.codebooks = region.take(codebooks().nbytes)
        self._arrivals = region.rows(MATMULS_IN_FLIGHT, MAX_SPLIT_BLOCKS)
        self._adapter_scales = region.rows(1, MAX_ADAPTERS)

    def arrival_counters(self, launch_index: int) -> Array:
        """Counters that a kernel finds and leaves at 0. Launches that are near enough to overlap get their own."""
        return self._arrivals.at(launch_index % MATMULS_IN_FLIGHT * 4 * self._arrivals.stride)

    def adapter_scale(self, adapter: int) -> Array:
        return self._adapter_scales.at(4 * adapter)

    def set_adapter_scales(self, device: Writable, scales: Sequence[float]) -> None:
        """They count from the next step on. Adapters beyond the list get 0."""
        padded = np.zeros(MAX_ADAPTERS, np.float32)
        padded[: len(scales)] = scales
        device.write(self._adapter_scales.address, padded)

    def upload(self, device: Writable) -> None:
        device.write(self.codebooks.address, codebooks())
