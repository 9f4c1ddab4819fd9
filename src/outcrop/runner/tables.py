"""Reads each token's rows of the tables that stay on disk: the embedding and the n-grams."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np

from outcrop.errors import ModelError
from outcrop.kernels.args import struct
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Launch
from outcrop.kernels.memory import Array
from outcrop.memory.layout import Ids, Layout, Table

MORE_TEAMS = 8, 4096  # reads from which each thread gets a team, and then several


class TableReader:
    def __init__(self, layout: Layout, table: Table, pool: Pool, rows: int, out: Array) -> None:
        self._file, self._table, self._pool = layout.file, table, pool
        self._indices, self._counts = np.zeros(rows * table.per_token, np.int64), np.zeros(2, np.int32)  # rows, failed
        teams = 1, pool.threads, 4 * pool.threads
        self._programs = pool.prepare([[self._launch(self._indices, self._counts, out, n)] for n in teams])

    def _launch(self, indices: Ids, counts: np.typing.NDArray[np.int32], out: Array | None, teams: int) -> Launch:
        tensor = self._table.tensor
        args = struct(
            "ReadRows", index=indices.ctypes.data, out=out, offset=tensor.offset, size=counts.ctypes.data,
            failed=counts.ctypes.data + 4, file=self._file.fileno(tensor), bytes=tensor.quant.nbytes(tensor.shape[-1]),
            per_row=self._table.per_token,
        )  # fmt: skip
        return Launch("read_rows", args, (teams,))

    def _rows(self, ids: Sequence[int]) -> Ids:
        return self._table.rows_of(np.array(ids, np.int64)).ravel()

    def read(self, runs: Sequence[Sequence[int]]) -> None:
        """Each run is one sequence's tokens in the step, after those that the table looks back on."""
        indices, back = self._rows([token for run in runs for token in run]), self._table.lookback
        if back and len(runs) > 1:  # one call serves them all, and the rows across the joins are dropped
            kept = [i >= back for run in runs for i in range(len(run))][back:]
            indices = indices.reshape(len(kept), -1)[kept].ravel()
        self._indices[: len(indices)], self._counts[:] = indices, (len(indices) // self._table.per_token, 0)
        self._pool.start(self._programs[bisect(MORE_TEAMS, len(indices))])
        self._pool.wait()
        if self._counts[1]:
            raise ModelError(f"Cannot read {self._table.tensor.path} any more. Check that it is whole, and the disk.")

    def read_ahead(self, run: Sequence[int]) -> None:
        """Asks the system for the rows, all at once. Any thread may call it."""
        indices, counts = self._rows(run), np.array([len(run) - self._table.lookback, 0], np.int32)
        self._pool.run_here(self._launch(indices, counts, None, 1))
