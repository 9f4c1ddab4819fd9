"""A step, or a turn of a window: schedule it, run it, finish it. All of this is on the engine's thread."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial

from outcrop.cache.prompt_cache import PromptCache
from outcrop.engine.drafts import Drafter
from outcrop.engine.monitor import Monitor
from outcrop.engine.request import Event, Failed, Finished, Progress, Scored, Token
from outcrop.engine.roster import Roster
from outcrop.engine.sampling import with_probabilities
from outcrop.engine.sequence import Reason, Sequence, log_line
from outcrop.errors import OutcropError
from outcrop.kernels.ops import THIN_ROWS
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, Refill, Result, Step, WindowTurn, Work

requests = logging.getLogger("outcrop.requests")
WINDOW_USES = 64  # rows per expert, on average
TURN_SECONDS = 0.6  # that a prompt may keep answers waiting
LONE_ROWS = 4096  # that a step may take however slow it is, if no answer waits for it


class Turns:
    """The oldest prompt and the shortest go first by turns, so that neither kind can hold up the other."""

    def __init__(self) -> None:
        self._shortest = True

    def __call__(self, prompts: list[Sequence]) -> list[Sequence]:
        self._shortest ^= bool(prompts)
        return sorted(prompts, key=lambda each: each.unread * self._shortest)


class Steps:
    quiet = False

    def __init__(self, runner: Runner, slots: PromptCache, roster: Roster, drafter: Drafter, monitor: Monitor) -> None:
        self._runner, self._slots, self._drafter, self._monitor = runner, slots, drafter, monitor
        self._roster, self._running = roster, roster.running
        self._turn_rows = 4 * THIN_ROWS  # of prompts in a step, while answers wait for it
        self._step_turns, self._window_turns = Turns(), Turns()
        self._outbox: list[tuple[Sequence, Callable[[], Event] | Event]] = []

    @property
    def may_refill(self) -> bool:
        return self._runner.can_refill

    def advance(self) -> None:
        if not self._roster.paused and (self._roster.window or self._open_window()):
            self._advance_window()
            self._roster.grow()  # the token that it drew may start a page
        if self._running:
            self._step()
        elif self.may_refill:
            self._runner.run(Refill())

    def _part(self, sequence: Sequence, count: int) -> BatchItem:
        return sequence.part(count, self._slots.checkpoints_due(sequence.slot, count))

    def _schedule(self) -> dict[Sequence, BatchItem]:
        """Answers go first. Prompts wait while a window is open, or is due."""
        plan, parts, outputs = self._runner.limits, {}, self._runner.limits.step_samples - len(self._running)
        room, shared = plan.step_rows, any(each.answering for each in self._running)
        room = min(room, len(self._running) + self._turn_rows if shared else max(2 * self._turn_rows, LONE_ROWS))
        prompts = [s for s in self._running if s.unread > 1 and not (self._roster.window or self._wants_window(s))]
        for sequence in [*(each for each in self._running if each.unread == 1), *self._step_turns(prompts)]:
            if count := min(sequence.unread, plan.chunk, room, 1 + outputs if sequence.scoring else room):
                parts[sequence], room = self._part(sequence, count), room - count
                outputs -= (count - 1) * sequence.scoring
                self._hint(sequence, count, plan.chunk)
        return parts

    def _step(self) -> None:
        runner, reading = self._runner, any(sequence.unread > 1 for sequence in self._running)  # more loans may follow
        drafting = runner.limits.draft_depth > 0 and not self._roster.window and all(s.answering for s in self._running)
        if not (parts := self._drafter.propose(self._running) if drafting else self._schedule()):
            return
        began, rows = time.perf_counter(), sum(part.count for part in parts.values())
        tokens = self._run(Step(list(parts.values()), not reading), parts).tokens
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
        plan = self._runner.limits
        dense = sequence.unread > 1 and sequence.unread * plan.experts_per_token >= WINDOW_USES * plan.experts
        return bool(plan.window_tokens) and not sequence.scoring and (dense or sequence.unread > plan.chunk)

    def _open_window(self) -> bool:
        """Only if the oldest prompt wants one, since a prompt that does not must wait for its end."""
        prompts, window = [each for each in self._running if each.unread > 1], self._runner.limits.window_tokens
        if prompts and window and self._wants_window(prompts[0]):
            sequence = self._window_turns([each for each in prompts if self._wants_window(each)])[0]
            count = min(sequence.unread, window)
            self._hint(sequence, 0, count + window)
            self._roster.window = sequence, WindowTurn(self._part(sequence, count), TURN_SECONDS)
        return bool(self._roster.window)

    def _advance_window(self) -> None:
        assert self._roster.window
        sequence, window = self._roster.window
        result = self._run(window, [sequence])
        if result.window_progress is None:
            self._roster.window = None
            self._finish({sequence: window.item}, result.tokens)
        else:
            self._roster.progress = result.window_progress
            self._report(sequence, result.window_progress)

    def _report(self, sequence: Sequence, done: int) -> None:
        if not sequence.prompt_read and done > sequence.reported:
            sequence.reported = done
            self._outbox.append((sequence, Progress(done, len(sequence.tokens), sequence.cached)))

    def _hint(self, sequence: Sequence, skip: int, count: int) -> None:
        """Has the table rows of tokens that are due soon read in the background."""
        start = max(sequence.hinted, sequence.holding.length + skip)
        if (end := min(sequence.holding.length + skip + count, len(sequence.tokens))) > start:
            sequence.hinted = end
            self._runner.read_ahead(sequence.tokens, start, end)

    def _run(self, work: Work, sequences: Collection[Sequence]) -> Result:
        result = self._runner.run(work, self.deliver)
        for sequence in sequences:
            (sequence.answer_cost if sequence.prompt_read else sequence.prompt_cost).update(result.cost._asdict())
        return result

    def _finish(self, parts: dict[Sequence, BatchItem], tokens: list[int], drafted: bool = False) -> None:
        end, prompts = 0, any(not sequence.prompt_read for sequence in parts)
        for sequence, part in parts.items():
            outputs, start = range(end, end := end + len(part.samples)), sequence.holding.length
            if drafted:
                outputs = outputs[: self._drafter.settle(sequence, part, tokens[outputs.start : end])]
            else:
                self._slots.commit(sequence.slot, part.count)
                self._report(sequence, sequence.holding.length)
            if sequence.scoring:
                known = sequence.tokens[start + 1 : start + 1 + part.count]
                scores = [self._scored(sequence, *each)() for each in zip(outputs, known, strict=False)]
                sequence.scores[start:], outputs = scores, outputs[len(known) :][: sequence.request.max_tokens]
            if sequence.unread <= 0:
                self._answer(sequence, {output: tokens[output] for output in outputs})
        if prompts and self._runner.can_refill:  # a first token must not wait for the refill
            self.deliver()

    def _answer(self, sequence: Sequence, drawn: dict[int, int]) -> None:
        if sequence.scoring:
            self._outbox.append((sequence, Scored(tuple(sequence.scores))))
        sequence.end_prompt()
        for output, token in drawn.items():
            if sequence.accept(token):
                event = self._scored(sequence, output, token) if sequence.request.n_probs else Token(token)
                self._outbox.append((sequence, event))
        if why := sequence.error or sequence.reason_to_end(self._runner.limits.context):
            self.end(sequence, why)

    def _scored(self, sequence: Sequence, output: int, token: int) -> Callable[[], Token]:
        """The logits are read now. The arithmetic can wait until the next step runs."""
        count = min(sequence.request.n_probs, self._runner.limits.vocabulary)
        return partial(with_probabilities, token, self._runner.logits(output), count)

    def end(self, sequence: Sequence, why: Reason | OutcropError) -> None:
        event = Failed(why) if isinstance(why, OutcropError) else sequence.finished(why, self._runner.limits.on_gpu)
        self._roster.remove(sequence, isinstance(event, Failed))
        self._monitor.ended(sequence, event.reason if isinstance(event, Finished) else "failed")
        self._outbox.append((sequence, event))
        if isinstance(event, Finished) and not self.quiet:
            requests.info("%s", log_line(event, sequence.why))

    def deliver(self) -> None:
        events, self._outbox = self._outbox, []
        for sequence, event in events:
            try:
                sequence.emit(event() if callable(event) else event)
            except Exception:  # its listener has gone, as when an event loop closes; the others carry on
                sequence.cancelled = True
