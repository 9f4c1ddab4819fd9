"""One request while the engine works on it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from outcrop import system
from outcrop.cache.misses import Why
from outcrop.engine.exchange import Part
from outcrop.engine.keeper import Slot
from outcrop.engine.request import Event, Finished, Request, Timings
from outcrop.engine.sampling import Sampler
from outcrop.layout.pools import Holding

Reason = Literal["eos", "limit", "context", "cancelled"]


def no_slot() -> Slot:
    return Slot(-1, Holding([]))


@dataclass(eq=False)
class Sequence:
    request: Request
    emit: Callable[[Event], None]
    sampler: Sampler
    tokens: list[int]  # the prompt, then the answer
    cancelled: bool = False
    slot: Slot = field(default_factory=no_slot)
    cached: int = 0  # tokens of the prompt that it did not have to read
    why: Why | None = None  # that many, and no more
    hinted: int = 0  # tokens whose table rows have been asked for
    reported: int = 0  # the prompt's progress, which stays put while it is read again
    admitted: float | None = None
    prompt_read: float | None = None
    os_read: tuple[int, int] = (0, 0)  # the process's count at those two moments
    prompt_cost: Counter[str] = field(default_factory=Counter)  # the runner's totals over the steps it was in
    answer_cost: Counter[str] = field(default_factory=Counter)

    @property
    def holding(self) -> Holding:
        return self.slot.holding

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.holding.length

    def admit(self, slot: Slot, cached: int, began: float) -> None:
        self.slot = slot
        if not self.admitted:
            self.admitted, self.cached, self.os_read = began, cached, (system.bytes_read(), 0)
            self.why = slot.why

    def end_prompt(self) -> None:
        if not self.prompt_read:
            self.prompt_read, self.os_read = time.perf_counter(), (self.os_read[0], system.bytes_read())

    def part(self, count: int, marks: Mapping[int, int]) -> Part:
        draws = count == self.unread and self.request.max_tokens != 0
        return Part(self.tokens, self.holding, count, [self.sampler.draw(self.tokens)] if draws else [], marks)

    def reason_to_end(self, context: int) -> Reason | None:
        if self.generated and self.tokens[-1] in self.request.end_tokens:
            return "eos"
        if self.generated == self.request.max_tokens:
            return "limit"
        return "context" if len(self.tokens) >= context else None

    def finished(self, reason: Reason, on_gpu: bool) -> Finished:
        now, prompt, answer = time.perf_counter(), self.prompt_cost, self.answer_cost
        start, middle = self.admitted or now, self.prompt_read or now
        computing = prompt["busy_ns"] - prompt["transfer_ns"]
        cpu = prompt["cpu_ns"] + prompt["host_ns"] if on_gpu else computing
        lookups = answer["hits"] + answer["pulls"] + answer["misses"]
        timings = Timings(
            prompt_n=max((len(self.request.prompt) if self.prompt_read else self.holding.length) - self.cached, 0),
            cache_n=self.cached,
            prompt_ms=1e3 * (middle - start),
            predicted_n=self.generated,
            predicted_ms=1e3 * (now - middle),
            prompt_transfer_ms=prompt["transfer_ns"] / 1e6,
            prompt_gpu_ms=max(computing - cpu, 0) / 1e6,
            prompt_cpu_ms=cpu / 1e6,
            expert_pcie_bytes=prompt["pull_bytes"],
            expert_refill_bytes=prompt["refill_bytes"],
            expert_disk_bytes=prompt["disk_bytes"],
            os_read_bytes=(self.os_read[1] or system.bytes_read()) - self.os_read[0] if self.admitted else 0,
            expert_hit_rate=answer["hits"] / lookups if lookups and on_gpu else None,
        )
        return Finished(reason, timings)


def log_line(event: Finished, why: Why | None) -> str:
    t, because = event.timings, f" ({why})" if why else ""
    hits = "" if t.expert_hit_rate is None else f", hits {t.expert_hit_rate:.1%}"
    return (
        f"prompt {t.prompt_n} tokens in {t.prompt_ms:.0f} ms (transfer {t.prompt_transfer_ms:.0f}, GPU "
        f"{t.prompt_gpu_ms:.0f}, CPU {t.prompt_cpu_ms:.0f}), {t.cache_n} reused{because}; "
        f"experts {t.expert_pcie_bytes / 1e6:.0f} MB over PCIe, "
        f"{t.expert_refill_bytes / 1e6:.0f} refilled, {t.expert_disk_bytes / 1e6:.0f} from disk, the OS read "
        f"{t.os_read_bytes / 1e6:.0f}; answer {t.predicted_n} tokens in {t.predicted_ms:.0f} ms{hits}; {event.reason}"
    )
