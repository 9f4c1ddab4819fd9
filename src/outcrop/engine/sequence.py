"""One request while the engine works on it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from outcrop import system
from outcrop.cache.misses import Why
from outcrop.cache.query import Query
from outcrop.cache.slots import Slot
from outcrop.engine.lookup import Lookup
from outcrop.engine.request import Event, Finished, Request, Timings, Token
from outcrop.engine.sampling import Sampler
from outcrop.errors import OutcropError
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import BatchItem, SampleSpec

Reason = Literal["eos", "limit", "context", "cancelled"]
NO_TOKEN = np.zeros(0, np.uint32)  # a mask


def no_slot() -> Slot:
    return Slot(-1, SequenceMemory([]))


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
    lookup: Lookup = field(default_factory=Lookup)
    scores: list[Token] = field(default_factory=list)  # of the prompt's tokens so far, if they are wanted
    error: OutcropError | None = None  # ends it after the step

    @property
    def holding(self) -> SequenceMemory:
        return self.slot.memory

    def query(self) -> Query:
        asked = self.request
        return Query(
            self.tokens, len(asked.prompt), asked.scope, asked.root, asked.turns, asked.slot, asked.cache_prompt
        )

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.holding.length

    @property
    def answering(self) -> bool:
        return self.unread == 1 and bool(self.prompt_read) and not self.slot.checkpoint_pending

    @property
    def scoring(self) -> bool:
        return self.request.score_prompt and not self.prompt_read

    def admit(self, slot: Slot, cached: int, began: float) -> None:
        self.slot = slot
        if not self.admitted:
            self.admitted, self.cached, self.os_read = began, cached, (system.bytes_read(), 0)
            self.why = slot.why

    def end_prompt(self) -> None:
        if not self.prompt_read:
            self.prompt_read, self.os_read = time.perf_counter(), (self.os_read[0], system.bytes_read())

    def part(self, count: int, marks: Mapping[int, int]) -> BatchItem:
        draws = [self.draw([])] if count == self.unread and self.request.max_tokens != 0 else []
        if self.scoring:  # only a row that draws gets logits
            draws = [SampleSpec()] * (count - len(draws)) + draws
        return BatchItem(self.tokens, self.holding, count, draws, marks)

    def draw(self, ahead: list[int]) -> SampleSpec:
        """For the token after its own and a draft. A guide that fails after a draft has only cut it short."""
        mask = None
        if (guide := self.request.guide) and not self.error:
            try:
                mask = guide.allowed(ahead)
            except OutcropError as error:
                self.error, mask = None if ahead else error, NO_TOKEN
        return self.sampler.draw(self.generated + len(ahead), self.tokens, ahead, mask)

    def draws(self, draft: list[int], known: list[SampleSpec]) -> list[SampleSpec]:
        """One for its next token, and one after each of the draft's that the guide allows. `known` are the first."""

        def after(count: int) -> SampleSpec:
            return known[count] if count < len(known) else self.draw(draft[:count])

        draws = [after(0)]
        for count, token in enumerate(draft, 1):
            mask = draws[-1].mask
            allowed = mask is None or (token < 32 * len(mask) and mask[token // 32] >> token % 32 & 1)
            if not allowed or (draw := after(count)).mask is NO_TOKEN:
                break
            draws.append(draw)
        return draws

    def accept(self, token: int) -> bool:
        """Otherwise it has an error."""
        try:
            if token < 0 and self.request.guide:
                raise OutcropError("The grammar allows no token here. Check it, and logit_bias and ignore_eos.")
            if token < 0:
                raise OutcropError("The model's output is not a number, so its file may be damaged. Download it again.")
            if self.request.guide and not self.error:
                self.request.guide.accept(token)
        except OutcropError as error:
            self.error = self.error or error
        if not self.error:
            self.tokens.append(token)
        return not self.error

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
            expert_refill_bytes=prompt["lent_bytes"],
            expert_disk_bytes=prompt["disk_bytes"],
            os_read_bytes=(self.os_read[1] or system.bytes_read()) - self.os_read[0] if self.admitted else 0,
            expert_hit_rate=answer["hits"] / lookups if lookups and on_gpu else None,
            draft_n=answer["drafted"],
            draft_n_accepted=answer["accepted"],
        )
        return Finished(reason, timings)


def log_line(event: Finished, why: Why | None) -> str:
    t, because = event.timings, f" ({why})" if why else ""
    hits = "" if t.expert_hit_rate is None else f", hits {t.expert_hit_rate:.1%}"
    hits += f", {t.draft_n_accepted} of {t.draft_n} drafts right" * bool(t.draft_n)
    return (
        f"prompt {t.prompt_n} tokens in {t.prompt_ms:.0f} ms (transfer {t.prompt_transfer_ms:.0f}, GPU "
        f"{t.prompt_gpu_ms:.0f}, CPU {t.prompt_cpu_ms:.0f}), {t.cache_n} reused{because}; "
        f"experts {t.expert_pcie_bytes / 1e6:.0f} MB over PCIe, "
        f"{t.expert_refill_bytes / 1e6:.0f} refilled, {t.expert_disk_bytes / 1e6:.0f} from disk, the OS read "
        f"{t.os_read_bytes / 1e6:.0f}; answer {t.predicted_n} tokens in {t.predicted_ms:.0f} ms{hits}; {event.reason}"
    )
