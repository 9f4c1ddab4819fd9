"""Keeps a working engine at hand: it unloads an idle one, and replaces one that has failed."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from outcrop.config import Config
from outcrop.engine.request import Emit, Event, Failed, Finished, Request, Timings
from outcrop.engine.stall import StalledError, StallTimer
from outcrop.errors import OutcropError
from outcrop.files import Progress
from outcrop.files.gguf import ModelChangedError, ModelFile
from outcrop.threads import fixed_pool

if TYPE_CHECKING:
    from outcrop.engine.loop import EngineLoop

log = logging.getLogger("outcrop")
CLOSING = "The engine is closing."
WATCH_SECONDS = 0.5
MAX_RECOVERIES = 3  # The engine is loaded again this often in a row, with no request finishing in between.
# The engine's thread needs the GIL between steps of a few milliseconds, so it cannot wait Python's usual 5 ms for it.
GIL_SWITCH_SECONDS = 0.0005

OpenLoop = Callable[[ModelFile, Config, Progress | None], "EngineLoop"]


def open_engine_loop(file: ModelFile, config: Config, progress: Progress | None) -> "EngineLoop":
    from outcrop.engine.loop import EngineLoop  # This import is slow, and a bad file should be reported before it.

    return EngineLoop.open(file, config, progress)


class Supervisor:
    """Owns the current `EngineLoop`, a thread that watches it, and a thread that closes and opens loops in order.

    While `unloaded`, `loop` is closed or about to be. It still knows its sizes and slots, and requests wait for its
    successor. `failure` is set only when no successor can work: all work is then refused, and the process should exit.
    Any thread may call it.
    """

    def __init__(
        self,
        file: ModelFile,
        config: Config,
        progress: Progress | None = None,
        idle_unload: float | None = None,
        open_loop: OpenLoop | None = None,
    ) -> None:
        """Loads the model. With `idle_unload`, it is unloaded whenever nobody has used it for so many seconds."""
        self._open_loop = open_loop or open_engine_loop
        self.loop = self._open_loop(file, config, progress)
        self.unloaded = False
        self.failure: OutcropError | None = None
        self._file = file
        self.config_to_reload = replace(config, **self.loop.lasting_options())
        self._idle_unload = idle_unload

        self._lock = threading.Lock()  # It guards the three public fields and the five below.
        self._users = 0
        self._used_at = time.monotonic()
        self._recoveries = 0
        self._waiters: list[Future[EngineLoop]] = []
        self._closing = False

        self._loader = fixed_pool(1, "outcrop-loader")
        self._loader_timer = StallTimer()
        self._loader_task: Future[None] | None = None  # the latest
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._keep_watch, name="outcrop-watcher", daemon=True)
        self._watcher.start()
        sys.setswitchinterval(min(sys.getswitchinterval(), GIL_SWITCH_SECONDS))

    # Using the engine

    def submit(self, request: Request, emit: Emit) -> Callable[[], None]:
        """Does what `EngineLoop.submit` does. It does not wait for the model to load."""

        def counted(event: Event) -> None:
            if isinstance(event, (Finished, Failed)):
                self._leave(served=isinstance(event, Finished) and event.reason != "cancelled")
            emit(event)

        ready = self._enter()
        try:
            if ready.done():
                return ready.result().submit(request, counted)
            self.loop.check(request)
        except BaseException:
            self._leave()
            raise
        deferred = DeferredRequest(request, counted)
        ready.add_done_callback(deferred.start)
        return deferred.cancel

    @contextmanager
    def loaded(self) -> Iterator["EngineLoop"]:
        """Waits for an open loop, and keeps it from being unloaded."""
        ready = self._enter()
        try:
            yield ready.result()
        finally:
            self._leave()

    def load(self) -> None:
        """Returns when the model is loaded."""
        with self.loaded():
            pass

    def _enter(self) -> "Future[EngineLoop]":
        """Counts one more user, and returns a future that gives an open loop or the reason that there is none."""
        self._notice_failure()
        ready: Future[EngineLoop] = Future()
        with self._lock:
            if self.failure:
                raise self.failure.with_traceback(None)
            if self._closing:
                raise OutcropError("The engine is closed. Start another.")
            if self.unloaded:
                self._on_loader(partial(self._load_for, ready))
                self._waiters.append(ready)
            else:
                ready.set_result(self.loop)
            self._users += 1
        return ready

    def _leave(self, served: bool = False) -> None:
        with self._lock:
            self._users -= 1
            self._used_at = time.monotonic()
            if served:
                self._recoveries = 0

    # Watching it

    def _keep_watch(self) -> None:
        while not self._closed.wait(WATCH_SECONDS):
            try:
                self.watch(WATCH_SECONDS)
            except Exception as error:
                log.exception("The engine can no longer be watched.")
                self._give_up(OutcropError(f"The engine can no longer be watched: {error!r}."))

    def watch(self, seconds: float) -> None:
        """Is told that so much time has passed, and acts on a failure, a stall or idleness."""
        self.loop.watch(seconds)
        if self._loader_timer.elapse(seconds):
            self._give_up(StalledError())
        self._notice_failure()
        if self._idle_unload:
            self._start_unloading(self._idle_unload)

    def unload_after(self, seconds: float) -> None:
        """Unloads the model if nobody has used it for so long, and returns when its memory is free."""
        unloading = self._start_unloading(seconds)
        if unloading:
            unloading.result()

    def _start_unloading(self, idle_seconds: float) -> Future[None] | None:
        with self._lock:
            if self._users or self.unloaded or self._closing or self.loop.failure:
                return None
            if time.monotonic() - self._used_at < idle_seconds:
                return None
            self.unloaded = True
            return self._on_loader(self._unload)

    def _notice_failure(self) -> None:
        with self._lock:
            error = self.loop.failure
            if not error or self.unloaded or self.failure or self._closing:
                return
            self._recoveries += 1
            if self._recoveries <= MAX_RECOVERIES and not isinstance(error, (StalledError, ModelChangedError)):
                self.unloaded = True
                self._on_loader(self._recover)
                return
            self.failure = error

    def _give_up(self, error: OutcropError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = error
        log.error("The engine cannot go on: %s", error)
        self._refuse_waiters(error)

    def _refuse_waiters(self, error: OutcropError) -> None:
        with self._lock:
            waiters = self._take_waiters()
        for waiter in waiters:
            waiter.set_exception(error)

    def _take_waiters(self) -> "list[Future[EngineLoop]]":
        """The caller holds the lock, and must answer them."""
        waiters = self._waiters
        self._waiters = []
        return waiters

    # The loader's thread

    def _on_loader(self, task: Callable[[], None]) -> Future[None]:
        """The caller holds the lock. If the task raises or hangs, the memory is in doubt, so the engine gives up."""

        def guarded() -> None:
            self._loader_timer.begin()
            try:
                task()
            except Exception as error:
                log.exception("The model could not be unloaded or replaced.")
                self._give_up(OutcropError(f"The model could not be unloaded or replaced: {error}"))
            finally:
                self._loader_timer.stop()

        self._loader_task = self._loader.submit(guarded)
        return self._loader_task

    def _unload(self) -> None:
        self.loop.close()
        log.info("The model is unloaded until the next request.")

    def _recover(self) -> None:
        self.loop.close()
        error = self._load()
        if error and not self._closing:
            self._give_up(error)
        if error:
            self._refuse_waiters(error)

    def _load_for(self, waiter: "Future[EngineLoop]") -> None:
        """If it fails, as when another program has taken the VRAM, the next request tries again."""
        with self._lock:
            if waiter not in self._waiters:
                return  # An earlier task has answered it. Those who wait now may need the loop to be closed first.
        error = self._load()
        if isinstance(error, ModelChangedError):
            self._give_up(error)
        if error:
            self._refuse_waiters(error)

    def _load(self) -> OutcropError | None:
        """Replaces the closed loop with an open one and gives that to the waiters, or returns why it cannot."""
        if self.failure or self._closing:
            return self.failure or OutcropError(CLOSING)
        log.info("Loading the model again.")
        self._loader_timer.begin()
        try:
            loop = self._open_loop(self._file, self.config_to_reload, self._follow_loading)
        except ModelChangedError as error:
            return error
        except Exception as error:
            log.error("The model cannot be loaded again: %s", error, exc_info=not isinstance(error, OutcropError))
            return OutcropError(f"The model cannot be loaded again: {error}")
        earlier = self.loop
        self.loop = loop
        try:
            loop.inherit(earlier)
        except BaseException:
            loop.close()
            raise
        with self._lock:
            self.unloaded = False
            self._used_at = time.monotonic()
            waiters = self._take_waiters()
        for waiter in waiters:
            waiter.set_result(loop)
        return None

    def _follow_loading(self, label: str, done: int, total: int) -> None:
        """It also ends the loading, which Ctrl-C would otherwise have to wait for."""
        self._loader_timer.begin()
        if self._closing:
            raise OutcropError(CLOSING)

    def close(self) -> None:
        """Ends all requests and frees the model's memory. It does not wait for a thread that has hung."""
        with self._lock:
            self._closing = True
            task = self._loader_task
        try:
            while task and not task.done():
                if isinstance(self.failure, StalledError):
                    return
                time.sleep(0.01)
            if not self.unloaded:
                self.loop.close()
        finally:
            self._loader.shutdown(wait=False)
            self._closed.set()
            self._watcher.join()


class DeferredRequest:
    """A request that came while the model was unloaded. Any thread may cancel it, before or after it starts."""

    def __init__(self, request: Request, emit: Emit) -> None:
        self._request = request
        self._emit = emit
        self._cancelled = False
        self._cancel_running: Callable[[], None] | None = None

    def start(self, ready: "Future[EngineLoop]") -> None:
        if self._cancelled:
            self._emit(Finished("cancelled", Timings()))
            return
        try:
            self._cancel_running = ready.result().submit(self._request, self._emit)
        except OutcropError as error:
            self._emit(Failed(error))
        if self._cancelled:
            self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        if self._cancel_running:
            self._cancel_running()
