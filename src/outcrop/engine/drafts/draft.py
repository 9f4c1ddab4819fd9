"""The guesses for one sequence in one step."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from outcrop.runner.work import SampleSpec


@dataclass(slots=True)
class Draft:
    """`tokens`, `chances` and `kinds` have an entry for each guess."""

    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # Each is the chance that all guesses up to there are right.
    kinds: list[tuple[Hashable, ...]] = field(default_factory=list)  # These accept rates learn from the outcome.
    samples: list[SampleSpec] = field(default_factory=list)  # The step reuses the head's, since masks are costly.
    states: list[int] = field(default_factory=list)  # These borrowed buffers get the state before each guess.

    def add(self, token: int, rate: float, *kinds: Hashable) -> None:
        """`rate` is the chance that the token is right if those before it are."""
        earlier = self.chances[-1] if self.chances else 1.0
        self.tokens.append(token)
        self.chances.append(earlier * rate)
        self.kinds.append(kinds)
