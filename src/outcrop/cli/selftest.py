"""Products of a few weight formats on one device, against the portable CPU kernels."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from outcrop.files.quants import QUANTS
from outcrop.kernels.cpu.ops import CpuOps
from outcrop.kernels.cpu.pool import INSTRUCTIONS, Pool
from outcrop.kernels.cuda.ops import CudaOps
from outcrop.kernels.device import Device, Gpu
from outcrop.kernels.memory import Array, Matrix, Region
from outcrop.kernels.ops import Constants, Ops

FORMATS, TOKENS = ("Q2_0", "IQ3_S", "Q4_K", "Q8_0"), (1, 64)  # decoding and prompts have kernels of their own
ROWS, COLS = 128, 512
TOLERANCE = 3e-3  # tensor cores round each weight to fp16


def _products(device: Device) -> list[NDArray[np.float32]]:
    rng, memory = np.random.default_rng(0), Region(device.allocate(32 << 20))
    (constants := Constants(memory)).upload(device)

    def put(data: NDArray[np.generic]) -> Array:
        device.write((array := memory.take(data.nbytes)).address, data)
        return array

    # Inputs that both int8 groups of 32 and fp16 hold exactly. Bytes below 64 make every fp16 scale small.
    codes = rng.integers(-127, 128, (max(TOKENS), COLS))
    codes[:, ::32] = 127
    x = Array(memory, put((codes / 128).astype(np.float32)).offset, COLS, COLS)
    weights = tuple(
        Matrix(put(rng.integers(0, 64, ROWS * quant.nbytes(COLS), np.uint8)), quant, ROWS, COLS)
        for quant in (QUANTS[name] for name in FORMATS)
    )
    found = []
    for tokens in TOKENS:
        common = tokens, put(np.array([tokens], np.int32)), memory, constants, False
        ops: Ops = CpuOps(*common)
        if isinstance(device, Gpu):  # with one processor, even this small a prompt gets the prompts' kernels
            ops = CudaOps(*common, processors=1, shared_limit=device.shared_limit)
        out = ops.matmul(x, weights)
        device.run(ops.launches)
        device.read(out.address, values := np.empty((tokens, out.stride), np.float32))
        found += np.split(values, len(FORMATS), axis=1)
    return found


def difference(device: Device) -> float:
    """The largest, as a share of its product's largest value. NaN if the device gives one."""
    with closing(Pool(1, INSTRUCTIONS[0])) as portable:
        pairs = zip(_products(device), _products(portable), strict=True)
    return float(np.max([np.abs(found - expected).max() / np.abs(expected).max() for found, expected in pairs]))
