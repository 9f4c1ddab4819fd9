"""A request of Anthropic's Messages API, as a conversation."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import AliasChoices, AliasPath, Field, model_validator

from outcrop.chat.conversation import Conversation
from outcrop.server.common.body import Body, Count, Many, or_text
from outcrop.server.common.generate import ChatBody, OutputFormat
from outcrop.server.common.notices import note_skipped
from outcrop.server.common.tools import function_call, function_tool, named_choice
from outcrop.server.http.replies import Json

# Claude Code starts its system prompt with this line. It differs between requests, so nothing would be reused.
BILLING = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")
# The calls of tools that Anthropic runs, and their results, have types like server_tool_use and web_search_tool_result.
SERVER_TOOL_ENDINGS = ("_tool_use", "_tool_result")
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Source(Body):
    """Where a document or an image comes from. Only the types `text` and `content` hold text."""

    type: str = ""
    data: str = ""
    content: "Blocks" = []


class Block(Body):
    """A content block of any type. Each type uses a few of the fields."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)  # For thousands of blocks, a factory is much faster than a default.
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Blocks" = Field(default_factory=list)
    source: Source | str = ""  # A search result's source is its address.
    title: str = ""
    context: str = ""
    place: str = ""

    def note_place(self, place: str) -> None:
        """Errors call an image by its place in this request, which is not its place in the conversation."""
        self.place = place
        for number, block in enumerate(self.content):
            block.note_place(f"{place}.content[{number}]")

    @model_validator(mode="before")
    @classmethod
    def _empty_server_tools(cls, block: object) -> object:
        """Each of their results has a shape of its own, and none is read."""
        if isinstance(block, dict) and str(block.get("type")).endswith(SERVER_TOOL_ENDINGS):
            note_skipped(str(block["type"]))
            return {"type": block["type"]}
        return block

    def parts(self) -> list[Json]:
        """What the model reads of it. A type that is not text is passed on, to be refused or given a placeholder."""
        if self.type.endswith(SERVER_TOOL_ENDINGS):
            return []
        if self.type == "text":
            return [_text(self.text)]
        if self.type == "search_result":
            return self._heading() + _parts(self.content)
        if self.type == "document" and isinstance(self.source, Source):
            if self.source.type == "text":
                return [*self._heading(), _text(self.source.data)]
            if self.source.type == "content":
                return self._heading() + _parts(self.source.content)
        if self.type == "image" and isinstance(self.source, Source) and self.source.type == "base64":
            return [{"type": "image_url", "image_url": f"data:;base64,{self.source.data}", "place": self.place}]
        return [{"type": self.type, "tool_name": self.tool_name}]

    def _heading(self) -> list[Json]:
        address = self.source if isinstance(self.source, str) else ""
        labelled = {"Title": self.title, "Source": address, "Context": self.context}
        return [_text(f"{label}: {value}") for label, value in labelled.items() if value]


Blocks = Annotated[Many[Block], or_text(list[Block], type="text")]
Source.model_rebuild()
Block.model_rebuild()


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _parts(blocks: Sequence[Block]) -> list[Json]:
    return [part for block in blocks for part in block.parts()]


def _assistant_message(blocks: Sequence[Block]) -> Json:
    message: Json = {"role": "assistant", "content": "".join(block.text for block in blocks if block.type == "text")}
    thinking = "".join(block.thinking for block in blocks)
    if thinking:
        message["reasoning_content"] = thinking
    calls = [function_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
    if calls:
        message["tool_calls"] = calls
    return message


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks = []


class Tool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False
    defer_loading: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str | None = None
    budget_tokens: Count | None = None


class MessagesRequest(ChatBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: Blocks = []
    tools: Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    effort: str | None = Field(None, validation_alias=AliasPath("output_config", "effort"))
    format: OutputFormat | None = Field(
        None, validation_alias=AliasChoices(AliasPath("output_config", "format"), "output_format")
    )

    def _system(self) -> list[Json]:
        billing = BILLING.match(self.system[0].text) if self.system else None
        if not billing:
            return _parts(self.system)
        rest = billing.string[billing.end() :]
        return ([_text(rest)] if rest else []) + _parts(self.system[1:])

    def _history(self) -> Iterator[Json]:
        for number, message in enumerate(self.messages):
            for place, block in enumerate(message.content):
                if block.type in ("image", "tool_result"):
                    block.note_place(f"messages[{number}].content[{place}]")
        system = self._system()
        if system:
            yield {"role": "system", "content": system}
        for role, run in groupby(self.messages, lambda message: message.role):  # Neighbours of one role are one turn.
            blocks = [block for message in run for block in message.content]
            if role == "assistant":
                yield _assistant_message(blocks)
                continue
            for block in blocks:
                if block.type == "tool_result":
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": _parts(block.content)}
            parts = _parts([block for block in blocks if block.type != "tool_result"])
            if parts:
                yield {"role": role, "content": parts}

    def _tools(self) -> Iterator[Json]:
        # Without the search tool that Anthropic hosts, the model could never find what is deferred for it.
        findable = not any(tool.type.startswith("tool_search") for tool in self.tools)
        for tool in self.tools:
            if tool.type == "custom" or tool.input_schema:
                deferred = tool.defer_loading and findable
                yield function_tool(
                    tool.name, tool.description, tool.input_schema, strict=tool.strict, deferred=deferred
                )
            else:
                note_skipped(tool.type)

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        thinking = self.thinking
        output_format = self.format.constraint("output_config.format", always_strict=True) if self.format else None
        return Conversation(
            messages=[*self._history()],
            tools=[*self._tools()],
            tool_choice=TOOL_CHOICES.get(choice.type) or named_choice(choice.name),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            add_generation_prompt=self.add_generation_prompt,
            constraint=self.constraint(output_format),
            thinking=thinking.type != "disabled" if thinking.type else None,
            reasoning_effort=self.effort,
            reasoning_budget=self.reasoning_budget if thinking.budget_tokens is None else thinking.budget_tokens,
            variables=self.chat_template_kwargs,
        )
