"""Runs slow work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import HTTPException, Request

from outcrop.server.http.errors import RETRY

MAX_BUSY = 512

T = TypeVar("T")


class Workers:
    """Gives each job a thread of its own, which ends with it. Only the event loop may call it.

    A grammar can take seconds to compile, and cannot be interrupted when its client leaves. In a shared pool, a few
    such jobs would keep every other request waiting.
    """

    def __init__(self) -> None:
        self._busy = 0

    def check_room(self) -> None:
        if self._busy >= MAX_BUSY:
            raise HTTPException(429, "Too many requests are being read at once. Try again shortly.", RETRY)

    async def run(self, job: Callable[[], T]) -> T:
        thread = ThreadPoolExecutor(1, "outcrop-request")
        self._busy += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, job)
        finally:
            self._busy -= 1
            thread.shutdown(wait=False)


def workers_of(request: Request) -> Workers:
    workers: Workers = request.app.state.workers
    return workers
