"""The answers of OpenAI's Responses API. `items` reads its requests."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

from outcrop.api.runtime import Runtime
from outcrop.server.answer import Block, BlockAnswer, Parts, new_id
from outcrop.server.bodies import Json
from outcrop.server.intake import Intake
from outcrop.server.items import Responses, seal
from outcrop.server.relay import respond

# For each kind of item: its id's prefix, and the stem of its events.
KINDS = {
    "reasoning": ("rs_", "reasoning_text"),
    "message": ("msg_", "output_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
    "tool_search_call": ("tsc_", ""),
}
CALLS = {"custom": "custom_tool_call", "tool_search": "tool_search_call"}

router = APIRouter(route_class=Intake)


def _free_text(arguments: str) -> str:
    """A custom tool's input, which the model writes as a function's one argument, as far as it has been written."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments, allow_partial="trailing-strings"), dict):
            return next((value for value in parsed.values() if isinstance(value, str)), "")
    return ""


class ResponseAnswer(BlockAnswer):
    def __init__(self, runtime: Runtime, body: Responses, model: str) -> None:
        super().__init__(runtime, body, model, body.conversation())
        self._declared, self._numbers, self._sent = body.declared(), itertools.count(), 0
        self._summarised = body.summary not in (None, "none")  # such clients show only a summary, so it holds it all
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": model}
        self._head |= {"parallel_tool_calls": body.parallel_tool_calls, "tool_choice": body.tool_choice, "store": False}
        self._head |= {"tools": [], "output": [], "error": None, "incomplete_details": None, "status": "in_progress"}
        self._echo = {"tools": body.tools, "instructions": body.instructions or None}

    def frame(self, part: Json) -> str:
        return super().frame(part | {"sequence_number": next(self._numbers)})

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        declared = self._declared.get(block.name)
        return CALLS.get(declared.tool.type if declared else "", "function_call")

    def _item(self, block: Block, done: bool) -> Json:
        kind, text = self._kind(block), block.text
        status = "in_progress" if not done else "incomplete" if block.cut else "completed"
        item: Json = {"id": KINDS[kind][0] + block.id, "type": kind, "status": status}
        if kind == "message":
            return item | {"role": "assistant", "content": [self._part(block)] * done}
        if kind == "reasoning":
            item |= {"summary": [self._part(block)] * (done and self._summarised)}
            whole = {"content": [{"type": "reasoning_text", "text": text}], "encrypted_content": seal(text)}
            return item | (whole if done else {"content": []})
        item["call_id"] = block.call_id
        if kind == "tool_search_call":
            arguments = json.loads(text, strict=False) if status == "completed" else {}
            return item | {"execution": "client", "arguments": arguments}
        declared = self._declared.get(block.name)
        item["name"] = declared.tool.name if declared else block.name
        if declared and declared.namespace:
            item["namespace"] = declared.namespace
        return item | ({"input": _free_text(text)} if kind == "custom_tool_call" else {"arguments": text})

    def _part(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if self._summarised else "reasoning_text", "text": block.text}

    def _names(self, block: Block) -> tuple[str, str, Json]:
        """The stems of a block's events for its part and for its text, and the fields that place them."""
        prefix, stem = KINDS[self._kind(block)]
        place = {"item_id": prefix + block.id, "output_index": block.index}
        if block.kind == "reasoning" and self._summarised:
            return "reasoning_summary_part", "reasoning_summary_text", place | {"summary_index": 0}
        return ("", stem, place) if block.kind == "call" else ("content_part", stem, place | {"content_index": 0})

    def opened(self, block: Block) -> Iterator[Json]:
        (part, _, place), self._sent = self._names(block), 0
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, False)}
        if part:
            yield {"type": f"response.{part}.added", **place, "part": self._part(block)}

    def added(self, block: Block, text: str) -> Iterator[Json]:
        _, stem, place = self._names(block)
        if stem == "custom_tool_call_input":
            text = _free_text(block.text)[self._sent :]
            self._sent += len(text)
        if stem and text:
            scores: Json = {"logprobs": []} if block.kind == "text" else {}
            yield {"type": f"response.{stem}.delta", **place, "delta": text, **scores}

    def closed(self, block: Block) -> Iterator[Json]:
        (part, stem, place), item = self._names(block), self._item(block, True)
        if part:
            scores: Json = {"logprobs": []} if block.kind == "text" else {}
            yield {"type": f"response.{stem}.done", **place, "text": block.text, **scores}
            yield {"type": f"response.{part}.done", **place, "part": self._part(block)}
        elif stem:
            said: Json = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            yield {"type": f"response.{stem}.done", **place, **said}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def pulse(self) -> Json:
        """Codex counts neither comments nor unknown events as signs of life."""
        return {"type": "response.in_progress", "response": self._head}

    def begin(self) -> Parts:
        return [{"type": "response.created", "response": self._head | self._echo}, self.pulse()]

    def fail(self, error: Json) -> Parts:
        problem = {"code": error["error"]["code"] or "invalid_prompt", "message": error["error"]["message"]}
        return [{"type": "response.failed", "response": self._head | {"status": "failed", "error": problem}}]

    def end(self) -> Parts:
        return [{"type": f"response.{(whole := self.whole())['status']}", "response": whole}]

    def whole(self) -> Json:
        track, generation = self.track, self.track.generation
        usage = {
            "input_tokens": track.prompt_n,
            "input_tokens_details": {"cached_tokens": track.cached},
            "output_tokens": generation.count,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": track.prompt_n + generation.count,
        }
        whole: Json = {"status": "completed", "output": [self._item(block, True) for block in self.blocks]}
        if track.last.finish_reason in ("limit", "context"):
            whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._head | self._echo | whole | {"usage": usage, "timings": track.timings()}


@router.post("/v1/responses")
async def responses(body: Responses, request: Request) -> Response:
    return await respond(request, ResponseAnswer, body)
