"""Drafts from a model's multi-token prediction (MTP) head, which guesses one token in each run."""

from collections.abc import Hashable
from dataclasses import replace

from outcrop.engine.drafts.cost_model import AcceptRates, DraftCostModel
from outcrop.engine.drafts.draft import Draft
from outcrop.engine.sequence import Sequence
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import BatchItem, DraftStep, Result

PRIOR_RATE = 0.8  # A head is taken to be right this often, until that has been measured.
CONFIDENCE_BANDS = 5  # Each band of the head's own confidence has its own accept rate.


def _depth_kind(depth: int) -> Hashable:
    """The first and second guesses have an accept rate each, and all later ones share a third."""
    return "head", min(depth, 2)


class MtpRound:
    """The runs of the head before one step. They replace the drafts from lookups that the head is likely to beat.

    Each run adds a token to every draft that is still growing. It writes only state that is not committed,
    so a round can be given up at any time. Only the engine's thread may call it.
    """

    def __init__(
        self,
        drafts: dict[Sequence, Draft],
        room: int,
        spare_states: list[int] | None,
        max_sequences: int,
        min_confidence: float,
        rates: AcceptRates,
        costs: DraftCostModel,
    ) -> None:
        """The step has `room` for so many draft tokens. `spare_states` is None if drafts need no state buffers."""
        self.runs = 0
        self._unpaid_runs = 0
        self._drafts = drafts
        self._min_confidence = min_confidence
        self._rates = rates
        self._costs = costs
        first_rate = rates.of(_depth_kind(0), PRIOR_RATE)
        beaten = [
            sequence
            for sequence, draft in drafts.items()
            if draft.max_tokens and first_rate > max(draft.chances, default=0)
        ]
        self._growing = beaten[: min(max_sequences, room)]
        self._spare_states = dict(zip(self._growing, spare_states or (), strict=False))
        self._max_rows = len(drafts) + room
        # These describe the step as it would be with the guesses so far.
        self._rows = len(drafts)
        self._expected_tokens = float(len(drafts))
        self._best_chance = 1.0  # that a draft which is still growing is right to its end

    @property
    def states(self) -> list[int]:
        """The spare state buffers that its runs may write."""
        return list(self._spare_states.values())

    def next(self, unpaid: float) -> DraftStep | None:
        """Returns the next run, or None if there is nothing to guess. Only `unpaid` runs that do not pay are made."""
        del self._growing[self._max_rows - self._rows :]
        if not self._growing:
            return None
        chance = self._best_chance * self._rates.of(_depth_kind(self.runs), PRIOR_RATE)
        share_of_run = 1 / len(self._growing)
        if not self._costs.pays(chance, self._rows, self._expected_tokens, self.runs, share_of_run):
            if self._unpaid_runs >= unpaid:
                return None
            self._unpaid_runs += 1
        if not self.runs:
            for sequence in self._growing:
                self._drafts[sequence] = Draft(self._drafts[sequence].max_tokens)
        return DraftStep([self._item(sequence) for sequence in self._growing])

    def _item(self, sequence: Sequence) -> BatchItem:
        draft = self._drafts[sequence]
        sample = sequence.sample_spec(draft.tokens)
        draft.samples.append(sample)
        return sequence.item(self._memory(sequence, len(draft.tokens)), 1, [sample], marks={}, drafts=draft.tokens)

    def _memory(self, sequence: Sequence, depth: int) -> SequenceMemory:
        """The first run reads the committed state. Then the head's state alternates between two other buffers.

        Rings need no other buffer, since each run appends to them beyond the sequence's length.
        """
        memory = sequence.memory
        if sequence not in self._spare_states:
            return replace(memory, length=memory.length + depth)
        committed, scratch = memory.slots
        spare = self._spare_states[sequence]
        if not depth:
            states = [committed, scratch]
        elif depth % 2:
            states = [scratch, spare]
        else:
            states = [spare, scratch]
        return SequenceMemory(states, memory.pages, memory.length + depth)

    def finish(self, result: Result) -> None:
        self._costs.time_head(result.cost.busy_ns / 1e9)
        depth_kind = _depth_kind(self.runs)
        guessed = self._growing
        self.runs += 1
        self._growing = []
        self._best_chance = 0.0
        for sequence, token, confidence in zip(guessed, result.tokens, result.confidences, strict=True):
            usable = token >= 0 and token not in sequence.request.end_tokens and confidence >= self._min_confidence
            if not usable:
                # This counts as a wrong guess, or a head that never gives a draft would be run for ever.
                self._rates.learn(depth_kind, right=False)
                continue
            confidence_kind = ("confidence", int(CONFIDENCE_BANDS * confidence))
            draft = self._drafts[sequence]
            draft.add(token, self._rates.of(confidence_kind, max(confidence, 0.5)), confidence_kind, depth_kind)
            self._rows += 1
            self._expected_tokens += draft.chances[-1]
            self._best_chance = max(self._best_chance, draft.chances[-1])
            if self.runs < draft.max_tokens:
                self._growing.append(sequence)
