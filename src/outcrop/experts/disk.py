"""Reads experts from the model's own files, in parallel and past the page cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import ModelError
from outcrop.kernels import structs, table
from outcrop.kernels.args import constant, record
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.memory import Array
from outcrop.kernels.table import Launch
from outcrop.memory.layout import Experts, Layout
from outcrop.threads import fixed_pool

READERS = 8  # At least this many reads are in flight, however few cores there are.
READS_PER_TASK = 4
READ_SCRATCH_BYTES = constant("READ_SCRATCH_BYTES")
NO_FILE = -1

T = TypeVar("T")


class Read(NamedTuple):
    target: int  # The expert's blob goes to this address in RAM.
    expert: int


Reads = Sequence[Read]


class Disk:
    """Owns the reader threads, and a handle on each shard that bypasses the page cache. Any thread may read.

    Once a read has failed, every later `check` raises.
    """

    def __init__(self, layout: Layout, pool: Pool) -> None:
        self._file = layout.file
        self._pool = pool
        self._failed = np.zeros(1, np.int32)
        shards = {layout.file.shard(tensor) for layer in layout.experts for tensor, _ in layer.sources}
        with ExitStack() as resources:
            self._direct: dict[system.File, system.File] = {}
            for shard in shards:
                direct = shard.direct()
                if direct is not None:
                    self._direct[shard] = resources.enter_context(direct)
            self._sources = [self._describe_sources(layer) for layer in layout.experts]
            self.readers = fixed_pool(max(system.usable_cores(), READERS), "outcrop-reader")
            resources.callback(self.readers.shutdown, cancel_futures=True)
            self._resources = resources.pop_all()
        self.bypasses_page_cache = len(self._direct) == len(shards)

    def _describe_sources(self, layer: Experts) -> NDArray[np.void]:
        sources = []
        for tensor, offset_in_blob in layer.sources:
            shard = self._file.shard(tensor)
            source = record(
                structs.Source,
                offset=tensor.offset,
                bytes=tensor.nbytes // layer.count,
                at=offset_in_blob,
                file=shard.fileno(),
                direct=self._direct[shard].fileno() if shard in self._direct else NO_FILE,
            )
            sources.append(source)
        return np.array(sources, structs.Source.dtype)

    def launch(
        self,
        layer: Experts,
        teams: int,
        reads: Array | int,
        count: Array | int,
        ahead: bool = False,
        keep: bool = False,
    ) -> Launch:
        """A launch for the pool, which finds its `Read` records and their count at those addresses when it runs."""
        sources = self._sources[layer.index]
        args = structs.ReadExperts(
            sources=sources.ctypes.data,
            parts=len(sources),
            reads=reads,
            size=count,
            failed=self._failed.ctypes.data,
            ahead=ahead,
            keep=keep,
        )
        return Launch(table.READ_EXPERTS, args, (teams,), shared=READ_SCRATCH_BYTES)

    def read(self, layer: Experts, reads: Reads, ahead: bool = False, keep: bool = False) -> Reads:
        """Reads on this thread, and returns `reads`. `ahead` gives way to others, and `keep` uses the page cache."""
        records = np.zeros(len(reads), structs.Read.dtype)
        records["target"] = [read.target for read in reads]
        records["expert"] = [read.expert for read in reads]
        count = np.array([len(reads)], np.int32)
        self._pool.run_here(self.launch(layer, 1, records.ctypes.data, count.ctypes.data, ahead, keep))
        self.check()
        return reads

    def in_parallel(self, work: Callable[[Reads], T], reads: Reads) -> Iterator[T]:
        """Starts `work` on the reader threads, a few reads to each call, and yields the results in order."""
        tasks = [reads[start : start + READS_PER_TASK] for start in range(0, len(reads), READS_PER_TASK)]
        return self.readers.map(work, tasks)

    def check(self) -> None:
        if self._failed[0]:
            raise ModelError(f"Cannot read experts from {self._file.path}. Check that it is whole, and the disk.")

    def close(self) -> None:
        self._resources.close()
