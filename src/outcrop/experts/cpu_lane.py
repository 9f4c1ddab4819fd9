"""The CPU's side of the mailbox, through which a GPU hands over the experts that it does not compute itself."""

from outcrop.experts.disk import Disk
from outcrop.experts.work_lists import WorkLists
from outcrop.kernels import structs, table
from outcrop.kernels.capabilities import cpu_capabilities
from outcrop.kernels.constants import Constants
from outcrop.kernels.cpu.backend import CpuBackend
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.memory import Region
from outcrop.kernels.ops import Ops
from outcrop.kernels.table import Launch
from outcrop.memory.layout import Experts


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
        for layer in layers:
            self._record(layer, max_rows, None)  # This only makes the scratch memory as large as it must be.

    @property
    def nbytes(self) -> int:
        return self._shared.size + self._scratch.size

    def allocate(self, gpu: Device, pool: Pool) -> None:
        self._shared.base = gpu.allocate_shared(self._shared.size).ctypes.data
        self._scratch.base = pool.allocate(self._scratch.size)
        self._constants.upload(pool)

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
            gate_up, down = lists.matmuls(ops, layer, self.x)
            emitter.matmul(gate_up)
            emitter.matmul(down)
            args = structs.Combine(
                size=ops.size,
                weights=lists.weights,
                y=down.out,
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
