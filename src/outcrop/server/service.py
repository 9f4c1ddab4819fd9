"""What the routes share: the model once it has loaded, who is being answered, and what each API key has done."""

import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field

from fastapi import HTTPException, Request

from outcrop import library
from outcrop.api.generation import Generation
from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.engine.request import Timings
from outcrop.errors import RequestError
from outcrop.library import Pulled
from outcrop.server.http.errors import RETRY, loading_model, shutting_down
from outcrop.server.http.workers import workers_of
from outcrop.server.openai.kept import KeptItems
from outcrop.server.swapper import Swapper, find, matches


@dataclass
class Account:
    """All that the server remembers of one scope. Routes show a client nothing from another scope's account."""

    scope: str
    totals: Counter[str] = field(default_factory=Counter)  # These add up the timings of its finished answers.
    task_ids: Iterator[int] = field(default_factory=itertools.count)
    kept_items: KeptItems = field(default_factory=KeptItems)


@dataclass(frozen=True)
class Task:
    """A generation that the engine runs or queues."""

    id: int
    generation: Generation
    account: Account


class Service:
    """Owns the tasks and the accounts, which only the event loop changes. Any thread may set the other attributes.

    No more tasks are taken than may run and wait, and each stays until the engine has sent its last event.
    """

    def __init__(self, options: Serving) -> None:
        self.options = options
        self.config = Config()  # The swapper loads its models with these options.
        self.swapper: Swapper | None = None
        self.only_runtime: Runtime | None = None  # A server has either this or a swapper.
        self.draining = False
        self.started = int(time.time())
        self.tasks: dict[int, Task] = {}  # The keys are `Request.id`.
        self._accounts: dict[str, Account] = {}

    @property
    def runtime(self) -> Runtime | None:
        return self.swapper.runtime if self.swapper else self.only_runtime

    def ready(self) -> Runtime:
        """The model that is loaded now, or a 503."""
        runtime = self.runtime
        if runtime is None:
            if self.swapper and not self.swapper.name:
                raise HTTPException(503, "No model is loaded. Send a request that names one first.")
            raise loading_model()
        failure = runtime.status().failure
        if failure:
            raise HTTPException(503, f"The engine has stopped, and the server needs a restart: {failure}")
        if self.draining:
            raise shutting_down()
        return runtime

    def names(self) -> tuple[str, ...]:
        """What the loaded model is listed as."""
        if self.swapper and self.swapper.name:
            return (self.swapper.name,)
        return self.options.alias or (self.ready().name,)

    async def offered(self, request: Request) -> list[Pulled]:
        """The disk is read each time, so a model that is pulled while the server runs is offered at once."""
        if self.swapper:
            return await workers_of(request).run(library.pulled)
        file = self.ready().file
        size = sum(tensor.nbytes for tensor in file.tensors.values())
        return [Pulled(name, file.path, size, self.started) for name in self.names()]

    async def find(self, name: str, request: Request) -> Pulled:
        """No name means the loaded model. On a server with one model, every name does."""
        models = await self.offered(request)
        if not self.swapper:
            return next((model for model in models if model.name == name), models[0])
        loaded = self.swapper.model
        if not loaded:
            return find(models, name)
        wanted = name or loaded.name
        # A model that has been removed from the disk runs until it is swapped out.
        return find(models, wanted) if matches(models, wanted) or not matches([loaded], wanted) else loaded

    async def if_loaded(self, name: str, request: Request) -> Runtime | None:
        model = await self.find(name, request)
        runtime = self.runtime
        return runtime if runtime and runtime.file.path == model.path else None

    @asynccontextmanager
    async def using(self, name: str, request: Request) -> AsyncIterator[Runtime]:
        """The model that a request names, which may have to be loaded first. It is not swapped during the block."""
        if not self.swapper:
            yield self.ready()
            return
        async with self.swapper.using(await self.find(name, request), request.is_disconnected):
            yield self.ready()

    @contextmanager
    def holding(self) -> Iterator[Runtime]:
        """The model that is loaded now, or a 503. It is not swapped during the block."""
        with self.swapper.holding() if self.swapper else nullcontext():
            yield self.ready()

    def account(self, request: Request) -> Account:
        scope = request.state.key_scope
        if scope not in self._accounts:
            self._accounts[scope] = Account(scope)
        return self._accounts[scope]

    def check_room(self, count: int) -> None:
        room = self.ready().status().slots + self.options.max_queue
        if count > room:
            raise RequestError(f"{count} answers are more than the {room} that may run or wait. Raise --max-queue.")
        if len(self.tasks) + count > room:
            raise HTTPException(429, "The queue is full. Try again shortly, or raise --max-queue.", RETRY)

    def enter(self, generation: Generation, account: Account) -> None:
        self.tasks[generation.request.id] = Task(next(account.task_ids), generation, account)

    def leave(self, generation: Generation, timings: Timings | None) -> None:
        totals = self.tasks.pop(generation.request.id).account.totals
        if timings:
            totals.update({name: value for name, value in vars(timings).items() if name != "expert_hit_rate"})
            totals["decode_steps"] += max(timings.predicted_n - 1, 0)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
