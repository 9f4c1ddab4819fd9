"""What drafts cost and how often they are right, from measurements. Plain arithmetic, with no model in it."""

import math
from collections.abc import Hashable, Iterable, Sequence

PRIOR_ROW = 0.3  # of a one-row step, for each further row
MARGIN = 1.1  # by which a draft must beat its cost
MOST_EVIDENCE = 16  # so that old measurements fade
PROBE_STEPS = 32  # between steps that do what does not seem to pay, to learn whether it does


class Odds:
    """How often each kind of guess has been right of late."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, int]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        return self._rates.setdefault(kind, (prior, 3))[0]

    def learn(self, kind: Hashable, right: bool) -> None:
        rate, seen = self._rates[kind]
        self._rates[kind] = rate + (right - rate) / (seen + 1), min(seen + 1, 64)


class Pace:
    """A step's time is `cost(rows)` times a base. The base drifts, so only neighbouring steps are compared."""

    def __init__(self, overlap: float = 0.0) -> None:
        """`overlap` is the share of a layer's experts that one row uses."""
        self._apart = 1 - overlap
        self.row, self.head = PRIOR_ROW, 0.1  # the second is one run of the draft head
        self._last: tuple[int, float] | None = None
        self._evidence, self._drafting = 1.0, 0  # for `row`; steps since one without drafts

    @property
    def unsure(self) -> bool:
        """A step without drafts is due, to compare the others with."""
        return self._drafting >= PROBE_STEPS * self._evidence / MOST_EVIDENCE

    def _extra(self, rows: int) -> float:
        """Half of a row's cost is for reading its experts, which the rows before it may have read."""
        apart = self._apart
        return (rows - 1 + (rows - 1 if apart == 1 else (apart - apart**rows) / (1 - apart))) / 2

    def cost(self, rows: int) -> float:
        return 1 + self.row * self._extra(rows)

    def interrupt(self) -> None:
        self._last = None

    def time_step(self, rows: int, drafted: bool, seconds: float) -> None:
        last, self._last, self._drafting = self._last, (rows, seconds), (self._drafting + 1) * drafted
        if not drafted:  # or one bad spell would end drafts for good
            self.row -= 0.0005 * max(self.row - PRIOR_ROW, 0)
        if last and last[0] != rows:  # recursive least squares, on logarithms
            error = math.log(seconds / last[1] * self.cost(last[0]) / self.cost(rows))
            slope = self._extra(rows) / self.cost(rows) - self._extra(last[0]) / self.cost(last[0])
            self._evidence = min(self._evidence + min(slope**2, 2), MOST_EVIDENCE)
            change = min(max(error, -0.7), 0.7) * slope / max(slope**2 / 2, 1) / self._evidence
            self.row = min(max(self.row + change, 0.01), 1.5)

    def time_head(self, seconds: float) -> None:
        if self._last:
            self.head += 0.1 * (min(seconds * self.cost(self._last[0]) / self._last[1], 2 * self.head) - self.head)

    def pays(self, chance: float, rows: int, tokens: float, heads: int = 0, more_heads: float = 0) -> bool:
        """Whether one more row, which gives a token with this chance, raises the tokens per second of a step."""
        more = self.cost(rows + 1) - self.cost(rows) + more_heads * self.head
        return chance * (self.cost(rows) + heads * self.head) > MARGIN * tokens * more

    def depths(self, chances: Sequence[Iterable[float]], room: int, heads: int = 0, fixed: bool = False) -> list[int]:
        """How much of each sequence's draft to verify, given the chance that it is right up to each token."""
        depths, rows, tokens = [0] * len(chances), len(chances), float(len(chances))
        ranked = sorted((-chance, at, i) for i, each in enumerate(chances) for at, chance in enumerate(each))
        for against, _, i in ranked[:room]:
            if not fixed and not self.pays(-against, rows, tokens, heads):
                break
            depths[i], rows, tokens = depths[i] + 1, rows + 1, tokens - against
        return depths
