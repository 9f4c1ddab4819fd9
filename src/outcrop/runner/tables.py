"""Reads each token's rows of the tables that stay on disk: the embedding and the n-grams."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.kernels import structs
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.memory import Array
from outcrop.kernels.table import READ_ROWS, Launch
from outcrop.memory.layout import Ids, Layout, Table

# Few reads take one team. From the first of these counts on each thread has a team, and from the second it has four.
READS_FOR_MORE_TEAMS = (8, 4096)
# The places in the array that the kernel reads its size from, and reports a failure in.
TOKENS = 0
FAILED = 1


class TableReader:
    """Fills a step's buffer with the rows of one table. Only `read_ahead` may be called off the runner's thread."""

    def __init__(self, layout: Layout, table: Table, pool: Pool, rows: int, out: Array) -> None:
        self._file = layout.file
        self._table = table
        self._pool = pool
        self._indices = np.zeros(rows * table.per_token, np.int64)
        self._status = np.zeros(2, np.int32)
        team_counts = (1, pool.threads, 4 * pool.threads)
        self._programs = pool.prepare([[self._launch(self._indices, self._status, out, n)] for n in team_counts])

    def _launch(self, indices: Ids, status: NDArray[np.int32], out: Array | None, teams: int) -> Launch:
        """Without `out`, the kernel only tells the system that the rows will be needed."""
        tensor = self._table.tensor
        args = structs.ReadRows(
            index=indices.ctypes.data,
            out=out,
            offset=tensor.offset,
            size=status[TOKENS:].ctypes.data,
            failed=status[FAILED:].ctypes.data,
            file=self._file.shard(tensor).fileno(),
            bytes=tensor.quant.nbytes(tensor.shape[-1]),
            per_row=self._table.per_token,
        )
        return Launch(READ_ROWS, args, (teams,))

    def _row_indices(self, ids: Sequence[int]) -> Ids:
        return self._table.rows_of(np.array(ids, np.int64)).ravel()

    def read(self, runs: Sequence[Sequence[int]]) -> None:
        """Each run is one sequence's tokens in the step, preceded by those that the table looks back on."""
        lookback = self._table.lookback
        indices = self._row_indices([token for run in runs for token in run])
        if lookback and len(runs) > 1:
            # One call has served all the runs, so the rows that look across a join are dropped.
            wanted = [place >= lookback for run in runs for place in range(len(run))][lookback:]
            indices = indices.reshape(len(wanted), -1)[wanted].ravel()
        self._indices[: len(indices)] = indices
        self._status[TOKENS] = len(indices) // self._table.per_token
        self._status[FAILED] = 0
        self._pool.start(self._programs[bisect(READS_FOR_MORE_TEAMS, len(indices))])
        self._pool.wait()
        if self._status[FAILED]:
            raise ModelError(f"Cannot read {self._table.tensor.path} any more. Check that it is whole, and the disk.")

    def read_ahead(self, run: Sequence[int]) -> None:
        """Asks the system for all of a run's rows at once, and does not wait for them."""
        indices = self._row_indices(run)
        status = np.zeros(2, np.int32)
        status[TOKENS] = len(run) - self._table.lookback
        self._pool.run_here(self._launch(indices, status, None, 1))
