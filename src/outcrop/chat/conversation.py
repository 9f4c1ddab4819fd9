"""The one request type that every API is translated into, and the pieces of a tool call that come back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Constraint:
    """What an answer must be. Any JSON object is the schema `{"type": "object"}`."""

    kind: Literal["json_schema", "grammar"]
    source: Json | str  # A grammar may be in GBNF or in Lark, which are told apart by their syntax.
    field: str = "json_schema"  # Errors call it by this name, which is the request's own.
    strict: bool = False  # A strict schema is refused if one of its keywords cannot be enforced.


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """In the shapes of OpenAI's chat API. Nothing need be checked before: a bad shape raises `RequestError` when used.

    A message has a `role` (system, developer, user, assistant or tool) and `content`: text, None, or a list of parts.
    System messages may stand anywhere. A last message of the assistant's without tool calls is continued.

    - Parts are `{"type": "text", "text"}`, `{"type": "tool_reference", "tool_name"}` and, for a model that sees,
      `{"type": "image_url", "image_url"}` with a data URL. Errors call an image by its `place`, if it has one. Any
      other part becomes a placeholder in results and in earlier turns. In the question it is refused.
    - The assistant's may have `reasoning_content`, and `tool_calls` of `{"id", "function": {"name", "arguments"}}`,
      where the arguments are a mapping or JSON text, even cut short.
    - A tool's has the `tool_call_id` that it answers.

    A tool is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`. With
    `"defer_loading": True` beside `type`, the model is shown it only where a `tool_reference` names it. A `strict`
    tool whose schema cannot be enforced is refused; any other loses what cannot be.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"  # It may also be none, required, or {"function": {"name": ...}}.
    allowed_tools: Sequence[str] | None = None  # Only these may be called, but the prompt shows every tool.
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True  # If false, the prompt ends with the last message, and opens no turn.
    constraint: Constraint | None = None  # It applies after the reasoning. Tools may still be called instead.
    thinking: bool | None = None  # None leaves it to the template.
    reasoning_effort: str | None = None  # It is none (thinking off), minimal, low, medium, high, xhigh or max.
    reasoning_budget: int | None = None  # It counts tokens. -1 is no limit, and None is --reasoning-budget.
    variables: Json = field(default_factory=dict)  # These are the template's, and override --chat-template-kwargs.


@dataclass(frozen=True)
class CallDelta:
    """A step of a tool call. The first has its `id` and `name`, and the `arguments` of all join into a JSON object."""

    index: int  # It counts the answer's calls from 0. A call's deltas all come before the next call's.
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    closed: bool = False  # It is true in a call's last delta, unless the call was cut short.
