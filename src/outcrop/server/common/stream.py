"""Carries the engine's events from its thread to one HTTP client, and cancels the work when that client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from outcrop.api.generation import speeds
from outcrop.engine.request import Event, Failed, Finished
from outcrop.errors import OutcropError
from outcrop.server.common.answer import Answer, Choice, Parts, Setup
from outcrop.server.common.generate import GenerateBody
from outcrop.server.http.errors import ClientLeftError, describe, shutting_down, status_of
from outcrop.server.http.replies import long_reply
from outcrop.server.http.workers import workers_of
from outcrop.server.service import service_of

log = logging.getLogger("outcrop")
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # Without these a proxy holds the stream back.

B = TypeVar("B", bound=GenerateBody)


async def respond(request: Request, adapter: Callable[[Setup, B], Answer], body: B) -> Response:
    """Whatever can be refused is refused here, before a stream's headers go out."""
    service = service_of(request)
    workers = workers_of(request)
    async with service.using(body.model, request) as runtime:
        service.check_room(body.n)  # It is checked again later, but a full queue is not worth tokenising for.
        setup = Setup(runtime, service.names()[0], service.account(request), service.options.max_tokens)
        try:
            answer = await workers.run(lambda: adapter(setup, body))
        except OutcropError as error:
            if service.draining and status_of(error) == 500:  # The engine was closed meanwhile.
                raise shutting_down() from error
            raise
        if await request.is_disconnected():
            raise ClientLeftError
        stream = AnswerStream(answer, request)
    if body.stream:
        events = stream.events(service.options.sse_ping_interval or None)
        return StreamingResponse(events, headers=UNBUFFERED, media_type=answer.media_type)
    await stream.finished()
    return await workers.run(lambda: long_reply(answer.whole()))


def _figures(event: Finished) -> Iterator[str]:
    """For the log."""
    timings = event.timings
    prompt_speed, answer_speed = speeds(timings)
    reuse = f"reused {timings.cache_n} of {timings.cache_n + timings.prompt_n}"
    yield f"{reuse} ({event.why})" if event.why and event.why.kind not in ("hit", "new") else reuse
    yield f"read {timings.prompt_n} at {prompt_speed:.0f}/s"
    yield f"wrote {timings.predicted_n} at {answer_speed:.1f}/s"


class AnswerStream:
    """Owns an answer's generations and the text that its client has not been sent yet. It lives on the event loop.

    It starts all the generations, or raises and leaves none running. Events are translated as they come, whether or
    not the client reads. So one that has stopped reading holds up neither the engine nor a place in the queue, and its
    stop strings still end its answer.
    """

    def __init__(self, answer: Answer, request: Request) -> None:
        self._answer = answer
        self._service = service_of(request)
        self._path = request.scope["path"]
        self._log_notes: list[str] = request.state.log_notes
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._running = len(answer.choices)
        self._unsent: list[str] = []
        self._error: Exception | None = None
        self._service.check_room(self._running)
        try:
            for choice in answer.choices:
                choice.generation.start(partial(self._emit, choice))
                self._service.enter(choice.generation, answer.setup.account)
        except Exception as error:
            self._error = error
            self._cancel()
            raise
        self._log_notes.append("the client left")  # The answer's end replaces this.
        self._send(answer.begin())
        # The body has been read, so the next message says that the client has left or that the response is complete.
        self._watcher = asyncio.ensure_future(request.receive())
        self._watcher.add_done_callback(lambda _: self._cancel())

    def _cancel(self) -> None:
        for choice in self._answer.choices:
            choice.generation.cancel()

    def _emit(self, choice: Choice, event: Event) -> None:
        """This alone runs on the engine's thread."""
        with suppress(RuntimeError):  # The loop closes when the server stops.
            self._loop.call_soon_threadsafe(self._take, choice, event)

    def _take(self, choice: Choice, event: Event) -> None:
        if isinstance(event, Finished | Failed):
            self._running -= 1
            self._service.leave(choice.generation, event.timings if isinstance(event, Finished) else None)
        if self._error:
            return
        if isinstance(event, Finished):
            self._log_notes[:] = [*_figures(event)]
        try:
            self._send(self._answer.translate(choice, event, choice.feed(event)))
            if not self._running:
                self._log_notes.append(choice.last_chunk.finish_reason or "")
                self._send(self._answer.end())
        except OutcropError as error:
            # An answer that is cancelled while its client still listens was cut by the server's shutting down.
            cut = isinstance(event, Finished) and event.reason == "cancelled"
            self._fail(shutting_down() if cut or self._service.draining else error)
        except Exception as error:
            log.exception("An answer could not be sent.")
            self._fail(OutcropError(f"The answer failed: {error!r}."))
        if self._unsent or self._over:
            self._changed.set()

    def _fail(self, error: Exception) -> None:
        self._error = error
        self._log_notes[:] = ["the client left" if self._watcher.done() else f"failed with {status_of(error)}"]
        self._cancel()
        self._send(self._answer.fail(describe(error, self._path)))

    @property
    def _over(self) -> bool:
        return self._error is not None or not self._running

    def _send(self, parts: Parts) -> None:
        for part in parts:  # They are read also when nothing is streamed: the adapter builds its reply as it goes.
            if self._answer.body.stream:
                text = part if isinstance(part, str) else self._answer.frame(part)
                self._unsent.append(text + self._answer.separator)

    async def events(self, ping_seconds: float | None) -> AsyncIterator[str]:
        while self._unsent or not self._over:
            if not self._unsent:
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(ping_seconds):
                        await self._changed.wait()
            if not self._unsent and not self._over:
                self._send(self._answer.ping())
            text = "".join(self._unsent)
            self._unsent.clear()
            yield text

    async def finished(self) -> None:
        """Waits for an unstreamed answer, and raises its error if it has one."""
        await self._changed.wait()
        if self._error:
            raise self._error
