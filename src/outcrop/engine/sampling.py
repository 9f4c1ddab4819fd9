"""The host's part of sampling: checking the options, penalties, seeds and log-probabilities."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from outcrop.engine.request import Sampling, Token
from outcrop.errors import RequestError
from outcrop.kernels.args import record
from outcrop.runner.step_buffers import SampleSpec

RANGES = {
    "temperature": (0, 1000),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.001, 1000),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
    "repeat_last_n": (-1, math.inf),
}
WHOLE = ("top_k", "repeat_last_n")
MOST_BIAS = 1e30


def _check(options: Sampling, vocabulary: int) -> None:
    """Types too: a wrong one would otherwise fail on the engine's thread, and end every request."""
    for name, (low, high) in RANGES.items():
        value, whole = getattr(options, name), name in WHOLE
        numeric = isinstance(value, Integral if whole else Real)
        if not (numeric and low <= value <= high):
            span = f"a whole number of at least {low}" if whole else f"from {low} to {high}"
            raise RequestError(f"{name} must be {span}, not {value!r}.")
    if not isinstance(options.seed, Integral | None):
        raise RequestError(f"seed must be a whole number, not {options.seed!r}.")
    if not isinstance(options.logit_bias, Mapping):
        raise RequestError("logit_bias must map token ids to numbers, like {15: -2.5}.")
    for token, bias in options.logit_bias.items():
        if not (isinstance(token, Integral) and 0 <= token < vocabulary and isinstance(bias, Real)) or bias != bias:
            raise RequestError(f"logit_bias must map ids below {vocabulary} to numbers, not {token!r} to {bias!r}.")


class Sampler:
    def __init__(self, options: Sampling, vocabulary: int) -> None:
        _check(options, vocabulary)
        seed = None if options.seed is None else int(options.seed) % 2**64  # Random would drop the sign
        self.options, self._random, self._keys = options, random.Random(seed), list[int]()
        self._biases = {
            token: min(bias, MOST_BIAS) if bias > -MOST_BIAS else -math.inf
            for token, bias in options.logit_bias.items()
        }
        if sum(bias == -math.inf for bias in self._biases.values()) == vocabulary:
            raise RequestError("logit_bias bans every token. Leave at least one.")
        self._settings = (
            options.temperature * (options.temperature > 1e-6),
            options.top_p,
            options.min_p,
            min(options.top_k, vocabulary),
        )
        self._penalises = (options.repeat_penalty, options.presence_penalty, options.frequency_penalty) != (1, 0, 0)
        self._fixed = self._adjustments(Counter())

    def _adjustments(self, counts: Counter[int]) -> NDArray[np.void]:
        options = self.options
        rows = [(token, bias, 1.0, 0.0) for token, bias in self._biases.items() if token not in counts]
        for token, count in counts.items():
            penalty = options.presence_penalty + count * options.frequency_penalty
            rows.append((token, self._biases.get(token, 0), options.repeat_penalty, penalty))
        return np.array(rows, record("Adjustment"))

    def draw(
        self, index: int, tokens: Sequence[int], ahead: Sequence[int], mask: NDArray[np.uint32] | None
    ) -> SampleSpec:
        """For the answer's token of that index, which gets the same noise however often it is tried."""
        adjustments, last = self._fixed, self.options.repeat_last_n
        if self._penalises and last:
            seen = [*tokens, *ahead] if last < 0 else [*tokens[-last:], *ahead][-last:]
            adjustments = self._adjustments(Counter(seen))
        self._keys += [self._random.getrandbits(64) for _ in range(index + 1 - len(self._keys))]
        return SampleSpec((self._keys[index], *self._settings), adjustments, mask)


def with_probabilities(token: int, logits: NDArray[np.float32], count: int) -> Token:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    best = np.flatnonzero(logprobs >= np.partition(logprobs, -count or -1)[-count or -1])
    best = best[np.argsort(-logprobs[best], kind="stable")[:count]]
    return Token(token, float(logprobs[token]), tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True)))
