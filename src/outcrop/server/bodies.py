"""What the request bodies of every API have in common."""

import logging
import math
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from outcrop.api.options import AnswerOptions, ServerOptions
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.errors import RequestError

log = logging.getLogger("outcrop")
MAX_ANSWERS, MAX_BIASES = 256, 2**18
RANDOM_SEEDS = (-1, 2**32 - 1)
T = TypeVar("T")
_skipped = set[str]()
Json = dict[str, Any]


def either(wanted: str) -> WrapValidator:
    """One message for a union, instead of one per alternative."""

    def check(value: object, validate: Any) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {wanted}") from None

    return WrapValidator(check)


def or_text(parts: Any, **shape: str) -> BeforeValidator:
    """For a list that may be given as a string: the string becomes its one entry, so errors can name the entry."""
    key = shape.pop("key", "text")
    return BeforeValidator(
        lambda value: [{**shape, key: value}] if isinstance(value, str) else value, json_schema_input_type=str | parts
    )


Many = Annotated[list[T], Field(fail_fast=True)]
Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Id = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Mixed = Annotated[list[Id | str], Field(fail_fast=True)]
Prompts = Annotated[
    str | Mixed | Annotated[list[str | Mixed], Field(fail_fast=True)],
    either("text, a list of token ids and text, or a list of such prompts"),
]
OpenAiChoice = Annotated[Literal["auto", "none", "required"] | Json, either("auto, none, required or a tool")]
# False bans a token. Python holds 0 equal to False, so numbers are tried first.
Bias = Annotated[Annotated[float, Field(strict=True)] | Literal[False], Field(union_mode="left_to_right")]


def _pairs(biases: object) -> object:
    """In OpenAI's form, an object, a key of digits is an id."""
    if not isinstance(biases, dict):
        return biases
    return [(int(key) if re.fullmatch("[0-9]{1,9}", key) else key, bias) for key, bias in biases.items()]


class Body(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: object) -> object:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class Sampled(Body):
    """Every route that generates takes these, under any API's name for them."""

    n_predict: Annotated[Int, Field(ge=-2)] = Field(
        -1, validation_alias=AliasChoices("max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens")
    )
    stop: Annotated[str | Many[str] | None, either("a list of strings")] = Field(
        None, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    n: int = Field(1, ge=1, le=MAX_ANSWERS, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    ignore_eos: bool = False
    seed: int = Field(-1, ge=-(2**63), lt=2**64)
    temperature: float | None = None
    top_k: Int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Int | None = None
    logit_bias: Annotated[
        Many[tuple[Id | str, Bias]],
        BeforeValidator(_pairs, json_schema_input_type=list[tuple[Id | str, Bias]] | dict[str, Bias]),
        either("a list of [token id or text, number or false]"),
    ] = []
    grammar: str = ""
    json_schema: Json | None = None
    cache_prompt: bool = True
    id_slot: Annotated[Int, Field(ge=-1)] = -1
    n_probs: Annotated[Int, Field(ge=0)] = 0
    return_tokens: bool = False
    return_progress: bool = False
    timings_per_token: bool = False

    def server_options(self, n_probs: int = 0, score_prompt: bool = False) -> ServerOptions:
        slot = None if self.id_slot < 0 else self.id_slot
        return ServerOptions(slot=slot, n_probs=n_probs, score_prompt=score_prompt)

    def options(self, runtime: Runtime) -> list[Json]:
        """For each of the `n` answers to a prompt. Their seeds differ, or they would all be the same."""
        options: Any = self.model_dump(include=set(AnswerOptions.model_fields) - {"logit_bias"})
        options |= {"max_tokens": self.n_predict if self.n_predict >= 0 else None, "logit_bias": self._biases(runtime)}
        for name in ("temperature", "top_k"):  # clients send -1 for greedy, and for off
            options[name] = options[name] and max(options[name], 0)
        seed = runtime.sampling.seed if self.seed in RANDOM_SEEDS else self.seed
        return [options | {"seed": None if seed is None else seed + place} for place in range(self.n)]

    def _biases(self, runtime: Runtime) -> dict[int, float]:
        """Text stands for each of its tokens."""
        if len(self.logit_bias) * self.n > MAX_BIASES:
            raise RequestError(f"logit_bias takes at most {MAX_BIASES:,} entries, divided by n. Use a grammar instead.")
        return {
            token: -math.inf if bias is False else bias
            for key, bias in self.logit_bias
            for token in runtime.tokenize([key], add_special=False, parse_special=False)
        }

    def constraint(self, own: Constraint | None = None) -> Constraint | None:
        """`own` is what the API's own field asks for."""
        asked = [own] if own else []
        if self.grammar:
            asked.append(Constraint("grammar", self.grammar, "grammar"))
        if self.json_schema is not None:
            asked.append(Constraint("json_schema", self.json_schema))
        if len(asked) > 1:
            raise RequestError(f"{asked[0].field} and {asked[1].field} cannot both shape the answer. Remove one.")
        return asked[0] if asked else None


class Format(Body):
    """The shape of an answer. Chat nests the schema in `json_schema`, and the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    wanted: Json | None = Field(
        default=None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema")
    )

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "json_schema" and self.wanted is None:
            raise RequestError(f"{field} has the type json_schema, but no schema. Add one, or use json_object.")
        schema = {"type": "object"} if self.wanted is None else self.wanted
        return None if self.type == "text" else Constraint("json_schema", schema, field)


class Spoken(Sampled):
    """A request whose prompt is a conversation."""

    chat_template_kwargs: Json = {}
    reasoning_budget: Annotated[Int, Field(ge=-1)] | None = Field(
        None, validation_alias=AliasChoices("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
    )

    def conversation(self) -> Conversation:
        raise NotImplementedError


def function(name: str, description: str, parameters: Json | None, strict: bool, deferred: bool) -> Json:
    """A tool as a `Conversation` takes it. Templates print its keys, so defaults are left out."""
    declared: Json = {"name": name, "description": description}
    declared |= {"parameters": parameters or {"type": "object", "properties": {}}}
    tool = {"type": "function", "function": declared | ({"strict": True} if strict else {})}
    return tool | ({"defer_loading": True} if deferred else {})


def skip_tool(kind: str) -> None:
    """Says so once, not on every turn, and for no more kinds than real clients have."""
    if len(_skipped) < 64 and (kind := kind[:60]) not in _skipped:
        _skipped.add(kind)
        log.info("Tools of the type %r need their maker's servers, so the model is not shown them.", kind)
