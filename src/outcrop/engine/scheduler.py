"""The engine's thread: schedule a step, run it, finish it. Sequences join and leave between steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from outcrop.cache.policy import Tokens
from outcrop.cache.snapshot import CacheError
from outcrop.config import Config
from outcrop.engine.drafts import Drafter
from outcrop.engine.exchange import Part
from outcrop.engine.monitor import Monitor
from outcrop.engine.request import Event, Failed, Finished, Progress, Request, Scored, SlotInfo, Token
from outcrop.engine.roster import Roster
from outcrop.engine.runner import Runner
from outcrop.engine.sampling import Sampler, with_probabilities
from outcrop.engine.sequence import Reason, Sequence, log_line
from outcrop.engine.slots import Slots
from outcrop.engine.window import Window
from outcrop.errors import ContextOverflowError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.ops import THIN_ROWS
from outcrop.layout.pools import Holding

log, requests = logging.getLogger("outcrop"), logging.getLogger("outcrop.requests")
MOST_PROBS = 1000
WINDOW_USES = 64  # rows per expert, on average
TURN_SECONDS = 0.6  # that a prompt may keep answers waiting
PROFILE_SECONDS = 60  # between saves of the expert profile
SETTLE_SECONDS = 0.05  # left to copies that are under way, before an idle engine waits for them

T = TypeVar("T")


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
        with ExitStack() as opened:
            opened.callback(runner.close)
            self._slots = Slots(runner)
            opened.pop_all()
        self._drafter = Drafter(runner, self._slots)
        self._turn_rows = 4 * THIN_ROWS  # of prompts in a step, while answers wait for it
        self._errands = deque[tuple[Callable[[], Any], Future[Any]]]()
        self._roster = Roster(self._slots)
        self.monitor = Monitor(runner, self._roster, self._wake)
        self._waiting, self._running = self._roster.waiting, self._roster.running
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
        if request.slot is not None:
            self._slots.checked(request.slot)
        request = replace(request, cache_prompt=False) if request.score_prompt else request
        sequence = Sequence(request, emit, Sampler(request.sampling, self.vocab_size), prompt)
        self._enqueue(self._waiting, sequence)
        return partial(setattr, sequence, "cancelled", True)

    def slots(self) -> list[SlotInfo]:
        busy = {sequence.slot.id for sequence in [*self._running]}
        return [SlotInfo(slot.id, slot.holding.length, slot.id in busy) for slot in self._slots.all]

    def known(self) -> list[Tokens]:
        """The tokens of every conversation that could be reused."""
        return self._slots.conversations()

    def save_slot(self, slot: int, path: Path) -> tuple[int, int]:
        """Returns its tokens and bytes, as does `restore_slot`."""
        return self._errand(partial(self._slots.save_file, slot, path))

    def restore_slot(self, slot: int, path: Path) -> tuple[int, int]:
        return self._errand(partial(self._slots.restore_file, slot, path))

    def erase_slot(self, slot: int) -> int:
        return self._errand(partial(self._slots.erase, slot))

    def _errand(self, work: Callable[[], T]) -> T:
        """Has it done between two steps."""
        self._enqueue(self._errands, (work, result := Future[T]()))
        return result.result()

    def _enqueue(self, queue: deque[T], item: T) -> None:
        with self._changed:
            if self.failure or self._closing:
                raise self.failure or OutcropError("The engine is closed. Start another.")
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
        self._slots.archive.close()
        self.runner.close()

    def _serve(self) -> None:
        try:
            while self._has_work():
                self._run_errands()
                self._admit()
                if not self._roster.paused and (self._roster.window or self._open_window()):
                    self._advance_window()
                    self._roster.grow()  # the token that it drew may start a page
                if self._running:
                    self._step()
                elif self._may_refill:
                    self.runner.refill()
                self.monitor.tick()
            self._end_all()
            self._slots.tidy()
            self._slots.archive.settle()
            self.runner.save_profile()
        except Exception as error:
            log.error("The engine stopped: %s", error, exc_info=not isinstance(error, OutcropError))
            self.failure = error if isinstance(error, OutcropError) else OutcropError(f"The engine stopped: {error!r}.")
            self._end_all()

    def _end_all(self) -> None:
        with self._changed:
            for sequence in [*self._running, *self._waiting]:
                self._end(sequence, self.failure or "cancelled")
            for _, result in self._errands:
                result.set_exception(self.failure or OutcropError("The engine is closed. Start another."))
            self._errands.clear()
        self._roster.drop_paused()
        self._deliver()

    @property
    def _may_refill(self) -> bool:
        return self.runner.owes and not self._roster.window

    def _has_work(self) -> bool:
        def due() -> object:
            asked = self._errands or self._closing or self.monitor.wanted
            return self._running or self._waiting or asked or self._may_refill

        if self._slots.unkept or not self._running:
            self._deliver()
            self._slots.tidy()
        if not self._running and not self._waiting and time.monotonic() - self._profile_saved > PROFILE_SECONDS:
            self.runner.save_profile()
            self._profile_saved = time.monotonic()
        with self._changed:
            idle = not self._changed.wait_for(due, SETTLE_SECONDS)
        if idle:
            self._slots.archive.settle()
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
                self._end(sequence, "cancelled")
        self._roster.admit()

    def _part(self, sequence: Sequence, count: int) -> Part:
        return sequence.part(count, self._slots.keeper.mark(sequence.slot, count))

    def _schedule(self) -> dict[Sequence, Part]:
        """Answers go first. Prompts wait while a window is open, or is due."""
        plan, parts, outputs = self.runner.plan, {}, self.runner.exchange.outputs - len(self._running)
        room, shared = plan.buckets[-1].rows, any(each.answering for each in self._running)
        room = min(room, len(self._running) + self._turn_rows) if shared else room
        for sequence in sorted(self._running, key=lambda each: each.unread > 1):
            if sequence.unread > 1 and (self._roster.window or self._wants_window(sequence)):
                continue
            if count := min(sequence.unread, plan.chunk, room, 1 + outputs if sequence.scoring else room):
                parts[sequence], room = self._part(sequence, count), room - count
                outputs -= (count - 1) * sequence.scoring
                self._hint(sequence, count, plan.chunk)
        return parts

    def _step(self) -> None:
        runner, reading = self.runner, any(sequence.unread > 1 for sequence in self._running)  # more loans may follow
        drafting = bool(runner.layout.depth) and not self._roster.window and all(s.answering for s in self._running)
        if not (parts := self._drafter.propose(self._running) if drafting else self._schedule()):
            return
        began, rows = time.perf_counter(), sum(part.count for part in parts.values())
        with self._charging(parts):
            runner.start(list(parts.values()), bool(self._roster.window), refill=self._may_refill and not reading)
            self._deliver()  # the last step's events, while this one runs
            tokens = runner.finish()
        seconds = time.perf_counter() - began
        if drafting:
            self._drafter.pace.time_step(rows, rows > len(parts), seconds)
        else:
            self._drafter.pace.interrupt()
            if rows >= self._turn_rows or (seconds > TURN_SECONDS and reading):
                self._turn_rows = max(int(rows * TURN_SECONDS / seconds), THIN_ROWS // 2)
        self._finish(parts, tokens, drafting)

    def _wants_window(self, sequence: Sequence) -> bool:
        """Within one chunk, a window pays only if nearly every expert will be used anyway."""
        plan = self.runner.plan
        dense = sequence.unread > 1 and sequence.unread * plan.needs.top_k >= WINDOW_USES * plan.needs.experts
        return bool(plan.window) and not sequence.scoring and (dense or sequence.unread > plan.chunk)

    def _open_window(self) -> bool:
        """Only for the oldest prompt, so that none is passed over."""
        sequence, window = next((each for each in self._running if each.unread > 1), None), self.runner.plan.window
        if sequence and window and self._wants_window(sequence):
            count = min(sequence.unread, window.tokens)
            self._hint(sequence, 0, count + window.tokens)
            with self._charging([sequence]):
                self._roster.window = sequence, Window(self.runner, self._part(sequence, count))
        return bool(self._roster.window)

    def _advance_window(self) -> None:
        assert self._roster.window
        sequence, window = self._roster.window
        self._deliver()
        with self._charging([sequence]):
            tokens = window.advance(TURN_SECONDS)
        if tokens is not None:
            window.close()
            self._roster.window = None
            self._finish({sequence: window.part}, tokens)
        else:
            self._report(sequence, window.progress)

    def _report(self, sequence: Sequence, done: int) -> None:
        if not sequence.prompt_read and done > sequence.reported:
            sequence.reported = done
            self._outbox.append((sequence, Progress(done, len(sequence.tokens), sequence.cached)))

    def _hint(self, sequence: Sequence, skip: int, count: int) -> None:
        """Has the table rows of tokens that are due soon read in the background."""
        start = max(sequence.hinted, sequence.holding.length + skip)
        if (end := min(sequence.holding.length + skip + count, len(sequence.tokens))) > start:
            sequence.hinted = end
            part = Part(sequence.tokens, Holding([], length=start), end - start)
            for table, reader in self.runner.exchange.readers.items():
                self.runner.disk.readers.submit(reader.read_ahead, part.ids(table.lookback))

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

    def _finish(self, parts: dict[Sequence, Part], tokens: list[int], drafted: bool = False) -> None:
        end, prompts = 0, any(not sequence.prompt_read for sequence in parts)
        self._slots.archive.settle()  # a state that is being copied out is safe for one step only
        for sequence, part in parts.items():
            outputs, start = range(end, end := end + len(part.draws)), sequence.holding.length
            if drafted:
                outputs = outputs[: self._drafter.settle(sequence, part, tokens[outputs.start : end])]
            else:
                sequence.holding.commit(part.count)
                self._slots.keeper.unmark(sequence.slot)
                self._report(sequence, sequence.holding.length)
            if sequence.scoring:
                known = sequence.tokens[start + 1 : start + 1 + part.count]
                scores = [self._scored(sequence, *each)() for each in zip(outputs, known, strict=False)]
                sequence.scores[start:], outputs = scores, outputs[len(known) :][: sequence.request.max_tokens]
            if sequence.unread <= 0:
                self._answer(sequence, {output: tokens[output] for output in outputs})
        if prompts and self.runner.owes:  # a first token must not wait for the refill
            self._deliver()

    def _answer(self, sequence: Sequence, drawn: dict[int, int]) -> None:
        if sequence.scoring:
            self._outbox.append((sequence, Scored(tuple(sequence.scores))))
        sequence.end_prompt()
        for output, token in drawn.items():
            if sequence.accept(token):
                event = self._scored(sequence, output, token) if sequence.request.n_probs else Token(token)
                self._outbox.append((sequence, event))
        if why := sequence.error or sequence.reason_to_end(self.context):
            self._end(sequence, why)

    def _scored(self, sequence: Sequence, output: int, token: int) -> Callable[[], Token]:
        """The logits are read now. The arithmetic can wait until the next step runs."""
        count = min(sequence.request.n_probs, self.vocab_size)
        return partial(with_probabilities, token, self.runner.logits(output), count)

    def _end(self, sequence: Sequence, why: Reason | OutcropError) -> None:
        event = Failed(why) if isinstance(why, OutcropError) else sequence.finished(why, bool(self.runner.gpu))
        self._roster.remove(sequence, isinstance(event, Failed))
        self.monitor.ended(sequence, event.reason if isinstance(event, Finished) else "failed")
        self._outbox.append((sequence, event))
        if isinstance(event, Finished) and not self.runner.config.quiet:
            requests.info("%s", log_line(event, sequence.why))

    def _deliver(self) -> None:
        events, self._outbox = self._outbox, []
        for sequence, event in events:
            try:
                sequence.emit(event() if callable(event) else event)
            except Exception:  # its listener has gone, as when an event loop closes; the others carry on
                sequence.cancelled = True
