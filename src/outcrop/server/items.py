"""A request of OpenAI's Responses API: its items and its kinds of tool, as a conversation."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field

from outcrop.chat.conversation import Conversation
from outcrop.errors import RequestError
from outcrop.server.bodies import Body, Format, Json, Many, OpenAiChoice, Spoken, either, function, or_text, skip_tool

SEAL = "outcrop1:"
TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
STORED = "needs stored responses, and this server keeps none. Send the whole history in input."


def seal(reasoning: str) -> str:
    """Some clients send back nothing of the reasoning but this. It is no secret, so it is only encoded."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str) -> str:
    with suppress(ValueError):
        if sealed.startswith(SEAL):
            return base64.b64decode(sealed.removeprefix(SEAL)).decode()
    return ""


def _flat(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Part(Body):
    type: str
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))


Content = Annotated[Many[Part], or_text(list[Part], type="text")]


def _parts(content: Sequence[Part]) -> list[Json]:
    return [{"type": "text", "text": part.text} if part.type in TEXTS else {"type": part.type} for part in content]


class Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    definition: str = Field("", validation_alias=AliasPath("format", "definition"))  # a custom tool's grammar
    execution: str = ""  # who carries out a tool search
    tools: Many["Tool"] = []  # a namespace's


@dataclass(frozen=True)
class Declared:
    tool: Tool
    namespace: str


def _declared(tools: Sequence[Tool], namespace: str = "") -> Iterator[tuple[str, Declared]]:
    """Each tool that the client can run, under the one name that the model knows it by."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _declared(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield _flat(namespace, tool.name), Declared(tool, namespace)
        elif (tool.type, tool.execution) == ("tool_search", "client"):
            yield "tool_search", Declared(tool, "")
        else:
            skip_tool(tool.type)


class Item(Body):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = []
    summary: Many[Part] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Annotated[str | Json, either("JSON text")] = "{}"
    input: str = ""
    output: Content = []
    tools: Many[Tool] = []


def _history(items: Sequence[Item]) -> list[Json]:
    messages = list[Json]()

    def turn() -> Json:
        """The items of one answer are one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            text = _unseal(item.encrypted_content) or "".join(part.text for part in item.content or item.summary)
            turn()["reasoning_content"] = turn().get("reasoning_content", "") + text
        elif item.type == "message" and item.role == "assistant":
            turn()["content"] += "".join(part.text for part in item.content)
        elif item.type == "message":
            messages.append({"role": item.role, "content": _parts(item.content)})
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            name = "tool_search" if item.type == "tool_search_call" else _flat(item.namespace, item.name)
            custom = item.type == "custom_tool_call"
            arguments = json.dumps({"input": item.input}, ensure_ascii=False) if custom else item.arguments
            call = {"id": item.call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            turn().setdefault("tool_calls", []).append(call)
        elif item.type in ("function_call_output", "custom_tool_call_output", "tool_search_output"):
            found = [{"type": "tool_reference", "tool_name": name} for name, _ in _declared(item.tools)]
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output) + found})
        elif item.type == "item_reference":
            raise RequestError(f"item_reference {STORED}")
        elif item.type != "additional_tools":
            skip_tool(item.type)
    return messages


class Responses(Spoken):
    input: Annotated[Many[Item], or_text(list[Item], key="content"), Field(min_length=1)]
    instructions: str = ""
    tools: Many[Json] = []
    declared_tools: Many[Tool] = Field([], validation_alias="tools")
    tool_choice: OpenAiChoice = "auto"
    parallel_tool_calls: bool = True
    effort: str | None = Field(None, validation_alias=AliasPath("reasoning", "effort"))
    summary: str | None = Field(None, validation_alias=AliasPath("reasoning", "summary"))
    format: Format | None = Field(None, validation_alias=AliasPath("text", "format"))
    previous_response_id: str = ""
    stored_conversation: Any = Field(None, validation_alias="conversation")
    background: bool = False

    def declared(self, found: bool = True) -> dict[str, Declared]:
        """`found` adds those that a tool search has brought up."""
        kinds = ("additional_tools", "tool_search_output") if found else ("additional_tools",)
        later = [tool for item in self.input if item.type in kinds for tool in item.tools]
        return dict(_declared([*self.declared_tools, *later]))

    def _tools(self) -> Iterator[Json]:
        declared, upfront = self.declared(), self.declared(found=False)
        for name, each in declared.items():
            tool, deferred = each.tool, name not in upfront or (each.tool.defer_loading and "tool_search" in declared)
            syntax = f"\n\nThe input follows this grammar:\n{tool.definition}" if tool.definition else ""
            parameters = FREE_TEXT if tool.type == "custom" else tool.parameters
            yield function(name, tool.description + syntax, parameters, tool.strict, deferred)

    def conversation(self) -> Conversation:
        stateful = {"previous_response_id": self.previous_response_id, "conversation": self.stored_conversation}
        for name, value in (stateful | {"background": self.background}).items():
            if value:
                raise RequestError(f"{name} {STORED}")
        choice = self.tool_choice
        if isinstance(choice, dict):
            if choice.get("type") not in ("function", "custom"):
                raise RequestError("tool_choice can only name a function or a custom tool. Use auto or required.")
            name = _flat(str(choice.get("namespace") or ""), str(choice.get("name")))
            choice = {"type": "function", "function": {"name": name}}
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Conversation(
            messages=[*opening, *_history(self.input)],
            tools=[*self._tools()],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            constraint=self.constraint(self.format.constraint("text.format") if self.format else None),
            reasoning_effort=self.effort,
            reasoning_budget=self.reasoning_budget,
            variables=self.chat_template_kwargs,
        )
