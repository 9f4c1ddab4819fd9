"""What goes into the engine and what comes out: token ids, never text."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from outcrop.cache.misses import Why
from outcrop.errors import OutcropError
from outcrop.runner.images import ImageSpan
from outcrop.sampling import Sampling

_request_ids = itertools.count()

FinishReason = Literal["eos", "limit", "context", "cancelled"]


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
class Adaptation:
    """How the LoRA adapters change the model for one request. The default is not at all."""

    scales: tuple[float, ...] = ()  # There is one for each adapter.
    identity: str = ""  # It names the adapters' contents and their scales, for the prompt cache.


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # None answers until the context is full, and 0 only prefills the prompt.
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    n_probs: int = 0  # Each token comes with the log-probabilities of this many of the likeliest.
    cache_prompt: bool = True  # If false, it reuses nothing, keeps nothing, and loses nobody else's conversation.
    slot: int | None = None  # None lets the engine choose.
    scope: str = ""  # A request sees only what was cached in its own scope. The empty scope is that of the only user.
    root: int = 0  # The system prompt and the tools end here. It is 0 if that is not known.
    turns: Sequence[int] = ()  # Each assistant turn starts at one of these, including the one to be generated.
    guide: TokenConstraint | None = None
    score_prompt: bool = False  # If true, the whole prompt is computed anew, and `Scored` precedes the first token.
    images: Sequence[ImageSpan] = ()  # They are in order. The prompt has placeholders at their positions.
    adaptation: Adaptation = Adaptation()
    id: int = field(default_factory=_request_ids.__next__, compare=False)  # A copy of a request keeps its id.


def within_vocabulary(tokens: Sequence[int], vocab_size: int) -> bool:
    """There must be at least one token."""
    ids = np.asarray(tokens)
    return bool(ids.min() >= 0 and ids.max() < vocab_size)


@dataclass(frozen=True)
class Timings:
    """The names are those of the `timings` in an HTTP reply."""

    prompt_n: int = 0  # This leaves out the reused tokens, which are `cache_n`.
    prompt_ms: float = 0.0  # It runs from admission to the first token.
    predicted_n: int = 0
    predicted_ms: float = 0.0  # It runs from the first token to the last.
    cache_n: int = 0
    # These three divide the time of the prompt's own steps.
    prompt_transfer_ms: float = 0.0  # This is the wait for experts, and the matmuls that ran beside it.
    prompt_gpu_ms: float = 0.0
    prompt_cpu_ms: float = 0.0  # With a GPU, this is only what the GPU had to wait for.
    # These four are for the prompt.
    expert_pcie_bytes: int = 0
    expert_refill_bytes: int = 0  # This much of the GPU's expert cache was lent, and has to be filled again.
    expert_disk_bytes: int = 0
    os_read_bytes: int = 0
    # These three are for the answer.
    expert_hit_rate: float | None = None  # Pulls over PCIe count as misses. It is None without a GPU.
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True)
class SlotInfo:
    id: int
    tokens: int  # The conversation that it holds is this long.
    busy: bool
    request: Request | None = None  # It is running this request.
    scope: str = ""  # The conversation belongs to this scope.


@dataclass(frozen=True)
class Progress:
    """Another chunk of the prompt has been prefilled."""

    processed: int
    total: int
    cached: int = 0  # This many of the processed tokens were reused.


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
    reason: FinishReason
    timings: Timings
    why: Why | None = None  # This is why the prompt cache supplied no more.


@dataclass(frozen=True)
class Failed:
    error: OutcropError


Event = Progress | Scored | Token | Finished | Failed  # Every request ends with exactly one Finished or Failed.
Emit = Callable[[Event], None]
