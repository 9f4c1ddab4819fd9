"""The engine's thread, and the door through which other threads reach it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from outcrop.cache.handle import Handle
from outcrop.cache.identity import Tokens
from outcrop.cache.prompt_cache import PromptCache
from outcrop.cache.snapshot import CacheError, Snapshot
from outcrop.config import Config
from outcrop.engine.drafts.drafter import Drafter
from outcrop.engine.monitor import Monitor
from outcrop.engine.outbox import Outbox
from outcrop.engine.request import Emit, Failed, Finished, Request, SlotInfo, within_vocabulary
from outcrop.engine.sampling import Sampler
from outcrop.engine.scheduler import Scheduler
from outcrop.engine.sequence import Sequence
from outcrop.engine.stall import STALL_SECONDS, StalledError, StallTimer
from outcrop.errors import ContextOverflowError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.args import PAGE
from outcrop.runner.copier import StateCopier
from outcrop.runner.load import ReportProgress, load
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.runner import Runner
from outcrop.runner.work import Encode, Step, WindowTurn, Work

log = logging.getLogger("outcrop")
CLOSED = "The engine is closed. Start another."
MAX_PROBS = 1000
PROFILE_SAVE_SECONDS = 60
IDLE_AFTER_SECONDS = 0.05  # The prompt cache's idle work waits this long, in case another request follows at once.
STALL_SECONDS_PER_ROW = 2  # A large model on a small CPU can take minutes over a chunk, and has not hung.
ERRAND_STALL_SECONDS = 1800  # A slot file can have many gigabytes, and lie on a slow disk.

T = TypeVar("T")


class EngineLoop:
    """Owns a loaded model, its runner, its prompt cache, and the one thread that uses them.

    Any thread may call its methods. Every request that `submit` accepts gets exactly one `Finished` or `Failed`.
    After a failure it refuses all work, and must be closed. A closed loop has no memory, but still knows its sizes
    and its slots, and can `check` requests.
    """

    def __init__(self, loaded: LoadedModel, runner: Runner, cache: PromptCache) -> None:
        self.loaded = loaded
        self.runner = runner
        self.cache = cache
        self.context = loaded.limits.context
        self.slot_count = len(cache.slots)
        self.vocab_size = loaded.limits.vocabulary
        self.on_gpu = loaded.limits.on_gpu
        self.tower = loaded.tower
        self.image_limits = loaded.limits.images
        self.summary = loaded.summary
        self.plan = loaded.plan
        self.failure: OutcropError | None = None

        self._outbox = Outbox()
        drafter = Drafter(loaded.limits, cache, loaded.config)
        self._scheduler = Scheduler(runner, cache, drafter, self._outbox, self._record_end)
        self.monitor = Monitor(runner, loaded.plan, self._scheduler, self._wake)
        self._errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()  # It is held to add work, to fail and to close.
        self._closing = False
        self._stall_timer = StallTimer()
        self._profile_saved_at = time.monotonic()
        self._thread = threading.Thread(target=self._main, name="outcrop-engine", daemon=True)
        self._thread.start()

    @classmethod
    def open(
        cls,
        file: ModelFile,
        config: Config,
        progress: ReportProgress | None = None,
        make_runner: Callable[[LoadedModel], Runner] = Runner,
    ) -> Self:
        """Loads the model, and starts the thread."""
        with ExitStack() as opened:
            file.check_unchanged()
            try:
                loaded = load(file, config, progress)
                opened.callback(loaded.close)
            finally:
                file.check_unchanged()  # If the file was written to meanwhile, that explains any other error.
            runner = make_runner(loaded)
            opened.callback(runner.close)
            cache = PromptCache(StateCopier(loaded), config, runner)
            opened.callback(cache.close)
            loop = cls(loaded, runner, cache)
            opened.pop_all()
        return loop

    # The engine's thread

    def _serve(self) -> None:
        scheduler = self._scheduler
        while not self._closing and not self.failure:
            self._run_errands()
            work = scheduler.next()
            if work is None:
                self._idle()
                continue
            self._stall_timer.begin(_stall_seconds(work))
            # The last step's events are delivered while this one runs.
            result = self.runner.run(work, self._outbox.deliver)
            scheduler.finish(work, result)
            self._between_steps()

    def _between_steps(self) -> None:
        """If a sequence has ended, its last events leave before its conversation is copied, which takes longer."""
        self.monitor.tick()
        if self.cache.untidy or not self._scheduler.running:
            self._outbox.deliver()
            self.cache.tidy()

    def _run_errands(self) -> None:
        while self._errands:
            self._stall_timer.begin(ERRAND_STALL_SECONDS)
            self._scheduler.let_go_of_slots()
            errand, future = self._errands[0]  # It stays in the queue, so that a failure of the engine reaches it.
            try:
                answer = partial(future.set_result, errand())
            except (RequestError, CacheError) as error:
                answer = partial(future.set_exception, error)
            with self._changed:
                if not self.failure:
                    self._errands.popleft()
                    answer()

    def _idle(self) -> None:
        """Does what can wait for a quiet moment, and returns when the thread is needed."""
        self._between_steps()
        if time.monotonic() - self._profile_saved_at > PROFILE_SAVE_SECONDS:
            self.runner.save_profile()
            self._profile_saved_at = time.monotonic()
        if self._wait(IDLE_AFTER_SECONDS):
            return
        while self.cache.work_while_idle() and not self._is_needed():
            self._stall_timer.begin()
        if not self.runner.can_refill:  # The cache may just have left more memory to the experts.
            self._wait()

    def _is_needed(self) -> bool:
        return bool(self._scheduler.waiting or self._errands or self._closing or self.monitor.wants_experts)

    def _wait(self, seconds: float | None = None) -> bool:
        self._stall_timer.stop()
        with self._changed:
            needed = self._changed.wait_for(self._is_needed, seconds)
        self._stall_timer.begin()
        return needed

    def _main(self) -> None:
        try:
            self._serve()
            if not self.failure:
                self._stop()
        except Exception as error:
            expected = isinstance(error, OutcropError)
            log.error("The engine stopped: %s", error, exc_info=not expected)
            failure = error if isinstance(error, OutcropError) else OutcropError(f"The engine stopped: {error!r}.")
            self._fail(_without_frames(failure))
        finally:
            self._stall_timer.stop()
            self._scheduler.forget_all()

    def _stop(self) -> None:
        self._stall_timer.begin(ERRAND_STALL_SECONDS)
        self._scheduler.cancel_all()
        self._outbox.deliver()
        self._refuse_errands(OutcropError(CLOSED))
        self.cache.flush()
        self.runner.save_profile()

    def _record_end(self, sequence: Sequence, event: Finished | Failed) -> None:
        self.monitor.record_end(sequence, event.reason if isinstance(event, Finished) else "failed")

    # Any thread

    def _fail(self, error: OutcropError) -> None:
        """Tells everyone who waits. It uses neither the scheduler nor the device, since either may be what failed."""
        with self._changed:
            self.failure = self.failure or error
        self._outbox.fail_all(self.failure)
        self._refuse_errands(self.failure)

    def _refuse_errands(self, error: OutcropError) -> None:
        with self._changed:
            while self._errands:
                _, future = self._errands.popleft()
                future.set_exception(error)

    def watch(self, seconds: float) -> None:
        """Is told that so much time has passed. If the thread has hung, the loop fails with a `StalledError`."""
        if self._stall_timer.elapse(seconds) and not self.failure:
            error = StalledError()
            log.error("%s", error)
            self._fail(error)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _check_open(self) -> None:
        if self.failure:
            raise self.failure
        if self._closing:
            raise OutcropError(CLOSED)

    def check(self, request: Request) -> None:
        """Raises if the request is invalid."""
        self._checked_sampler(request)

    def overflow(self, prompt_tokens: int) -> ContextOverflowError:
        """Returns the error for a prompt that is too long, with the remedy that fits this model."""
        capacity = self.loaded.layout.capacity
        return ContextOverflowError(prompt_tokens, self.context, trained=self.context >= capacity.trained_tokens)

    def _checked_sampler(self, request: Request) -> Sampler:
        prompt = request.prompt
        if not len(prompt):
            raise RequestError("The prompt is empty. Give at least one token.")
        if len(prompt) >= self.context:
            raise self.overflow(len(prompt))
        if not within_vocabulary(prompt, self.vocab_size):
            raise RequestError(f"The prompt has a token id outside the vocabulary. Use 0 to {self.vocab_size - 1}.")
        if not 0 <= request.n_probs <= MAX_PROBS:
            raise RequestError(f"n_probs must be from 0 to {MAX_PROBS}, not {request.n_probs}.")
        if request.max_tokens is not None and request.max_tokens < 0:
            raise RequestError(f"max_tokens must be at least 0, not {request.max_tokens}.")
        images = self.image_limits
        if any(not images or span.tokens > images.tokens for span in request.images):
            raise RequestError("The model was loaded again with less room for an image. Send the request again.")
        if request.slot is not None:
            self.cache.check_slot(request.slot)
        return Sampler(request.sampling, self.vocab_size)

    def submit(self, request: Request, emit: Emit) -> Callable[[], None]:
        """Returns a function that cancels. `emit` is called on the engine's thread, and must only enqueue."""
        if request.score_prompt and request.cache_prompt:
            request = replace(request, cache_prompt=False)
        images = self.image_limits
        sequence = Sequence(request, self._checked_sampler(request), two_way_images=bool(images and images.two_way))
        with self._changed:
            self._check_open()
            self._outbox.subscribe(sequence, emit)
            self._scheduler.add(sequence)
            self._changed.notify()
        return sequence.cancel

    def call(self, errand: Callable[[], T]) -> T:
        """Runs a function on the engine's thread, between two steps.

        Any error from it but a `RequestError` or a `CacheError` is a failure of the engine.
        """
        future: Future[T] = Future()
        with self._changed:
            self._check_open()
            self._errands.append((errand, future))
            self._changed.notify()
        return future.result()

    def slots(self) -> list[SlotInfo]:
        requests = {sequence.slot_id: sequence.request for sequence in self._scheduler.running.copy()}
        return [
            SlotInfo(slot.id, slot.memory.length, slot.id in requests, requests.get(slot.id), slot.scope)
            for slot in self.cache.slots
        ]

    def nearest(self, tokens: Tokens, scope: str = "", adapters: str = "") -> list[Snapshot]:
        """The conversations of a scope that start most like these tokens."""
        return self.cache.nearest(tokens, scope, adapters)

    def save_slot(self, slot: int, path: Path, scope: str = "") -> tuple[int, int]:
        """Returns the file's tokens and bytes, as does `restore_slot`."""
        return self.call(partial(self.cache.save, slot, path, scope))

    def restore_slot(self, slot: int, path: Path, scope: str = "") -> tuple[int, int]:
        return self.call(partial(self.cache.restore, slot, path, scope))

    def erase_slot(self, slot: int, scope: str = "") -> int:
        """Returns how many tokens the slot held."""
        return self.call(partial(self.cache.erase, slot, scope))

    def erase_conversations(self, handles: list[Handle], scope: str = "") -> bool:
        """Returns False if a running request still has one of them."""
        return self.call(partial(self.cache.erase_conversations, handles, scope))

    def lasting_options(self) -> dict[str, Any]:
        """What `auto` has chosen, and must not choose anew when the model is loaded again with less memory free.

        It would take a full GPU for none, and leave a busy server on the CPU for good. And a shorter context would end
        the conversations that have grown beyond it.
        """
        capacity = self.loaded.layout.capacity
        options: dict[str, Any] = {"max_context": capacity.pool_tokens}
        if capacity.mirror_pages:
            options["kv_resident"] = capacity.mirror_pages * PAGE
        if self.on_gpu:
            options["device"] = "cuda:" + ",".join(str(each.hardware.card) for each in self.plan.segments)
        return options

    def inherit(self, earlier: Self) -> None:
        """Takes over what the closed loop that it replaces knew of its slots. Call it before the first request."""
        self.call(partial(self.cache.inherit, earlier.cache))

    def close(self) -> None:
        """Cancels all requests, stores the conversations and frees the memory. A hung thread is left behind."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        while self._thread.is_alive():
            if isinstance(self.failure, StalledError):
                return
            self._thread.join(0.1)
        with ExitStack() as closing:  # Each of these runs even if another raises, from the last to the first.
            closing.callback(self.cache.free)
            closing.callback(self.loaded.close)
            closing.callback(self.runner.close)
            closing.callback(self.cache.close)


def _stall_seconds(work: Work) -> float:
    """Returns how long the work may take before the thread counts as hung."""
    rows = 0
    if isinstance(work, Step):
        rows = sum([item.count for item in work.items])
    elif isinstance(work, WindowTurn):
        rows = work.item.count
    elif isinstance(work, Encode):
        rows = work.span.tokens
    return STALL_SECONDS + STALL_SECONDS_PER_ROW * rows


def _without_frames(error: OutcropError) -> OutcropError:
    """A traceback's frames refer to the model's RAM, which must be free before the model is loaded again."""
    error.__cause__ = None
    error.__context__ = None
    return error.with_traceback(None)
