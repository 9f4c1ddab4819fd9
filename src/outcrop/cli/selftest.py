"""Compares matmuls of a few weight formats on one device with those of the portable CPU kernels."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from outcrop.files.gguf import QUANTS
from outcrop.kernels.constants import Constants
from outcrop.kernels.cpu.pool import INSTRUCTIONS, Pool
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Array, Matrix, Region
from outcrop.kernels.ops import Ops

FORMATS = ("Q2_0", "IQ3_S", "Q4_K", "Q8_0")
TOKENS = (1, 4, 64)  # Decoding, drafts and prefill have kernels of their own.
ROWS = 128
COLS = 512
TOLERANCE = 3e-3  # Tensor cores round each weight to fp16.


def _matmuls(device: Device) -> list[NDArray[np.float32]]:
    rng = np.random.default_rng(0)
    memory = Region(device.allocate(32 << 20))
    constants = Constants(memory)
    constants.upload(device)
    # With one processor, even these small matrices are divided as a model's are.
    backend = replace(device.backend, capabilities=replace(device.capabilities, processors=1))

    def put(data: NDArray[np.generic]) -> Array:
        array = memory.take(data.nbytes)
        device.write(array.address, data)
        return array

    # Both int8 groups of 32 and fp16 hold these inputs exactly. Bytes below 64 make every fp16 scale small.
    codes = rng.integers(-127, 128, (max(TOKENS), COLS))
    codes[:, ::32] = 127
    x = Array(memory, put((codes / 128).astype(np.float32)).offset, COLS, COLS)
    weights = tuple(
        Matrix(put(rng.integers(0, 64, ROWS * quant.nbytes(COLS), np.uint8)), quant, ROWS, COLS)
        for quant in (QUANTS[name] for name in FORMATS)
    )
    found = []
    for tokens in TOKENS:
        emitter = backend.emitter(tokens, memory, constants, deterministic=False)
        out = Ops(emitter, size=put(np.array([tokens], np.int32))).matmul(x, weights)
        device.run(emitter.launches)
        values = np.empty((tokens, out.stride), np.float32)
        device.read(out.address, values)
        found += np.split(values, len(FORMATS), axis=1)
    return found


def difference(device: Device) -> float:
    """The largest, as a share of its matmul's largest value. NaN if the device gives one."""
    with closing(Pool(1, INSTRUCTIONS[0])) as portable:
        pairs = zip(_matmuls(device), _matmuls(portable), strict=True)
    return float(np.max([np.abs(found - expected).max() / np.abs(expected).max() for found, expected in pairs]))
