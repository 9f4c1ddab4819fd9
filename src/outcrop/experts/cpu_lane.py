"""The CPU's side of the mailbox, through which a GPU hands over the experts that it does not compute itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outcrop.experts.disk import Disk
from outcrop.experts.work_lists import WorkLists
from outcrop.kernels import structs, table
from outcrop.kernels.capabilities import cpu_capabilities
from outcrop.kernels.constants import Constants
from outcrop.kernels.cpu.backend import CpuBackend
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.emitter import FLOAT_BYTES
from outcrop.kernels.memory import Array, Region
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Epilogue
from outcrop.kernels.table import Kernel, Launch
from outcrop.memory.layout import Experts

CPU_TIMEOUT_NS = 60 * 10**9  # A step fails once it has waited this long for the CPU.


class CpuLane:
    """Owns the RAM that both devices use, the pool's scratch memory, and a program for each recorded dispatch.

    The thread that loads the model records the programs. After that the pool runs them, one request at a time, so all
    layers share the same buffers.
    """

    def __init__(self, layers: list[Experts], max_rows: int, threads: int, deterministic: bool) -> None:
        self.programs: list[list[Launch]] = []
        self._backend = CpuBackend(cpu_capabilities(threads))
        self._deterministic = deterministic

        width = layers[0].down[0].rows
        self._shared = Region()
        self.mailbox = self._shared.take(structs.Mailbox.dtype.itemsize)
        self.lists = WorkLists(self._shared, layers[0], max_rows, job_tokens=max_rows)
        self.x = self._shared.rows(max_rows, width)
        self.out = self._shared.rows(max_rows, width)

        self._scratch = Region()
        self._constants = Constants(self._scratch)
        self._vectors: dict[Array, Array] = {}  # These are the CPU's copies of the experts' gains and biases.
        self._vector_bytes: dict[Array, int] = {}
        for layer in layers:
            for vector in layer.vectors:
                self._vectors[vector] = self._scratch.rows(layer.count, vector.cols)
                self._vector_bytes[vector] = FLOAT_BYTES * layer.count * vector.stride
        for layer in layers:
            self._record(layer, max_rows, None)  # This only makes the scratch memory as large as it must be.

    @property
    def nbytes(self) -> int:
        return self._shared.size + self._scratch.size

    def allocate(self, gpu: Device, pool: Pool) -> None:
        """The dense weights must be on the GPU already."""
        shared = gpu.allocate_shared(self._shared.size)
        self._shared.base = shared.ctypes.data
        self._mailbox_view = np.ndarray((), structs.Mailbox.dtype, shared, self.mailbox.offset)
        self._scratch.base = pool.allocate(self._scratch.size)
        self._constants.upload(pool)
        for vector, own in self._vectors.items():
            data = np.empty(self._vector_bytes[vector], np.uint8)
            gpu.read(vector.address, data)
            pool.write(own.address, data)

    def waiting(self, kernel: Kernel[structs.AwaitExperts]) -> Launch:
        """A launch with which the host waits for the CPU's answer to the latest request."""
        return Launch(kernel, structs.AwaitExperts(mailbox=self.mailbox, lanes=None, timeout_ns=CPU_TIMEOUT_NS), (1,))

    def catch_up(self, pool: Pool) -> bool:
        """Waits until the CPU has answered the latest request. Returns False if the host has ever given that up."""
        pool.run_here(self.waiting(table.AWAIT_REPLY))
        return not self._mailbox_view["abandoned"]

    def set_adapter_scales(self, pool: Pool, scales: Sequence[float]) -> None:
        self._constants.set_adapter_scales(pool, scales)

    def _with_own_vectors(self, layer: Experts) -> Experts:
        def own(epilogue: Epilogue) -> Epilogue:
            biases = epilogue.biases and self._vectors[epilogue.biases]
            gains = epilogue.gains and self._vectors[epilogue.gains]
            return replace(epilogue, biases=biases, gains=gains)

        return replace(layer, after_gate_up=own(layer.after_gate_up), after_down=own(layer.after_down))

    def add_program(self, layer: Experts, rows: int, disk: Disk | None) -> int:
        """Returns the number by which the GPU asks for it. With `disk`, it first reads the experts that RAM lacks."""
        self.programs.append(self._record(layer, rows, disk))
        return len(self.programs) - 1

    def _record(self, layer: Experts, rows: int, disk: Disk | None) -> list[Launch]:
        lists = self.lists
        emitter = self._backend.emitter(rows, self._scratch, self._constants, self._deterministic)
        ops = Ops(emitter, size=self.mailbox.at(structs.Mailbox.offset_of("rows")))
        if disk:
            emitter.launches.append(disk.launch(layer, emitter.capabilities.processors, lists.reads, lists.read_count))
            announcement = structs.AwaitExperts(mailbox=self.mailbox, lanes=None, timeout_ns=0)
            emitter.emit(table.ANNOUNCE_READS, announcement, (1,))
        with ops.scope():
            network = lists.network(ops, self._with_own_vectors(layer), self.x)
            network.gate_up()
            network.down()
            args = structs.Combine(
                size=ops.size,
                weights=lists.weights,
                y=network.out,
                out=self.out,
                cols=self.out.cols,
                top_k=layer.top_k,
                # The GPU adds the shared expert, waits for this result, and keeps the accounts.
                shared=None,
                shared_gate=None,
                cpu_out=None,
                cost=None,
                lanes=None,
                mailbox=None,
                timeout_ns=0,
            )
            emitter.combine(args)
        return emitter.launches
