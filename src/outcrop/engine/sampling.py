"""The host's part of sampling: checking the options, penalties, seeds and log-probabilities."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.engine.exchange import Draw
from outcrop.engine.request import Sampling, Token
from outcrop.errors import RequestError
from outcrop.kernels.args import record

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
MOST_BIAS = 1e30


class Sampler:
    def __init__(self, options: Sampling, vocabulary: int) -> None:
        for name, (low, high) in RANGES.items():
            if not low <= (value := getattr(options, name)) <= high:
                span = f"from {low} to {high}" if high < math.inf else f"at least {low}"
                raise RequestError(f"{name} must be {span}, not {value}.")
        for token, bias in options.logit_bias.items():
            if not 0 <= token < vocabulary or math.isnan(bias):
                raise RequestError(f"logit_bias must map ids below {vocabulary} to numbers, not {token} to {bias}.")
        self.options, self._random = options, random.Random(options.seed)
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
        rows += [
            (token, self._biases.get(token, 0), options.repeat_penalty, options.presence_penalty + n * options.frequency_penalty)
            for token, n in counts.items()
        ]  # fmt: skip
        return np.array(rows, record("Adjustment"))

    def draw(self, tokens: Sequence[int]) -> Draw:
        adjustments, last = self._fixed, self.options.repeat_last_n
        if self._penalises and last:
            adjustments = self._adjustments(Counter(tokens if last < 0 else tokens[-last:]))
        return Draw((self._random.getrandbits(64), *self._settings), adjustments)


def with_probabilities(token: int, logits: NDArray[np.float32], count: int) -> Token:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    best = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    best = best[np.argsort(-logprobs[best], kind="stable")[:count]]
    return Token(token, float(logprobs[token]), tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True)))
