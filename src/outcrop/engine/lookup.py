"""Drafts from a sequence's own past: what followed the longest earlier match of its latest tokens."""

from collections.abc import Sequence

import numpy as np

SHORTEST, LONGEST = 2, 16  # matches


class Lookup:
    def __init__(self) -> None:
        self._tokens, self._length = np.empty(0, np.int32), 0
        self._at = self._matched = 0  # the last match ended before `_at`

    def __call__(self, tokens: Sequence[int], most: int) -> tuple[list[int], int]:
        """The draft, and the length of its match. Between calls the tokens may only grow."""
        if len(tokens) > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * len(tokens))
        new = list(tokens[self._length :])
        self._tokens[self._length : len(tokens)], self._length = new, len(tokens)
        if self._matched >= SHORTEST and list(tokens[self._at : self._at + len(new)]) == new:
            self._at, self._matched = self._at + len(new), self._matched + len(new)  # a copy stays with its source
        else:
            self._search()
        return list(tokens[self._at : self._at + most * (self._matched >= SHORTEST)]), self._matched

    def _search(self) -> None:
        """Of equal matches, the latest."""
        tokens, self._matched = self._tokens[: self._length], 0
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(ends) and self._matched < LONGEST:
            self._at, self._matched = int(ends[-1]) + 1, self._matched + 1
            ends = ends[ends >= self._matched]
            ends = ends[tokens[ends - self._matched] == tokens[-1 - self._matched]]
