"""What an API's adapter is: it prepares a request's generations, and words their events as its own."""

import math
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from outcrop.api.generation import Chunk, Generation, speeds
from outcrop.api.options import ServerOptions
from outcrop.api.prompt import Prompt
from outcrop.api.runtime import Runtime
from outcrop.engine.request import Event, Progress, Timings, Token
from outcrop.server.common.generate import GenerateBody
from outcrop.server.http.replies import Json, dump
from outcrop.server.service import Account

LOWEST_LOGPROB = -3.4028235e38  # JSON has no infinity.
Parts = Iterable[Json | str]  # A part of a stream is an event, or a line that is sent as it is.


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else LOWEST_LOGPROB


@dataclass(frozen=True)
class Setup:
    """What an answer needs besides its request's body."""

    runtime: Runtime
    model_name: str
    account: Account
    default_max_tokens: int | None


class Choice:
    """One of a request's generations, and what is known of it so far. Only the event loop feeds it."""

    def __init__(self, generation: Generation, index: int) -> None:
        self.generation = generation
        self.index = index
        self.prompt_tokens = len(generation.request.prompt)
        self.progress = Progress(0, self.prompt_tokens)
        self.last_chunk = Chunk()
        self.started = time.perf_counter()
        self._first_token_at = 0.0

    def feed(self, event: Event) -> Chunk | None:
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Token) and not self._first_token_at:
            self._first_token_at = time.perf_counter()
        chunk = self.generation.feed(event)
        if chunk:
            self.last_chunk = chunk
        return chunk

    @property
    def cached_tokens(self) -> int:
        timings = self.last_chunk.timings
        return timings.cache_n if timings else self.progress.cached

    def timings(self) -> Json:
        """The engine reports at the end. Until then they go by the server's clock."""
        timings = self.last_chunk.timings or Timings(
            prompt_n=self.prompt_tokens - self.cached_tokens,
            prompt_ms=1e3 * (self._first_token_at - self.started),
            predicted_n=self.generation.count,
            predicted_ms=1e3 * (time.perf_counter() - self._first_token_at),
            cache_n=self.cached_tokens,
        )
        fields = dict(vars(timings))
        for part, speed in zip(("prompt", "predicted"), speeds(timings), strict=True):
            fields[f"{part}_per_token_ms"] = 1e3 / speed if speed else 0.0
            fields[f"{part}_per_second"] = speed
        return fields


class Answer:
    """Owns a request's choices: `n` for each prompt, in the prompts' order.

    A worker thread builds it. The event loop then calls `begin`, `translate` for each event, and `end` or `fail`. An
    unstreamed reply goes through those too before `whole` is called, so that it cannot differ from a streamed one.
    """

    media_type = "text/event-stream"
    separator = "\n\n"  # It ends each part of a stream.

    def __init__(
        self, setup: Setup, body: GenerateBody, prompts: Sequence[Prompt], n_probs: int = 0, score_prompt: bool = False
    ) -> None:
        self.setup = setup
        self.body = body
        self.created = int(time.time())
        slot = None if body.id_slot < 0 else body.id_slot
        server = ServerOptions(scope=setup.account.scope, slot=slot, n_probs=n_probs, score_prompt=score_prompt)
        options = body.answer_options(setup.runtime, setup.default_max_tokens)
        generations = [setup.runtime.prepare(prompt, server, **each) for prompt in prompts for each in options]
        self.choices = [Choice(generation, index) for index, generation in enumerate(generations)]

    def begin(self) -> Parts:
        return ()

    def translate(self, choice: Choice, event: Event, chunk: Chunk | None) -> Parts:
        raise NotImplementedError

    def end(self) -> Parts:
        return ()

    def fail(self, error: Json) -> Parts:
        return [error]

    def whole(self) -> object:
        raise NotImplementedError

    def ping(self) -> Parts:
        """What keeps this API's clients waiting."""
        first = self.choices[0]
        return [f": read {first.progress.processed} of {first.prompt_tokens} prompt tokens"]

    def frame(self, part: Json) -> str:
        """An event as the lines of a stream."""
        return f"data: {dump(part)}"

    def report(self, choice: Choice) -> Json:
        """The fields that Outcrop adds to the end of an answer of OpenAI's or Anthropic's."""
        return {"timings": choice.timings(), "seed": choice.generation.request.sampling.seed}

    def extras(self, choice: Choice, event: Event) -> Json:
        """The fields that llama.cpp adds to a stream, where the request has asked for them."""
        if isinstance(event, Progress) and self.body.return_progress:
            time_ms = round(1e3 * (time.perf_counter() - choice.started))
            progress = {"total": event.total, "cache": event.cached, "processed": event.processed, "time_ms": time_ms}
            return {"prompt_progress": progress}
        if isinstance(event, Token) and self.body.timings_per_token and self.body.stream:
            return {"timings": choice.timings()}
        return {}

    def probabilities(self, token: Token, best: int) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            piece = self.setup.runtime.tokenizer.piece(token_id)
            text = piece.decode(errors="replace")
            return {"id": token_id, "token": text, "bytes": [*piece], "logprob": finite(logprob)}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top[:best]]}
