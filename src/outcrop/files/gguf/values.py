"""Reads a small tensor as floats."""

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.gguf.header import Tensor
from outcrop.files.gguf.model import ModelFile


def read_floats(file: ModelFile, tensor: Tensor) -> NDArray[np.float32]:
    """The values come as one long row."""
    raw = np.empty(tensor.nbytes, np.uint8)
    file.read_into(tensor, 0, raw)
    if tensor.quant.block > 1:
        return _dequantised(tensor, raw)
    if tensor.quant.name == "BF16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(f"f{tensor.quant.size}").astype(np.float32, copy=False)


def _dequantised(tensor: Tensor, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    from gguf import GGMLQuantizationType, quants  # It is slow to import.

    try:
        return quants.dequantize(raw, GGMLQuantizationType(tensor.quant.id)).astype(np.float32, copy=False)
    except (ValueError, NotImplementedError):
        problem = f"{tensor.path} holds {tensor.name} as {tensor.quant.name}, which is too coarse for it"
        raise ModelError(f"{problem}. Choose another file.") from None
