"""The answers of OpenAI's Responses API."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from outcrop.server.common.answer import Parts, Setup, new_id
from outcrop.server.common.blocks import Block, BlockAnswer
from outcrop.server.common.counting import count_tokens
from outcrop.server.common.stream import respond
from outcrop.server.common.tools import CustomInput
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json, reply
from outcrop.server.openai.responses_request import ResponsesRequest, seal
from outcrop.server.service import service_of

router = APIRouter(route_class=JsonRoute)


@dataclass(frozen=True)
class ItemKind:
    """An output item's names. Its events are like `response.<text_event>.delta` and `response.<part_event>.added`."""

    type: str
    id_prefix: str
    text_event: str = ""
    part_event: str = ""  # Only items that hold their text in a list of parts have these two.
    part_index: str = ""


MESSAGE = ItemKind("message", "msg_", "output_text", "content_part", "content_index")
REASONING = ItemKind("reasoning", "rs_", "reasoning_text", "content_part", "content_index")
SUMMARY = ItemKind("reasoning", "rs_", "reasoning_summary_text", "reasoning_summary_part", "summary_index")
FUNCTION_CALL = ItemKind("function_call", "fc_", "function_call_arguments")
CUSTOM_CALL = ItemKind("custom_tool_call", "ctc_", "custom_tool_call_input")
SEARCH_CALL = ItemKind("tool_search_call", "tsc_")
CALL_KINDS = {"custom": CUSTOM_CALL, "tool_search": SEARCH_CALL}


class ResponseAnswer(BlockAnswer):
    """Each block is an output item. A finished one is kept for references before the client can learn that it is."""

    def __init__(self, setup: Setup, body: ResponsesRequest) -> None:
        body = body.resolved(setup.account.kept_items)
        super().__init__(setup, body)
        self._declared = body.declared_tools()
        self._store = body.store
        # Clients that ask for a summary show nothing else of the reasoning, so the summary is all of it.
        self._reasoning_kind = REASONING if body.summary in (None, "none") else SUMMARY
        self._sequence_numbers = itertools.count()
        self._custom_input = CustomInput()  # It belongs to the open block.
        self._output: list[Json] = []
        self._envelope: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": setup.model_name,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.tool_choice,
            "store": False,
            "tools": [],
            "output": [],
            "error": None,
            "incomplete_details": None,
            "status": "in_progress",
        }
        self._echo = {"tools": body.tools, "instructions": body.instructions or None}  # Keep-alives leave these out.

    def frame(self, part: Json) -> str:
        return super().frame(part | {"sequence_number": next(self._sequence_numbers)})

    def _kind(self, block: Block) -> ItemKind:
        if block.kind == "text":
            return MESSAGE
        if block.kind == "reasoning":
            return self._reasoning_kind
        declared = self._declared.get(block.name)
        return CALL_KINDS.get(declared.tool.type, FUNCTION_CALL) if declared else FUNCTION_CALL

    def _part(self, block: Block) -> Json:
        kind = self._kind(block)
        if kind is MESSAGE:
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if kind is SUMMARY else "reasoning_text", "text": block.text}

    def _item(self, block: Block, status: str) -> Json:
        kind = self._kind(block)
        item: Json = {"id": kind.id_prefix + block.id, "type": kind.type, "status": status}
        done = status != "in_progress"
        if kind is MESSAGE:
            return item | {"role": "assistant", "content": [self._part(block)] if done else []}
        if block.kind == "call":
            return item | self._call_fields(block, status)
        if not done:
            return item | {"summary": [], "content": []}
        return item | {
            "summary": [self._part(block)] if kind is SUMMARY else [],
            "content": [{"type": "reasoning_text", "text": block.text}],
            "encrypted_content": seal(block.text),
        }

    def _call_fields(self, block: Block, status: str) -> Json:
        kind = self._kind(block)
        if kind is SEARCH_CALL:
            arguments = json.loads(block.text, strict=False) if status == "completed" else {}
            return {"call_id": block.call_id, "execution": "client", "arguments": arguments}
        declared = self._declared.get(block.name)
        fields = {"call_id": block.call_id, "name": declared.tool.name if declared else block.name}
        if declared and declared.namespace:
            fields["namespace"] = declared.namespace
        return fields | ({"input": self._custom_input.text} if kind is CUSTOM_CALL else {"arguments": block.text})

    def _event(self, block: Block, name: str, fields: Json) -> Json:
        """An event about a part of the block's item."""
        kind = self._kind(block)
        event = {"type": f"response.{name}", "item_id": kind.id_prefix + block.id, "output_index": block.index}
        if kind.part_index:
            event[kind.part_index] = 0
        if name.startswith(MESSAGE.text_event):
            event["logprobs"] = []
        return event | fields

    def _delta(self, block: Block, text: str) -> Iterator[Json]:
        kind = self._kind(block)
        if kind.text_event and text:
            yield self._event(block, f"{kind.text_event}.delta", {"delta": text})

    def opened(self, block: Block) -> Iterator[Json]:
        kind = self._kind(block)
        self._custom_input = CustomInput()
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if kind.part_event:
            yield self._event(block, f"{kind.part_event}.added", {"part": self._part(block)})

    def added(self, block: Block, text: str) -> Iterator[Json]:
        return self._delta(block, self._custom_input.feed(text) if self._kind(block) is CUSTOM_CALL else text)

    def closed(self, block: Block) -> Iterator[Json]:
        kind = self._kind(block)
        if kind is CUSTOM_CALL:
            yield from self._delta(block, self._custom_input.close())
        item = self._item(block, "incomplete" if block.cut else "completed")
        self._output.append(item)
        if self._store:
            self.setup.account.kept_items.keep(item)
        if kind.part_event:
            yield self._event(block, f"{kind.text_event}.done", {"text": block.text})
            yield self._event(block, f"{kind.part_event}.done", {"part": self._part(block)})
        elif kind.text_event:
            call: Json = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            yield self._event(block, f"{kind.text_event}.done", call)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def idle_event(self) -> Json:
        """Codex counts neither comments nor unknown events as signs of life."""
        return {"type": "response.in_progress", "response": self._envelope}

    def begin(self) -> Parts:
        return [{"type": "response.created", "response": self._envelope | self._echo}, self.idle_event()]

    def fail(self, error: Json) -> Parts:
        """Codex repeats a request after any code that it does not know, but not after `invalid_prompt`."""
        problem = {"code": error["error"]["code"] or "invalid_prompt", "message": error["error"]["message"]}
        return [{"type": "response.failed", "response": self._envelope | {"status": "failed", "error": problem}}]

    def end(self) -> Parts:
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _usage(self) -> Json:
        choice = self.choice
        generation = choice.generation
        caches = generation.request.cache_prompt and self.setup.runtime.config.prompt_cache > 0
        written = choice.prompt_tokens - choice.cached_tokens if caches else 0
        return {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": written},
            "output_tokens": generation.count,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": choice.prompt_tokens + generation.count,
        }

    def whole(self) -> Json:
        ending: Json = {"status": "completed", "output": self._output, "usage": self._usage()}
        if self.choice.last_chunk.finish_reason in ("limit", "context"):
            ending |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._envelope | self._echo | ending | self.report(self.choice)


@router.post("/v1/responses")
@router.post("/responses")
async def responses(body: ResponsesRequest, request: Request) -> Response:
    return await respond(request, ResponseAnswer, body)


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens")
async def responses_input_tokens(body: ResponsesRequest, request: Request) -> Response:
    kept = service_of(request).account(request).kept_items
    count = await count_tokens(request, body.model, lambda: body.resolved(kept).conversation())
    return reply({"object": "response.input_tokens", "input_tokens": count})
