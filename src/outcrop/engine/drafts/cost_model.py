"""What drafts cost and how often they are right, from measurements. It is plain arithmetic, with no model in it."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

PRIOR_WEIGHT = 3  # A prior rate counts as this many guesses.
MAX_GUESSES_REMEMBERED = 64

# Costs are shares of the time of a step with one row.
PRIOR_ROW_COST = 0.3
PRIOR_HEAD_COST = 0.1
MIN_COST = 0.01
MAX_COST = 1.5
MARGIN = 1.1  # A draft must beat its cost by this factor.
MAX_EVIDENCE = 16  # The limit lets old measurements fade.
MAX_LOG_ERROR = 0.7  # A step that was disturbed counts as no more than twice as slow as expected.
PROBE_STEPS = 32  # Once in so many steps, what does not seem to pay is tried, to learn whether it does.
MIN_PROBE_CHANCE = 0.4  # A less likely guess would gain too little to be worth that.


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _batch_share(rows: int) -> float:
    """A step bears the whole cost of batching as soon as it has a second row."""
    return 1.0 if rows > 1 else 0.0


class AcceptRates:
    """How often each kind of guess has been right of late. Only the engine's thread may call it."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, int]] = {}  # the rate, and how many guesses it rests on

    def of(self, kind: Hashable, prior: float) -> float:
        rate, _ = self._rates.setdefault(kind, (prior, PRIOR_WEIGHT))
        return rate

    def learn(self, kind: Hashable, right: bool) -> None:
        """The kind must have been asked for before."""
        rate, guesses = self._rates[kind]
        outcome = 1.0 if right else 0.0
        rate += (outcome - rate) / (guesses + 1)
        self._rates[kind] = (rate, min(guesses + 1, MAX_GUESSES_REMEMBERED))


class _Estimate:
    """One part of a step's cost, and how well it is known."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self.evidence = 1.0
        self._prior = prior

    def learn(self, error: float, slope: float) -> None:
        """`slope` says how strongly the prediction that had this error depends on the value."""
        self.evidence = min(self.evidence + min(slope**2, 2), MAX_EVIDENCE)
        change = error * slope / max(slope**2 / 2, 1) / self.evidence
        self.value = _clamp(self.value + change, MIN_COST, MAX_COST)

    def fade(self) -> None:
        """A high cost fades back to the prior, or one bad spell would end drafts for good."""
        self.value -= 0.0005 * max(self.value - self._prior, 0)


class DraftCostModel:
    """Learns what the further rows of a step cost, and what a run of the MTP head does.

    A step's time is `cost(rows)` times a base. The base drifts, so only neighbouring steps are compared. A GPU has its
    fastest kernels for one row, so having more than one has a cost of its own. Only the engine's thread may call it.
    """

    def __init__(self, expert_share: float = 0.0) -> None:
        """`expert_share` is the share of a layer's experts that one row uses."""
        self.head_cost = PRIOR_HEAD_COST
        self._row = _Estimate(PRIOR_ROW_COST)
        self._batch = _Estimate(MIN_COST)
        self._unused_share = 1 - expert_share
        self._last_step: tuple[int, float] | None = None  # its rows and seconds
        self._drafted_steps = 0  # in a row

    @property
    def needs_plain_step(self) -> bool:
        """Whether a step without drafts is due, to compare the others with."""
        return self._drafted_steps >= PROBE_STEPS * self._row.evidence / MAX_EVIDENCE

    def _further_rows(self, rows: int) -> float:
        """Half of a row's cost is for reading its experts, which the rows before it may have read already."""
        unused = self._unused_share
        if unused == 1:
            return rows - 1
        reading_new_experts = (unused - unused**rows) / (1 - unused)
        return (rows - 1 + reading_new_experts) / 2

    def cost(self, rows: int) -> float:
        return 1 + self._batch.value * _batch_share(rows) + self._row.value * self._further_rows(rows)

    def interrupt(self) -> None:
        """Another kind of step has run, so the next one has no neighbour to be compared with."""
        self._last_step = None

    def time_step(self, rows: int, drafted: bool, seconds: float) -> None:
        last_step = self._last_step
        self._last_step = (rows, seconds)
        if drafted:
            self._drafted_steps += 1
        else:
            self._drafted_steps = 0
            self._row.fade()
            self._batch.fade()
        if last_step and last_step[0] != rows:
            self._fit(rows, seconds, *last_step)

    def _fit(self, rows: int, seconds: float, last_rows: int, last_seconds: float) -> None:
        """Takes one step of recursive least squares, on the logarithm of the ratio of two steps' times."""
        cost = self.cost(rows)
        last_cost = self.cost(last_rows)
        error = _clamp(math.log(seconds / last_seconds * last_cost / cost), -MAX_LOG_ERROR, MAX_LOG_ERROR)
        row_slope = self._further_rows(rows) / cost - self._further_rows(last_rows) / last_cost
        batch_slope = _batch_share(rows) / cost - _batch_share(last_rows) / last_cost
        self._row.learn(error, row_slope)
        self._batch.learn(error, batch_slope)

    def time_head(self, seconds: float) -> None:
        if self._last_step:
            rows, step_seconds = self._last_step
            measured = min(seconds * self.cost(rows) / step_seconds, 2 * self.head_cost)
            self.head_cost += 0.1 * (measured - self.head_cost)

    def pays(self, chance: float, rows: int, tokens: float, head_runs: int = 0, more_head_runs: float = 0) -> bool:
        """Whether one more row, which gives a token with this chance, raises a step's tokens per second.

        So far the step has `rows` rows, has taken `head_runs` runs of the head, and is expected to give `tokens`.
        """
        cost = self.cost(rows)
        spent = cost + head_runs * self.head_cost
        more = self.cost(rows + 1) - cost + more_head_runs * self.head_cost
        return chance * spent > MARGIN * tokens * more

    def depths(
        self,
        chances: Sequence[Iterable[float]],
        room: int,
        head_runs: int = 0,
        fixed: bool = False,
        probing: bool = False,
    ) -> list[int]:
        """Returns how much of each sequence's draft to verify, given the chance that it is right up to each token.

        The likeliest tokens go first, up to `room` of them. With `fixed` they go whether they pay or not. With
        `probing` one more goes than seems to pay, if it is likely enough.
        """
        ranked = [(-chance, depth, i) for i, draft in enumerate(chances) for depth, chance in enumerate(draft)]
        ranked = sorted(ranked)[:room]
        likeliest = [-negated_chance for negated_chance, _, _ in ranked]
        count = len(ranked) if fixed else self._best_count(likeliest, len(chances), head_runs)
        if probing and count < len(ranked) and likeliest[count] >= MIN_PROBE_CHANCE:
            count += 1
        depths = [0] * len(chances)
        for _, _, i in ranked[:count]:
            depths[i] += 1
        return depths

    def _best_count(self, chances: Sequence[float], rows: int, head_runs: int) -> int:
        """How many of these further rows give the most tokens per second. Several may pay where one would not."""
        cost = self.cost(rows)
        spent = cost + head_runs * self.head_cost
        speeds = [
            tokens / (spent + MARGIN * (self.cost(rows + count) - cost))
            for count, tokens in enumerate(accumulate(chances, initial=float(rows)))
        ]
        return speeds.index(max(speeds))
