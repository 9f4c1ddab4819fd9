"""Plans the steps that verify drafts, and settles them.

A step samples each position's token as it would have without drafts, and a draft stands as far as it names those
tokens. So drafts change the speed, and nothing else. An end token is never drafted, so it can only be a step's last.
"""

import math

from outcrop.config import Config
from outcrop.engine.drafts.cost_model import PROBE_STEPS, AcceptRates, DraftCostModel
from outcrop.engine.drafts.draft import Draft
from outcrop.engine.drafts.mtp import MtpRound
from outcrop.engine.protocols import SlotCache
from outcrop.engine.sequence import Sequence
from outcrop.runner.work import BatchItem, DraftStep, Limits, Result

MAX_RATED_MATCH = 128  # Longer matches share one accept rate.


class Drafter:
    """Owns the drafts of the coming step, and all that has been learnt about drafts.

    A step goes `begin`, then `next_head_run` and `finish_head_run` while there is such a run, then `items`, and
    `commit` for each item. No slot may be acquired or released in between. Only the engine's thread may call it.
    """

    def __init__(self, limits: Limits, cache: SlotCache, config: Config) -> None:
        self.costs = DraftCostModel(limits.experts_per_token / limits.experts if limits.experts else 0.0)
        self._limits = limits
        self._cache = cache
        self._fixed_depth = config.spec is not None
        self._min_rate = config.spec_min_p
        self._placeholder = limits.images.placeholder if limits.images else None
        self._rates = AcceptRates()
        self._steps = 0
        # The rest describes the coming step.
        self._drafts: dict[Sequence, Draft] = {}
        self._room = 0  # for draft tokens, of all sequences together
        self._spare_states: list[int] = []
        self._mtp: MtpRound | None = None

    def begin(self, sequences: list[Sequence]) -> None:
        """Starts on a step for these sequences, which must all be decoding."""
        limits = self._limits
        self._steps += 1
        self._room = max(limits.draft_rows - len(sequences), 0)
        self._spare_states = self._cache.states.borrow()
        if limits.drafts_need_states:
            # Recurrent state cannot be rewound, so each draft token needs a buffer for the state before it.
            self._room = min(self._room, len(self._spare_states))
        self._drafts = {sequence: self._look_up(sequence) for sequence in sequences}
        if self.costs.needs_plain_step and not self._fixed_depth:
            self._room = 0
        self._mtp = None
        if limits.mtp_sequences and self._room:
            spares = self._spare_states if limits.drafts_need_states else None
            self._mtp = MtpRound(
                self._drafts, self._room, spares, limits.mtp_sequences, self._min_rate, self._rates, self.costs
            )
            if spares:
                self._cache.states.claim(self._mtp.states)

    def _look_up(self, sequence: Sequence) -> Draft:
        length = len(sequence.tokens)
        # The step samples one more token than it verifies, and that one must fit too.
        max_tokens = min(self._room, self._limits.draft_depth, self._limits.context - length - 1)
        if sequence.request.max_tokens is not None:
            max_tokens = min(max_tokens, sequence.request.max_tokens - sequence.generated - 1)
        if max_tokens <= 0 or not self._cache.grow(sequence.slot, length + max_tokens):
            return Draft(0)
        draft = Draft(max_tokens)
        tokens, matched = sequence.lookup.guess(sequence.tokens, max_tokens)
        for match_length, token in enumerate(tokens, matched):
            # A copy that has lasted long tends to go on, so each doubling of the match has its own rate.
            doublings = min(match_length, MAX_RATED_MATCH).bit_length()
            kind = ("lookup", doublings)
            rate = self._rates.of(kind, prior=1 / (1 + 6 / 2**doublings))
            if token in sequence.request.end_tokens or token == self._placeholder or rate < self._min_rate:
                break
            draft.add(token, rate, kind)
        return draft

    @property
    def _probing(self) -> bool:
        """Whether this step guesses one token further than seems to pay. Nothing else would show that it does."""
        return self._steps % PROBE_STEPS == 0

    def next_head_run(self) -> DraftStep | None:
        if not self._mtp:
            return None
        if self._fixed_depth:
            return self._mtp.next(unpaid=math.inf)
        return self._mtp.next(unpaid=1 if self._probing else 0)

    def finish_head_run(self, result: Result) -> None:
        assert self._mtp
        self._mtp.finish(result)

    def items(self) -> list[BatchItem]:
        """Returns the step's items, in the order of the sequences. Each has as much of its draft as pays."""
        chances = [draft.chances for draft in self._drafts.values()]
        head_runs = self._mtp.runs if self._mtp else 0
        depths = self.costs.depths(chances, self._room, head_runs, self._fixed_depth, self._probing)
        items = []
        for (sequence, draft), depth in zip(self._drafts.items(), depths, strict=True):
            samples = sequence.verifying_specs(draft.tokens[:depth], draft.samples)
            verified = draft.tokens[: len(samples) - 1]
            marks = {}
            if verified and self._limits.drafts_need_states:
                draft.states = [self._spare_states.pop(0) for _ in verified]
                self._cache.states.claim(draft.states)
                for length, state in enumerate(draft.states, sequence.memory.length + 1):
                    marks[length] = self._limits.state_buffers[state]
            items.append(sequence.item(sequence.memory, len(samples), samples, marks, verified))
        return items

    def commit(self, sequence: Sequence, item: BatchItem, sampled: list[int]) -> int:
        """Commits the state after the draft's last right token. Returns how many of the sampled tokens stand."""
        draft = self._drafts.pop(sequence)
        accepted = item.accepted_drafts(sampled)
        standing = accepted + 1
        state = draft.states[accepted] if accepted < len(draft.states) else None
        self._cache.commit(sequence.slot, standing, state)
        # This also scores the first guess that the step did not verify, at no cost.
        for guess, kinds, token in zip(draft.tokens, draft.kinds, sampled[:standing], strict=False):
            for kind in kinds:
                self._rates.learn(kind, guess == token)
        sequence.usage.drafted += len(item.drafts)
        sequence.usage.drafts_accepted += accepted
        return standing
