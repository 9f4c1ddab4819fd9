"""Random blocks of every format, with their values according to the `gguf` package."""

import gguf
import numpy as np

SCALES_AT = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


def dequantize(quant, blocks):
    if quant.name == "Q2_0":  # which that package lacks
        codes = blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3
        return blocks[:, :2].copy().view(np.float16).astype(np.float32) * (codes.reshape(-1, 64) - 1)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(quant.id))


def random_matrix(quant, rows, cols, rng, extreme=False):
    """Bytes and values. Every bit is random but the scales' exponents, so every code occurs, with both signs.

    With `extreme`, a block's bits are mostly ones or mostly zeros, so that its largest codes come in runs.
    """
    count = rows * cols // quant.block
    if quant.block == 1:
        blocks = gguf.quantize(rng.standard_normal((rows, cols), np.float32), gguf.GGMLQuantizationType(quant.id))
        blocks = blocks.view(np.uint8).reshape(rows, -1)
        return blocks, dequantize(quant, blocks).reshape(rows, cols)
    blocks = rng.integers(0, 256, (count, quant.size), np.uint8)
    if extreme:
        bits = rng.random((count, quant.size, 8)) < rng.choice([0.03, 0.5, 0.9, 1], (count, 1, 1))
        blocks = np.packbits(bits, axis=2)[:, :, 0]
    if quant.name == "MXFP4":
        blocks[:, 0] = rng.integers(120, 126, count)
    elif quant.name == "NVFP4":
        blocks[:, :4] = rng.choice([*range(40), 127], (count, 4))
    elif quant.name == "IQ1_M":  # the scale's top four bits
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x20
    else:
        for at in SCALES_AT.get(quant.name, (0,)):
            blocks[:, at + 1] = blocks[:, at + 1] & 0x87 | 0x18
    return blocks, dequantize(quant, blocks).reshape(rows, cols).astype(np.float32)
