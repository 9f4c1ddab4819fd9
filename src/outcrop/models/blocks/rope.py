"""Rotary position frequencies, with linear and YaRN scaling."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.specs import Rope
from outcrop.memory.layout import Layout


@dataclass(frozen=True)
class Yarn:
    """Scales only the slow frequencies. The betas are numbers of turns within the trained context."""

    trained_context: int
    beta_fast: float  # A pair that turns more often than this keeps its frequency.
    beta_slow: float  # A pair that turns less often than this is scaled fully.
    truncate: bool  # The ramp between the two starts and ends on a whole pair.

    def ramp(self, pairs: int, base: float) -> NDArray[np.float64]:
        """How far each pair is scaled, from 0 to 1."""

        def pair_with(turns: float) -> float:
            return pairs * math.log(self.trained_context / (2 * math.pi * turns)) / math.log(base)

        start = pair_with(self.beta_fast)
        end = pair_with(self.beta_slow)
        if self.truncate:
            start = math.floor(start)
            end = math.ceil(end)
        start = max(start, 0)
        end = min(end, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - start) / max(end - start, 1e-3), 0, 1)


def yarn_gain(factor: float, multiplier: float) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


@dataclass(frozen=True)
class RopeSpec:
    pairs: int
    base: float
    adjacent: bool  # The pairs are (2i, 2i + 1), and otherwise (i, i + pairs).
    factor: float = 1.0  # Scaled frequencies are divided by it.
    yarn: Yarn | None = None
    gain: float = 1.0  # It multiplies the cosines and sines.
    image_pairs: tuple[int, int] = (0, 0)  # In an image, so many pairs follow the row, and so many the column.


def declare_rope(layout: Layout, spec: RopeSpec, divided: bool = True) -> Rope:
    """A file may have a tensor with a divisor for each frequency, which applies if the rope is `divided`."""
    has_divisors = divided and layout.has("rope_freqs.weight")
    read_divisors = layout.floats("rope_freqs.weight", spec.pairs) if has_divisors else None

    def frequencies() -> NDArray[np.float32]:
        plain = spec.base ** (-np.arange(spec.pairs) / spec.pairs)
        if read_divisors is not None:
            plain = plain / read_divisors()
        scaled = spec.yarn.ramp(spec.pairs, spec.base) if spec.yarn else np.ones(spec.pairs)
        return np.asarray(plain * (1 - scaled + scaled / spec.factor), np.float32)

    return Rope(layout.constant(spec.pairs, frequencies), spec.adjacent, spec.gain, *spec.image_pairs)
