"""The codebooks of the IQ and MXFP4 formats, in the order and form that common/formats.h expects."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


@cache
def codebooks() -> NDArray[np.uint8]:
    from gguf import quants

    def grid(kind: Any) -> Any:
        kind.init_grid()
        return kind.grid.ravel()

    tables = [np.array(quants.IQ4_NL.kvalues) + 128, np.array(quants.MXFP4.kvalues) + 12]
    tables += map(grid, (quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S))
    return np.concatenate([*tables, 8 * (grid(quants.IQ1_S) + 1)]).astype(np.uint8)


def codebook_bytes(quant: str) -> int:
    sizes = {"IQ2_XXS": 2048, "IQ2_XS": 4096, "IQ2_S": 8192, "IQ3_XXS": 1024, "IQ3_S": 2048, "IQ1_M": 16384}
    return 16 if quant in ("IQ4_NL", "IQ4_XS", "MXFP4") else sizes.get(quant, 0)
