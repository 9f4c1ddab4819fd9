"""Tensor cores take their weights as fp16, so a weight beyond 65,504 becomes infinite there.

In an expert that makes the logits NaN, which fails the request. In a router or a gate, a softmax or a sigmoid could
hide it, so dense matrices are checked as they are loaded.
"""

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile, Tensor

FP16_OVERFLOW = np.float32(65520)  # The smallest number that rounds to infinity.


def check_fp16_range(file: ModelFile, tensor: Tensor, data: NDArray[np.uint8]) -> None:
    """`data` holds whole values of the tensor."""
    if tensor.quant.name not in ("F32", "BF16"):
        return
    peak = _largest_magnitude(data, tensor.quant.size)
    if not np.isfinite(peak):
        raise ModelError(f"{file.path} is damaged: a weight in {tensor.name} is not a number. Download it again.")
    if peak >= FP16_OVERFLOW:
        raise ModelError(
            f"{file.path} has a weight of size {peak:.3g} in {tensor.name}, and the GPU takes none beyond 65,504. "
            "Use --device cpu."
        )


def _largest_magnitude(data: NDArray[np.uint8], value_bytes: int) -> np.float32:
    """Without their signs, floats sort as their bits do, with NaN last. A BF16 is the upper half of an F32."""
    bits = data.view(f"u{value_bytes}")
    without_sign = np.iinfo(bits.dtype).max >> 1
    largest = np.uint32((bits & without_sign).max())
    return (largest << np.uint32(32 - 8 * value_bytes)).view(np.float32)
