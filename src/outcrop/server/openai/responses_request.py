"""A request of OpenAI's Responses API: its items and its kinds of tool, as a conversation."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, Field

from outcrop.chat.conversation import Conversation
from outcrop.errors import RequestError
from outcrop.server.common.body import Body, Many, either, or_text
from outcrop.server.common.generate import ChatBody, OutputFormat
from outcrop.server.common.notices import note_skipped
from outcrop.server.common.tools import custom_call, custom_tool, function_call, function_tool
from outcrop.server.http.guard import MAX_BODY
from outcrop.server.http.replies import Json
from outcrop.server.openai.kept import KeptItems
from outcrop.server.openai.tool_choice import CLIENT_TOOLS, ToolChoice, flat_name, read_tool_choice

SEAL = "outcrop1:"
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
CALL_ITEMS = ("function_call", "custom_tool_call", "tool_search_call")
OUTPUT_ITEMS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def seal(reasoning: str) -> str:
    """Some clients send back nothing of the reasoning but this. It is no secret, so it is only encoded."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str) -> str:
    """What another server has sealed gives nothing."""
    with suppress(ValueError):
        if sealed.startswith(SEAL):
            return base64.b64decode(sealed.removeprefix(SEAL)).decode()
    return ""


class Part(Body):
    type: str
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: Any = None

    def in_conversation(self, place: str) -> Json:
        if self.type in TEXT_PARTS:
            return {"type": "text", "text": self.text}
        return {"type": self.type, "image_url": self.image_url, "place": place}


Content = Annotated[Many[Part], or_text(list[Part], type="text")]


def _parts(content: Sequence[Part], field: str) -> list[Json]:
    return [part.in_conversation(f"{field}[{number}]") for number, part in enumerate(content)]


class Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    grammar: str = Field("", validation_alias=AliasPath("format", "definition"))  # A custom tool may have one.
    execution: str = ""  # A tool search says who carries it out.
    tools: Many["Tool"] = []  # A namespace holds others.


@dataclass(frozen=True)
class DeclaredTool:
    tool: Tool
    namespace: str


def _declared(tools: Sequence[Tool], namespace: str = "") -> Iterator[tuple[str, DeclaredTool]]:
    """Each tool that the client can run, under the one name that the model knows it by."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _declared(tool.tools, tool.name)
        elif tool.type in CLIENT_TOOLS:
            yield flat_name(namespace, tool.name), DeclaredTool(tool, namespace)
        elif tool.type == "tool_search" and tool.execution == "client":
            yield "tool_search", DeclaredTool(tool, "")
        else:
            note_skipped(tool.type)


class Item(Body):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    # A history can have thousands of items, and pydantic calls a factory much faster than it copies a default.
    content: Content = Field(default_factory=list)
    summary: Many[Part] = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Annotated[str | Json, either("JSON text")] = "{}"
    input: str = ""
    output: Content = Field(default_factory=list)
    tools: Many[Tool] = Field(default_factory=list)

    @property
    def is_reference(self) -> bool:
        """A reference may leave its type out."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def call(self) -> Json:
        name = "tool_search" if self.type == "tool_search_call" else flat_name(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return custom_call(self.call_id, name, self.input)
        return function_call(self.call_id, name, self.arguments)


def _history(items: Sequence[Item]) -> list[Json]:
    messages: list[Json] = []

    def assistant() -> Json:
        """The items of one answer are one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for number, item in enumerate(items):
        if item.type == "reasoning":
            text = _unseal(item.encrypted_content) or "".join(part.text for part in item.content or item.summary)
            assistant().setdefault("reasoning_content", []).append(text)
        elif item.type == "message" and item.role == "assistant":
            assistant()["content"] += [part.text for part in item.content]
        elif item.type == "message":
            messages.append({"role": item.role, "content": _parts(item.content, f"input[{number}].content")})
        elif item.type in CALL_ITEMS:
            assistant().setdefault("tool_calls", []).append(item.call())
        elif item.type in OUTPUT_ITEMS:
            found = [{"type": "tool_reference", "tool_name": name} for name, _ in _declared(item.tools)]
            output = _parts(item.output, f"input[{number}].output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output + found})
        elif item.type != "additional_tools":
            note_skipped(item.type)
    for message in messages:  # Texts are joined only now, since adding to one again and again takes quadratic time.
        if message["role"] == "assistant":
            message.update({key: "".join(message[key]) for key in ("content", "reasoning_content") if key in message})
    return messages


class ResponsesRequest(ChatBody):
    input: Annotated[Many[Item], or_text(list[Item], key="content"), Field(min_length=1)]
    instructions: str = ""
    tools: Many[Json] = []  # The response repeats them as they were written.
    read_tools: Many[Tool] = Field([], validation_alias="tools")
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    effort: str | None = Field(None, validation_alias=AliasPath("reasoning", "effort"))
    summary: str | None = Field(None, validation_alias=AliasPath("reasoning", "summary"))
    format: OutputFormat | None = Field(None, validation_alias=AliasPath("text", "format"))
    store: bool = True
    previous_response_id: str = ""
    stored_conversation: Any = Field(None, validation_alias="conversation")
    background: bool = False

    def resolved(self, kept: KeptItems) -> Self:
        """A copy with each `item_reference` replaced by its item."""
        items = []
        size = 0
        for item in self.input:
            if not item.is_reference:
                items.append(item)
                continue
            text = kept.find(item.id)
            if text is None:
                raise RequestError(
                    f"The item_reference {item.id[:80]!r} is not known: the server keeps only recent items, and only "
                    "until it restarts. Set store to false, so that the client sends whole items."
                )
            size += len(text)
            if size > MAX_BODY:
                raise RequestError(f"The items referred to are over {MAX_BODY >> 20} MiB together. Send fewer.")
            items.append(Item.model_validate(json.loads(text)))
        return self.model_copy(update={"input": items})

    def declared_tools(self, with_found: bool = True) -> dict[str, DeclaredTool]:
        """`with_found` adds those that a tool search has brought up."""
        kinds = ("additional_tools", "tool_search_output") if with_found else ("additional_tools",)
        later = [tool for item in self.input if item.type in kinds for tool in item.tools]
        return dict(_declared([*self.read_tools, *later]))

    def _tools(self) -> Iterator[Json]:
        declared = self.declared_tools()
        from_the_start = self.declared_tools(with_found=False)
        for name, each in declared.items():
            tool = each.tool
            deferred = name not in from_the_start or (tool.defer_loading and "tool_search" in declared)
            if tool.type == "custom":
                yield custom_tool(name, tool.description, tool.grammar, deferred=deferred)
            else:
                yield function_tool(name, tool.description, tool.parameters, strict=tool.strict, deferred=deferred)

    def conversation(self) -> Conversation:
        stateful = {
            "previous_response_id": self.previous_response_id,
            "conversation": self.stored_conversation,
            "background": self.background,
        }
        for name, value in stateful.items():
            if value:
                raise RequestError(
                    f"{name} needs stored responses, and this server keeps none. Send the whole history in input."
                )
        chosen = read_tool_choice(self.tool_choice)
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Conversation(
            messages=[*opening, *_history(self.input)],
            tools=[*self._tools()],
            tool_choice=chosen.choice,
            allowed_tools=chosen.allowed,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            constraint=self.constraint(self.format.constraint("text.format") if self.format else None),
            reasoning_effort=self.effort,
            reasoning_budget=self.reasoning_budget,
            variables=self.chat_template_kwargs,
        )
