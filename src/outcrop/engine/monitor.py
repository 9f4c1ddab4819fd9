"""What the engine has been doing, for people to watch. It holds counts only, never tokens."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.engine.scheduler import Scheduler
from outcrop.engine.sequence import Phase, Sequence
from outcrop.experts.tiers import Places
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.runner.runner import Runner

VRAM, LENT, RAM, SSD = range(4)
HEAT_LEVELS = 64
COUNT_SECONDS = 0.1  # Steps that only decode are counted together, this often.
SAMPLE_SECONDS = 0.5
MAX_SAMPLES = 240
MAX_REQUESTS = 50
LOOK_SECONDS = 0.25  # The expert tables are read at most this often, and a watcher waits at most this long for them.

Figures = dict[str, float]
Row = dict[str, Any]


def _work_done(sequence: Sequence) -> Figures:
    """Returns its tokens so far, and the bytes of experts that its answer has taken from each tier."""
    usage = sequence.usage
    cost = usage.answer_cost
    return {
        "read": max(usage.progress - usage.reused, 0),
        "written": max(sequence.generated - 1, 0),  # The first token comes with the prompt.
        "vram": cost.hit_bytes,
        "ram": cost.pull_bytes + cost.miss_bytes - cost.disk_bytes,
        "ssd": cost.disk_bytes,
    }


def _row(sequence: Sequence, state: str) -> Row:
    usage = sequence.usage
    work = _work_done(sequence)
    prompt_seconds, answer_seconds = usage.seconds()
    return {
        "state": state,
        "started": time.time() - prompt_seconds - answer_seconds,
        "prompt": len(sequence.request.prompt),
        "reused": usage.reused,
        "read": work["read"],
        "answer": sequence.generated,
        "prompt_speed": work["read"] / prompt_seconds if prompt_seconds > 0 else 0,
        "answer_speed": work["written"] / answer_seconds if answer_seconds > 0 else 0,
        "why": vars(usage.why) if usage.why else None,
    }


def _state(sequence: Sequence) -> str:
    if sequence.phase is Phase.WAITING:
        return "waiting"
    return "writing" if sequence.prompt_done else "reading"


def cells(places: Places, lent: list[int]) -> NDArray[np.uint8]:
    """Returns a byte for each layer and expert: its tier times 64, plus the square root of its heat from 0 to 63.

    `lent` is each layer's number of lent frames. The tables forget who had those, so they are shown with the layer's
    hottest experts in RAM, which will get them.
    """
    tier = np.select([places.vram >= 0, places.ram >= 0], [VRAM, RAM], SSD)
    in_ram = tier == RAM
    rank = np.argsort(np.where(in_ram, -places.heat, np.inf), stable=True).argsort()
    tier[in_ram & (rank < np.array(lent)[:, None])] = LENT
    level = np.rint((HEAT_LEVELS - 1) * np.sqrt(places.heat / (places.heat.max() or 1)))
    packed: NDArray[np.uint8] = (tier * HEAT_LEVELS + level).astype(np.uint8)
    return packed


@dataclass
class History:
    """The past of one scope. Each has its own, since even counts and times would tell one API key about another."""

    requests: deque[Row] = field(default_factory=lambda: deque(maxlen=MAX_REQUESTS))
    samples: deque[Counter[str]] = field(default_factory=lambda: deque(maxlen=MAX_SAMPLES))
    counted_at: float = 0.0
    sample_began_at: float = 0.0

    def add(self, gained: Figures, since: float, now: float) -> None:
        """Adds work that sequences have done since the last count. The first of them was admitted at `since`."""
        seconds = now - max(self.counted_at, since)
        gained["reading"] = seconds if gained["read"] else 0
        gained["writing"] = seconds if gained["written"] else 0
        if now - self.sample_began_at > SAMPLE_SECONDS:
            self.sample_began_at = now
            self.samples.append(Counter(gained))
        else:
            self.samples[-1].update(gained)
        self.counted_at = now


@dataclass(frozen=True)
class ExpertView:
    """The expert tables at one moment. They change only along with the runner's `changes`."""

    changes: int
    frames_in_service: list[int]
    places: Places


class Monitor:
    """Owns each scope's history, and the latest copy of the expert tables.

    `record_end` and `tick` are for the engine's thread, and the rest for any other. The engine reads the expert tables
    only when a watcher asks.
    """

    def __init__(self, runner: Runner, plan: ModelPlan, scheduler: Scheduler, wake_engine: Callable[[], None]) -> None:
        self.plan = plan
        self.wants_experts = False  # A watcher is waiting for the expert tables.
        self._runner = runner
        self._scheduler = scheduler
        self._wake_engine = wake_engine
        self._histories: dict[str, History] = {}
        self._counted: dict[Sequence, Figures] = {}  # the work of each sequence that is in the samples already
        self._ended: list[Sequence] = []  # Their last work has yet to be counted.
        self._counted_at = 0.0
        self._view: ExpertView | None = None
        self._view_renewed = threading.Event()
        self._looking = threading.Lock()
        self._looked_at = 0.0

    def _history(self, scope: str) -> History:
        if scope not in self._histories:
            self._histories[scope] = History()
        return self._histories[scope]

    def record_end(self, sequence: Sequence, state: str) -> None:
        self._history(sequence.request.scope).requests.append(_row(sequence, state))
        self._ended.append(sequence)

    def tick(self) -> None:
        """It runs between steps, while the device waits, so it mostly does nothing."""
        now = time.perf_counter()
        if self._ended or now - self._counted_at > COUNT_SECONDS or self._prefilled_since_count():
            self._count(now)
        if self.wants_experts:
            self.wants_experts = False
            places = self._runner.expert_places()
            if places:
                self._view = ExpertView(self._runner.changes, self._runner.frames_in_service, places)
            self._view_renewed.set()

    def _prefilled_since_count(self) -> bool:
        for sequence in self._scheduler.running:
            done_at = sequence.usage.prompt_done_at
            if done_at is None or done_at > self._counted_at:
                return True
        return False

    def _count(self, now: float) -> None:
        gained_by_scope: dict[str, Figures] = {}
        first_admitted: dict[str, float] = {}
        for sequence in (*self._scheduler.running, *self._ended):
            admitted_at = sequence.usage.admitted_at
            if admitted_at is None:
                continue
            scope = sequence.request.scope
            first_admitted[scope] = min(first_admitted.get(scope, now), admitted_at)
            gained = gained_by_scope.setdefault(scope, {})
            before = self._counted.get(sequence, {})
            work = _work_done(sequence)
            self._counted[sequence] = work
            for name, total in work.items():
                gained[name] = gained.get(name, 0) + total - before.get(name, 0)
        for scope, gained in gained_by_scope.items():
            if gained["read"] or gained["written"]:
                self._history(scope).add(gained, first_admitted[scope], now)
        while self._ended:
            self._counted.pop(self._ended.pop(), None)
        self._counted_at = now

    def _view_is_stale(self) -> bool:
        view = self._view
        return view is None or view.changes != self._runner.changes

    def experts(self) -> NDArray[np.uint8] | None:
        """Returns what `cells` does. During a long step that is of an earlier moment, or None if there was none."""
        if not self._runner.limits.experts:
            return None
        with self._looking:
            if self._view_is_stale() and time.perf_counter() - self._looked_at > LOOK_SECONDS:
                self._view_renewed.clear()
                self.wants_experts = True
                self._wake_engine()
                self._view_renewed.wait(LOOK_SECONDS)
                self._looked_at = time.perf_counter()
        view = self._view
        if view is None:
            return None
        lent = [
            plan.needs.frames_of_layer(plan.cache_frames, layer) - plan.needs.frames_of_layer(in_service, layer)
            for plan, in_service in zip(self.plan.segments, view.frames_in_service, strict=True)
            for layer in range(plan.needs.layers)
        ]
        return cells(view.places, lent)

    def samples(self, scope: str = "") -> list[Figures]:
        """Returns half-seconds of work, oldest first: tokens, the seconds they took, and bytes of experts by tier."""
        history = self._histories.get(scope, History())
        return [dict(sample) for sample in list(history.samples)]

    def requests(self, scope: str = "") -> list[Row]:
        """Returns the scope's latest requests, newest first."""
        ended = list(self._histories.get(scope, History()).requests)
        # A sequence that is being admitted is in both queues for a moment.
        queued = dict.fromkeys((*self._scheduler.running, *self._scheduler.waiting))
        current = [sequence for sequence in queued if sequence.request.scope == scope][:MAX_REQUESTS]
        return [*ended, *(_row(sequence, _state(sequence)) for sequence in current)][::-1]
