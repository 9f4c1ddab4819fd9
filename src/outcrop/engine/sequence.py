"""One request while the engine works on it."""

import logging
from array import array
from collections.abc import Mapping
from enum import Enum, auto
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outcrop.cache.query import Query
from outcrop.cache.slots import Slot
from outcrop.engine.drafts.lookup import Lookup
from outcrop.engine.request import FinishReason, Request, Token
from outcrop.engine.sampling import Sampler
from outcrop.engine.usage import Usage
from outcrop.errors import OutcropError
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.images import NO_IMAGES, SequenceImages, digests
from outcrop.runner.work import BatchItem, ReadAhead, SampleSpec, StatePlace

log = logging.getLogger("outcrop")
NO_TOKEN_ALLOWED = np.zeros(0, np.uint32)


class Phase(Enum):
    """A sequence goes down this list, and may skip. Only preemption takes it back, to WAITING."""

    WAITING = auto()  # It has no slot.
    PREFILL = auto()  # It has a slot, and is catching up on its prompt, or on all its tokens after a preemption.
    DECODE = auto()  # Its memory holds all its tokens but the latest.
    PAUSED = auto()  # Its request was cancelled in a window. The slot and the window are kept for a retry.
    ENDED = auto()


def _allows(mask: NDArray[np.uint32] | None, token: int) -> bool:
    if mask is None:
        return True
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(mask[word] >> bit & 1)


def _constraint_error(error: Exception) -> OutcropError:
    """Even a fault in a constraint's own code ends only its answer."""
    if isinstance(error, OutcropError):
        return error
    log.error("A request's grammar failed.", exc_info=error)
    return OutcropError(f"The request's grammar failed: {error!r}.")


class Sequence:
    """Owns a request's tokens, its sampler and its accounts. It holds a slot in PREFILL, DECODE and PAUSED.

    Only the scheduler changes it, on the engine's thread, except that any thread may call `cancel`.
    """

    def __init__(self, request: Request, sampler: Sampler, two_way_images: bool = False) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)  # The answer is appended. Unlike a list, numpy copies it at once.
        self.phase = Phase.WAITING
        self.cancelled = False
        self.error: OutcropError | None = None  # It ends the sequence after the current step.
        self.memory = SequenceMemory([])  # This is the slot's, while there is one.
        self.slot_id: int | None = None
        self.query = self._query()
        self.images = SequenceImages(request.images, two_way_images) if request.images else NO_IMAGES
        self.usage = Usage()
        self.lookup = Lookup()
        self.scores: list[Token] = []  # For each token of the prompt so far but the first, if the request wants that.
        self.read_ahead: ReadAhead | None = None  # It has one while it is in PREFILL, if that takes several steps.
        self._sampler = sampler
        self._slot: Slot | None = None

    def _query(self) -> Query:
        request = self.request
        return Query(
            self.tokens,
            prompt_length=len(request.prompt),
            scope=request.scope,
            root=request.root,
            turns=request.turns,
            slot=request.slot,
            use_cache=request.cache_prompt,
            adapters=request.adaptation.identity,
            media=digests(request.images),
        )

    def cancel(self) -> None:
        self.cancelled = True

    @property
    def slot(self) -> Slot:
        assert self._slot is not None, f"A sequence has no slot in the phase {self.phase.name}."
        return self._slot

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def pending(self) -> int:
        """How many of its tokens have yet to go through the model."""
        return len(self.tokens) - self.memory.length

    @property
    def prompt_done(self) -> bool:
        """Whether its prompt has been through the model. That stays true if it is preempted."""
        return self.usage.prompt_done_at is not None

    @property
    def scoring(self) -> bool:
        return self.request.score_prompt and not self.prompt_done

    def enter(self, slot: Slot) -> None:
        self._slot = slot
        self.slot_id = slot.id
        self.memory = slot.memory
        self.phase = Phase.PREFILL

    def leave(self, phase: Phase) -> None:
        """Lets go of its slot, and goes to WAITING or ENDED."""
        if self.read_ahead:
            self.read_ahead.cancel()
        self.read_ahead = None
        self._slot = None
        self.slot_id = None
        self.memory = SequenceMemory([])
        self.phase = phase
        self.images.embeddings.clear()
        if phase is Phase.WAITING:
            self.query = self._query()

    def batch_item(self, count: int, marks: Mapping[int, StatePlace]) -> BatchItem:
        """Describes its next `count` tokens. If they are its last, a new token is sampled after them."""
        samples = []
        if count == self.pending and self.request.max_tokens != 0:
            # Only a `Step` takes a late mask, and more than one token may run as a window.
            samples.append(self._spec_with_late_mask() if count == 1 else self.sample_spec([]))
        if self.scoring:
            # Only a row that samples gets logits.
            samples = [SampleSpec()] * (count - len(samples)) + samples
        return self.item(self.memory, count, samples, marks)

    def item(
        self,
        memory: SequenceMemory,
        count: int,
        samples: list[SampleSpec],
        marks: Mapping[int, StatePlace],
        drafts: list[int] | None = None,
    ) -> BatchItem:
        scales = self.request.adaptation.scales
        wants_logits = self.request.n_probs > 0 or self.request.score_prompt
        return BatchItem(
            self.tokens, memory, count, samples, marks, drafts or (), self.read_ahead, self.images, scales, wants_logits
        )

    def sample_spec(self, draft: list[int]) -> SampleSpec:
        """Says how to pick the token that follows its own tokens and then the draft."""
        return self._sampler.draw(self.generated + len(draft), self.tokens, draft, self._mask(draft))

    def _spec_with_late_mask(self) -> SampleSpec:
        """Says how to pick its next token. The runner computes the mask, and may do so during the step."""
        spec = self._sampler.draw(self.generated, self.tokens, [], mask=None)
        if self.request.guide:
            spec.late_mask = partial(self._mask, [])
        return spec

    def _mask(self, draft: list[int]) -> NDArray[np.uint32] | None:
        if not self.request.guide or self.error:
            return None
        try:
            return self.request.guide.allowed(draft)
        except Exception as error:
            failure = _constraint_error(error)
            if not draft:  # After a draft, the failure only cuts the draft short.
                self.error = failure
            return NO_TOKEN_ALLOWED

    def verifying_specs(self, draft: list[int], known: list[SampleSpec]) -> list[SampleSpec]:
        """Returns a spec for its next token, and one after each token of the draft as far as the constraint allows.

        `known` holds the first of those specs, if they have been made already.
        """
        if not draft and not known:
            return [self._spec_with_late_mask()]
        specs = [known[0] if known else self.sample_spec([])]
        for length, token in enumerate(draft, 1):
            if not _allows(specs[-1].mask, token):
                break
            spec = known[length] if length < len(known) else self.sample_spec(draft[:length])
            if spec.mask is NO_TOKEN_ALLOWED:
                break
            specs.append(spec)
        return specs

    def append(self, sampled: int) -> int | None:
        """Returns the token that it took, which a constraint may have put in the place of an end token.

        It returns None, and takes nothing, if it has an error. The sampler gives -1 if it found no token.
        """
        constraint = self.request.guide
        if self.error:
            return None
        if sampled < 0:
            if constraint:
                message = "The grammar allows no token here. Check it, and logit_bias and ignore_eos."
            else:
                message = (
                    "The model's output is not a number. Its file may be damaged, so download it again. "
                    "If it is whole, it may have numbers beyond 65,504: use --kv f32, and if that fails, --device cpu."
                )
            self.error = OutcropError(message)
            return None
        try:
            token = constraint.accept(sampled) if constraint else sampled
        except Exception as error:
            self.error = _constraint_error(error)
            return None
        self.tokens.append(token)
        return token

    def finish_reason(self, context: int) -> FinishReason | None:
        generated = self.generated
        if generated and self.tokens[-1] in self.request.end_tokens:
            return "eos"
        if generated == self.request.max_tokens:
            return "limit"
        if len(self.tokens) >= context:
            return "context"
        return None
