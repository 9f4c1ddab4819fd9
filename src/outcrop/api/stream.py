"""A running answer, for a thread or a coroutine that waits for its chunks."""

import asyncio
from collections.abc import Callable, Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Self

from pydantic import BaseModel

from outcrop import system
from outcrop.api.generation import Chunk, Generation
from outcrop.api.reply import Reply, assemble
from outcrop.engine.request import Event, Progress


class _Mailbox:
    """Carries events to one reader. None only wakes it. The engine holds this, and so does not keep a stream alive."""

    def __init__(self) -> None:
        self.events = SimpleQueue[Event | None]()
        self._waiter: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    def put(self, event: Event | None) -> None:
        self.events.put(event)
        waiter = self._waiter
        if waiter:
            loop, arrived = waiter
            with suppress(RuntimeError):  # The reader's event loop has closed.
                loop.call_soon_threadsafe(arrived.set)

    async def wait(self) -> Event | None:
        while True:
            arrived = asyncio.Event()
            self._waiter = asyncio.get_running_loop(), arrived
            with suppress(Empty):
                return self.events.get_nowait()
            await arrived.wait()


class Stream:
    """Owns one answer, which starts at once. One thread or task may read it, and any may close it.

    Read it with `for` or `async for`, or get all of it with `reply()` or `await`. Dropping it cancels the answer, and
    so does Ctrl-C or the cancelling of a task while it waits here.
    """

    def __init__(
        self,
        generation: Generation,
        on_progress: Callable[[Progress], None] | None = None,
        schema: type[BaseModel] | None = None,
    ) -> None:
        self._generation = generation
        self._on_progress = on_progress
        self._schema = schema
        self._mailbox = _Mailbox()
        self._chunks: list[Chunk] = []
        self._ended = False
        generation.start(self._mailbox.put)

    def close(self) -> None:
        """Cancels the answer. A loop over it ends, also in another thread."""
        self._ended = True
        self._generation.cancel()
        self._mailbox.put(None)

    def __del__(self) -> None:
        self._generation.cancel()

    def _read(self, event: Event | None) -> Chunk | None:
        if event is None or self._ended:
            return None
        if self._on_progress and isinstance(event, Progress):
            self._on_progress(event)
        chunk = self._generation.feed(event)
        if chunk:
            self._chunks.append(chunk)
            if chunk.finish_reason:
                self._ended = True
        return chunk

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            while not self._ended:
                if chunk := self._read(system.take(self._mailbox.events)):
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            while not self._ended:
                if chunk := self._read(await self._mailbox.wait()):
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    def reply(self) -> Reply:
        """Waits for the end. The reply also holds the chunks that have been read before."""
        for _ in self:
            pass
        return assemble(self._chunks, self._schema)

    def __await__(self) -> Generator[Any, None, Reply]:
        async def whole() -> Reply:
            async for _ in self:
                pass
            return self.reply()

        return whole().__await__()
