"""Serves all the pulled models, one at a time: a request for another waits until the running answers have ended."""

import asyncio
import gc
import logging
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from fastapi import HTTPException

from outcrop import system
from outcrop.api.runtime import Runtime
from outcrop.errors import OutcropError
from outcrop.files import Progress
from outcrop.library import Pulled
from outcrop.server.http.errors import RETRY, ClientLeftError, loading_model, shutting_down
from outcrop.threads import fixed_pool

log = logging.getLogger("outcrop")
POLL_SECONDS = 0.02

OpenRuntime = Callable[[Pulled, Progress], Runtime]


def _short_names(name: str) -> set[str]:
    """A model also goes by its name without the owner, the quant, or both."""
    repo, _, quant = name.lower().partition(":")
    bare = repo.rpartition("/")[2]
    return {repo, bare, f"{bare}:{quant}"}


def matches(models: Sequence[Pulled], name: str) -> list[Pulled]:
    wanted = re.sub(r"^(hf|huggingface)\.co/|:latest$", "", name.lower())  # Ollama's clients add these.
    found = [model for model in models if model.name.lower() == wanted]
    return found or [model for model in models if not wanted or wanted in _short_names(model.name)]


def find(models: Sequence[Pulled], name: str) -> Pulled:
    """Only a pulled model can be named, so a client can have no path opened and nothing downloaded."""
    found = matches(models, name)
    if len(found) == 1:
        return found[0]
    if not models:
        raise HTTPException(404, "The server has no models. Get one with `outcrop pull`.")
    choices = ", ".join(model.name for model in found or models)
    if found:
        raise HTTPException(400, f"The model {name!r:.100} may mean several. Set `model` to one of {choices}.")
    raise HTTPException(404, f"There is no model {name!r:.100}. Get it with `outcrop pull`, or use one of {choices}.")


class Swapper:
    """Owns the loaded model, and the thread that closes and opens models.

    Only the event loop calls `using` and `holding`. Requests pass `using` in the order in which they came, so those for
    the loaded model cannot keep another waiting for ever.
    """

    def __init__(self, open_runtime: OpenRuntime, is_answering: Callable[[], bool], max_waiting: int) -> None:
        system.limit_heaps()  # Every load starts threads of its own, which would fill one heap after another.
        self.runtime: Runtime | None = None
        self.model: Pulled | None = None  # Without a runtime, this is being loaded.
        self._open_runtime = open_runtime
        self._is_answering = is_answering
        self._max_waiting = max_waiting
        self._turn = asyncio.Lock()
        self.waiting = 0
        self._users = 0
        self._is_swapping = False
        self._loader = fixed_pool(1, "outcrop-swapper")
        self._stopping = threading.Event()

    @property
    def name(self) -> str | None:
        model = self.model
        return model.name if model else None

    @asynccontextmanager
    async def using(self, model: Pulled, has_left: Callable[[], Awaitable[bool]]) -> AsyncIterator[None]:
        """The model stays loaded until the block and the answers that it has started have ended."""
        if self.waiting > self._max_waiting:
            raise HTTPException(429, "Too many requests wait for a model. Try again, or raise --max-queue.", RETRY)
        self.waiting += 1
        try:
            async with self._turn:
                if not self.runtime or self.runtime.file.path != model.path:
                    await self._wait_until_unused(has_left)
                    await self._swap_on_loader(model)
        finally:
            self.waiting -= 1
        with self.holding():
            yield

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Whichever model is loaded stays so until the block has ended."""
        if self._is_swapping:
            raise loading_model()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    async def _wait_until_unused(self, has_left: Callable[[], Awaitable[bool]]) -> None:
        while not await has_left():
            self._check_running()
            if not self._users and not self._is_answering():
                return
            await asyncio.sleep(POLL_SECONDS)
        raise ClientLeftError

    def _check_running(self, *progress: object) -> None:
        if self._stopping.is_set():
            raise shutting_down()

    async def _swap_on_loader(self, model: Pulled) -> None:
        self._is_swapping = True
        try:
            await asyncio.wrap_future(self._loader.submit(self._swap, model))
        except OutcropError as error:
            log.error("%s cannot be loaded: %s", model.name, error)
            raise
        finally:
            self._is_swapping = False

    def _swap(self, model: Pulled) -> None:
        log.info("Loading %s.", model.name)
        self.model = model
        try:
            self._unload()
            self.runtime = self._open_runtime(model, self._check_running)
        except BaseException:
            self.model = None
            raise
        gc.freeze()  # A collection that walked all that has been loaded would hold up the engine between two steps.

    def _unload(self) -> None:
        """Closing a model stores its conversations on the disk."""
        runtime, self.runtime = self.runtime, None
        if runtime:
            runtime.close()
            del runtime
            gc.unfreeze()
            gc.collect()
            system.release_free_memory()

    def stop(self) -> None:
        """Ends the loading of a model, and turns away those who wait for one. Any thread may call it."""
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        self._loader.submit(self._unload).result()
        self._loader.shutdown()
