"""One answer: the engine's token events become text. Whoever reads the answer does this work, never the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.parser import AnswerParser, Parsed
from outcrop.chat.answer.stops import TextStream
from outcrop.chat.conversation import CallDelta
from outcrop.chat.tokenizer import Tokenizer
from outcrop.engine.request import Event, Failed, Finished, Progress, Request, Scored, Timings, Token
from outcrop.errors import OutcropError

Emit = Callable[[Event], None]
FinishReason = Literal["eos", "tool_calls", "stop", "limit", "context"]


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One step of an answer. The last has no token, and is the only one with a finish reason and timings.

    Within a chunk, the deltas that continue an open call come first, then reasoning, then text, and then new calls.
    The last can hold any of them too.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[CallDelta, ...] = ()
    token: int | None = None
    finish_reason: FinishReason | None = None
    timings: Timings | None = None


class Generation:
    """Owns the text of one answer. `start` it, then `feed` it the engine's events until a chunk has a finish reason.

    One thread at a time may feed it, and any may cancel it. `Progress` and `Scored` give no chunk.
    """

    def __init__(
        self,
        request: Request,
        stops: Sequence[str],
        tokenizer: Tokenizer,
        submit: Callable[[Request, Emit], Callable[[], None]],
        answer_format: AnswerFormat,
    ) -> None:
        self.request = request
        self.stops = stops
        self.count = 0  # This counts the tokens so far.
        self.reasoning_tokens = 0
        self.text = TextStream(stops)  # Its `stopped_by` is the stop string that ended the answer.
        self._tokenizer = tokenizer
        self._submit = submit
        self._parser = AnswerParser(answer_format)
        self._cancel: Callable[[], None] | None = None

    def start(self, emit: Emit) -> None:
        """Raises if the request is invalid. `emit` runs on the engine's thread, and must only enqueue."""
        self._cancel = self._submit(self.request, emit)

    @property
    def running(self) -> bool:
        """Whether it has started, and has neither ended nor been cancelled."""
        return self._cancel is not None

    def cancel(self) -> None:
        cancel = self._cancel
        self._cancel = None
        if cancel:
            cancel()

    def feed(self, event: Event) -> Chunk | None:
        if isinstance(event, Token):
            # The engine runs ahead of its reader, so tokens may still come after a stop string.
            return None if self.text.stopped_by else self._read_token(event.id)
        if isinstance(event, Progress | Scored):
            return None
        self._cancel = None
        if isinstance(event, Failed):
            raise event.error
        return self._finish(event)

    def _read_token(self, token: int) -> Chunk:
        was_thinking = self._parser.thinking
        piece = self._tokenizer.piece(token)
        if token in self.request.end_tokens:
            chunk = Chunk(token=token)
        elif self._tokenizer.is_control(token) and not self._parser.reads(piece.decode()):
            chunk = Chunk(text=self._match_hidden(piece.decode()), token=token)
        else:
            chunk = self._chunk(self._parser.feed(piece), token)
        self.count += 1
        if was_thinking or self._parser.thinking:
            self.reasoning_tokens += 1
        if self.text.stopped_by:
            self.cancel()
        return chunk

    def _match_hidden(self, control: str) -> str:
        """A control token is left out of the text, but stop strings match it. Gives the text that this releases."""
        if not self._parser.in_text or not self.text.watches(control):
            return ""
        return self.text.feed(self._parser.release_space()) + self.text.feed(control, visible=False)

    def _chunk(self, parsed: Parsed, token: int | None) -> Chunk:
        """Stop strings apply to the text alone, so they cut neither reasoning nor a call."""
        was_stopped = bool(self.text.stopped_by)
        text = self.text.feed(parsed.text, last=token is None or bool(parsed.calls))
        calls = tuple(parsed.calls)
        if self.text.stopped_by:
            calls = () if was_stopped else tuple(takewhile(lambda delta: delta.name is None, calls))
        return Chunk(text=text, reasoning=parsed.reasoning, tool_calls=calls, token=token)

    def _finish(self, event: Finished) -> Chunk:
        chunk = self._chunk(self._parser.end(finished=event.reason == "eos"), None)
        timings = event.timings
        if self.text.stopped_by:
            share_of_time = (self.count - 1) / max(timings.predicted_n - 1, 1)
            timings = replace(timings, predicted_n=self.count, predicted_ms=timings.predicted_ms * share_of_time)
            return replace(chunk, finish_reason="stop", timings=timings)
        if event.reason == "cancelled":
            raise OutcropError("The engine was closed before the answer was complete.")
        reason: FinishReason = event.reason
        if reason == "eos" and self._parser.call_count:
            # The length reason is the only way that every API has to say that a call is not whole.
            reason = "limit" if self._parser.call_is_open else "tool_calls"
        return replace(chunk, finish_reason=reason, timings=timings)


def speeds(timings: Timings) -> tuple[float, float]:
    """Tokens a second for the prompt and for the answer, whose first token is part of the prompt's time."""
    prompt = 1e3 * timings.prompt_n / timings.prompt_ms if timings.prompt_ms else 0.0
    answer = 1e3 * max(timings.predicted_n - 1, 0) / timings.predicted_ms if timings.predicted_ms else 0.0
    return prompt, answer
