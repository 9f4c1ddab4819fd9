"""Decides who runs next, and takes in the results."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from outcrop.cache.misses import RESUMED
from outcrop.engine import batching
from outcrop.engine.drafts.drafter import Drafter
from outcrop.engine.encoder import ImageEncoder
from outcrop.engine.outbox import Outbox
from outcrop.engine.protocols import RunnerView, SlotCache
from outcrop.engine.request import Failed, Finished, FinishReason, Progress, Scored, Token
from outcrop.engine.sampling import with_probabilities
from outcrop.engine.sequence import Phase, Sequence
from outcrop.errors import OutcropError, RequestError
from outcrop.runner.work import (
    READ_AHEAD_TOKENS,
    AwaitRows,
    BatchItem,
    DraftStep,
    Encode,
    ReadAhead,
    Refill,
    Result,
    Step,
    WindowTurn,
    Work,
)

log = logging.getLogger("outcrop")
MIN_AWAITED_PREFIX = 128  # A request waits for a running prompt that is computing this many tokens of their prefix.
AWAITED_TOKENS = 512  # A window that waits for the tables' rows is sized again after this many have arrived.
MAX_PAUSE_SECONDS = 30  # A paused window slows other sequences, so it waits only this long for a retry while they run.


@dataclass(slots=True)
class OpenWindow:
    sequence: Sequence
    item: BatchItem
    progress: int = 0  # The work done on the sequence, counted in tokens.
    paused_at: float = 0.0  # This counts only while the sequence is PAUSED.


class Scheduler:
    """Owns the queues, and is the only one to change a sequence's phase.

    A sequence is in `waiting` while it is WAITING, and in `running` while it is in PREFILL or DECODE. Both have the
    next in line first. At most one window is open, and only its sequence can be PAUSED.

    The engine's thread calls `next`, has that work run, and calls `finish` before it calls anything else here. Any
    thread may call `add`, and may copy the two queues.
    """

    def __init__(
        self,
        runner: RunnerView,
        cache: SlotCache,
        drafter: Drafter,
        outbox: Outbox,
        on_end: Callable[[Sequence, Finished | Failed], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._runner = runner
        self._limits = runner.limits
        self._cache = cache
        self._drafter = drafter
        self._encoder = ImageEncoder(cache.embeddings, runner.limits)
        self._outbox = outbox
        self._on_end = on_end
        self._clock = clock
        self._refused: set[Sequence] = set()  # They found no room, and no slot has been released since.
        self._window: OpenWindow | None = None
        self._window_ran_last = False
        self._batch: list[Sequence] = []  # These are the sequences of the latest step, in the order of its items.
        self._drafting = False  # The drafter has begun on a step that has not finished.
        self._time_share = batching.TimeShare()
        self._budget = batching.PrefillBudget()
        self._chunk_order = batching.PromptOrder()
        self._window_order = batching.PromptOrder()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def next(self) -> Work | None:
        """Returns None only if no sequence waits or runs, and no expert frame can be refilled."""
        if self._drafting:
            return self._next_for_drafts()
        self._end_cancelled()
        self._expire_pause()
        self._make_room()
        self._admit()

        work = self._choose_work()
        if work is None and self._runner.can_refill:
            return Refill()
        return work

    def finish(self, work: Work, result: Result) -> None:
        """Commits the work, which has succeeded, and posts its events."""
        if isinstance(work, Step):
            self._finish_step(work, result)
        elif isinstance(work, DraftStep):
            self._drafter.finish_head_run(result)
        elif isinstance(work, WindowTurn):
            self._finish_window_turn(result)
        elif isinstance(work, AwaitRows):
            self._batch[0].usage.charge(result.cost)
        elif isinstance(work, Encode):
            self._finish_encode(work, result)

    def let_go_of_slots(self) -> None:
        """Leaves only the running sequences' slots in use, so that others can be saved, restored or erased."""
        self._drafting = False  # Drafts borrow idle slots' state buffers. They will be made again.
        self._drop_paused()

    def cancel_all(self) -> None:
        for sequence in (*self.running, *self.waiting):
            self._end(sequence, "cancelled")
        self.let_go_of_slots()

    def forget_all(self) -> None:
        """Empties the queues after a failure. It posts nothing, and touches neither the runner nor the cache."""
        for sequence in (*self.running, *self.waiting):
            sequence.leave(Phase.ENDED)
        self.running.clear()
        self.waiting.clear()

    # Admission and preemption

    def _end_cancelled(self) -> None:
        for sequence in (*self.running, *self.waiting):
            if sequence.cancelled:
                self._end(sequence, "cancelled")

    def _make_room(self) -> None:
        """Gives each running sequence pages for all its tokens. If the pool runs out, the newest is preempted."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self._cache.grow(sequence.slot, len(sequence.tokens)):
                index += 1
            elif not self._drop_paused():
                newest = self.running.pop()
                self._release(newest, Phase.WAITING)
                self.waiting.appendleft(newest)
                log.warning("The context is full, so a request waits for others to end. Raise --max-context.")

    def _admit(self) -> None:
        """First come, first served. Only one that waits for a particular running sequence can be overtaken."""
        for sequence in tuple(self.waiting):
            if self._waits_for_its_slot(sequence) or self._waits_for_a_prefix(sequence):
                continue
            if sequence in self._refused or self._waits_for_other_adapters(sequence):
                break
            if self._resume_paused(sequence) or self._acquire(sequence):
                self.running.append(sequence)
                self.waiting.remove(sequence)
            elif self.running:
                self._refused.add(sequence)
                break
            else:
                self._end(sequence, OutcropError("The request does not fit the KV cache. Raise --max-context."))

    def _waits_for_other_adapters(self, sequence: Sequence) -> bool:
        """A step has one scale for each adapter, so requests with other scales take turns."""
        return bool(self.running) and self.running[0].request.adaptation != sequence.request.adaptation

    def _waits_for_its_slot(self, sequence: Sequence) -> bool:
        wanted = sequence.request.slot
        return wanted is not None and any(other.slot_id == wanted for other in self.running)

    def _waits_for_a_prefix(self, sequence: Sequence) -> bool:
        """Sub-agents that start together share a long prefix. One computes it, and the others then reuse it."""
        for leader in self.running:
            if leader.phase is not Phase.PREFILL:
                continue
            computed = leader.memory.length
            shared = self._cache.shared_prefix(sequence.query, leader.slot)
            if shared <= computed or shared - leader.usage.reused < MIN_AWAITED_PREFIX:
                continue
            if self._window and self._window.sequence is leader:
                computed += self._window.item.count  # An open window can take no further checkpoint.
            if shared > computed:
                self._cache.add_checkpoint(leader.slot, shared)
            return True
        return False

    def _acquire(self, sequence: Sequence) -> bool:
        began = time.perf_counter()
        self._drop_paused()
        slot = self._cache.acquire(sequence.query)
        if slot is None:
            return False
        sequence.usage.admit(began, slot.memory.length, slot.why)
        sequence.enter(slot)
        return True

    def _end(self, sequence: Sequence, cause: FinishReason | OutcropError) -> None:
        event: Finished | Failed
        if isinstance(cause, OutcropError):
            event = Failed(cause)
        else:
            prompt_tokens = len(sequence.request.prompt) if sequence.prompt_done else sequence.memory.length
            timings = sequence.usage.timings(prompt_tokens, sequence.generated, self._limits.on_gpu)
            event = Finished(cause, timings, sequence.usage.why)

        if sequence.phase is Phase.WAITING:
            self.waiting.remove(sequence)
            self._refused.discard(sequence)
            sequence.leave(Phase.ENDED)
        else:
            self.running.remove(sequence)
            if self._window and self._window.sequence is sequence and cause == "cancelled" and sequence.slot.keeps:
                sequence.phase = Phase.PAUSED
                self._window.paused_at = self._clock()
                self._refused.clear()
            else:
                self._release(sequence, Phase.ENDED, trusted=isinstance(event, Finished))
        self._on_end(sequence, event)
        self._outbox.post(sequence, event)

    def _release(self, sequence: Sequence, phase: Phase, trusted: bool = True) -> None:
        """The prompt cache keeps what the sequence computed, if that is `trusted`."""
        if self._window and self._window.sequence is sequence:
            self._runner.close_window()
            self._window = None
        self._cache.release(sequence.slot, sequence.tokens if trusted else [])
        sequence.leave(phase)
        self._refused.clear()

    # A paused window. Clients that time out in a long prompt send it again, and it must not start afresh each time.

    def _paused_window(self) -> OpenWindow | None:
        if self._window and self._window.sequence.phase is Phase.PAUSED:
            return self._window
        return None

    def _resume_paused(self, sequence: Sequence) -> bool:
        """Hands the paused window and its slot to the sequence, if that is a retry of the same prompt."""
        window = self._paused_window()
        if not window:
            return False
        paused = window.sequence
        request = sequence.request
        may_reuse = request.cache_prompt and sequence.query.namespace == paused.query.namespace
        is_same = sequence.tokens == paused.tokens and list(request.images) == list(paused.request.images)
        if not (may_reuse and is_same and request.slot in (None, paused.slot_id)):
            return False
        sequence.usage.admit(time.perf_counter(), window.progress, RESUMED)
        sequence.enter(paused.slot)
        sequence.images.embeddings.update(paused.images.embeddings)
        paused.leave(Phase.ENDED)
        window.sequence = sequence
        window.item = sequence.batch_item(window.item.count, window.item.marks)
        return True

    def _expire_pause(self) -> None:
        """No prompt can run while a window is open, so a pause also ends as soon as one needs to."""
        window = self._paused_window()
        if window and self.running:
            too_long = self._clock() - window.paused_at > MAX_PAUSE_SECONDS
            if too_long or self._prompts():
                self._drop_paused()

    def _drop_paused(self) -> bool:
        """Returns whether there was a paused window."""
        window = self._paused_window()
        if window:
            self._release(window.sequence, Phase.ENDED)
        return window is not None

    # Choosing the work

    def _prompts(self) -> list[Sequence]:
        """Returns the running sequences that need more than one row, oldest first."""
        return [sequence for sequence in self.running if sequence.phase is Phase.PREFILL and sequence.pending > 1]

    def _single_rows(self) -> list[Sequence]:
        """Returns the running sequences that need one row, oldest first."""
        return [sequence for sequence in self.running if sequence.pending == 1]

    def _decoding_is_due(self) -> bool:
        if not self._time_share.decoding_is_owed or not self._single_rows():
            return False
        return sum(sequence.pending for sequence in self._prompts()) > batching.MAX_UNSHARED_ROWS

    def _choose_work(self) -> Work | None:
        """Decoding gets its share of the time first. Beyond that, a window's turns alternate with steps."""
        if self._decoding_is_due():
            return self._next_plain_step(with_prompts=False)
        work: Work | None = self._next_encode()
        if work:
            return work
        if self._window_ran_last:
            work = self._next_step() or self._next_for_window()
        else:
            work = self._next_for_window() or self._next_step()
        self._window_ran_last = isinstance(work, WindowTurn | AwaitRows)
        return work

    def _next_encode(self) -> Encode | None:
        """A prompt runs only once all its images have their embeddings. Beside an open window, none runs."""
        if self._window:
            return None
        for sequence in self._prompts():
            try:
                work = self._encoder.next(sequence)
            except RequestError as error:
                self._end(sequence, error)
                continue
            if work:
                self._batch = [sequence]
                return work
        return None

    def _next_for_window(self) -> WindowTurn | AwaitRows | None:
        if not self._window:
            return self._open_window()
        if self._paused_window():
            return None
        for sequence in self._prompts():
            skip = self._window.item.count if sequence is self._window.sequence else 0
            self._read_ahead(sequence, skip)
        return WindowTurn(self._window.item, batching.MAX_DECODE_STALL_SECONDS, self._patience())

    def _patience(self) -> float:
        """Returns how long a window may wait for its inputs. Time that decoding can use is not spent on that."""
        return 0.0 if self._single_rows() else batching.MAX_DECODE_STALL_SECONDS

    def _open_window(self) -> WindowTurn | AwaitRows | None:
        """None opens unless the oldest prompt wants one, since a prompt that does not must wait for its end."""
        limits = self._limits
        prompts = self._prompts()
        if not prompts or not batching.wants_window(prompts[0], limits):
            return None
        sequence = self._window_order.next([each for each in prompts if batching.wants_window(each, limits)])[0]
        start = sequence.memory.length
        count = min(sequence.pending, limits.window_tokens)
        rows = self._read_ahead(sequence, skip=0)
        rows.extend(start + count)
        if count > limits.chunk:
            arrived = rows.arrived() - start
            count = batching.window_length(count, arrived, rows.seconds_until(start + count), self._runner.window_costs)
            if not count:
                self._batch = [sequence]
                return AwaitRows(rows, start + arrived + AWAITED_TOKENS, self._patience())
        self._window = OpenWindow(sequence, self._batch_item(sequence, sequence.images.whole_count(start, count)))
        return self._next_for_window()

    def _next_step(self) -> Step | DraftStep | None:
        if not self._may_draft():
            return self._next_plain_step(with_prompts=not self._window)
        self._batch = self.running.copy()
        self._drafter.begin(self._batch)
        self._drafting = True
        return self._next_for_drafts()

    def _may_draft(self) -> bool:
        """Drafts would add little to a step that prefills. They also need a step's marks for themselves."""
        if not self._limits.draft_depth or self._window or not self.running:
            return False
        return all(each.phase is Phase.DECODE and not each.slot.checkpoint_pending for each in self.running)

    def _next_for_drafts(self) -> Step | DraftStep:
        return self._drafter.next_head_run() or Step(self._drafter.items(), may_refill=True)

    def _next_plain_step(self, with_prompts: bool) -> Step | None:
        """Sequences that need one row go first. Prompts that want a window are left out."""
        limits = self._limits
        prompts = self._prompts()
        sequences = self._single_rows()
        decoding = any(sequence.prompt_done for sequence in sequences)
        if with_prompts:
            sequences += self._chunk_order.next([each for each in prompts if not batching.wants_window(each, limits)])
        rows = min(limits.step_rows, self._budget.step_rows(len(self.running), decoding))
        counts = batching.share_rows(sequences, rows, limits.step_samples - len(self.running), limits)
        if not counts:
            return None
        items = []
        for sequence, count in counts.items():
            items.append(self._batch_item(sequence, count))
            if count < sequence.pending:
                self._read_ahead(sequence, skip=count)
        self._batch = list(counts)
        # While there is a prompt, expert frames that were refilled would only be lent again.
        return Step(items, may_refill=not prompts)

    def _batch_item(self, sequence: Sequence, count: int) -> BatchItem:
        return sequence.batch_item(count, self._cache.checkpoints_due(sequence.slot, count))

    def _read_ahead(self, sequence: Sequence, skip: int) -> ReadAhead:
        """Has the tables' rows read in the background, beyond the `skip` tokens that are being computed."""
        start = sequence.memory.length + skip
        if not sequence.read_ahead:
            sequence.read_ahead = self._runner.read_ahead(sequence.tokens, start)
        sequence.read_ahead.extend(min(start + READ_AHEAD_TOKENS // len(self._prompts()), len(sequence.tokens)))
        return sequence.read_ahead

    # Taking in results

    def _finish_encode(self, work: Encode, result: Result) -> None:
        (sequence,) = self._batch
        sequence.usage.charge(result.cost)
        try:
            self._encoder.finish(sequence, work, result)
        except OutcropError as error:
            self._end(sequence, error)
        self._share_time(result.cost.busy_ns / 1e9, had_prompts=True)

    def _finish_window_turn(self, result: Result) -> None:
        window = self._window
        assert window
        window.sequence.usage.charge(result.cost)
        if result.window_progress is None:
            self._window = None
            self._commit(window.sequence, window.item, result.tokens, range(len(result.tokens)))
            self._deliver_before_refill()
        else:
            window.progress = result.window_progress
            self._report_progress(window.sequence, window.progress)
        self._share_time(result.cost.busy_ns / 1e9, had_prompts=True)

    def _share_time(self, seconds: float, had_prompts: bool) -> None:
        if not self._prompts() or not self._single_rows():
            self._time_share.reset()
        elif had_prompts:
            self._time_share.prompts_took(seconds)
        else:
            self._time_share.decoding_took(seconds)

    def _finish_step(self, step: Step, result: Result) -> None:
        rows = sum([item.count for item in step.items])
        seconds = result.cost.busy_ns / 1e9
        drafting = self._drafting
        self._drafting = False
        if drafting:
            self._drafter.costs.time_step(rows, rows > len(step.items), seconds)
        else:
            self._drafter.costs.interrupt()
            self._budget.time_step(rows, seconds, prefilling=rows > len(step.items))

        had_prompt = False
        first_sample = 0
        for sequence, item in zip(self._batch, step.items, strict=True):
            samples = range(first_sample, first_sample + len(item.samples))
            first_sample = samples.stop
            had_prompt = had_prompt or not sequence.prompt_done
            sequence.usage.charge(result.cost)
            if drafting:
                standing = self._drafter.commit(sequence, item, result.tokens[samples.start : samples.stop])
                self._extend_answer(sequence, result.tokens, samples[:standing])
            else:
                self._commit(sequence, item, result.tokens, samples)
        if had_prompt:
            self._deliver_before_refill()
        self._share_time(seconds, had_prompts=not drafting and rows > len(step.items))

    def _deliver_before_refill(self) -> None:
        """Events usually leave once the next step has started. A first token must not wait for a refill to start."""
        if self._runner.can_refill:
            self._outbox.deliver()

    def _commit(self, sequence: Sequence, item: BatchItem, tokens: list[int], samples: range) -> None:
        """Takes in an item without drafts. `samples` are the places in `tokens` that are its own."""
        start = sequence.memory.length
        self._cache.commit(sequence.slot, item.count)
        if sequence.phase is Phase.PREFILL:
            self._report_progress(sequence, sequence.memory.length)
            if sequence.scoring:
                samples = self._score(sequence, start, samples)
            if sequence.pending:
                return
            sequence.usage.end_prompt()
            sequence.read_ahead = None
            sequence.images.embeddings.clear()
            sequence.phase = Phase.DECODE
        self._extend_answer(sequence, tokens, samples)

    def _report_progress(self, sequence: Sequence, processed: int) -> None:
        """Progress never goes back, even if a preempted prompt is computed again."""
        usage = sequence.usage
        if not sequence.prompt_done and processed > usage.progress:
            usage.progress = processed
            self._outbox.post(sequence, Progress(processed, len(sequence.tokens), usage.reused))

    def _score(self, sequence: Sequence, start: int, samples: range) -> range:
        """Scores the prompt's token after each row from `start` on. Returns the samples that remain for the answer."""
        following = sequence.tokens[start + 1 : start + 1 + len(samples)]
        pairs = zip(samples, following, strict=False)
        sequence.scores[start:] = [self._with_probabilities(sequence, sample, token)() for sample, token in pairs]
        if not sequence.pending:
            self._outbox.post(sequence, Scored(tuple(sequence.scores)))
        return range(0) if sequence.request.max_tokens == 0 else samples[len(following) :]

    def _extend_answer(self, sequence: Sequence, tokens: list[int], samples: range) -> None:
        for sample in samples:
            token = sequence.append(tokens[sample])
            if token is None:
                break
            if sequence.request.n_probs:
                self._outbox.post(sequence, self._with_probabilities(sequence, sample, token))
            else:
                self._outbox.post(sequence, Token(token))
        cause = sequence.error or sequence.finish_reason(self._limits.context)
        if cause:
            self._end(sequence, cause)

    def _with_probabilities(self, sequence: Sequence, sample: int, token: int) -> Callable[[], Token]:
        """The logits are read now. The arithmetic can wait until the next step runs."""
        count = min(sequence.request.n_probs, self._limits.vocabulary)
        return partial(with_probabilities, token, self._runner.logits(sample), count)
