"""A GPU that runs the kernels for cards without tensor cores."""

from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.cuda.target import PASCAL, PASCAL_SHARED_BYTES
from support.emulator import Emulator


class PascalEmulator(Emulator):
    backend = CudaBackend(cuda_capabilities(processors=1, shared_bytes=PASCAL_SHARED_BYTES, architecture=PASCAL))


def open_pascal(make_gpu):
    return PascalEmulator()
