"""What the routes share: the model once it has loaded, who is being answered, and what each API key has done."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fastapi import HTTPException, Request

from outcrop.api.generation import Generation
from outcrop.api.runtime import Runtime
from outcrop.config import Serving
from outcrop.engine.request import Timings
from outcrop.errors import RequestError
from outcrop.server.http.errors import RETRY, shutting_down
from outcrop.server.openai.kept import KeptItems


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
        self.runtime: Runtime | None = None
        self.draining = False
        self.started = int(time.time())
        self.tasks: dict[int, Task] = {}  # The keys are `Request.id`.
        self._accounts: dict[str, Account] = {}

    def ready(self) -> Runtime:
        """The model, or a 503."""
        if self.runtime is None:
            raise HTTPException(503, "Loading model", RETRY)
        failure = self.runtime.status().failure
        if failure:
            raise HTTPException(503, f"The engine has stopped, and the server needs a restart: {failure}")
        if self.draining:
            raise shutting_down()
        return self.runtime

    def names(self) -> tuple[str, ...]:
        """What the model is listed as. Requests may call it anything."""
        return self.options.alias or (self.ready().name,)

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
