"""llama.cpp's own routes: /completion, /tokenize and /detokenize."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from outcrop.api.generation import Chunk, Generation, speeds
from outcrop.api.runtime import AnswerOptions, Runtime
from outcrop.engine.request import Event, Progress, Timings, Token
from outcrop.errors import OutcropError, RequestError
from outcrop.server.bodies import Completion, Detokenize, Tokenize
from outcrop.server.errors import describe, dump, reply
from outcrop.server.relay import Relay, ready

MAX_PROMPTS = 256
RANDOM_SEEDS = (-1, 2**32 - 1)
STOP_TYPES = {"eos": "eos", "stop": "word", "limit": "limit", "context": "limit"}
LOWEST_LOGPROB = -3.4028235e38  # JSON has no infinity
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy holds the stream back
Json = dict[str, Any]

router = APIRouter()


def _biases(runtime: Runtime, body: Completion) -> dict[int, float]:
    """Text stands for each of its tokens. In OpenAI's form, an object, a key of digits is an id."""
    pairs = body.logit_bias
    if isinstance(pairs, dict):
        pairs = [(int(key) if re.fullmatch("[0-9]{1,9}", key) else key, bias) for key, bias in pairs.items()]
    return {
        token: -math.inf if bias is False else bias
        for key, bias in pairs
        for token in runtime.encode([key], add_special=False, parse_special=False)
    }


def _is_batch(prompt: str | Sequence[object]) -> bool:
    """A list that holds a token id is one prompt; any other list is several."""
    return not isinstance(prompt, str) and bool(prompt) and not any(isinstance(part, int) for part in prompt)


def _prepare(runtime: Runtime, body: Completion) -> list[Generation]:
    if body.grammar or body.json_schema is not None:
        field = "grammar" if body.grammar else "json_schema"
        raise RequestError(f"{field} is not supported: Outcrop cannot constrain its output. Remove the field.")
    if body.n_cmpl != 1:
        raise RequestError("n_cmpl must be 1. For several answers, repeat the prompt in a list.")
    prompts: Any = body.prompt if _is_batch(body.prompt) else [body.prompt]
    if len(prompts) > MAX_PROMPTS:
        raise RequestError(f"A request takes at most {MAX_PROMPTS} prompts. Send several requests.")
    options: Any = body.model_dump(include=set(AnswerOptions.__annotations__) - {"logit_bias"}) | {
        "max_tokens": body.n_predict if body.n_predict >= 0 else None,
        "seed": None if body.seed in RANDOM_SEEDS else body.seed,
        "logit_bias": _biases(runtime, body),
    }
    for name in ("temperature", "top_k"):  # clients send -1 for greedy, and for off
        options[name] = options[name] and max(options[name], 0)
    slot = None if body.id_slot < 0 else body.id_slot
    return [runtime.prepare(runtime.encode(prompt), body.n_probs, slot, **options) for prompt in prompts]


def _timings(timings: Timings) -> Json:
    rates: Json = {}
    for part, speed in zip(("prompt", "predicted"), speeds(timings), strict=True):
        rates |= {f"{part}_per_token_ms": speed and 1e3 / speed, f"{part}_per_second": speed}
    return vars(timings) | rates


class Answer:
    """One prompt's events, in llama.cpp's shapes."""

    def __init__(self, runtime: Runtime, body: Completion, generation: Generation, place: int) -> None:
        self.runtime, self.body, self.generation, self.place = runtime, body, generation, place
        self.prompt_n, self.cached = len(generation.request.prompt), 0
        self.started, self.first = time.perf_counter(), 0.0

    def translate(self, event: Event) -> Json | None:
        if isinstance(event, Progress):
            self.cached = event.cached
        if isinstance(event, Progress) and self.body.return_progress:
            elapsed = round(1e3 * (time.perf_counter() - self.started))
            progress = {"total": event.total, "cache": event.cached, "processed": event.processed, "time_ms": elapsed}
            return self._part(Chunk()) | {"prompt_progress": progress}
        if not (chunk := self.generation.feed(event)):
            return None
        part = self._part(chunk)
        if not isinstance(event, Token):
            return part | self._ending(chunk)
        if self.body.n_probs:
            best = [self._probability(*pair) for pair in event.top]
            own = self._probability(event.id, event.logprob or 0.0)
            part["completion_probabilities"] = [own | {"top_logprobs": best}]
        if self.body.timings_per_token and self.body.stream:  # by the server's clock: the engine reports at the end
            now = time.perf_counter()
            self.first = self.first or now
            prompt_ms, predicted_ms = 1e3 * (self.first - self.started), 1e3 * (now - self.first)
            read = self.prompt_n - self.cached
            part["timings"] = _timings(Timings(read, prompt_ms, self.generation.count, predicted_ms, self.cached))
        return part

    def _part(self, chunk: Chunk) -> Json:
        return {
            "index": self.place,
            "content": chunk.text,
            "tokens": [] if chunk.token is None else [chunk.token],
            "stop": chunk.finish_reason is not None,
            "tokens_predicted": self.generation.count,
            "tokens_evaluated": self.prompt_n,
        }

    def _probability(self, token: int, logprob: float) -> Json:
        piece = self.runtime.tokenizer.piece(token)
        logprob = logprob if math.isfinite(logprob) else LOWEST_LOGPROB
        return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

    def _ending(self, chunk: Chunk) -> Json:
        assert chunk.finish_reason and chunk.timings
        echoed = self.body.model_dump(include={"n_predict", "seed", "ignore_eos", "n_probs", "stream", "logit_bias"})
        return {
            "stop_type": STOP_TYPES[chunk.finish_reason],
            "stopping_word": self.generation.text.stopped_by or "",
            "truncated": chunk.finish_reason == "context",
            "tokens_cached": chunk.timings.cache_n,
            "model": self.runtime.name,
            "generation_settings": vars(self.generation.request.sampling) | echoed | {"stop": self.generation.stops},
            "timings": _timings(chunk.timings),
        }

    def join(self, parts: list[Json]) -> Json:
        """The unstreamed reply, made of the streamed one so that the two cannot differ."""
        whole = parts[-1] | {"content": "".join(part["content"] for part in parts)}
        for key, wanted in (("tokens", self.body.return_tokens), ("completion_probabilities", self.body.n_probs)):
            if wanted:
                whole[key] = [item for part in parts for item in part.get(key, ())]
        return whole


async def _stream(relay: Relay, answers: list[Answer]) -> AsyncIterator[str]:
    try:
        async for place, event in relay:
            if part := answers[place].translate(event):
                yield f"data: {dump(part)}\n\n"
    except OutcropError as error:
        yield f"data: {dump(describe(error))}\n\n"


@router.post("/completion")
async def completion(body: Completion, request: Request) -> Response:
    runtime = ready(request)
    generations = await asyncio.to_thread(_prepare, runtime, body)
    answers = [Answer(runtime, body, generation, place) for place, generation in enumerate(generations)]
    relay = Relay(generations, request)
    if body.stream:
        return StreamingResponse(_stream(relay, answers), headers=UNBUFFERED, media_type="text/event-stream")
    parts: list[list[Json]] = [[] for _ in answers]
    async for place, event in relay:
        if part := answers[place].translate(event):
            parts[place].append(part)
    replies = list(map(Answer.join, answers, parts))
    return reply(replies if len(replies) > 1 else replies[0])


def _known(runtime: Runtime, tokens: list[int]) -> list[int]:
    if (highest := max(tokens, default=0)) >= (size := runtime.scheduler.vocab_size):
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
    ids = _known(runtime, runtime.encode(body.content, add_special=body.add_special, parse_special=body.parse_special))
    if body.with_pieces:
        return reply({"tokens": [{"id": token, "piece": _piece(runtime.tokenizer.piece(token))} for token in ids]})
    return reply({"tokens": ids})


@router.post("/detokenize")
def detokenize(body: Detokenize, request: Request) -> Response:
    runtime = ready(request)
    return reply({"content": runtime.tokenizer.decode(_known(runtime, body.tokens))})
