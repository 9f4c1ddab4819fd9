"""llama.cpp's own routes that generate: /completion and /infill."""

from fastapi import APIRouter, Request, Response

from outcrop.api.generation import Chunk
from outcrop.api.prompt import Prompt
from outcrop.api.runtime import Runtime
from outcrop.chat.infill import Gap
from outcrop.engine.request import Event, Token
from outcrop.server.common.answer import Answer, Choice, Parts, Setup
from outcrop.server.common.body import Body, Many
from outcrop.server.common.generate import GenerateBody, Prompts, prompts_of
from outcrop.server.common.stream import respond
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json

STOP_TYPES = {"eos": "eos", "stop": "word", "limit": "limit", "context": "limit"}

router = APIRouter(route_class=JsonRoute)


class CompletionRequest(GenerateBody):
    prompt: Prompts

    def encode(self, runtime: Runtime) -> list[Prompt]:
        return [runtime.encode(prompt, self.constraint()) for prompt in prompts_of(self.prompt, self.n)]


class OtherFile(Body):
    filename: str = ""
    text: str


class InfillRequest(GenerateBody):
    input_prefix: str
    input_suffix: str
    input_extra: Many[OtherFile] = []
    prompt: str = ""

    def encode(self, runtime: Runtime) -> list[Prompt]:
        other_files = [(file.filename, file.text) for file in self.input_extra]
        gap = Gap(self.input_prefix, self.input_suffix, self.prompt, other_files)
        return [runtime.encode_infill(gap, self.constraint())]


class NativeAnswer(Answer):
    def __init__(self, setup: Setup, body: CompletionRequest | InfillRequest) -> None:
        super().__init__(setup, body, body.encode(setup.runtime), body.n_probs)
        self._parts: list[list[Json]] = [[] for _ in self.choices]  # An unstreamed reply is made of these.

    def translate(self, choice: Choice, event: Event, chunk: Chunk | None) -> Parts:
        if isinstance(event, Token) and not chunk:  # The token came after a stop string.
            return ()
        extras = self.extras(choice, event)
        if not chunk and not extras:
            return ()
        chunk = chunk or Chunk()
        part: Json = {
            "index": choice.index,
            "content": chunk.text,
            "tokens": [] if chunk.token is None else [chunk.token],
            "stop": chunk.finish_reason is not None,
            "tokens_predicted": choice.generation.count,
            "tokens_evaluated": choice.prompt_tokens,
        }
        if chunk.finish_reason:
            part |= self._ending(choice, chunk.finish_reason)
        elif isinstance(event, Token) and self.body.n_probs:
            part["completion_probabilities"] = [self.probabilities(event, self.body.n_probs)]
        if not self.body.stream:
            self._parts[choice.index].append(part)
        return [part | extras]

    def _ending(self, choice: Choice, reason: str) -> Json:
        request = choice.generation.request
        # The biases are repeated as they were sent, since JSON has no minus infinity.
        settings = vars(request.sampling) | self.body.model_dump(
            include={"ignore_eos", "n_probs", "stream", "logit_bias", "stop"}
        )
        settings["n_predict"] = -1 if request.max_tokens is None else request.max_tokens
        return {
            "stop_type": STOP_TYPES[reason],
            "stopping_word": choice.generation.text.stopped_by or "",
            "truncated": reason == "context",
            "tokens_cached": choice.cached_tokens,
            "model": self.setup.model_name,
            "generation_settings": settings,
            "timings": choice.timings(),
        }

    def _joined(self, parts: list[Json]) -> Json:
        whole = parts[-1] | {"content": "".join(part["content"] for part in parts)}
        if self.body.return_tokens:
            whole["tokens"] = [token for part in parts for token in part["tokens"]]
        if self.body.n_probs:
            key = "completion_probabilities"
            whole[key] = [entry for part in parts for entry in part.get(key, ())]
        return whole

    def whole(self) -> object:
        replies = [self._joined(parts) for parts in self._parts]
        return replies if len(replies) > 1 else replies[0]


@router.post("/completion")
@router.post("/completions")
async def completion(body: CompletionRequest, request: Request) -> Response:
    return await respond(request, NativeAnswer, body)


@router.post("/infill")
async def infill(body: InfillRequest, request: Request) -> Response:
    return await respond(request, NativeAnswer, body)
