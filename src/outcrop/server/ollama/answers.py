"""The answers of Ollama's /api/chat and /api/generate. A stream has one JSON object on each line."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from outcrop.api.generation import Chunk
from outcrop.api.reply import CallAssembler
from outcrop.engine.request import Event, Token
from outcrop.server.common.answer import Answer, Choice, Parts, Setup
from outcrop.server.common.stream import respond
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json, dump, reply
from outcrop.server.http.workers import workers_of
from outcrop.server.ollama.request import OllamaBody, OllamaChatRequest, OllamaGenerateRequest
from outcrop.server.service import service_of

NS_PER_MS = 1_000_000

router = APIRouter(route_class=JsonRoute)


def _part(body: OllamaBody, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
    """Clients match a reply to its request by the model's name, so that is sent back as it came."""
    is_chat = isinstance(body, OllamaChatRequest)
    said: Json = {"role": "assistant", "content": text} if is_chat else {"response": text}
    if thinking:
        said["thinking"] = thinking
    if calls:
        said["tool_calls"] = calls
    head = {"model": body.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    return head | ({"message": said} if is_chat else said)


class OllamaAnswer(Answer):
    """A call is sent when it is whole. One that is cut short is never sent."""

    media_type = "application/x-ndjson"
    separator = "\n"

    def __init__(self, setup: Setup, body: OllamaBody) -> None:
        n_probs = max(body.top_logprobs, 1) if body.logprobs else 0
        super().__init__(setup, body, [body.encode(setup.runtime)], n_probs)
        self._body = body
        self._assembler = CallAssembler()
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []

    def frame(self, part: Json) -> str:
        return dump(part)

    def ping(self) -> Parts:
        return [_part(self._body)]

    def translate(self, choice: Choice, event: Event, chunk: Chunk | None) -> Parts:
        if not chunk:
            return []
        self._texts.append(chunk.text)
        self._thoughts.append(chunk.reasoning)
        calls = []
        for call in self._assembler.feed(chunk.tool_calls):
            function = {"index": len(self._calls), "name": call.name, "arguments": call.arguments}
            calls.append({"id": call.id, "function": function})
            self._calls.append(calls[-1])
        part = _part(self._body, chunk.text, chunk.reasoning, calls)
        if isinstance(event, Token) and event.top and event.id not in choice.generation.request.end_tokens:
            part["logprobs"] = [self.probabilities(event, self._body.top_logprobs)]
            self._logprobs += part["logprobs"]
        return [part] if chunk.text or chunk.reasoning or calls or "logprobs" in part else []

    def end(self) -> Parts:
        return [_part(self._body) | self._ending()]

    def whole(self) -> object:
        whole = _part(self._body, "".join(self._texts), "".join(self._thoughts), self._calls) | self._ending()
        return whole | ({"logprobs": self._logprobs} if self._body.logprobs else {})

    def _ending(self) -> Json:
        (choice,) = self.choices
        timings = choice.last_chunk.timings
        assert timings
        return {
            "done": True,
            "done_reason": "length" if choice.last_chunk.finish_reason in ("limit", "context") else "stop",
            "total_duration": round(1e9 * (time.perf_counter() - choice.started)),
            "load_duration": 0,
            "prompt_eval_count": choice.prompt_tokens,
            "prompt_eval_duration": round(NS_PER_MS * timings.prompt_ms),
            "eval_count": timings.predicted_n,
            "eval_duration": round(NS_PER_MS * timings.predicted_ms),
        }


async def _load_or_unload(body: OllamaBody, request: Request) -> Response:
    service = service_of(request)
    workers = workers_of(request)
    if not body.asks_to_unload:
        async with service.using(body.model, request) as runtime:
            await workers.run(runtime.supervisor.load)
    elif loaded := await service.if_loaded(body.model, request):
        await workers.run(lambda: loaded.supervisor.unload_after(0))
    return reply(_part(body) | {"done": True, "done_reason": "unload" if body.asks_to_unload else "load"})


@router.post("/api/chat")
async def ollama_chat(body: OllamaChatRequest, request: Request) -> Response:
    return await (_load_or_unload(body, request) if body.is_empty else respond(request, OllamaAnswer, body))


@router.post("/api/generate")
async def ollama_generate(body: OllamaGenerateRequest, request: Request) -> Response:
    return await (_load_or_unload(body, request) if body.is_empty else respond(request, OllamaAnswer, body))
