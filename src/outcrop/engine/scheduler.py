"""The engine's thread: requests and errands come from other threads, and are taken up between steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from outcrop.cache.policy import Tokens
from outcrop.cache.prompt_cache import PromptCache
from outcrop.cache.snapshot import CacheError
from outcrop.config import Config
from outcrop.engine.drafts import Drafter
from outcrop.engine.monitor import Monitor
from outcrop.engine.request import Event, Request, SlotInfo
from outcrop.engine.roster import Roster
from outcrop.engine.sampling import Sampler
from outcrop.engine.sequence import Sequence
from outcrop.engine.steps import Steps
from outcrop.errors import ContextOverflowError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.runner.copier import StateCopier
from outcrop.runner.load import load
from outcrop.runner.runner import Runner

log = logging.getLogger("outcrop")
CLOSED = "The engine is closed. Start another."
MOST_PROBS = 1000
PROFILE_SECONDS = 60  # between saves of the expert profile
SETTLE_SECONDS = 0.05  # left to copies that are under way, before an idle engine waits for them

T = TypeVar("T")


class Scheduler:
    def __init__(
        self, file: ModelFile, config: Config, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        with ExitStack() as opened:
            self.loaded = loaded = load(file, config, progress)
            opened.callback(loaded.close)
            self.runner = runner = Runner(loaded)
            opened.callback(runner.close)
            self.cache = PromptCache(
                StateCopier(loaded.layout, loaded.device, loaded.gpu, loaded.pool.threads, loaded.plan.prompt_cache),
                config,
            )
            opened.pop_all()
        self.context, self.vocab_size = runner.limits.context, runner.limits.vocabulary
        self.on_gpu, self.threads, self.summary = runner.limits.on_gpu, loaded.threads, loaded.summary
        self.failure: OutcropError | None = None
        self._drafter = Drafter(runner, self.cache, config)
        self._errands = deque[tuple[Callable[[], Any], Future[Any]]]()
        self._roster = Roster(self.cache, runner)
        self.monitor = Monitor(runner, loaded.plan, self._roster, self._wake)
        self._waiting, self._running = self._roster.waiting, self._roster.running
        self._steps = Steps(runner, self.cache, self._roster, self._drafter, self.monitor)
        self._steps.quiet = config.quiet
        self._changed, self._closing = threading.Condition(), False
        self._profile_saved = time.monotonic()
        self._thread = threading.Thread(target=self._serve, name="outcrop-engine", daemon=True)
        self._thread.start()

    def check(self, request: Request) -> Sampler:
        """Raises if the request is invalid. It works on a closed engine too."""
        prompt = request.prompt
        if not len(prompt):
            raise RequestError("The prompt is empty. Give at least one token.")
        if len(prompt) >= self.context:
            raise ContextOverflowError(len(prompt), self.context)
        if min(prompt) < 0 or max(prompt) >= self.vocab_size:
            raise RequestError(f"The prompt has a token id outside the vocabulary. Use 0 to {self.vocab_size - 1}.")
        if not 0 <= request.n_probs <= MOST_PROBS:
            raise RequestError(f"n_probs must be from 0 to {MOST_PROBS}, not {request.n_probs}.")
        if (request.max_tokens or 0) < 0:
            raise RequestError(f"max_tokens must be at least 0, not {request.max_tokens}.")
        if request.slot is not None:
            self.cache.check_slot(request.slot)
        return Sampler(request.sampling, self.vocab_size)

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Returns a function that cancels. `emit` is called on the engine's thread, and must only enqueue."""
        if request.score_prompt and request.cache_prompt:
            request = replace(request, cache_prompt=False)
        sequence = Sequence(request, emit, self.check(request), list(request.prompt))
        self._enqueue(self._waiting, sequence)
        return partial(setattr, sequence, "cancelled", True)

    def slots(self) -> list[SlotInfo]:
        runs = {sequence.slot.id: sequence.request for sequence in [*self._running]}
        return [SlotInfo(slot.id, slot.memory.length, slot.id in runs, runs.get(slot.id)) for slot in self.cache.slots]

    def known(self) -> list[Tokens]:
        """The tokens of every conversation that could be reused."""
        return self.cache.conversations()

    def save_slot(self, slot: int, path: Path) -> tuple[int, int]:
        """Returns its tokens and bytes, as does `restore_slot`."""
        return self.call(partial(self.cache.save, slot, path))

    def restore_slot(self, slot: int, path: Path) -> tuple[int, int]:
        return self.call(partial(self.cache.restore, slot, path))

    def erase_slot(self, slot: int) -> int:
        return self.call(partial(self.cache.erase, slot))

    def call(self, work: Callable[[], T]) -> T:
        """Has it done between two steps."""
        self._enqueue(self._errands, (work, result := Future[T]()))
        return result.result()

    def _enqueue(self, queue: deque[T], item: T) -> None:
        with self._changed:
            if self.failure or self._closing:
                raise self.failure or OutcropError(CLOSED)
            queue.append(item)
            self._changed.notify()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        self.cache.close()
        self.runner.close()
        self.loaded.close()
        self.cache.free()

    def _serve(self) -> None:
        try:
            while self._has_work():
                self._run_errands()
                self._admit()
                self._steps.advance()
                self.monitor.tick()
            self._end_all()
            self.cache.flush()
            self.runner.save_profile()
        except Exception as error:
            log.error("The engine stopped: %s", error, exc_info=not isinstance(error, OutcropError))
            self.failure = error if isinstance(error, OutcropError) else OutcropError(f"The engine stopped: {error!r}.")
            self._end_all()
            with suppress(OutcropError):  # the device may be what failed
                self.cache.work_while_idle()

    def _end_all(self) -> None:
        with self._changed:
            for sequence in [*self._running, *self._waiting]:
                self._steps.end(sequence, self.failure or "cancelled")
            for _, result in self._errands:
                result.set_exception(self.failure or OutcropError(CLOSED))
            self._errands.clear()
        self._roster.drop_paused()
        self._steps.deliver()

    def _has_work(self) -> bool:
        def due() -> object:
            asked = self._errands or self._closing or self.monitor.wanted
            return self._running or self._waiting or asked or self._steps.may_refill

        if self.cache.untidy or not self._running:
            self._steps.deliver()
            self.cache.tidy()
        if not self._running and not self._waiting and time.monotonic() - self._profile_saved > PROFILE_SECONDS:
            self.runner.save_profile()
            self._profile_saved = time.monotonic()
        with self._changed:
            idle = not self._changed.wait_for(due, SETTLE_SECONDS)
        if idle:
            self.cache.work_while_idle()
        with self._changed:
            self._changed.wait_for(due)
            return not self._closing

    def _run_errands(self) -> None:
        while self._errands:
            self._roster.drop_paused()
            work, result = self._errands[0]  # it stays there for `_end_all` if the engine fails
            try:
                result.set_result(work())
            except (RequestError, CacheError) as error:
                result.set_exception(error)
            self._errands.popleft()

    def _admit(self) -> None:
        with self._changed:
            for sequence in [each for each in (*self._running, *self._waiting) if each.cancelled]:
                self._steps.end(sequence, "cancelled")
        self._roster.admit()
