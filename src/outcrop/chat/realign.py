"""Gives the model's own answers, in a conversation that is sent back as text, the tokens that it wrote them with.

A model may write "hi" as "h" and "i". When that answer comes back as text, the tokenizer makes one token of it, and
nothing after it would be reused. Everything that the model did not write keeps the tokenizer's spelling.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from outcrop.cache.identity import common
from outcrop.cache.snapshot import Snapshot, Span
from outcrop.chat.tokenizer import Tokenizer, Tokens
from outcrop.chat.turns import Turns

STRIDE = 4096  # Tokens are compared so many at a time, so that many differences do not each cost the whole length.


@dataclass(frozen=True)
class _Alignment:
    """So many of the prompt's tokens spell the same as so many of a known conversation's."""

    ours: int
    theirs: int


class Realigner:
    """Holds nothing that changes, so any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, turns: Turns) -> None:
        self._tokenizer = tokenizer
        self._turns = turns
        self._special = frozenset(tokenizer.special.values())
        self._controls = np.array([token for token in self._special if tokenizer.is_control(token)], np.int32)

    def realign(self, prompt: Tokens, nearest: Callable[[Tokens], Iterable[Snapshot]]) -> Tokens:
        """The same bytes and special tokens. `nearest` gives the conversations that start most like its argument."""
        unmatched = len(prompt)
        while True:
            best = prompt
            for known in nearest(prompt):
                theirs = known.all_tokens
                aligned = self._align(prompt, theirs, self._answers(known))
                left = len(prompt) - aligned.ours
                unchanged = aligned.ours == aligned.theirs == common(prompt, theirs[: aligned.theirs])
                # Of two that reach equally far, the one that changes nothing wins.
                if left < unmatched or (left == unmatched and unchanged):
                    unmatched = left
                    best = prompt if unchanged else np.concatenate([theirs[: aligned.theirs], prompt[aligned.ours :]])
            if best is prompt:
                return prompt
            prompt = best  # A later turn of that conversation may be known too.

    def _answers(self, known: Snapshot) -> list[Span]:
        """Where it is not recorded which tokens the model generated, the assistant's turns stand for them."""
        unrecorded = known.tokens[: known.outline.unrecorded]
        assumed = self._turns.answers(unrecorded) if len(unrecorded) else []
        return [*assumed, *known.outline.answers]

    def _align(self, ours: Tokens, theirs: Tokens, answers: list[Span]) -> _Alignment:
        """The longest start of the prompt that a conversation spells too, differently only inside its answers."""
        reached = _agreeing(ours, theirs, _Alignment(0, 0))
        for start, end in answers:
            if not start <= reached.theirs < end:
                continue
            before = reached
            while reached.theirs < end:
                past = self._past_difference(ours, theirs[:end], reached)
                if past is None:
                    break
                reached = _agreeing(ours, theirs, past)
            if reached.theirs < end and reached != before:
                continues = self._continues(ours[reached.ours :], theirs[reached.theirs : end])
                return reached if continues else before
        return reached

    def _past_difference(self, ours: Tokens, theirs: Tokens, start: _Alignment) -> _Alignment | None:
        """The next place at which a token of each ends on the same byte, if the bytes up to there agree."""
        our_end = start.ours
        their_end = start.theirs
        our_bytes = b""
        their_bytes = b""
        while True:
            if not our_bytes:
                our_bytes = self._plain_bytes(ours, our_end)
                our_end += 1
            if not their_bytes:
                their_bytes = self._plain_bytes(theirs, their_end)
                their_end += 1
            size = min(len(our_bytes), len(their_bytes))
            if not size or our_bytes[:size] != their_bytes[:size]:
                return None
            our_bytes = our_bytes[size:]
            their_bytes = their_bytes[size:]
            if not our_bytes and not their_bytes:
                return _Alignment(our_end, their_end)

    def _plain_bytes(self, tokens: Tokens, position: int) -> bytes:
        """There are none past the end, or for a special token, which may only match itself."""
        if position >= len(tokens):
            return b""
        token = int(tokens[position])
        return b"" if token < 0 or token in self._special else self._tokenizer.piece(token)

    def _continues(self, rest_of_prompt: Tokens, rest_of_answer: Tokens) -> bool:
        """Whether a prompt that has the start of an answer carries its conversation on, and is not just alike.

        It does if the answer lies in a message that is closed, or if all the answer's text is there.
        """
        if np.isin(rest_of_prompt, self._controls).any() or (rest_of_prompt < 0).any():  # Images have negative ids.
            return True
        piece = self._tokenizer.piece
        said = b"".join(piece(token) for token in rest_of_answer.tolist() if token not in self._tokenizer.end_tokens)
        return b"".join(map(piece, rest_of_prompt[: len(said)].tolist())).startswith(said)


def _agreeing(ours: Tokens, theirs: Tokens, start: _Alignment) -> _Alignment:
    """Goes on from `start` for as long as the tokens are equal."""
    count = 0
    while True:
        same = common(ours[start.ours + count :][:STRIDE], theirs[start.theirs + count :][:STRIDE])
        count += same
        if same < STRIDE:
            return _Alignment(start.ours + count, start.theirs + count)
