"""The engine's thread: schedule a step, run it, finish it. Sequences join and leave between steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from outcrop.config import Config
from outcrop.engine.exchange import Part
from outcrop.engine.request import Event, Failed, Progress, Request, Token
from outcrop.engine.runner import Runner
from outcrop.engine.sampling import Sampler, with_probabilities
from outcrop.engine.sequence import Sequence
from outcrop.errors import ContextOverflowError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.layout.pools import Pools

log = logging.getLogger("outcrop")
MOST_PROBS = 1000
PROFILE_SECONDS = 60  # between saves of the expert profile


class Scheduler:
    def __init__(
        self, file: ModelFile, config: Config, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        self.runner = runner = Runner(file, config, progress)
        self.context, self.vocab_size = runner.layout.context, runner.model.vocabulary
        self.threads = runner.pool.threads + bool(runner.gpu)
        self.summary = f"{runner.device.name}, {self.threads} threads, context {self.context:,}"
        if runner.cache:
            layers, experts = runner.cache.shape
            self.summary += f", {runner.plan.cache_slots:,} of {layers * experts:,} experts in VRAM"
        self.failure: OutcropError | None = None
        self._pools = Pools(runner.layout.page_count, runner.layout.state_slots)
        self._waiting, self._running = deque[Sequence](), list[Sequence]()
        self._outbox: list[tuple[Sequence, Callable[[], Event] | Event]] = []
        self._changed, self._closing = threading.Condition(), False
        self._profile_saved = time.monotonic()
        self._thread = threading.Thread(target=self._serve, name="outcrop-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Returns a function that cancels. `emit` is called on the engine's thread, and must only enqueue."""
        prompt = list(request.prompt)
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        if len(prompt) >= self.context:
            raise ContextOverflowError(len(prompt), self.context)
        if min(prompt) < 0 or max(prompt) >= self.vocab_size:
            raise RequestError(f"The prompt has a token id outside the vocabulary. Use 0 to {self.vocab_size - 1}.")
        if not 0 <= request.n_probs <= MOST_PROBS:
            raise RequestError(f"n_probs must be from 0 to {MOST_PROBS}, not {request.n_probs}.")
        if (request.max_tokens or 0) < 0:
            raise RequestError(f"max_tokens must be at least 0, not {request.max_tokens}.")
        sequence = Sequence(request, emit, Sampler(request.sampling, self.vocab_size), prompt)
        with self._changed:
            if self.failure or self._closing:
                raise self.failure or OutcropError("The engine is closed. Start another.")
            self._waiting.append(sequence)
            self._changed.notify()
        return partial(setattr, sequence, "cancelled", True)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        self.runner.close()

    def _serve(self) -> None:
        try:
            while self._has_work():
                if parts := self._schedule():
                    before = self.runner.totals
                    self.runner.start(list(parts.values()))
                    self._deliver()  # the last step's events, while this one runs
                    self._finish(parts, self.runner.finish(), before)
            self.runner.save_profile()
        except Exception as error:
            known = isinstance(error, OutcropError)
            log.error("The engine stopped: %s", error, exc_info=not known)
            self.failure = error if isinstance(error, OutcropError) else OutcropError(f"The engine stopped: {error!r}.")
        with self._changed:
            for sequence in [*self._running, *self._waiting]:
                self._end(sequence, Failed(self.failure) if self.failure else sequence.finished("cancelled"))
        self._deliver()

    def _has_work(self) -> bool:
        if not self._running:
            self._deliver()
            if not self._waiting and time.monotonic() - self._profile_saved > PROFILE_SECONDS:
                self.runner.save_profile()
                self._profile_saved = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._closing)
            return not self._closing

    def _schedule(self) -> dict[Sequence, Part]:
        with self._changed:
            for sequence in [each for each in (*self._running, *self._waiting) if each.cancelled]:
                self._end(sequence, sequence.finished("cancelled"))
            self._make_room()
            while self._waiting and (holding := self._pools.open(len(self._waiting[0].tokens))):
                self._running.append(sequence := self._waiting.popleft())
                sequence.holding, sequence.admitted = holding, sequence.admitted or time.perf_counter()
        parts, room = {}, self.runner.plan.buckets[-1].rows
        for sequence in sorted(self._running, key=lambda each: each.unread > 1):  # answers before prompts
            if count := min(sequence.unread, self.runner.plan.chunk, room):
                draws = count == sequence.unread and sequence.request.max_tokens != 0
                parts[sequence] = Part(
                    sequence.tokens, sequence.holding, count, [sequence.sampler.draw(sequence.tokens)] if draws else []
                )
                room -= count
        return parts

    def _make_room(self) -> None:
        """When the KV pool runs out, the newest sequence gives way, and is read again later."""
        while not all(self._pools.grow(each.holding, len(each.tokens)) for each in self._running):
            self._waiting.appendleft(newest := self._running.pop())
            self._pools.release(newest.holding)
            log.warning("The context is full, so a request waits and will be read again. Raise --max-context.")

    def _finish(self, parts: dict[Sequence, Part], tokens: list[int], before: Any) -> None:
        totals, drawn = self.runner.totals, enumerate(tokens)
        hits, pulls, misses, pcie_bytes = (
            int(totals[k] - before[k]) for k in ("hits", "pulls", "misses", "pull_bytes")
        )
        for sequence, part in parts.items():
            sequence.holding.commit(part.count)
            if sequence.prompt_read:
                sequence.hits, sequence.lookups = sequence.hits + hits, sequence.lookups + hits + pulls + misses
            else:
                sequence.pcie_bytes += pcie_bytes
                self._outbox.append((sequence, Progress(sequence.holding.length, len(sequence.tokens))))
            if sequence.unread:
                continue
            sequence.prompt_read = sequence.prompt_read or time.perf_counter()
            if part.draws and not self._accept(sequence, *next(drawn)):
                problem = "The model's output is not a number, so its file may be damaged. Download it again."
                self._end(sequence, Failed(OutcropError(problem)))
            elif reason := sequence.reason_to_end(self.context):
                self._end(sequence, sequence.finished(reason))

    def _accept(self, sequence: Sequence, output: int, token: int) -> bool:
        if token < 0:
            return False
        sequence.tokens.append(token)
        count = min(sequence.request.n_probs, self.vocab_size)
        event = partial(with_probabilities, token, self.runner.logits(output), count) if count else Token(token)
        self._outbox.append((sequence, event))
        return True

    def _end(self, sequence: Sequence, event: Event) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._pools.release(sequence.holding)
        self._outbox.append((sequence, event))

    def _deliver(self) -> None:
        events, self._outbox = self._outbox, []
        for sequence, event in events:
            with suppress(RuntimeError):  # its event loop has gone; that must not stop the others
                sequence.emit(event() if callable(event) else event)
