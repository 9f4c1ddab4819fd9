"""The one request type that every API is translated into, and the pieces of a tool call that come back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Constraint:
    """What an answer must be. Any JSON object is the schema `{"type": "object"}`."""

    kind: Literal["json_schema", "grammar"]
    source: Json | str  # a schema; or a grammar in GBNF or Lark, which are told apart by their syntax
    field: str = "json_schema"  # the request's own name for it, for errors
    strict: bool = False  # whether a schema is refused if one of its keywords cannot be enforced


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """In the shapes of OpenAI's chat API. Nothing need be checked before: a bad shape raises `RequestError` when used.

    A message has a `role` (system, developer, user, assistant or tool) and `content`: text, None, or a list of parts.
    System messages may stand anywhere. A last message of the assistant's without tool calls is continued.

    - Parts are `{"type": "text", "text"}` and `{"type": "tool_reference", "tool_name"}`. Any other type (`image_url`,
      `image`, `file`...) becomes a placeholder in a tool's result, and is refused elsewhere.
    - The assistant's may have `reasoning_content`, and `tool_calls` of `{"id", "function": {"name", "arguments"}}`,
      where the arguments are a mapping or JSON text, even cut short.
    - A tool's has the `tool_call_id` that it answers.

    A tool is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`. With
    `"defer_loading": True` beside `type`, the model is shown it only where a `tool_reference` names it. A `strict`
    tool whose schema cannot be enforced is refused; any other is then left unconstrained.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"  # auto, none, required, or {"type": "function", "function": {"name": ...}}
    allowed_tools: Sequence[str] | None = None  # the names that may be called; the prompt still shows every tool
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True  # False: the prompt ends with the last message, and opens no turn
    constraint: Constraint | None = None  # on the answer after its reasoning; tools may still be called instead
    thinking: bool | None = None  # None: the template's default
    reasoning_effort: str | None = None  # none (thinking off), minimal, low, medium, high, xhigh or max
    reasoning_budget: int | None = None  # tokens; -1 is no limit, and None is --reasoning-budget
    variables: Json = field(default_factory=dict)  # the template's own, over --chat-template-kwargs


@dataclass(frozen=True)
class CallDelta:
    """A step of a tool call. The first has its `id` and `name`, and the `arguments` of all join into a JSON object."""

    index: int  # counts the answer's calls from 0; a call's deltas all come before the next call's
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    closed: bool = False  # in its last delta, unless the answer was cut short inside it
