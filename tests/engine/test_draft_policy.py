"""The draft policy against simulated machines, and the lookup against a plain search."""

import random

import pytest

from outcrop.engine.drafts.cost_model import PROBE_STEPS, AcceptRates, DraftCostModel
from outcrop.engine.drafts.lookup import MAX_SEARCHED_MATCH, MIN_MATCH, Lookup


def speed(row_cost, rate, depth=None, batch_cost=0):
    """Tokens per unit of time, with noisy steps on a base that drifts. Without a depth, the policy chooses."""
    rng, costs, rates, tokens, spent = random.Random(0), DraftCostModel(), AcceptRates(), 0, 0.0
    for step in range(4000):
        chances = [rates.of("guess", 0.8) ** n for n in range(1, 9)]
        room = 0 if costs.needs_plain_step else 8
        chosen = costs.depths([chances], room, probing=step % PROBE_STEPS == 0)[0] if depth is None else depth
        right = next(n for n in range(chosen + 2) if n > chosen or rng.random() > rate)
        for n in range(min(right, chosen) + 1):
            rates.learn("guess", n < right)
        cost = 1 + row_cost * chosen + (batch_cost if chosen else 0)
        costs.time_step(1 + chosen, chosen > 0, cost * rng.uniform(0.8, 1.2) * (1 + step // 500 % 2))
        tokens, spent = tokens + 1 + min(right, chosen), spent + cost
    return tokens / spent


@pytest.mark.parametrize("row_cost", [0.05, 0.3, 0.6, 1.0])
@pytest.mark.parametrize("rate", [0.02, 0.3, 0.6, 0.9])
def test_the_depth_is_near_the_best_and_never_much_worse_than_none(row_cost, rate):
    found = speed(row_cost, rate)
    assert found >= 0.98 and found >= 0.92 * max(speed(row_cost, rate, depth) for depth in (1, 2, 4, 8))


@pytest.mark.parametrize(("batch_cost", "row_cost", "rate"), [(0.35, 0.05, 0.6), (0.4, 0.13, 0.8), (0.6, 0.1, 0.8)])
def test_a_dear_second_row_does_not_hide_that_further_ones_are_cheap(batch_cost, row_cost, rate):
    best = max(speed(row_cost, rate, depth, batch_cost) for depth in (1, 2, 4, 8))
    assert speed(row_cost, rate, batch_cost=batch_cost) >= 0.92 * best


def test_room_goes_to_the_likeliest_tokens():
    assert DraftCostModel().depths([[0.9, 0.8, 0.7], [0.85, 0.5], [], [0.01]], 3, fixed=True) == [2, 1, 0, 0]


@pytest.mark.parametrize("seed", range(5))
def test_lookup(seed):
    rng, lookup, tokens, longest = random.Random(seed), Lookup(), [0], 0

    def match(end):
        return next(n for n in range(end + 1) if n == end or tokens[end - 1 - n] != tokens[-1 - n])

    while len(tokens) < 300:
        draft, matched = lookup.guess(tokens, 5)
        best = max((min(match(end), MAX_SEARCHED_MATCH) for end in range(1, len(tokens))), default=0)
        assert bool(draft) == (best >= MIN_MATCH)
        assert not draft or any(match(e) >= matched and tokens[e : e + 5] == draft for e in range(1, len(tokens)))
        if longest < MIN_MATCH:  # it had no source to stay with
            assert matched == best
        tokens += draft[: rng.randrange(4)] or [rng.randrange(6)]
        longest = matched
