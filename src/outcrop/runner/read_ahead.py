"""Brings a prompt's rows of the tables from the disk in the background, while earlier tokens are computed."""

import logging
import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Executor, Future, wait
from typing import NamedTuple

from outcrop.errors import OutcropError
from outcrop.runner.tables import TableReader
from outcrop.runner.work import token_span

log = logging.getLogger("outcrop")
PIECE_TOKENS = 128
MAX_SILENT_SECONDS = 300  # If no piece arrives in this much waiting, the disk has hung.


class _Piece(NamedTuple):
    end: int
    fetched: Future[None]


class BackgroundReads:
    """The `ReadAhead` of one prompt. It owns the pieces that are under way. Only the runner's thread may call it."""

    def __init__(self, readers: Collection[TableReader], threads: Executor, tokens: Sequence[int], start: int) -> None:
        self._readers = readers
        self._threads = threads
        self._tokens = tokens
        self._pieces: deque[_Piece] = deque()  # They are in order, and cover the tokens from `_arrived` to `_asked`.
        self._arrived = start
        self._asked = start
        # The disk's speed is measured from the last time at which no piece was under way.
        self._timed_from = start
        self._timed_since = 0.0
        self._silent_seconds = 0.0  # The clock is not used, since it also runs while the process is suspended.

    def extend(self, end: int) -> None:
        if end <= self._asked:
            return
        if self.arrived() == self._asked:
            self._timed_from = self._asked
            self._timed_since = time.perf_counter()
        for start in range(self._asked, end, PIECE_TOKENS):
            piece_end = min(start + PIECE_TOKENS, end)
            self._pieces.append(_Piece(piece_end, self._threads.submit(self._fetch, start, piece_end)))
        self._asked = end

    def _fetch(self, start: int, end: int) -> None:
        try:
            for reader in self._readers:
                reader.fetch([token_span(self._tokens, start - reader.table.lookback, end)])
        except Exception as error:
            log.warning("Reading ahead failed, so a prompt may be slower: %r", error)

    def arrived(self) -> int:
        while self._pieces and self._pieces[0].fetched.done():
            self._arrived = self._pieces.popleft().end
            self._silent_seconds = 0.0
        return self._arrived

    def seconds_until(self, end: int) -> float:
        arrived = self.arrived()
        if end <= arrived:
            return 0.0
        if arrived == self._timed_from:
            return math.inf
        return (end - arrived) * (time.perf_counter() - self._timed_since) / (arrived - self._timed_from)

    def wait(self, end: int, seconds: float) -> bool:
        seconds = min(seconds, MAX_SILENT_SECONDS)
        deadline = time.perf_counter() + seconds
        while self.arrived() < min(end, self._asked):
            patience = max(deadline - time.perf_counter(), 0.0)
            if not wait([self._pieces[0].fetched], patience).done:
                self._silent_seconds += patience
                if self._silent_seconds >= MAX_SILENT_SECONDS:
                    raise OutcropError("A prompt's rows of the model's tables did not arrive. Check the disk.")
                return False
        return True

    def give_way(self, end: int) -> None:
        begun = []
        while self._pieces and self._arrived < end:
            piece = self._pieces.popleft()
            self._arrived = piece.end
            if not piece.fetched.cancel():
                begun.append(piece.fetched)
        wait(begun)
        self._arrived = max(self._arrived, end)
        self._asked = max(self._asked, end)
        self._timed_from = self._arrived
        self._timed_since = time.perf_counter()

    def cancel(self) -> None:
        for piece in self._pieces:
            piece.fetched.cancel()
        self._pieces.clear()
        self._asked = self._arrived
