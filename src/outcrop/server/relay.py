"""Carries the engine's events from its thread to one HTTP client, and cancels the work when that client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from outcrop.api.runtime import Runtime
from outcrop.engine.request import Event, Failed, Finished
from outcrop.errors import OutcropError
from outcrop.server.answer import Answer, Parts, Track
from outcrop.server.bodies import Sampled
from outcrop.server.errors import describe, long_reply
from outcrop.server.service import service_of

log = logging.getLogger("outcrop")
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy holds the stream back
CLIENT_LEFT = 499  # nobody receives it
B = TypeVar("B", bound=Sampled)


async def respond(request: Request, adapter: Callable[[Runtime, B, str], Answer], body: B) -> Response:
    """Whatever can be refused is refused here, before a stream's headers go out."""
    service = service_of(request)
    service.check_room(body.n)  # a full queue is not worth tokenising for
    runtime, options = service.ready(), service.options
    if body.n_predict < 0 and options.max_tokens is not None:
        body.n_predict = options.max_tokens
    answer = await asyncio.to_thread(adapter, runtime, body, service.names()[0])
    if await request.is_disconnected():
        return Response(status_code=CLIENT_LEFT)
    relay = Relay(answer, request)
    if body.stream:
        events = relay.stream(options.sse_ping_interval or None)
        return StreamingResponse(events, headers=UNBUFFERED, media_type="text/event-stream")
    return await relay.whole()


class Relay:
    """Starts all of an answer's generations, or raises and leaves none running.

    Events are translated as they come, whether or not the client reads. So one that has stopped reading holds up
    neither the engine nor a place in the queue, and its stop strings still end its answer.
    """

    def __init__(self, answer: Answer, request: Request) -> None:
        self._answer, self._service, self._path = answer, service_of(request), request.scope["path"]
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._running, self._unsent = len(answer.tracks), list[str]()
        self._error: Exception | None = None
        self._service.check_room(self._running)
        try:
            for track in answer.tracks:
                track.generation.start(partial(self._emit, track))
                self._service.enter(track.generation)
        except Exception as error:
            self._error = error
            self._cancel()
            raise
        self._send(answer.begin())
        # The body has been read, so the next message says that the client has left or that the response is complete.
        self._watcher = asyncio.ensure_future(request.receive())
        self._watcher.add_done_callback(lambda _: self._cancel())

    def _cancel(self) -> None:
        for track in self._answer.tracks:
            track.generation.cancel()

    def _emit(self, track: Track, event: Event) -> None:
        with suppress(RuntimeError):  # the loop closes when the server stops
            self._loop.call_soon_threadsafe(self._take, track, event)

    def _take(self, track: Track, event: Event) -> None:
        if isinstance(event, Finished | Failed):
            self._running -= 1
            self._service.leave(track.generation, event.timings if isinstance(event, Finished) else None)
        if self._error:
            return
        try:
            self._send(self._answer.translate(track, event, track.feed(event)))
            if not self._running:
                self._send(self._answer.end())
        except Exception as error:
            if not isinstance(error, OutcropError):
                log.exception("An answer could not be sent.")
            self._error = error if isinstance(error, OutcropError) else OutcropError(f"The answer failed: {error!r}.")
            self._cancel()
            self._send(self._answer.fail(describe(self._error, self._path)))
        if self._unsent or self._over:
            self._changed.set()

    @property
    def _over(self) -> bool:
        return bool(self._error) or not self._running

    def _send(self, parts: Parts) -> None:
        for part in parts:  # also when not streaming: the adapter builds its reply as it goes
            if self._answer.asked.stream:
                self._unsent += part if isinstance(part, str) else self._answer.frame(part), "\n\n"

    async def stream(self, patience: float | None) -> AsyncIterator[str]:
        while self._unsent or not self._over:
            if not self._unsent:
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        await self._changed.wait()
            if not self._unsent and not self._over:
                self._send(self._answer.ping())
            text, self._unsent = "".join(self._unsent), []
            yield text

    async def whole(self) -> Response:
        await self._changed.wait()
        if self._error:
            raise self._error
        return await asyncio.to_thread(lambda: long_reply(self._answer.whole()))
