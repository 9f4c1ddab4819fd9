"""The sampling options, declared once. Python's keywords, the JSON fields and the flags all come from here."""

import math
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from outcrop.errors import RequestError

Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-1000, le=1000)]
Bias = Annotated[float, Field(ge=-math.inf, allow_inf_nan=True)]  # The bound lets infinities pass, but not NaN.


class SamplingSettings(BaseModel):
    """The options that are one number each. A field's description is its flag's help."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=0.8, ge=0, le=1000, description="0 always takes the likeliest token")
    top_k: int = Field(default=40, ge=0, description="keep the N likeliest tokens; 0 keeps all")
    top_p: Probability = Field(
        default=0.95, description="keep the likeliest tokens that together have this probability"
    )
    min_p: Probability = Field(
        default=0.05, description="keep tokens with at least this share of the best one's probability"
    )
    repeat_penalty: float = Field(
        default=1.0, ge=0.001, le=1000, description="divide the logits of recent tokens by this; 1 is off"
    )
    presence_penalty: Penalty = Field(
        default=0.0, description="subtract this from the logit of each recent token of the answer"
    )
    frequency_penalty: Penalty = Field(default=0.0, description="subtract this for each time that it occurred")
    repeat_last_n: int = Field(default=64, ge=-1, description="how many tokens count as recent; -1 is all")
    seed: int | None = Field(default=None, description="makes sampling repeatable")

    @classmethod
    def checked(cls, values: Mapping[str, object]) -> Self:
        """Raises `RequestError` for a value that is out of range or of the wrong type, or for an unknown name."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        name = first["loc"][0]
        if first["type"] == "extra_forbidden":
            raise RequestError(f"There is no option {name!r}. The options are {', '.join(cls.model_fields)}.")
        raise RequestError(f"{name}: {first['msg']}.")

    def updated(self, changes: Mapping[str, object]) -> Self:
        """A checked copy with these values."""
        return self.checked({**vars(self), **changes})


class Sampling(SamplingSettings):
    """How each token is picked, in llama.cpp's order: bias, penalties, top-k, top-p, min-p, temperature."""

    logit_bias: dict[NonNegativeInt, Bias] = Field(default_factory=dict)  # Minus infinity bans a token.
