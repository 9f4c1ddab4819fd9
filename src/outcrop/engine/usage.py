"""What one request has cost, and how that is reported."""

import time
from dataclasses import dataclass, field

from outcrop import system
from outcrop.cache.misses import Why
from outcrop.engine.request import Timings
from outcrop.runner.work import Cost


@dataclass(slots=True)
class Usage:
    """The accounts of one request. Only the engine's thread writes them, and times are by `time.perf_counter`.

    A sequence that is preempted keeps the figures of its first admission.
    """

    admitted_at: float | None = None
    prompt_done_at: float | None = None
    reused: int = 0  # tokens of the prompt that the prompt cache supplied
    why: Why | None = None  # The reason that it supplied no more.
    progress: int = 0  # The most tokens of the prompt that have been reported as processed.
    prompt_cost: Cost = field(default_factory=Cost)
    answer_cost: Cost = field(default_factory=Cost)
    drafted: int = 0
    drafts_accepted: int = 0
    os_read_at_admission: int = 0  # These two count the bytes that the whole process has read from disks.
    os_read_after_prompt: int | None = None

    def admit(self, began: float, reused: int, why: Why | None) -> None:
        if self.admitted_at is None:
            self.admitted_at = began
            self.reused = reused
            self.why = why
            self.os_read_at_admission = system.bytes_read()

    def end_prompt(self) -> None:
        if self.prompt_done_at is None:
            self.prompt_done_at = time.perf_counter()
            self.os_read_after_prompt = system.bytes_read()

    def charge(self, cost: Cost) -> None:
        """Each sequence in a step is charged all that the step cost."""
        if self.prompt_done_at is None:
            self.prompt_cost = self.prompt_cost.plus(cost)
        else:
            self.answer_cost = self.answer_cost.plus(cost)

    def seconds(self) -> tuple[float, float]:
        """Returns how long the prompt and the answer have taken so far."""
        now = time.perf_counter()
        admitted_at = self.admitted_at or now
        prompt_done_at = self.prompt_done_at or now
        return prompt_done_at - admitted_at, now - prompt_done_at

    def _os_read_bytes(self) -> int:
        if self.admitted_at is None:
            return 0
        return (self.os_read_after_prompt or system.bytes_read()) - self.os_read_at_admission

    def timings(self, prompt_tokens: int, answer_tokens: int, on_gpu: bool) -> Timings:
        """`prompt_tokens` is how far the prompt got, with the reused tokens."""
        prompt = self.prompt_cost
        answer = self.answer_cost
        prompt_seconds, answer_seconds = self.seconds()
        computing_ns = prompt.busy_ns - prompt.transfer_ns
        cpu_ns = prompt.cpu_ns + prompt.host_ns if on_gpu else computing_ns
        experts_used = answer.hits + answer.pulls + answer.misses
        return Timings(
            prompt_n=max(prompt_tokens - self.reused, 0),
            cache_n=self.reused,
            prompt_ms=1e3 * prompt_seconds,
            predicted_n=answer_tokens,
            predicted_ms=1e3 * answer_seconds,
            prompt_transfer_ms=prompt.transfer_ns / 1e6,
            prompt_gpu_ms=max(computing_ns - cpu_ns, 0) / 1e6,
            prompt_cpu_ms=cpu_ns / 1e6,
            expert_pcie_bytes=prompt.pull_bytes,
            expert_refill_bytes=prompt.lent_bytes,
            expert_disk_bytes=prompt.disk_bytes,
            os_read_bytes=self._os_read_bytes(),
            expert_hit_rate=answer.hits / experts_used if experts_used and on_gpu else None,
            draft_n=self.drafted,
            draft_n_accepted=self.drafts_accepted,
        )
