"""llama.cpp's own routes for text: /completion, /infill, /apply-template, /tokenize and /detokenize."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Request, Response

from outcrop.api.generation import Chunk
from outcrop.api.prompt import Prompt
from outcrop.api.runtime import Runtime
from outcrop.chat.infill import Gap
from outcrop.engine.request import Event, Token
from outcrop.errors import RequestError
from outcrop.server.answer import Answer, Parts, Track, prompts_of
from outcrop.server.bodies import Body, Id, Json, Many, Mixed, Prompts, Sampled, either
from outcrop.server.completions import Chat
from outcrop.server.errors import long_reply, reply
from outcrop.server.intake import Intake
from outcrop.server.relay import respond
from outcrop.server.service import ready

STOP_TYPES = {"eos": "eos", "stop": "word", "limit": "limit", "context": "limit"}

router = APIRouter(route_class=Intake)


class Completion(Sampled):
    prompt: Prompts

    def encode(self, runtime: Runtime) -> Sequence[Prompt]:
        return [runtime.encode(prompt, self.constraint()) for prompt in prompts_of(self.prompt, self.n)]


class Extra(Body):
    filename: str = ""
    text: str


class Infill(Sampled):
    input_prefix: str
    input_suffix: str
    input_extra: Many[Extra] = []
    prompt: str = ""

    def encode(self, runtime: Runtime) -> Sequence[Prompt]:
        extra = [(each.filename, each.text) for each in self.input_extra]
        return [runtime.encode_infill(Gap(self.input_prefix, self.input_suffix, self.prompt, extra), self.constraint())]


class Tokenize(Body):
    content: Annotated[str | Mixed, either("text, or a list of token ids and text")] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: Many[Id] = []


class NativeAnswer(Answer):
    def __init__(self, runtime: Runtime, body: Completion | Infill, model: str) -> None:
        how, choices = body.server_options(body.n_probs), body.options(runtime)
        generations = [runtime.prepare(ids, how, **options) for ids in body.encode(runtime) for options in choices]
        super().__init__(runtime, body, model, generations)
        self._kept: list[list[Json]] = [[] for _ in generations]

    def translate(self, track: Track, event: Event, chunk: Chunk | None) -> Parts:
        extras = self.extras(track, event)
        if not chunk and (isinstance(event, Token) or not extras):  # such a token came after a stop string
            return ()
        chunk = chunk or Chunk()
        part: Json = {
            "index": track.place,
            "content": chunk.text,
            "tokens": [] if chunk.token is None else [chunk.token],
            "stop": chunk.finish_reason is not None,
            "tokens_predicted": track.generation.count,
            "tokens_evaluated": track.prompt_n,
        }
        if chunk.finish_reason:
            part |= self._ending(track, chunk.finish_reason)
        elif isinstance(event, Token) and self.asked.n_probs:
            part["completion_probabilities"] = [self.probabilities(event, self.asked.n_probs)]
        if not self.asked.stream:
            self._kept[track.place].append(part)
        return [part | extras]

    def _ending(self, track: Track, reason: str) -> Json:
        generation = track.generation
        echoed = self.asked.model_dump(include={"n_predict", "seed", "ignore_eos", "n_probs", "stream", "logit_bias"})
        return {
            "stop_type": STOP_TYPES[reason],
            "stopping_word": generation.text.stopped_by or "",
            "truncated": reason == "context",
            "tokens_cached": track.cached,
            "model": self.model,
            "generation_settings": vars(generation.request.sampling) | echoed | {"stop": generation.stops},
            "timings": track.timings(),
        }

    def whole(self) -> object:
        replies, asked = [], self.asked
        for parts in self._kept:
            replies.append(whole := parts[-1] | {"content": "".join(part["content"] for part in parts)})
            for key, wanted in (("tokens", asked.return_tokens), ("completion_probabilities", asked.n_probs)):
                if wanted:
                    whole[key] = [item for part in parts for item in part.get(key, ())]
        return replies if len(replies) > 1 else replies[0]


@router.post("/completion")
async def completion(body: Completion, request: Request) -> Response:
    return await respond(request, NativeAnswer, body)


@router.post("/infill")
async def infill(body: Infill, request: Request) -> Response:
    return await respond(request, NativeAnswer, body)


@router.post("/apply-template")
def apply_template(body: Chat, request: Request) -> Response:
    return reply({"prompt": ready(request).render(body.conversation())})


def _known(runtime: Runtime, tokens: list[int]) -> list[int]:
    if (highest := max(tokens, default=0)) >= (size := runtime.status().vocab_size):
        raise RequestError(f"Token id {highest} is outside this model's vocabulary, 0 to {size - 1}.")
    return tokens


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


@router.post("/tokenize")
def tokenize(body: Tokenize, request: Request) -> Response:
    runtime = ready(request)
    ids = _known(
        runtime, runtime.tokenize(body.content, add_special=body.add_special, parse_special=body.parse_special)
    )
    if body.with_pieces:
        pieces = {token: {"id": token, "piece": _piece(runtime.tokenizer.piece(token))} for token in set(ids)}
        return long_reply({"tokens": [pieces[token] for token in ids]})
    return reply({"tokens": ids})


@router.post("/detokenize")
def detokenize(body: Detokenize, request: Request) -> Response:
    runtime = ready(request)
    return reply({"content": runtime.tokenizer.decode(_known(runtime, body.tokens))})
