"""Anthropic's Messages API."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, AliasPath, Field

from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Conversation
from outcrop.server.answer import Block, BlockAnswer, Parts, new_id
from outcrop.server.bodies import Body, Format, Int, Json, Many, Spoken, function, or_text, skip_tool
from outcrop.server.errors import reply
from outcrop.server.intake import Intake
from outcrop.server.relay import respond
from outcrop.server.service import ready

BILLING = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")  # differs between requests, so nothing would be reused
SIGNATURE = "outcrop"  # some clients drop thinking that has none
PING_SECONDS = 120  # Claude Code gives up after 600 s of nothing but pings
REASONS = {"eos": "end_turn", "tool_calls": "tool_use", "stop": "stop_sequence"}
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

router = APIRouter(route_class=Intake)


class Piece(Body):
    """Something to be read."""

    type: str
    text: str = ""
    tool_name: str = ""
    source: Any = None

    def part(self) -> Json:
        source = self.source if self.type == "document" and isinstance(self.source, dict) else {}
        if source.get("type") == "text":
            return {"type": "text", "text": source.get("data")}
        return {"type": self.type} | ({"text": self.text} if self.type == "text" else {"tool_name": self.tool_name})


Pieces = Annotated[Many[Piece], or_text(list[Piece], type="text")]


class Content(Piece):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Pieces = []


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Content], or_text(list[Content], type="text")] = []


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
    budget_tokens: Annotated[Int, Field(ge=0)] | None = None


def _said(blocks: Sequence[Content]) -> Json:
    calls = [
        {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if block.type == "tool_use"
    ]
    said: Json = {"role": "assistant", "content": "".join(block.text for block in blocks if block.type == "text")}
    if thinking := "".join(block.thinking for block in blocks):
        said["reasoning_content"] = thinking
    return said | ({"tool_calls": calls} if calls else {})


class Messages(Spoken):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: Pieces = []
    tools: Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    effort: str | None = Field(None, validation_alias=AliasPath("output_config", "effort"))
    format: Format | None = Field(
        None, validation_alias=AliasChoices(AliasPath("output_config", "format"), "output_format")
    )

    def _history(self) -> Iterator[Json]:
        system = [piece.part() for piece in self.system]
        if system and (billing := BILLING.match(text := self.system[0].text)):
            system[:1] = [{"type": "text", "text": rest}] if (rest := text[billing.end() :]) else []
        if system:
            yield {"role": "system", "content": system}
        for role, run in groupby(self.messages, lambda message: message.role):  # neighbours of one role are one turn
            blocks = [block for message in run for block in message.content]
            if role == "assistant":
                yield _said(blocks)
                continue
            for block in blocks:
                if block.type == "tool_result":
                    content = [piece.part() for piece in block.content]
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            if parts := [block.part() for block in blocks if block.type != "tool_result"]:
                yield {"role": role, "content": parts}

    def _tools(self) -> Iterator[Json]:
        # Without the search tool that Anthropic hosts, the model could never find what is deferred for it.
        findable = not any(tool.type.startswith("tool_search") for tool in self.tools)
        for tool in self.tools:
            if tool.type == "custom" or tool.input_schema:
                deferred = tool.defer_loading and findable
                yield function(tool.name, tool.description, tool.input_schema, tool.strict, deferred)
            else:
                skip_tool(tool.type)

    def conversation(self) -> Conversation:
        choice, thinking = self.tool_choice, self.thinking
        return Conversation(
            messages=[*self._history()],
            tools=[*self._tools()],
            tool_choice=CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            constraint=self.constraint(self.format.constraint("output_config.format") if self.format else None),
            thinking=thinking.type != "disabled" if thinking.type else None,
            reasoning_effort=self.effort,
            reasoning_budget=self.reasoning_budget if thinking.budget_tokens is None else thinking.budget_tokens,
            variables=self.chat_template_kwargs,
        )


def _content(block: Block, whole: bool) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text * whole, "signature": SIGNATURE * whole}
    if block.kind == "text":
        return {"type": "text", "text": block.text * whole}
    # A call that was cut short is not closed for the model: `input` must be an object, so it is an empty one.
    arguments = json.loads(block.text, strict=False) if whole and not block.cut else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class MessageAnswer(BlockAnswer):
    def __init__(self, runtime: Runtime, body: Messages, model: str) -> None:
        super().__init__(runtime, body, model, body.conversation())
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._spoke = time.monotonic()

    def _usage(self) -> Json:
        """The three counts of input are disjoint."""
        track = self.track
        cache = {"cache_read_input_tokens": track.cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": track.prompt_n - track.cached, **cache, "output_tokens": track.generation.count}

    def _ending(self) -> Json:
        reason = self.track.last.finish_reason
        stop_reason = reason and REASONS.get(reason, "max_tokens")
        return {"stop_reason": stop_reason, "stop_sequence": self.track.generation.text.stopped_by or None}

    def begin(self) -> Parts:
        """What will be reused is not known yet, so `message_delta` gives every count again."""
        message: Json = self._head | {"content": [], **self._ending(), "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, whole=False)}

    def added(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        self._spoke = time.monotonic()
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def pulse(self) -> Json:
        return {"type": "ping"}

    def ping(self) -> Parts:
        if time.monotonic() - self._spoke < PING_SECONDS:
            return super().ping()
        return self.write(self.current.kind if self.current else "reasoning", "")

    def _totals(self) -> Json:
        return {"usage": self._usage(), "timings": self.track.timings()}

    def end(self) -> Parts:
        return [{"type": "message_delta", "delta": self._ending(), **self._totals()}, {"type": "message_stop"}]

    def whole(self) -> object:
        content = [_content(block, whole=True) for block in self.blocks]
        return self._head | {"content": content, **self._ending(), **self._totals()}


@router.post("/v1/messages")
async def messages(body: Messages, request: Request) -> Response:
    return await respond(request, MessageAnswer, body)


@router.post("/v1/messages/count_tokens")
def count_tokens(body: Messages, request: Request) -> Response:
    return reply({"input_tokens": ready(request).count(body.conversation())})
