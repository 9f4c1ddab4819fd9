"""Reads each token's rows of the tables that stay on disk: the embedding and the n-grams."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.errors import ModelError
from outcrop.kernels import structs
from outcrop.kernels.args import constant
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.memory import Array, ceil_div
from outcrop.kernels.table import FETCH_ROWS, READ_ROWS, START_ROWS, Launch
from outcrop.memory.layout import Ids, Layout, Table
from outcrop.runner.work import READ_AHEAD_TOKENS

WAYS = constant("ROW_CACHE_WAYS")
MAX_ROWS_FOR_ONE_TEAM = 32  # Up to here, waking the pool's other threads costs more than it saves.
MAX_TOKENS_ONE_BY_ONE = 8  # Up to so many tokens in each sequence, plain Python finds their rows sooner than numpy.
NO_FILE = -1
# The places in the array that the kernels read the number of rows from, and report a failure in.
COUNT = 0
FAILED = 1


def _row_bytes(table: Table) -> int:
    return table.tensor.quant.nbytes(table.tensor.shape[-1])


def _cache_sets(layout: Layout, table: Table) -> int:
    """A table gets a cache of its own if each token needs several small rows.

    The page cache would keep 4,096 bytes for each n-gram's 90. The rows that are read ahead fill half of this one, so
    that hardly a set overflows.
    """
    if table.per_token == 1 or _row_bytes(table) > system.DIRECT_ALIGNMENT:
        return 0
    tokens = min(READ_AHEAD_TOKENS, layout.capacity.pool_tokens)
    return ceil_div(min(2 * tokens * table.per_token, table.tensor.shape[0]), WAYS)


def cache_bytes(layout: Layout, table: Table) -> int:
    """The RAM that the table's reader takes for its cache."""
    return _cache_sets(layout, table) * WAYS * (structs.CachedRow.dtype.itemsize + _row_bytes(table))


class TableReader:
    """Fills a step's buffer with the rows of one table, and owns its cache of rows.

    Any thread may call `fetch`. The rest is for the runner's thread.
    """

    def __init__(self, layout: Layout, table: Table, pool: Pool, rows: int, out: Array) -> None:
        self.table = table
        self._pool = pool
        self._out = out
        self._shard = layout.file.shard(table.tensor)
        self._sets = _cache_sets(layout, table)
        self._cache = None
        self._direct = self._shard.direct() if self._sets else None
        if self._direct:
            self._cache = pool.allocate_shared(cache_bytes(layout, table))
            self._cache.fill(0)  # Otherwise the first tokens would wait for the system to supply its pages.
        self._indices = np.zeros(rows * table.per_token, np.int64)
        self._status = np.zeros(2, np.int32)
        self._runs: Sequence[Sequence[int]] = ()  # These are the runs whose rows `_indices` lists.
        self._started = np.zeros(1, np.uint64)  # The kernels keep the reads of `start` here.
        args = self._args(self._indices, self._status, self._started.ctypes.data)
        programs = [
            [Launch(kernel, args, (teams,)) for kernel in (FETCH_ROWS, READ_ROWS)] for teams in (1, pool.threads)
        ]
        programs.append([Launch(START_ROWS, args, (1,))])
        self._by_one_team, self._by_all_threads, self._starting = pool.prepare(programs)
        # For so many tokens, `start` can do without waiting. A table without a cache has nowhere to put their rows.
        self.max_started_tokens = MAX_ROWS_FOR_ONE_TEAM // table.per_token if self._direct else 0

    def _args(self, indices: Ids, status: NDArray[np.int32], started: int | None = None) -> structs.ReadRows:
        entries = None
        cached = None
        if self._cache is not None:
            entries = self._cache.ctypes.data
            cached = entries + self._sets * WAYS * structs.CachedRow.dtype.itemsize
        return structs.ReadRows(
            index=indices.ctypes.data,
            count=status[COUNT:].ctypes.data,
            out=self._out,
            offset=self.table.tensor.offset,
            failed=status[FAILED:].ctypes.data,
            entries=entries,
            cached=cached,
            started=started,
            sets=self._sets,
            file=self._shard.fileno(),
            direct=self._direct.fileno() if self._direct else NO_FILE,
            bytes=_row_bytes(self.table),
        )

    def _row_indices(self, runs: Sequence[Sequence[int]]) -> Ids:
        lookback = self.table.lookback
        indices = self.table.rows_of(np.array([token for run in runs for token in run], np.int64))
        if lookback and len(runs) > 1:
            # One call has served all the runs, so the rows that look across a join are dropped.
            wanted = [place >= lookback for run in runs for place in range(len(run))][lookback:]
            indices = indices[wanted]
        return indices.ravel()

    def _list_rows(self, runs: Sequence[Sequence[int]]) -> None:
        if runs == self._runs:
            return
        length = self.table.lookback + 1
        indices: Ids | list[int]
        if all(len(run) < length + MAX_TOKENS_ONE_BY_ONE for run in runs):
            histories = [run[end - length : end] for run in runs for end in range(length, len(run) + 1)]
            indices = [row for history in histories for row in self.table.rows_of_last(history)]
        else:
            indices = self._row_indices(runs)
        self._indices[: len(indices)] = indices
        self._status[COUNT] = len(indices)
        self._runs = runs

    def start(self, runs: Sequence[Sequence[int]]) -> None:
        """Asks the disk for the rows that the next `read` is likely to need, and does not wait for them."""
        self._list_rows(runs)
        self._pool.run_prepared(self._starting)

    def read(self, runs: Sequence[Sequence[int]]) -> None:
        """Each run is one sequence's tokens in the step, preceded by those that the table looks back on."""
        self._list_rows(runs)
        self._status[FAILED] = 0
        rows = self._status[COUNT]
        self._pool.run_prepared(self._by_one_team if rows <= MAX_ROWS_FOR_ONE_TEAM else self._by_all_threads)
        if self._status[FAILED]:
            raise ModelError(f"Cannot read {self.table.tensor.path} any more. Check that it is whole, and the disk.")

    def fetch(self, runs: Sequence[Sequence[int]]) -> None:
        """Brings these runs' rows from the disk, so that `read` finds them in RAM. A failure is left for `read`."""
        indices = self._row_indices(runs)
        status = np.zeros(2, np.int32)
        status[COUNT] = len(indices)
        self._pool.run_here(Launch(FETCH_ROWS, self._args(indices, status), (1,)))

    def close(self) -> None:
        if self._started[0]:  # Those reads must end while the cache and the file are still there.
            no_rows = np.zeros(2, np.int32)
            self._pool.run_here(Launch(FETCH_ROWS, self._args(self._indices, no_rows, self._started.ctypes.data), (1,)))
        self._cache = None
        if self._direct:
            self._direct.close()
