"""Names a conversation without holding its text, so that a client can have it erased later."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from outcrop.cache.identity import Tokens
from outcrop.cache.snapshot import Snapshot
from outcrop.errors import RequestError

SPELLING = re.compile("([0-9]{1,9})-([0-9]{1,9})-([0-9a-f]{32})")


def _digest(tokens: Tokens) -> str:
    return sha256(tokens.tobytes()).hexdigest()[:32]


@dataclass(frozen=True)
class Handle:
    """Where a prompt's first message lies, and a hash of the tokens up to its end. Every turn and branch has those.

    Rendering the conversation again would not do: a template may write today's date, and the model may have changed.
    Browsers store handles, so their spelling and their hash must stay as they are.
    """

    root: int
    first_answer: int
    digest: str

    @classmethod
    def of(cls, ids: Tokens, root: int, turns: Sequence[int]) -> Self:
        first_answer = min((position for position in turns if position > root), default=len(ids))
        return cls(root, first_answer, _digest(ids[:first_answer]))

    @classmethod
    def parse(cls, text: str) -> Self:
        found = SPELLING.fullmatch(text)
        if not found:
            raise RequestError(f"{text!r:.60} is not the handle of a conversation.")
        return cls(int(found[1]), int(found[2]), found[3])

    def __str__(self) -> str:
        return f"{self.root}-{self.first_answer}-{self.digest}"

    def names(self, snapshot: Snapshot) -> bool:
        """A prompt that was stopped inside its first message cannot be hashed, so it goes by that message's place."""
        length = len(snapshot.tokens)
        if length < self.first_answer:
            return length > self.root and snapshot.outline.first_message == (self.root, self.first_answer)
        return _digest(snapshot.tokens[: self.first_answer]) == self.digest
