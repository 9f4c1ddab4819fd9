"""What the engine has been doing, for people to watch. It holds counts only, never tokens."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.engine.roster import Roster
from outcrop.engine.sequence import Sequence
from outcrop.experts.tiers import Places
from outcrop.memory.plan.plan import Plan
from outcrop.runner.runner import Runner

TIERS = ("vram", "lent", "ram", "ssd")
HEAT_LEVELS = 64
COUNT_SECONDS, SAMPLE_SECONDS, MOST_SAMPLES, MOST_REQUESTS = 0.1, 0.5, 240, 50
LOOK_SECONDS = 0.25  # between reads of the expert tables, however many watch; and the longest wait for one


def _work(sequence: Sequence) -> dict[str, float]:
    cost = sequence.answer_cost
    return {
        "read": max(sequence.reported - sequence.cached, 0),
        "written": max(sequence.generated - 1, 0),  # the first comes with the prompt
        "vram": cost["hit_bytes"],
        "ram": cost["pull_bytes"] + cost["miss_bytes"] - cost["disk_bytes"],
        "ssd": cost["disk_bytes"],
    }


def _row(sequence: Sequence, state: str) -> dict[str, Any]:
    now, work, why = time.perf_counter(), _work(sequence), sequence.why
    start, middle = sequence.admitted or now, sequence.prompt_read or now
    return {
        "state": state,
        "started": time.time() - (now - start),
        "prompt": len(sequence.request.prompt),
        "reused": sequence.cached,
        "read": work["read"],
        "answer": sequence.generated,
        "prompt_speed": work["read"] / (middle - start) if middle > start else 0,
        "answer_speed": work["written"] / (now - middle) if now > middle else 0,
        "why": why and vars(why),
    }


def cells(places: Places, lent: list[int]) -> NDArray[np.uint8]:
    """[layer, expert]: the tier's number times 64, plus the square root of the heat on a scale of 0 to 63.

    The tables forget who had a lent slot, so `lent` goes to each layer's hottest experts in RAM, which will get them.
    """
    tier = np.select([places.slot >= 0, places.ram >= 0], [TIERS.index("vram"), TIERS.index("ram")], TIERS.index("ssd"))
    in_ram = tier == TIERS.index("ram")
    rank = np.argsort(np.where(in_ram, -places.heat, np.inf), stable=True).argsort()
    tier[in_ram & (rank < np.array(lent)[:, None])] = TIERS.index("lent")
    level = np.rint((HEAT_LEVELS - 1) * np.sqrt(places.heat / (places.heat.max() or 1)))
    packed: NDArray[np.uint8] = (tier * HEAT_LEVELS + level).astype(np.uint8)
    return packed


class Monitor:
    """`ended` and `tick` are for the engine's thread, and the rest for any other."""

    def __init__(self, runner: Runner, plan: Plan, roster: Roster, wake: Callable[[], None]) -> None:
        self.plan, self._runner, self._roster, self._wake = plan, runner, roster, wake
        self.wanted = False  # somebody waits for the expert tables
        self._requests, self._samples = deque[dict[str, Any]]((), MOST_REQUESTS), deque[Any]((), MOST_SAMPLES)
        self._counted: dict[Sequence, dict[str, float]] = {}
        self._leaving: list[Sequence] = []
        self._ticked = self._sampled = self._looked = 0.0
        self._seen: tuple[tuple[int, int], Places] | None = None
        self._fresh, self._looking = threading.Event(), threading.Lock()

    def ended(self, sequence: Sequence, state: str) -> None:
        self._requests.append(_row(sequence, state))
        self._leaving.append(sequence)

    def tick(self) -> None:
        """Between steps, while the device waits. So steps that only write answers are counted many at a time."""
        now = time.perf_counter()
        reading = any((each.prompt_read or now) > self._ticked for each in self._roster.running)
        if reading or self._leaving or now - self._ticked > COUNT_SECONDS:
            self._count(now)
        if self.wanted and (places := self._runner.expert_places()):
            self.wanted, self._seen = False, (self._version, places)
            self._fresh.set()

    def _count(self, now: float) -> None:
        gained = dict[str, float]()
        active = [each for each in (*self._roster.running, *self._leaving) if each.admitted]
        for sequence in active:
            before, self._counted[sequence] = self._counted.get(sequence, {}), (work := _work(sequence))
            for key, total in work.items():
                gained[key] = gained.get(key, 0) + total - before.get(key, 0)
        if active and (gained["read"] or gained["written"]):
            seconds = now - max(self._ticked, min(each.admitted or now for each in active))
            gained |= {"reading": seconds * bool(gained["read"]), "writing": seconds * bool(gained["written"])}
            if now - self._sampled > SAMPLE_SECONDS:
                self._sampled = now
                self._samples.append(Counter(gained))
            else:
                self._samples[-1].update(gained)
            self._ticked = now
        while self._leaving:
            self._counted.pop(self._leaving.pop(), None)

    @property
    def _version(self) -> tuple[int, int]:
        """The tables change only with one of these. The second is the number of slots in service."""
        return self._runner.total_cost.busy_ns, self._runner.slots_in_service

    def experts(self) -> NDArray[np.uint8] | None:
        """As `cells` gives them. During a long step they are those of an earlier moment, if there was one."""
        with self._looking:
            stale = not self._seen or self._seen[0] != self._version
            if stale and self._runner.limits.experts and time.perf_counter() - self._looked > LOOK_SECONDS:
                self._fresh.clear()
                self.wanted = True
                self._wake()
                self._fresh.wait(LOOK_SECONDS)
                self._looked = time.perf_counter()
        if not self._seen:
            return None
        ((_, slots), places), needs, planned = self._seen, self.plan.needs, self.plan.cache_slots
        return cells(places, [needs.share(planned, i) - needs.share(slots, i) for i in range(needs.layers)])

    def samples(self) -> list[dict[str, float]]:
        """Half-seconds of work, oldest first: tokens and the seconds they took, and bytes of experts by tier."""
        return [dict(sample) for sample in [*self._samples]]

    def requests(self) -> list[dict[str, Any]]:
        """Newest first."""
        ended, running = [*self._requests], [*self._roster.running]
        rows = [_row(each, "writing" if each.prompt_read else "reading") for each in running]
        rows += [_row(each, "waiting") for each in [*self._roster.waiting] if each not in running]
        return [*ended, *rows[:MOST_REQUESTS]][::-1]
