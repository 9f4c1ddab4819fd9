"""What the routes share: the model once it has loaded, who is being answered, and the totals."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass, field

from fastapi import HTTPException, Request

from outcrop.api.generation import Generation
from outcrop.api.runtime import Runtime
from outcrop.config import Serving
from outcrop.engine.request import Timings
from outcrop.errors import RequestError

RETRY = {"Retry-After": "2"}


@dataclass
class Service:
    """Only the event loop changes `tasks` and `totals`."""

    options: Serving
    runtime: Runtime | None = None
    draining: bool = False
    started: int = field(default_factory=lambda: int(time.time()))
    tasks: dict[Generation, int] = field(default_factory=dict)  # all that the engine runs or queues, and their ids
    totals: Counter[str] = field(default_factory=Counter)
    _ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def ready(self) -> Runtime:
        if self.runtime is None:
            raise HTTPException(503, "Loading model", RETRY)
        if failure := self.runtime.status().failure:
            raise HTTPException(503, f"The engine has stopped, and the server needs a restart: {failure}")
        if self.draining:
            raise HTTPException(503, "The server is shutting down. Try again when it is back.", RETRY)
        return self.runtime

    def names(self) -> tuple[str, ...]:
        """What the model is listed as. Requests may call it anything."""
        return self.options.alias or (self.ready().name,)

    def check_room(self, count: int) -> None:
        room = self.ready().config.parallel + self.options.max_queue
        if count > room:
            raise RequestError(f"{count} answers are more than the {room} that may run or wait. Raise --max-queue.")
        if len(self.tasks) + count > room:
            raise HTTPException(429, "The queue is full. Try again shortly, or raise --max-queue.", RETRY)

    def enter(self, generation: Generation) -> None:
        self.tasks[generation] = next(self._ids)

    def leave(self, generation: Generation, timings: Timings | None) -> None:
        del self.tasks[generation]
        if timings:
            self.totals.update({name: value for name, value in vars(timings).items() if name != "expert_hit_rate"})
            self.totals["decode_steps"] += max(timings.predicted_n - 1, 0)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def ready(request: Request) -> Runtime:
    """The model, or a 503."""
    return service_of(request).ready()
