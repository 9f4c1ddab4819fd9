"""One request while the engine works on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from outcrop.engine.request import Event, Finished, Request, Timings
from outcrop.engine.sampling import Sampler
from outcrop.layout.pools import Holding

Reason = Literal["eos", "limit", "context", "cancelled"]


@dataclass(eq=False)
class Sequence:
    request: Request
    emit: Callable[[Event], None]
    sampler: Sampler
    tokens: list[int]  # the prompt, then the answer
    cancelled: bool = False
    holding: Holding = field(default_factory=lambda: Holding([]))
    admitted: float | None = None
    prompt_read: float | None = None
    pcie_bytes: int = 0
    hits: int = 0
    lookups: int = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.holding.length

    def reason_to_end(self, context: int) -> Reason | None:
        if self.generated and self.tokens[-1] in self.request.end_tokens:
            return "eos"
        if self.generated == self.request.max_tokens:
            return "limit"
        return "context" if len(self.tokens) >= context else None

    def finished(self, reason: Reason) -> Finished:
        now = time.perf_counter()
        start, middle = self.admitted or now, self.prompt_read or now
        timings = Timings(
            prompt_n=len(self.request.prompt) if self.prompt_read else self.holding.length,
            prompt_ms=1e3 * (middle - start),
            predicted_n=self.generated,
            predicted_ms=1e3 * (now - middle),
            expert_pcie_bytes=self.pcie_bytes,
            expert_hit_rate=self.hits / self.lookups if self.lookups else None,
        )
        return Finished(reason, timings)
