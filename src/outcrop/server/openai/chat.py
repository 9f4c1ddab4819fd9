"""The answers of OpenAI's Chat Completions."""

from fastapi import APIRouter, Request, Response

from outcrop.api.generation import Chunk
from outcrop.chat.conversation import CallDelta
from outcrop.engine.request import Event, Token
from outcrop.server.common.answer import Choice, Parts, Setup
from outcrop.server.common.counting import count_tokens
from outcrop.server.common.stream import respond
from outcrop.server.common.tools import CustomInput
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json, reply
from outcrop.server.openai.chat_request import ChatRequest
from outcrop.server.openai.choices import FINISH_REASONS, ChoicesAnswer, merge

router = APIRouter(route_class=JsonRoute)


class ChatAnswer(ChoicesAnswer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"

    def __init__(self, setup: Setup, body: ChatRequest) -> None:
        self._best = body.top_logprobs or body.n_probs
        n_probs = max(self._best, 1) if body.logprobs else self._best
        super().__init__(setup, body, [setup.runtime.encode_chat(body.conversation())], n_probs)
        self._custom_names = body.custom_names()
        self._custom_inputs: dict[tuple[int, int], CustomInput] = {}  # The keys are a choice's index and a call's.
        self._uses_functions = body.uses_functions
        if self._uses_functions:
            self.finish_reasons = FINISH_REASONS | {"tool_calls": "function_call"}

    def blank(self) -> Json:
        return {"delta": {}}

    def begin(self) -> Parts:
        return [self.part(choice, {"delta": {"role": "assistant", "content": ""}}) for choice in self.choices]

    def news(self, choice: Choice, event: Event, chunk: Chunk) -> Json:
        delta: Json = {}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.text:
            delta["content"] = chunk.text
        for call in chunk.tool_calls:
            merge(delta, self._call_delta(choice, call))
        news: Json = {"delta": delta} if delta else {}
        if isinstance(event, Token) and event.top and event.id not in choice.generation.request.end_tokens:
            news["logprobs"] = {"content": [self.probabilities(event, self._best)]}
        return news

    def _call_delta(self, choice: Choice, call: CallDelta) -> Json:
        """A call's first delta has its id, type and name. A later one that adds no text is left out."""
        if call.name in self._custom_names:
            self._custom_inputs[choice.index, call.index] = CustomInput()
        custom = self._custom_inputs.get((choice.index, call.index))
        text = call.arguments
        if custom:
            text = custom.feed(text)
            if call.closed:
                text += custom.close()
        if call.name is None and not text:
            return {}
        kind = "custom" if custom else "function"
        details = {"input" if custom else "arguments": text}
        entry: Json = {"index": call.index}
        if call.name is not None:
            details = {"name": call.name} | details
            entry |= {"id": call.id, "type": kind}
        return {"function_call": details} if self._uses_functions else {"tool_calls": [entry | {kind: details}]}

    def whole(self) -> object:
        for choice in self.merged:
            message = choice.pop("delta")
            calls: dict[int, Json] = {}
            for delta in message.get("tool_calls", ()):
                merge(calls.setdefault(delta.pop("index"), {}), delta)
            if calls:
                message["tool_calls"] = [*calls.values()]
            if (calls or "function_call" in message) and not message["content"]:
                message["content"] = None
            choice["message"] = message
        return super().whole()


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    return await respond(request, ChatAnswer, body)


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens")
async def chat_input_tokens(body: ChatRequest, request: Request) -> Response:
    return reply(
        {"object": "response.input_tokens", "input_tokens": await count_tokens(request, body.model, body.conversation)}
    )
