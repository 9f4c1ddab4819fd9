"""The engine's thread: schedule a step, run it, finish it. Sequences join and leave between steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

from outcrop.config import Config
from outcrop.engine.exchange import Part
from outcrop.engine.request import Event, Failed, Finished, Progress, Request, Token
from outcrop.engine.runner import Runner
from outcrop.engine.sampling import Sampler, with_probabilities
from outcrop.engine.sequence import Reason, Sequence, log_line
from outcrop.engine.window import Window
from outcrop.errors import ContextOverflowError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.layout.pools import Pools

log, requests = logging.getLogger("outcrop"), logging.getLogger("outcrop.requests")
MOST_PROBS = 1000
WINDOW_USES = 64  # rows per expert, on average
PROFILE_SECONDS = 60  # between saves of the expert profile


class Scheduler:
    def __init__(
        self, file: ModelFile, config: Config, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        self.runner = runner = Runner(file, config, progress)
        self.context, self.vocab_size = runner.layout.context, runner.model.vocabulary
        self.threads = runner.pool.threads + bool(runner.gpu)
        self.summary = f"{runner.device.name}, {self.threads} threads, context {self.context:,}"
        if runner.loans:
            self.summary += f", {runner.plan.cache_slots:,} of {runner.plan.needs.all_slots:,} experts in VRAM"
        self.failure: OutcropError | None = None
        self._pools = Pools(runner.layout.page_count, runner.layout.state_slots)
        self._waiting, self._running = deque[Sequence](), list[Sequence]()
        self._window: tuple[Sequence, Window] | None = None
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
                self._admit()
                if self._window or self._open_window():
                    self._advance_window()
                if parts := self._schedule():
                    self._step(parts)
                elif self.runner.owes and not self._running:
                    self.runner.refill()
            self.runner.save_profile()
        except Exception as error:
            log.error("The engine stopped: %s", error, exc_info=not isinstance(error, OutcropError))
            self.failure = error if isinstance(error, OutcropError) else OutcropError(f"The engine stopped: {error!r}.")
        with self._changed:
            for sequence in [*self._running, *self._waiting]:
                self._end(sequence, self.failure or "cancelled")
        self._deliver()

    def _has_work(self) -> bool:
        if not self._running:
            self._deliver()
            if not self._waiting and time.monotonic() - self._profile_saved > PROFILE_SECONDS:
                self.runner.save_profile()
                self._profile_saved = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._closing or self.runner.owes)
            return not self._closing

    def _admit(self) -> None:
        with self._changed:
            for sequence in [each for each in (*self._running, *self._waiting) if each.cancelled]:
                self._end(sequence, "cancelled")
            # When the KV pool runs out, the newest sequence gives way, and is read again later.
            while not all(self._pools.grow(each.holding, len(each.tokens)) for each in self._running):
                self._release(newest := self._running.pop())
                self._waiting.appendleft(newest)
                log.warning("The context is full, so a request waits and will be read again. Raise --max-context.")
            while self._waiting and (holding := self._pools.open(len(self._waiting[0].tokens))):
                self._running.append(sequence := self._waiting.popleft())
                sequence.admit(holding)

    def _schedule(self) -> dict[Sequence, Part]:
        """Answers go first. Prompts wait while a window is open, or is due."""
        parts, room = {}, self.runner.plan.buckets[-1].rows
        for sequence in sorted(self._running, key=lambda each: each.unread > 1):
            if sequence.unread > 1 and (self._window or self._wants_window(sequence)):
                continue
            if count := min(sequence.unread, self.runner.plan.chunk, room):
                parts[sequence], room = sequence.part(count), room - count
                self._hint(sequence, count, self.runner.plan.chunk)
        return parts

    def _step(self, parts: dict[Sequence, Part]) -> None:
        reading = any(sequence.unread > 1 for sequence in self._running)  # so more loans may follow
        with self._charging(parts):
            self.runner.start(list(parts.values()), paused=bool(self._window), refill=not reading)
            self._deliver()  # the last step's events, while this one runs
            tokens = self.runner.finish()
        self._finish(parts, tokens)

    def _wants_window(self, sequence: Sequence) -> bool:
        """Within one chunk, a window pays only if nearly every expert will be used anyway."""
        plan = self.runner.plan
        dense = sequence.unread > 1 and sequence.unread * plan.needs.top_k >= WINDOW_USES * plan.needs.experts
        return bool(plan.window) and (dense or sequence.unread > plan.chunk)

    def _open_window(self) -> bool:
        """Only for the oldest prompt, so that none is passed over."""
        sequence, window = next((each for each in self._running if each.unread > 1), None), self.runner.plan.window
        if sequence and window and self._wants_window(sequence):
            count = min(sequence.unread, window.tokens)
            self._hint(sequence, 0, count + window.tokens)
            with self._charging([sequence]):
                self._window = sequence, Window(self.runner, sequence.part(count))
        return bool(self._window)

    def _advance_window(self) -> None:
        assert self._window
        sequence, window = self._window
        self._deliver()
        with self._charging([sequence]):
            tokens = window.advance()
        if tokens is not None:
            window.close()
            self._window = None
            self._finish({sequence: window.part}, tokens)
        else:
            self._report(
                sequence, sequence.holding.length + window.part.count * window.layer // len(self.runner.layers)
            )

    def _report(self, sequence: Sequence, done: int) -> None:
        if not sequence.prompt_read and done > sequence.reported:
            sequence.reported = done
            self._outbox.append((sequence, Progress(done, len(sequence.tokens))))

    def _hint(self, sequence: Sequence, skip: int, count: int) -> None:
        """Has the table rows of tokens that are due soon read in the background."""
        start = max(sequence.hinted, sequence.holding.length + skip)
        if (end := min(sequence.holding.length + skip + count, len(sequence.tokens))) > start:
            sequence.hinted = end
            for reader in self.runner.exchange.readers.values():
                self.runner.disk.readers.submit(reader.read_ahead, sequence.tokens, start, end - start)

    @contextmanager
    def _charging(self, sequences: Collection[Sequence]) -> Iterator[None]:
        """Each sequence in a step is charged all that the step cost, and the refill of the slots that it borrowed."""
        runner, loans = self.runner, self.runner.loans
        before, slots = dict(runner.totals), loans.slots if loans else 0
        yield
        cost = {key: total - before.get(key, 0) for key, total in runner.totals.items()}
        cost["refill_bytes"] = runner.plan.needs.between(loans.slots, slots) if loans else 0
        for sequence in sequences:
            (sequence.answer_cost if sequence.prompt_read else sequence.prompt_cost).update(cost)

    def _finish(self, parts: dict[Sequence, Part], tokens: list[int]) -> None:
        drawn, prompts = enumerate(tokens), any(not sequence.prompt_read for sequence in parts)
        for sequence, part in parts.items():
            sequence.holding.commit(part.count)
            self._report(sequence, sequence.holding.length)
            if sequence.unread:
                continue
            sequence.end_prompt()
            if part.draws and not self._accept(sequence, *next(drawn)):
                problem = "The model's output is not a number, so its file may be damaged. Download it again."
                self._end(sequence, OutcropError(problem))
            elif reason := sequence.reason_to_end(self.context):
                self._end(sequence, reason)
        if prompts and self.runner.owes:  # a first token must not wait for the refill
            self._deliver()

    def _accept(self, sequence: Sequence, output: int, token: int) -> bool:
        if token < 0:
            return False
        sequence.tokens.append(token)
        count = min(sequence.request.n_probs, self.vocab_size)
        event = partial(with_probabilities, token, self.runner.logits(output), count) if count else Token(token)
        self._outbox.append((sequence, event))
        return True

    def _release(self, sequence: Sequence) -> None:
        if self._window and self._window[0] is sequence:
            self._window[1].close()
            self._window = None
        self._pools.release(sequence.holding)

    def _end(self, sequence: Sequence, why: Reason | OutcropError) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._release(sequence)
        event = Failed(why) if isinstance(why, OutcropError) else sequence.finished(why, bool(self.runner.gpu))
        self._outbox.append((sequence, event))
        if isinstance(event, Finished) and not self.runner.config.quiet:
            requests.info("%s", log_line(event))

    def _deliver(self) -> None:
        events, self._outbox = self._outbox, []
        for sequence, event in events:
            try:
                sequence.emit(event() if callable(event) else event)
            except Exception:  # its listener has gone, as when an event loop closes; the others carry on
                sequence.cancelled = True
