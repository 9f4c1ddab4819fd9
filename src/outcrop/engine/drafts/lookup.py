"""Drafts from a sequence's own past: what followed the longest earlier match of its latest tokens."""

from collections.abc import Sequence

import numpy as np

MIN_MATCH = 2  # A shorter match gives no draft.
MAX_SEARCHED_MATCH = 16  # The search stops here, but a match grows further while it is being copied.


class Lookup:
    """Owns a copy of one sequence's tokens, and remembers its latest match. Only the engine's thread may call it."""

    def __init__(self) -> None:
        self._tokens = np.empty(0, np.int32)
        self._length = 0
        self._match_end = 0
        self._match_length = 0

    def guess(self, tokens: Sequence[int], max_tokens: int) -> tuple[list[int], int]:
        """Returns the draft, and the length of its match. Between calls the tokens may only grow."""
        if len(tokens) > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * len(tokens))
        new = tokens[self._length :]
        self._tokens[self._length : len(tokens)] = new
        self._length = len(tokens)

        # A copy stays with its source, even if a later place matches as well.
        if self._match_length >= MIN_MATCH and self._after_match(tokens, len(new)) == list(new):
            self._match_end += len(new)
            self._match_length += len(new)
        else:
            self._search()

        if self._match_length < MIN_MATCH:
            return [], self._match_length
        return self._after_match(tokens, max_tokens), self._match_length

    def _after_match(self, tokens: Sequence[int], count: int) -> list[int]:
        return list(tokens[self._match_end : self._match_end + count])

    def _search(self) -> None:
        """Of equally long matches, it takes the latest."""
        tokens = self._tokens[: self._length]
        length = 0
        (candidates,) = (tokens[:-1] == tokens[-1]).nonzero()  # Each is the place of a match's last token.
        while len(candidates) and length < MAX_SEARCHED_MATCH:
            self._match_end = int(candidates[-1]) + 1
            length += 1
            candidates = candidates[candidates >= length]
            candidates = candidates[tokens[candidates - length] == tokens[-1 - length]]
        self._match_length = length
