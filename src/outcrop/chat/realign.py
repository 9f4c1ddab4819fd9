"""Spells a text with the tokens that are already cached for it.

A model may write "hi" as "h" and "i". When that answer comes back as text, the tokenizer makes one token of it, and
nothing after it would be reused.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from outcrop.chat.tokenizer import Tokenizer, Tokens

STRIDE = 16384  # tokens compared at a time, so that many differences do not each cost the whole length


def realign(prompt: Sequence[int] | Tokens, known: Iterable[Tokens], tokenizer: Tokenizer) -> Tokens:
    """The same bytes and control tokens, starting with as much as can be had of one known sequence."""
    ours = np.asarray(prompt, np.int32)
    # Of two that reach equally far, the one that is spelled as the tokenizer would wins.
    matches = [(_match(ours, theirs, tokenizer), theirs) for theirs in known]
    best = max(matches, key=lambda m: (m[0][0], np.array_equal(ours[: m[0][0]], m[1][: m[0][1]])), default=None)
    if not best:
        return ours
    (replaced, taken, rest), theirs = best
    return np.concatenate([theirs[:taken], np.array(rest, np.int32), ours[replaced:]])


def _match(ours: Tokens, theirs: Tokens, tokenizer: Tokenizer) -> tuple[int, int, list[int]]:
    """`i`, `j` and `rest` such that `ours[:i]` spells what `theirs[:j] + rest` does."""

    def text(tokens: Tokens, place: int) -> bytes:
        """Nothing for what may only match itself."""
        ended = place == len(tokens) or tokenizer.is_control(int(tokens[place]))
        return b"" if ended else tokenizer.piece(int(tokens[place]))

    i = j = 0
    while count := min(len(ours) - i, len(theirs) - j, STRIDE):
        differ = ours[i : i + count] != theirs[j : j + count]
        same = first if differ[first := int(differ.argmax())] else count
        i, j = i + same, j + same
        if same == count:
            continue
        # Whichever is behind takes another token, until both end on the same byte. `a` and `b` are the unmatched bytes.
        a, b, next_i, next_j = b"", b"", i, j
        while a or b or next_i == i:
            if not a:
                a, next_i = text(ours, next_i), next_i + 1
            if not b:
                if a and next_j == len(theirs) and (rest := tokenizer.spell(a)):  # it ends inside one of our tokens
                    return next_i, next_j, rest
                b, next_j = text(theirs, next_j), next_j + 1
            if not (size := min(len(a), len(b))) or a[:size] != b[:size]:
                return i, j, []
            a, b = a[size:], b[size:]
        i, j = next_i, next_j
    return i, j, []
