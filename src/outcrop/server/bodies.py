"""The request bodies of llama.cpp's routes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError


def either(wanted: str) -> WrapValidator:
    """One message for a union, instead of one per alternative."""

    def check(value: object, validate: Any) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {wanted}") from None

    return WrapValidator(check)


Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Id = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Mixed = Annotated[list[Id | str], Field(fail_fast=True)]
# False bans a token. Python holds 0 equal to False, so numbers are tried first.
Bias = Annotated[Annotated[float, Field(strict=True)] | Literal[False], Field(union_mode="left_to_right")]


class Body(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: object) -> object:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class Completion(Body):
    prompt: Annotated[
        str | Mixed | Annotated[list[str | Mixed], Field(fail_fast=True)],
        either("text, a list of token ids and text, or a list of such prompts"),
    ]
    n_predict: Int = -1
    stream: bool = False
    stop: Annotated[str | list[str] | None, either("a list of strings")] = None
    ignore_eos: bool = False
    seed: int = Field(-1, ge=-1, lt=2**63)
    temperature: float | None = None
    top_k: Int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Int | None = None
    logit_bias: Annotated[
        list[tuple[Id | str, Bias]] | dict[str, Bias],
        either("a list of [token id or text, number or false]"),
    ] = []
    cache_prompt: bool = True
    id_slot: Annotated[Int, Field(ge=-1)] = -1
    n_probs: Annotated[Int, Field(ge=0)] = 0
    return_tokens: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    # Ignoring these would give a client something other than what it relies on.
    grammar: object = None
    json_schema: object = None
    n_cmpl: Int = 1


class SlotFile(Body):
    filename: str = ""


class Tokenize(Body):
    content: Annotated[str | Mixed, either("text, or a list of token ids and text")] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: Annotated[list[Id], Field(fail_fast=True)] = []
