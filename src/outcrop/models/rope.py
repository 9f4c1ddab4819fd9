"""Rotary position frequencies, with the scalings that GGUF files carry."""

import math

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.ops import Rope
from outcrop.layout.layout import Layout


def head_dim(layout: Layout) -> int:
    count = layout.settings.count
    return count("attention.key_length", count("embedding_length") // count("attention.head_count"), most=256)


def rope(layout: Layout, adjacent: bool = False) -> Rope:
    settings = layout.settings
    pairs = settings.count("rope.dimension_count", head_dim(layout), least=2, most=head_dim(layout)) // 2
    base, kind = settings.real("rope.freq_base", 10000.0), str(settings.raw("rope.scaling.type") or "none")
    settings.require(
        kind in ("none", "linear", "yarn") and base > 1, f"its rope ({kind!r:.40}, base {base}) is unknown"
    )
    factor = 1.0 if kind == "none" else settings.real("rope.scaling.factor", 1.0)
    slowed, gain = np.ones(pairs), 1.0  # how far each frequency is divided by the factor
    if kind == "yarn":
        trained = settings.count("rope.scaling.original_context_length", most=1 << 30)
        turns = settings.real("rope.scaling.yarn_beta_fast", 32.0), settings.real("rope.scaling.yarn_beta_slow", 1.0)
        low, high = (pairs * math.log(trained / (2 * math.pi * n)) / math.log(base) for n in turns)
        low, high = max(math.floor(low), 0), min(math.ceil(high), 2 * pairs - 1)
        slowed = ((np.arange(pairs) - low) / max(high - low, 1e-3)).clip(0, 1)
        gain = settings.real("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    divisors = layout.floats("rope_freqs.weight", pairs) if layout.has("rope_freqs.weight") else lambda: 1

    def frequencies() -> NDArray[np.float32]:
        plain = base ** (-np.arange(pairs) / pairs) / divisors()
        return np.asarray(plain * (1 - slowed + slowed / factor), np.float32)

    return Rope(layout.constant(pairs, frequencies), adjacent, gain)
