"""The options of one answer: which there are, the model file's defaults for them, and their checks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypedDict

from outcrop.engine.request import Request, Sampling
from outcrop.errors import RequestError

MAX_STOPS, MAX_STOP_LENGTH = 256, 1024  # every token is compared with them, while the engine waits for the GIL

# Our name for each `general.sampling.*` key, its type, and the least value that has a meaning.
FILE_SAMPLING = {
    "temp": ("temperature", float, 0),
    "top_k": ("top_k", int, 0),
    "top_p": ("top_p", float, 0),
    "min_p": ("min_p", float, 0),
    "penalty_repeat": ("repeat_penalty", float, 0),
    "penalty_last_n": ("repeat_last_n", int, -1),
}


class AnswerOptions(TypedDict, total=False):
    """What a request can choose. None, like leaving an option out, takes the model file's value or the default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    cache_prompt: bool | None


def file_sampling(metadata: Mapping[str, Any]) -> Sampling:
    found = {}
    for key, (name, kind, least) in FILE_SAMPLING.items():
        if isinstance(value := metadata.get(f"general.sampling.{key}"), Real) and math.isfinite(value):
            found[name] = kind(max(round(float(value), 6), least))  # files hold 0.95 as 0.949999988
    return Sampling(**found)


def apply(options: AnswerOptions, request: Request, defaults: Sampling) -> tuple[Request, list[str]]:
    """The request with these options, and the stop strings, which are not the engine's business.

    The engine checks the sampling options itself.
    """
    known = AnswerOptions.__annotations__
    if unknown := sorted(options.keys() - known.keys()):
        raise RequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    limit, stop = given.pop("max_tokens", None), given.pop("stop", ())
    stops = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    if limit is not None and (not hasattr(limit, "__index__") or limit < 0):
        raise RequestError(f"max_tokens must be a whole number of at least 0, or left out, not {limit!r}.")
    if len(stops) > MAX_STOPS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stops):
        raise RequestError(f"stop takes at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters.")
    if given.pop("ignore_eos", False) and isinstance(given.get("logit_bias", {}), Mapping):
        given["logit_bias"] = {**given.get("logit_bias", {}), **dict.fromkeys(request.end_tokens, -math.inf)}
    if (cached := given.pop("cache_prompt", True)) not in (True, False):
        raise RequestError(f"cache_prompt must be True or False, not {cached!r}.")
    cached = cached and not request.score_prompt
    return replace(request, max_tokens=limit, sampling=replace(defaults, **given), cache_prompt=cached), stops
