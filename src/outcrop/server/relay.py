"""Carries the engine's events from its thread to one HTTP client, and cancels the work when that client leaves."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from fastapi import HTTPException, Request

from outcrop.api.generation import Generation
from outcrop.api.runtime import Runtime
from outcrop.engine.request import Event, Failed, Finished


def ready(request: Request) -> Runtime:
    """The model, or a 503."""
    runtime: Runtime | None = request.app.state.runtime
    if runtime is None:
        raise HTTPException(503, "Loading model")
    if failure := runtime.scheduler.failure:
        raise HTTPException(503, f"The engine has stopped, and the server needs a restart: {failure}")
    return runtime


class Relay:
    """Starts all the generations, or raises and leaves none running.

    The queue has no bound, so a client that stops reading never stalls the engine.
    """

    def __init__(self, generations: Sequence[Generation], request: Request) -> None:
        self._generations, self._loop = generations, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        try:
            for place, generation in enumerate(generations):
                generation.start(partial(self._emit, place))
        except BaseException:
            self._cancel()
            raise
        # The body has been read, so the next message says that the client has left or that the response is complete.
        self._watcher = asyncio.ensure_future(request.receive())
        self._watcher.add_done_callback(lambda _: self._cancel())

    def _cancel(self) -> None:
        for generation in self._generations:
            generation.cancel()

    def _emit(self, place: int, event: Event) -> None:
        with suppress(RuntimeError):  # the loop closes when the server stops
            self._loop.call_soon_threadsafe(self._events.put_nowait, (place, event))

    async def __aiter__(self) -> AsyncIterator[tuple[int, Event]]:
        """Each event with its generation's place, until all have ended."""
        running = len(self._generations)
        while running:
            place, event = await self._events.get()
            running -= isinstance(event, Finished | Failed)
            yield place, event
