from dataclasses import replace

import numpy as np
import pytest
from support.emulator import Emulator
from support.pascal import open_pascal

from outcrop.kernels import structs
from outcrop.kernels.args import record
from outcrop.kernels.constants import Constants
from outcrop.kernels.cpu.pool import INSTRUCTIONS, Pool, instruction_sets
from outcrop.kernels.matmul import Matmul, Routing
from outcrop.kernels.memory import Array, Matrix, Region
from outcrop.kernels.ops import Ops


class Bench:
    """Runs single operations on one device."""

    def __init__(self, device, in_int8=False):
        """`in_int8` chooses between a GPU's two matmuls for many tokens, whichever the card would prefer."""
        self.device = device
        self.in_int8 = in_int8
        self.on_cpu = isinstance(device, Pool)
        self.as_pascal = not self.on_cpu and not device.capabilities.matrix_cores
        self.memory = Region(device.allocate(256 << 20))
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

    def ops(self, rows, bucket=None, deterministic=False, **capabilities):
        """Given other capabilities, it chooses the kernels and grids as it would for such a device."""
        if self.as_pascal:
            capabilities.pop("shared_bytes", None)  # Its kernels must always fit in its own.
        capabilities = replace(self.device.capabilities, prefers_int8=self.in_int8, **capabilities)
        if isinstance(self.device, Emulator):
            self.device.shared_limit = capabilities.shared_bytes
        backend = replace(self.device.backend, capabilities=capabilities)
        bucket = bucket or 1 << (rows - 1).bit_length()
        emitter = backend.emitter(bucket, self.buffers, self.constants, deterministic)
        return Ops(emitter, size=self.put(np.int32([rows])))

    def with_batch(self, ops, rows, first_rows, pages=None):
        batch = structs.Batch(
            size=ops.size,
            rows=self.put(rows),
            sequences=self.put(rows[first_rows]),
            pages=None if pages is None else self.put(pages),
            page_stride=0 if pages is None else pages.shape[1],
            grids=None,
        )
        return replace(ops, batch=batch, sequences=len(first_rows))

    def routed_matmul(self, ops, x, blobs, quant, rows, ids, experts, per_token):
        """Multiplies by the experts in `blobs`, of a layer that has `experts`. `ids` is [token, choice]."""
        chosen = ids.ravel()
        jobs = []
        for expert, blob in enumerate(blobs):
            weights = self.put(blob)
            end = int((chosen <= expert).sum())
            for first in range((chosen < expert).sum(), end, ops.emitter.job_tokens):
                count = min(ops.emitter.job_tokens, end - first)
                jobs.append(
                    record(
                        structs.Job,
                        weights=weights.address,
                        source=0,
                        first=first,
                        count=count,
                        early=0,
                        early_bytes=0,
                    )
                )
        all_jobs = np.zeros(512, structs.Job.dtype)
        all_jobs[: len(jobs)] = jobs
        routes = structs.Routes(
            sizes=self.put(np.int32([len(jobs), len(chosen)])),
            jobs=self.put(all_jobs),
            order=self.put(np.argsort(chosen, kind="stable").astype(np.int32)),
            weights=None,
        )
        top_k = ids.shape[1]
        matrix = Matrix(Array(Region(), 0), quant, rows, x.shape[1])
        out = ops.emitter.new(rows, top_k)
        routing = Routing(routes, experts, top_k, per_token, is_settled=not per_token)
        ops.emitter.matmul(Matmul(ops.size, self.rows(x), (matrix,), out, routing=routing))
        return out

    def run(self, ops):
        self.device.run(ops.emitter.launches)


@pytest.fixture(scope="module", params=[*INSTRUCTIONS, "GPU"])
def shared_bench(request, make_gpu):
    on_gpu = request.param.startswith("GPU")
    if not on_gpu and request.param not in instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    if request.param == "GPU as Pascal":
        device = open_pascal(make_gpu)
    else:
        device = make_gpu() if on_gpu else Pool(2, request.param)
    yield Bench(device, in_int8=request.param == "GPU in int8")
    device.close()


@pytest.fixture
def bench(shared_bench):
    with shared_bench.memory.scope(), shared_bench.buffers.scope():
        yield shared_bench
