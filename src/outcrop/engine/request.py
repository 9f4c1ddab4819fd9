"""What goes into the engine and what comes out: token ids, never text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.sampling import Sampling

_request_ids = itertools.count()


class TokenConstraint(Protocol):
    """Limits the tokens of one answer. It runs on the engine's thread; an `OutcropError` from it ends that answer."""

    def allowed(self, ahead: Sequence[int] = ()) -> NDArray[np.uint32] | None:
        """What may follow the accepted tokens and then `ahead`, a draft of allowed ones, which is not remembered.

        Token t is bit t % 32 of word t // 32, and missing words are 0. None allows every token.
        """

    def accept(self, token: int) -> int:
        """Takes the sampled token, and returns the one that the sequence gets. Only an end token is ever replaced.

        The answer goes on after a replacement, and whatever was drafted from that place on is void.
        """


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # None: until the context is full; 0: only read the prompt
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    n_probs: int = 0
    cache_prompt: bool = True  # False: reuse nothing, keep nothing, and lose nobody else's conversation
    slot: int | None = None  # None: the engine chooses
    scope: str = ""  # requests see only what was cached in their own scope; the empty scope is the only user
    root: int = 0  # where the system prompt and tools end, or 0
    turns: Sequence[int] = ()  # where each assistant turn starts, the one to be generated too
    guide: TokenConstraint | None = None
    score_prompt: bool = False  # reads the whole prompt anew, and emits `Scored` before the first token
    id: int = field(default_factory=_request_ids.__next__, compare=False)  # A copy of a request keeps its id.


@dataclass(frozen=True)
class Timings:
    prompt_n: int = 0  # without the reused tokens
    prompt_ms: float = 0.0  # from admission to the first token
    predicted_n: int = 0
    predicted_ms: float = 0.0  # from the first token to the last
    cache_n: int = 0
    prompt_transfer_ms: float = 0.0  # of the prompt's own steps: waiting for experts, and the products beside that
    prompt_gpu_ms: float = 0.0
    prompt_cpu_ms: float = 0.0  # with a GPU, only what that had to wait for
    expert_pcie_bytes: int = 0  # these four are for the prompt
    expert_refill_bytes: int = 0  # the size of the slots that it took out of service
    expert_disk_bytes: int = 0
    os_read_bytes: int = 0
    expert_hit_rate: float | None = None  # for the answer; PCIe pulls count as misses. None without a VRAM cache
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True)
class SlotInfo:
    id: int
    tokens: int  # of the conversation that it holds
    busy: bool
    request: Request | None = None  # the one that it runs, as it was submitted


@dataclass(frozen=True)
class Progress:
    """Another chunk of the prompt has been read."""

    processed: int
    total: int
    cached: int = 0  # of those processed


@dataclass(frozen=True)
class Token:
    """One generated token, an end token too. Log-probabilities are of the raw logits, and only with `n_probs`."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Scored:
    """Each token of the prompt but the first, with its log-probability and the `n_probs` best."""

    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Finished:
    reason: Literal["eos", "limit", "context", "cancelled"]
    timings: Timings


@dataclass(frozen=True)
class Failed:
    error: OutcropError


Event = Progress | Scored | Token | Finished | Failed  # every request ends with exactly one Finished or Failed
