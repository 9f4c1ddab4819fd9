"""The fields that every route which generates takes, under any API's name for them."""

import math
import re
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from outcrop.api.adapters import LoraScales
from outcrop.api.options import Stops
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.errors import RequestError
from outcrop.sampling import SamplingSettings
from outcrop.server.common.body import Body, Count, IdsAndText, Int, Many, ModelName, TokenId, either
from outcrop.server.common.notices import note_missing_samplers
from outcrop.server.http.replies import Json

MAX_ANSWERS = 256
MAX_BIASES = 2**18
RANDOM_SEEDS = (None, -1, 2**32 - 1)

Prompts = Annotated[
    str | IdsAndText | Annotated[list[str | IdsAndText], Field(fail_fast=True)],
    either("text, a list of token ids and text, or a list of such prompts"),
]
# False bans a token. Python holds 0 equal to False, so numbers are tried first.
Bias = Annotated[Annotated[float, Field(strict=True)] | Literal[False], Field(union_mode="left_to_right")]


def _bias_pairs(biases: object) -> object:
    """In OpenAI's form, an object, a key of digits is an id."""
    if not isinstance(biases, dict):
        return biases
    return [(int(key) if re.fullmatch("[0-9]{1,9}", key) else key, bias) for key, bias in biases.items()]


class GenerateBody(Body, SamplingSettings):
    model_config = ConfigDict(extra="ignore")

    model: ModelName = ""
    n_predict: Annotated[Int, Field(ge=-2)] = Field(
        -1, validation_alias=AliasChoices("max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens")
    )
    stop: Stops = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    n: int = Field(1, ge=1, le=MAX_ANSWERS, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    ignore_eos: bool = False
    logit_bias: Annotated[
        Many[tuple[TokenId | str, Bias]],
        BeforeValidator(_bias_pairs, json_schema_input_type=list[tuple[TokenId | str, Bias]] | dict[str, Bias]),
        either("a list of [token id or text, number or false]"),
    ] = []
    grammar: str = ""
    json_schema: Json | None = None
    cache_prompt: bool = True
    lora: LoraScales | None = None
    id_slot: Annotated[Int, Field(ge=-1)] = -1
    n_probs: Count = 0
    return_tokens: bool = False
    return_progress: bool = False
    timings_per_token: bool = False

    @model_validator(mode="before")
    @classmethod
    def _note_missing_samplers(cls, body: object) -> object:
        if isinstance(body, dict):
            note_missing_samplers(body)
        return body

    @field_validator("temperature", "top_k", mode="before")
    @classmethod
    def _negative_is_zero(cls, value: object) -> object:
        """Clients send -1 for greedy, and for off."""
        return max(value, 0) if isinstance(value, int | float) else value

    def answer_options(self, runtime: Runtime, default_max_tokens: int | None) -> list[Json]:
        """The options of each of the `n` answers to a prompt. Their seeds count up, or they would all be the same."""
        options = {name: getattr(self, name) for name in SamplingSettings.model_fields.keys() & self.model_fields_set}
        options |= {
            "max_tokens": self.n_predict if self.n_predict >= 0 else default_max_tokens,
            "stop": self.stop,
            "ignore_eos": self.ignore_eos,
            "cache_prompt": self.cache_prompt,
            "logit_bias": self._biases(runtime),
            "lora": self.lora,
        }
        seed = runtime.sampling.seed if self.seed in RANDOM_SEEDS else self.seed
        if seed is None:  # It is drawn here, so that the reply can report it.
            seed = secrets.randbelow(2**31)
        return [options | {"seed": seed + place} for place in range(self.n)]

    def _biases(self, runtime: Runtime) -> dict[int, float]:
        """Text stands for each of its tokens. It is counted by its characters, before any of it is encoded."""
        entries = sum(max(len(key), 1) if isinstance(key, str) else 1 for key, _ in self.logit_bias)
        if entries * self.n > MAX_BIASES:
            raise RequestError(
                f"logit_bias takes at most {MAX_BIASES:,} ids or characters, divided by n. Use a grammar instead."
            )
        biases = {}
        for key, bias in self.logit_bias:
            tokens = runtime.tokenizer.encode(key, parse_special=False) if isinstance(key, str) else [key]
            biases.update(dict.fromkeys(tokens, -math.inf if bias is False else bias))
        return biases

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


class ChatBody(GenerateBody):
    """A request whose prompt is a conversation."""

    chat_template_kwargs: Json = {}
    reasoning_budget: Annotated[Int, Field(ge=-1)] | None = Field(
        None, validation_alias=AliasChoices("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
    )
    add_generation_prompt: bool = True

    def conversation(self) -> Conversation:
        raise NotImplementedError


class OutputFormat(Body):
    """The shape of an answer. Chat Completions nests the schema in `json_schema`, and the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    wanted: Json | None = Field(
        default=None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema")
    )
    strict: bool | None = Field(
        default=None, validation_alias=AliasChoices(AliasPath("json_schema", "strict"), "strict")
    )

    def constraint(self, field: str, always_strict: bool = False) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.wanted is None:
            raise RequestError(f"{field} has the type json_schema, but no schema. Add one, or use json_object.")
        schema = {"type": "object"} if self.wanted is None else self.wanted
        return Constraint("json_schema", schema, field, strict=always_strict or bool(self.strict))


def prompts_of(prompt: str | Sequence[Any], answers: int) -> Sequence[Any]:
    """A list that holds a token id is one prompt. Any other list is several."""
    if isinstance(prompt, str) or not prompt or any(isinstance(part, int) for part in prompt):
        return [prompt]
    if len(prompt) * answers > MAX_ANSWERS:
        raise RequestError(f"A request takes at most {MAX_ANSWERS} prompts, times n. Send several requests.")
    return prompt
