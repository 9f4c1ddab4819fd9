"""Keeps the model in memory only while it is wanted: an idle engine is closed, and the next request opens another."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from outcrop.engine.request import Event, Failed, Finished, Request, Timings
from outcrop.errors import OutcropError
from outcrop.files.disk import Progress

if TYPE_CHECKING:
    from outcrop.engine.scheduler import Scheduler

log = logging.getLogger("outcrop")


class IdleUnloader:
    """While `unloaded`, `scheduler` is a closed one: it still knows its sizes and conversations, but has no memory."""

    def __init__(self, scheduler: "Scheduler", reopen: Callable[[Progress], "Scheduler"]) -> None:
        self.scheduler, self._reopen, self.unloaded, self._closing = scheduler, reopen, False, False
        self._lock, self._users, self._used = threading.Lock(), 0, time.monotonic()
        self._porter = ThreadPoolExecutor(1, "outcrop-loader")  # one thread, so closing and opening keep their order

    def unload_after(self, seconds: float) -> None:
        """Unloads the model if nobody has used it for so long."""
        with self._lock:
            if self._users or self.unloaded or self.scheduler.failure or time.monotonic() - self._used < seconds:
                return
            self.unloaded, closed = True, self._porter.submit(self.scheduler.close)
        closed.result()
        log.info("The model is unloaded until the next request.")

    def _use(self, change: int) -> None:
        with self._lock:
            self._users, self._used = self._users + change, time.monotonic()

    def _stop_if_closing(self, label: str, done: int, total: int) -> None:
        """Follows the loading, which Ctrl-C would otherwise have to wait for."""
        if self._closing:
            raise OutcropError("The engine is closing.")

    def _load(self) -> "Scheduler":
        """If it fails, as when another program has taken the VRAM, the next request tries again."""
        if self.unloaded and not self._closing:
            log.info("Loading the model again.")
            self.scheduler = self._reopen(self._stop_if_closing)
            self.unloaded = False
        return self.scheduler

    @contextmanager
    def loaded(self) -> Iterator["Scheduler"]:
        """Waits for an open scheduler, and keeps it open."""
        self._use(1)
        try:
            yield self._porter.submit(self._load).result() if self.unloaded else self.scheduler
        finally:
            self._use(-1)

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Callable[[], None]:
        """As the scheduler's. It does not wait for the model to load."""

        def watched(event: Event) -> None:
            if isinstance(event, Finished | Failed):
                self._use(-1)
            emit(event)

        self._use(1)
        try:
            return (self._defer if self.unloaded else self.scheduler.submit)(request, watched)
        except BaseException:
            self._use(-1)
            raise

    def _defer(self, request: Request, emit: Callable[[Event], None]) -> Callable[[], None]:
        self.scheduler.check(request)
        cancelled, cancels = threading.Event(), list[Callable[[], None]]()

        def cancel() -> None:
            cancelled.set()
            for each in cancels:
                each()

        def start() -> None:
            if cancelled.is_set():
                emit(Finished("cancelled", Timings()))
                return
            try:
                cancels.append(self._load().submit(request, emit))
            except Exception as error:
                log.error("The model cannot be loaded again: %s", error, exc_info=not isinstance(error, OutcropError))
                emit(Failed(OutcropError(f"The model cannot be loaded again: {error}")))
            if cancelled.is_set():  # while the model was loading
                cancel()

        self._porter.submit(start)
        return cancel

    def close(self) -> None:
        self._closing = True
        self._porter.shutdown()
        if not self.unloaded:
            self.scheduler.close()
