"""Rotary position frequencies, with the scalings that GGUF files carry."""

import math

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels.ops import Rope
from outcrop.memory.layout import Layout


def head_dim(layout: Layout) -> int:
    count = layout.settings.count
    return count("attention.key_length", count("embedding_length") // count("attention.head_count"), most=256)


def rope(layout: Layout, adjacent: bool = False) -> Rope:
    settings = layout.settings
    pairs = settings.count("rope.dimension_count", head_dim(layout), least=2, most=head_dim(layout)) // 2
    base, kind = (
        settings.real("rope.freq_base", 10000.0),
        settings.choice("rope.scaling.type", "linear", "yarn", "none"),
    )
    settings.require(base > 1, "rope.freq_base is not above 1")
    factor = 1.0
    if kind != "none":  # older files have another key, or 0 for no scaling
        factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 0, least=0), least=0) or 1.0
        settings.require(factor >= 1e-3, "its rope scaling factor is nearly 0")
    slowed, gain = np.ones(pairs), 1.0  # how far each frequency is divided by the factor
    if kind == "yarn":
        trained = settings.count("rope.scaling.original_context_length", most=1 << 30)
        turns = settings.real("rope.scaling.yarn_beta_fast", 32.0), settings.real("rope.scaling.yarn_beta_slow", 1.0)
        low, high = (pairs * math.log(trained / (2 * math.pi * n)) / math.log(base) for n in turns)
        if settings.count("rope.scaling.yarn_truncate", 1, least=0, most=1):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = ((np.arange(pairs) - low) / max(high - low, 1e-3)).clip(0, 1)
        gain = settings.real("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    divisors = layout.floats("rope_freqs.weight", pairs) if layout.has("rope_freqs.weight") else lambda: 1

    def frequencies() -> NDArray[np.float32]:
        plain = base ** (-np.arange(pairs) / pairs) / divisors()
        return np.asarray(plain * (1 - slowed + slowed / factor), np.float32)

    return Rope(layout.constant(pairs, frequencies), adjacent, gain * settings.real("rope.scaling.attn_factor", 1.0))
