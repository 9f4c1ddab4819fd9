"""What a caller chooses for one answer, and the model file's defaults for it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from outcrop.api.adapters import LoraScales
from outcrop.errors import RequestError
from outcrop.sampling import Sampling

# The stop strings are compared with the text after every token, while the engine waits for the GIL.
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024

# For each `general.sampling.*` key of a GGUF file: our name for it, and the least value that has a meaning.
FILE_SAMPLING = {
    "temp": ("temperature", 0),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 0),
    "min_p": ("min_p", 0),
    "penalty_repeat": ("repeat_penalty", 0),
    "penalty_last_n": ("repeat_last_n", -1),
}

Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]),
]


class AnswerOptions(Sampling):
    """The keywords that `Engine.generate` and `Engine.chat` take, as docs/options.md lists them."""

    max_tokens: int | None = Field(
        default=None, ge=0, description="longest answer; without it, until the model ends or the context is full"
    )
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False
    cache_prompt: bool = True
    lora: LoraScales | None = None

    def sampling(self, end_tokens: frozenset[int], suppressed: frozenset[int]) -> Sampling:
        values = {name: getattr(self, name) for name in Sampling.model_fields}
        banned = (suppressed | end_tokens) if self.ignore_eos else suppressed
        values["logit_bias"] = self.logit_bias | dict.fromkeys(banned, -math.inf)
        return Sampling.model_construct(**values)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """What only the server chooses for an answer. The keywords of the public `Engine` cannot reach these."""

    scope: str = ""  # Requests share cached conversations only within a scope.
    slot: int | None = None
    n_probs: int = 0
    score_prompt: bool = False


def answer_options(defaults: Sampling, given: Mapping[str, object]) -> AnswerOptions:
    """Checks what is given. None, like leaving an option out, takes the default."""
    chosen = {
        name: value for name, value in given.items() if value is not None or name not in AnswerOptions.model_fields
    }
    return AnswerOptions.checked(vars(defaults) | chosen)


def file_sampling(metadata: Mapping[str, Any]) -> Sampling:
    """The defaults with the model file's values. A value that makes no sense is left out."""
    sampling = Sampling()
    for key, (name, least) in FILE_SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, Real):
            rounded = round(float(value), 6)  # Files hold 0.95 as 0.949999988.
            with suppress(RequestError):
                sampling = sampling.updated({name: max(rounded, least)})
    return sampling
