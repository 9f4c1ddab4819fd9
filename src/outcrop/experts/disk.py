"""Experts from the model's own files, by parallel reads that bypass the page cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from outcrop import system
from outcrop.errors import ModelError
from outcrop.kernels.args import record, struct
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Launch
from outcrop.memory.layout import Experts, Layout

READERS = 8  # reads in flight, at least
SCRATCH = (1 << 20) + 3 * 4096  # see disk.h

T = TypeVar("T")
Reads = Sequence[tuple[int, int]]  # address, expert


class Disk:
    def __init__(self, layout: Layout, pool: Pool) -> None:
        self._file, self._pool, self._failed = layout.file, pool, np.zeros(1, np.int32)
        self.readers = ThreadPoolExecutor(max(system.usable_cores(), READERS), "outcrop-reader")
        descriptor = layout.file.fileno
        plain = {descriptor(tensor) for layer in layout.experts for tensor, _ in layer.sources}
        self._direct = {each: system.open_direct(each) for each in plain}
        self._sources = [
            np.array(
                [
                    (t.offset, t.nbytes // layer.count, at, descriptor(t), self._direct[descriptor(t)])
                    for t, at in layer.sources
                ],
                record("Source"),
            )
            for layer in layout.experts
        ]

    def launch(self, layer: Experts, teams: int, **fields: Any) -> Launch:
        sources = self._sources[layer.index]
        args = struct(
            "ReadExperts", sources=sources.ctypes.data, parts=len(sources), failed=self._failed.ctypes.data, **fields
        )
        return Launch("read_experts", args, (teams,), shared=SCRATCH)

    def read(self, layer: Experts, reads: Reads, ahead: bool = False, keep: bool = False) -> Reads:
        """On this thread. `ahead` gives way to other reads, and `keep` goes through the page cache."""
        records, size = np.array(list(reads), record("Read")), np.array([len(reads)], np.int32)
        self._pool.run_here(
            self.launch(layer, 1, reads=records.ctypes.data, size=size.ctypes.data, ahead=ahead, keep=keep)
        )
        self.check()
        return reads

    def in_parallel(self, work: Callable[[Reads], T], reads: Reads) -> Iterator[T]:
        return self.readers.map(work, [reads[i : i + 4] for i in range(0, len(reads), 4)])

    def check(self) -> None:
        if self._failed[0]:
            raise ModelError(f"Cannot read experts from {self._file.path}. Check that it is whole, and the disk.")

    def close(self) -> None:
        self.readers.shutdown(cancel_futures=True)
        while self._direct:
            if (descriptor := self._direct.popitem()[1]) >= 0:
                os.close(descriptor)
