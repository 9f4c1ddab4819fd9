"""A GPU that runs the kernels for cards without tensor cores."""

from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.cuda.target import PASCAL, PASCAL_SHARED_BYTES, Target
from support.emulator import Emulator


class PascalEmulator(Emulator):
    target = Target(PASCAL)
    backend = CudaBackend(cuda_capabilities(processors=1, shared_bytes=PASCAL_SHARED_BYTES, architecture=PASCAL))


def open_pascal(make_gpu):
    """A real card runs Pascal's PTX, which its driver translates."""
    return PascalEmulator() if make_gpu is Emulator else make_gpu(gpu_kernels="pascal")
