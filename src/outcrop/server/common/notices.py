"""Lines in the log about what a request asks for and does not get. Each is written once, not on every turn."""

import logging
from collections.abc import Callable, Mapping
from functools import lru_cache

log = logging.getLogger("outcrop")

# For each field of other servers that turns on a sampler which Outcrop lacks: whether a value does so.
MISSING_SAMPLERS: dict[str, Callable[[float], bool]] = {
    "adaptive_target": lambda value: value >= 0,
    "dry_multiplier": lambda value: value != 0,
    "dynatemp_range": lambda value: value > 0,
    "mirostat": lambda value: value != 0,
    "repetition_penalty": lambda value: value != 1,
    "tfs_z": lambda value: value < 1,
    "top_a": lambda value: value > 0,
    "top_n_sigma": lambda value: value > 0,
    "typical_p": lambda value: value < 1,
    "xtc_probability": lambda value: value > 0,
}


@lru_cache(256)
def log_once(level: int, message: str) -> None:
    log.log(level, "%s", message)


def note_missing_samplers(body: Mapping[str, object]) -> None:
    for name, turns_on in MISSING_SAMPLERS.items():
        value = body.get(name)
        if isinstance(value, int | float) and turns_on(value):
            log_once(logging.WARNING, f"A request sets {name}. Outcrop has no such sampler, and answers without it.")


def note_skipped(kind: str) -> None:
    """`kind` is the type of a hosted tool, or of its call or result."""
    log_once(logging.INFO, f"The type {kind[:60]!r} needs its maker's servers, so the model is not shown it.")
