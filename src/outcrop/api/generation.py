"""One answer: the engine's token events become text. Whoever reads the answer does this work, never the engine."""

import codecs
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Literal

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.parser import Parser
from outcrop.chat.answer.stops import TextStream
from outcrop.chat.conversation import CallDelta
from outcrop.chat.tokenizer import Tokenizer
from outcrop.engine.request import Event, Failed, Progress, Request, Scored, Timings, Token
from outcrop.errors import OutcropError

Emit = Callable[[Event], None]


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One step of an answer. The last has no token, and is the only one with a finish reason and timings.

    Within a chunk, reasoning comes before text, and text before tool calls. The last can hold any of them too.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[CallDelta, ...] = ()
    token: int | None = None
    finish_reason: Literal["eos", "tool_calls", "stop", "limit", "context"] | None = None
    timings: Timings | None = None


class Generation:
    """`start` it, then `feed` it each event that the engine emits, until a chunk has a finish reason.

    `count` is the tokens so far, `reasoning_tokens` those of them that were reasoning, `text.stopped_by` the stop
    string that ended it, and `len(request.prompt)` the prompt's tokens. `Progress` and `Scored` give no chunk.
    """

    def __init__(
        self,
        request: Request,
        stops: Sequence[str],
        tokenizer: Tokenizer,
        submit: Callable[[Request, Emit], Callable[[], None]],
        expected: AnswerFormat,
    ) -> None:
        self.request, self.stops, self.count = request, stops, 0
        self.text, self.reasoning_tokens = TextStream(stops), 0
        self._tokenizer, self._submit = tokenizer, submit
        self._decoder, self._parser = codecs.getincrementaldecoder("utf-8")(errors="replace"), Parser(expected)
        self._cancel: Callable[[], None] | None = None

    def start(self, emit: Emit) -> None:
        """Raises if the request is invalid. `emit` runs on the engine's thread, and must only enqueue."""
        self._cancel = self._submit(self.request, emit)

    def cancel(self) -> None:
        cancel, self._cancel = self._cancel, None
        if cancel:
            cancel()

    def _read(self, data: bytes, token: int | None = None, *, finished: bool = False) -> Chunk:
        """Stop strings apply to the text alone, so they cut neither reasoning nor a call."""
        last = token is None
        parsed = self._parser.feed(self._decoder.decode(data, last), last=last, finished=finished)
        text = self.text.feed(parsed.text, last=last or bool(parsed.calls))
        calls = () if self.text.stopped_by else tuple(parsed.calls)
        return Chunk(text=text, reasoning=parsed.reasoning, tool_calls=calls, token=token)

    def feed(self, event: Event) -> Chunk | None:
        if isinstance(event, Token):
            if self.text.stopped_by:  # the engine runs ahead of its reader
                return None
            piece, was_thinking = self._tokenizer.piece(event.id), self._parser.thinking
            control = self._tokenizer.is_control(event.id) and not self._parser.reads(piece.decode())
            chunk = self._read(b"" if control or event.id in self.request.end_tokens else piece, event.id)
            self.count += 1
            self.reasoning_tokens += was_thinking or self._parser.thinking
            if self.text.stopped_by:
                self.cancel()
            return chunk
        if isinstance(event, Progress | Scored):
            return None
        self._cancel = None
        if isinstance(event, Failed):
            raise event.error
        chunk, timings = self._read(b"", finished=event.reason == "eos"), event.timings
        if self.text.stopped_by:
            share = (self.count - 1) / max(timings.predicted_n - 1, 1)  # of the time from first token to last
            timings = replace(timings, predicted_n=self.count, predicted_ms=timings.predicted_ms * share)
            return replace(chunk, finish_reason="stop", timings=timings)
        if event.reason == "cancelled":
            raise OutcropError("The engine was closed before the answer was complete.")
        called = event.reason == "eos" and self._parser.called
        return replace(chunk, finish_reason="tool_calls" if called else event.reason, timings=timings)

    def follow(self, on_progress: Callable[[Progress], None] | None = None) -> Generator[Chunk, None, None]:
        """Starts now, and gives the chunks to a thread that can wait for them. Closing or dropping it cancels."""

        def chunks() -> Generator[Chunk, None, None]:
            events: SimpleQueue[Event] = SimpleQueue()
            self.start(events.put)
            try:
                yield (latest := Chunk())
                while not latest.finish_reason:
                    if chunk := self.feed(event := events.get()):
                        yield (latest := chunk)
                    elif on_progress and isinstance(event, Progress):
                        on_progress(event)
            finally:
                self.cancel()

        next(started := chunks())  # a generator that has not begun would neither validate nor run its `finally`
        return started


def speeds(timings: Timings) -> tuple[float, float]:
    """Tokens a second for the prompt and for the answer, whose first token is part of the prompt's time."""
    prompt = 1e3 * timings.prompt_n / timings.prompt_ms if timings.prompt_ms else 0.0
    return prompt, 1e3 * max(timings.predicted_n - 1, 0) / timings.predicted_ms if timings.predicted_ms else 0.0
