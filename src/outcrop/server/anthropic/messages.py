"""The answers of Anthropic's Messages API."""

import json
import time
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from outcrop.server.anthropic.request import MessagesRequest
from outcrop.server.common.answer import Parts, Setup, new_id
from outcrop.server.common.blocks import Block, BlockAnswer
from outcrop.server.common.counting import count_tokens
from outcrop.server.common.stream import respond
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json, reply

SIGNATURE = "outcrop"  # Some clients drop thinking that has no signature.
PING_SECONDS = 120  # Claude Code gives up after 600 s of nothing but pings, so after this long it gets an empty delta.
STOP_REASONS = {"eos": "end_turn", "tool_calls": "tool_use", "stop": "stop_sequence"}
# For each kind of block: the type of its deltas, and their key for the new text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

router = APIRouter(route_class=JsonRoute)


def _content(block: Block, done: bool) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if done else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    # A call that was cut short is not closed for the model. `input` must be an object, so it is an empty one.
    arguments = json.loads(block.text, strict=False) if done and not block.cut else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class MessageAnswer(BlockAnswer):
    def __init__(self, setup: Setup, body: MessagesRequest) -> None:
        super().__init__(setup, body)
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": setup.model_name}
        self._last_delta_at = time.monotonic()

    def _usage(self) -> Json:
        """The three counts of input are disjoint."""
        choice = self.choice
        return {
            "input_tokens": choice.prompt_tokens - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.generation.count,
        }

    def _ending(self) -> Json:
        reason = self.choice.last_chunk.finish_reason
        return {
            "stop_reason": STOP_REASONS.get(reason, "max_tokens") if reason else None,
            "stop_sequence": self.choice.generation.text.stopped_by or None,
        }

    def begin(self) -> Parts:
        """What will be reused is not known yet, so `message_delta` gives every count again."""
        message: Json = self._envelope | {"content": [], **self._ending(), "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, done=False)}

    def added(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        self._last_delta_at = time.monotonic()
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def idle_event(self) -> Json:
        return {"type": "ping"}

    def ping(self) -> Parts:
        if time.monotonic() - self._last_delta_at < PING_SECONDS:
            return super().ping()
        return self.write(self.current.kind if self.current else "reasoning", "")

    def _totals(self) -> Json:
        return {"usage": self._usage()} | self.report(self.choice)

    def end(self) -> Parts:
        return [{"type": "message_delta", "delta": self._ending(), **self._totals()}, {"type": "message_stop"}]

    def whole(self) -> object:
        content = [_content(block, done=True) for block in self.blocks]
        return self._envelope | {"content": content, **self._ending(), **self._totals()}


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request) -> Response:
    return await respond(request, MessageAnswer, body)


@router.post("/v1/messages/count_tokens")
async def messages_count_tokens(body: MessagesRequest, request: Request) -> Response:
    return reply({"input_tokens": await count_tokens(request, body.model, body.conversation)})
