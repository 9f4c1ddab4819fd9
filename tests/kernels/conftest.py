import numpy as np
import pytest

from outcrop.kernels.cpu.ops import CpuOps
from outcrop.kernels.cpu.pool import INSTRUCTIONS, Pool, instruction_sets
from outcrop.kernels.cuda.ops import CudaOps
from outcrop.kernels.memory import Array, Region
from outcrop.kernels.ops import Constants


class Bench:
    """Runs single operations on one device."""

    def __init__(self, device):
        self.device, self.memory = device, Region(device.allocate(256 << 20))
        self.buffers = Region(device.allocate(256 << 20))
        self.constants = Constants(self.memory)
        self.constants.upload(device)

    def put(self, data):
        data = np.ascontiguousarray(data)
        array = self.memory.take(data.nbytes)
        self.device.write(array.address, data)
        return array

    def rows(self, values):
        values = np.atleast_2d(np.asarray(values, np.float32))
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 4)))
        return Array(self.memory, self.put(padded).offset, values.shape[1], padded.shape[1])

    def get(self, array, rows, dtype=np.float32):
        self.device.read(array.address, out := np.empty((rows, array.stride), dtype))
        return out[:, : array.cols]

    def ops(self, rows, bucket=None, deterministic=False):
        bucket = bucket or 1 << (rows - 1).bit_length()
        common = bucket, self.put(np.int32([rows])), self.buffers, self.constants, deterministic
        if isinstance(self.device, Pool):
            return CpuOps(*common, threads=self.device.threads)
        return CudaOps(*common, processors=self.device.processors, shared_limit=self.device.shared_limit)

    def run(self, ops):
        self.device.run(ops.launches)


@pytest.fixture(scope="module", params=[*INSTRUCTIONS, "GPU"])
def shared_bench(request, make_gpu):
    if request.param != "GPU" and request.param not in instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    device = make_gpu() if request.param == "GPU" else Pool(2, request.param)
    yield Bench(device)
    device.close()


@pytest.fixture
def bench(shared_bench):
    with shared_bench.memory.scope(), shared_bench.buffers.scope():
        yield shared_bench
