"""What an API's adapter is: it prepares a request's generations, and words their events as its own."""

import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from outcrop.api.generation import Chunk, Generation, speeds
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Conversation
from outcrop.engine.request import Event, Progress, Timings, Token
from outcrop.errors import RequestError
from outcrop.server.bodies import MAX_ANSWERS, Json, Sampled
from outcrop.server.errors import dump

LOWEST_LOGPROB = -3.4028235e38  # JSON has no infinity
Parts = Iterable[Json | str]  # of a stream: events, or lines to be sent as they are


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else LOWEST_LOGPROB


def prompts_of(prompt: str | Sequence[Any], answers: int) -> Sequence[Any]:
    """A list that holds a token id is one prompt; any other list is several."""
    if isinstance(prompt, str) or not prompt or any(isinstance(part, int) for part in prompt):
        return [prompt]
    if len(prompt) * answers > MAX_ANSWERS:
        raise RequestError(f"A request takes at most {MAX_ANSWERS} prompts, times n. Send several requests.")
    return prompt


class Track:
    """One generation, and what is known of it so far."""

    def __init__(self, generation: Generation, place: int) -> None:
        self.generation, self.place, self.prompt_n = generation, place, len(generation.request.prompt)
        self.progress, self.last = Progress(0, self.prompt_n), Chunk()
        self.started, self.first = time.perf_counter(), 0.0

    def feed(self, event: Event) -> Chunk | None:
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Token):
            self.first = self.first or time.perf_counter()
        self.last = (chunk := self.generation.feed(event)) or self.last
        return chunk

    @property
    def cached(self) -> int:
        return self.last.timings.cache_n if self.last.timings else self.progress.cached

    def timings(self) -> Json:
        """The engine reports at the end. Until then they go by the server's clock."""
        prompt_ms, predicted_ms = 1e3 * (self.first - self.started), 1e3 * (time.perf_counter() - self.first)
        read, count = self.prompt_n - self.cached, self.generation.count
        timings, rates = self.last.timings or Timings(read, prompt_ms, count, predicted_ms, self.cached), Json()
        for part, speed in zip(("prompt", "predicted"), speeds(timings), strict=True):
            rates |= {f"{part}_per_token_ms": speed and 1e3 / speed, f"{part}_per_second": speed}
        return vars(timings) | rates


class Answer:
    """Built on a worker thread. An unstreamed reply is made by the code that streams, so the two cannot differ."""

    def __init__(self, runtime: Runtime, body: Sampled, model: str, generations: Iterable[Generation]) -> None:
        self.runtime, self.asked, self.model, self.created = runtime, body, model, int(time.time())
        self.tracks = [Track(generation, place) for place, generation in enumerate(generations)]

    def begin(self) -> Parts:
        return ()

    def translate(self, track: Track, event: Event, chunk: Chunk | None) -> Parts:
        raise NotImplementedError

    def end(self) -> Parts:
        return ()

    def whole(self) -> object:
        raise NotImplementedError

    def ping(self) -> Parts:
        """What keeps this API's clients waiting."""
        return [f": read {self.tracks[0].progress.processed} of {self.tracks[0].prompt_n} prompt tokens"]

    def fail(self, error: Json) -> Parts:
        return [error]

    def frame(self, part: Json) -> str:
        return f"data: {dump(part)}"

    def extras(self, track: Track, event: Event) -> Json:
        """The fields that llama.cpp adds to a stream, where the request has asked for them."""
        if isinstance(event, Progress) and self.asked.return_progress:
            progress = {"total": event.total, "cache": event.cached, "processed": event.processed}
            return {"prompt_progress": progress | {"time_ms": round(1e3 * (time.perf_counter() - track.started))}}
        if isinstance(event, Token) and self.asked.timings_per_token and self.asked.stream:
            return {"timings": track.timings()}
        return {}

    def probabilities(self, token: Token, best: int) -> Json:
        def one(token: int, logprob: float | None) -> Json:
            piece = self.runtime.tokenizer.piece(token)
            return {"id": token, "token": piece.decode(errors="replace"), "bytes": [*piece], "logprob": finite(logprob)}

        return one(token.id, token.logprob) | {"top_logprobs": [one(*pair) for pair in token.top[:best]]}


@dataclass
class Block:
    """A stretch of reasoning, a stretch of text, or one tool call's arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    cut: bool = False  # the answer ended inside it
    id: str = field(default_factory=lambda: new_id(""))


class BlockAnswer(Answer):
    """For the APIs whose one answer is a list of blocks, each of which is opened, filled and closed in turn."""

    def __init__(self, runtime: Runtime, body: Sampled, model: str, conversation: Conversation) -> None:
        if body.n > 1:
            raise RequestError("n must be 1, since this API has no place for more answers. Use /v1/chat/completions.")
        generation = runtime.prepare(
            runtime.encode_chat(conversation), body.server_options(), **body.options(runtime)[0]
        )
        super().__init__(runtime, body, model, [generation])
        self.track, self.blocks = self.tracks[0], list[Block]()
        self.current: Block | None = None

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def added(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def pulse(self) -> Json:
        """An event that says nothing new."""
        raise NotImplementedError

    def frame(self, part: Json) -> str:
        return f"event: {part['type']}\ndata: {dump(part)}"

    def ping(self) -> Parts:
        return [self.pulse()]

    def translate(self, track: Track, event: Event, chunk: Chunk | None) -> Parts:
        parts = [*self._take(chunk)] if chunk else []
        if extras := self.extras(track, event):
            parts.append((parts.pop() if parts else self.pulse()) | extras)
        return parts

    def _take(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.reasoning:
            yield from self.write("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self.write("text", chunk.text)
        for call in chunk.tool_calls:
            if call.name is not None:
                yield from self._open(Block("call", len(self.blocks), call.id or "", call.name, cut=True))
            if call.arguments:
                yield from self.write("call", call.arguments)
            if call.closed and self.current:
                self.current.cut = False
                yield from self._close()
        if chunk.finish_reason and self.current:
            self.current.cut |= chunk.finish_reason in ("limit", "context")
            yield from self._close()

    def write(self, kind: Literal["reasoning", "text", "call"], text: str) -> Iterator[Json]:
        if not self.current or self.current.kind != kind:
            yield from self._open(Block(kind, len(self.blocks)))
        self.blocks[-1].text += text
        yield from self.added(self.blocks[-1], text)

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        self.current = block
        yield from self.opened(block)

    def _close(self) -> Iterator[Json]:
        block, self.current = self.current, None
        if block:
            yield from self.closed(block)
