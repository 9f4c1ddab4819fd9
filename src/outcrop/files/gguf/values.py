"""Reads an unquantised tensor as floats."""

import numpy as np
from numpy.typing import NDArray

from outcrop.files.gguf.header import Tensor
from outcrop.files.gguf.model import ModelFile


def read_floats(file: ModelFile, tensor: Tensor) -> NDArray[np.float32]:
    """The tensor must be F32, F16 or BF16. Its values come as one long row."""
    raw = np.empty(tensor.nbytes, np.uint8)
    file.read_into(tensor, 0, raw)
    if tensor.quant.name == "BF16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(f"f{tensor.quant.size}").astype(np.float32, copy=False)
