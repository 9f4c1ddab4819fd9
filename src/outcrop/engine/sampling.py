"""The host's part of sampling: biases, penalties, seeds and log-probabilities."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outcrop.engine.request import Token
from outcrop.errors import RequestError
from outcrop.kernels import structs
from outcrop.runner.work import SampleSpec
from outcrop.sampling import Sampling

MAX_BIAS = 1e30  # A larger bias could overflow a logit, and one this far below zero bans its token.
MIN_TEMPERATURE = 1e-6  # Anything up to this is greedy.


def _biases(options: Sampling, vocabulary: int) -> dict[int, float]:
    """Checks the one thing that `Sampling` cannot know: whether its ids fit this model."""
    highest = max(options.logit_bias, default=0)
    if highest >= vocabulary:
        raise RequestError(
            f"logit_bias has the id {highest}, which is outside the vocabulary. Use 0 to {vocabulary - 1}."
        )
    biases = {
        token: min(bias, MAX_BIAS) if bias > -MAX_BIAS else -math.inf for token, bias in options.logit_bias.items()
    }
    if list(biases.values()).count(-math.inf) == vocabulary:
        raise RequestError("logit_bias bans every token. Leave at least one.")
    return biases


class Sampler:
    """Says how each token of one answer is to be picked. The sampling kernel does the picking.

    It owns the answer's random keys. The token at an index always gets the same key, however often it is drafted or
    tried again, so speculative decoding cannot change an answer. Once built, it belongs to the engine's thread.
    """

    def __init__(self, options: Sampling, vocabulary: int) -> None:
        self._options = options
        self._biases = _biases(options, vocabulary)
        # `Random` would drop a seed's sign.
        self._random = random.Random(None if options.seed is None else options.seed % 2**64)
        self._keys: list[int] = []
        temperature = options.temperature if options.temperature > MIN_TEMPERATURE else 0.0
        self._settings = (temperature, options.top_p, options.min_p, min(options.top_k, vocabulary))
        penalties = (options.repeat_penalty, options.presence_penalty, options.frequency_penalty)
        self._penalises = penalties != (1, 0, 0) and options.repeat_last_n != 0
        self._biases_only = self._adjustments([], 0)

    def _adjustments(self, recent: Sequence[int], answer_length: int) -> NDArray[np.void]:
        """The repeat penalty applies to all recent tokens, and the other two to those of them that are the answer's."""
        options = self._options
        seen = set(recent)
        answered = Counter(recent[max(len(recent) - answer_length, 0) :])
        rows = [(token, bias, 1.0, 0.0) for token, bias in self._biases.items() if token not in seen]
        for token in seen:
            count = answered[token]
            penalty = options.presence_penalty + count * options.frequency_penalty if count else 0.0
            rows.append((token, self._biases.get(token, 0), options.repeat_penalty, penalty))
        adjustments = np.empty(len(rows), structs.Adjustment.dtype)
        adjustments[["token", "bias", "repeat", "penalty"]] = rows
        return adjustments

    def draw(
        self, index: int, tokens: Sequence[int], ahead: Sequence[int], mask: NDArray[np.uint32] | None
    ) -> SampleSpec:
        """For the answer's token at `index`. It follows `tokens` (the prompt and the answer) and the draft `ahead`."""
        adjustments = self._biases_only
        if self._penalises:
            last = self._options.repeat_last_n
            recent = [*tokens, *ahead] if last < 0 else [*tokens[-last:], *ahead][-last:]
            adjustments = self._adjustments(recent, index)
        while len(self._keys) <= index:
            self._keys.append(self._random.getrandbits(64))
        return SampleSpec((self._keys[index], *self._settings), adjustments, mask)


def with_probabilities(token: int, logits: NDArray[np.float32], count: int) -> Token:
    """The token with its log-probability and the `count` likeliest tokens, best first. The lower id wins a tie."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    place = -max(count, 1)
    candidates = np.flatnonzero(logprobs >= np.partition(logprobs, place)[place])
    best = candidates[np.argsort(-logprobs[candidates], kind="stable")[:count]]
    return Token(token, float(logprobs[token]), tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True)))
