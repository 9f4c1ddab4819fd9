"""Guesses each answer's next few tokens, so that one step can verify them all.

A step draws each position's token as it would have without drafts, and a draft stands as far as it names those tokens.
So drafts change the speed, and nothing else.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from outcrop.cache.prompt_cache import PromptCache
from outcrop.config import Config
from outcrop.engine.pace import PROBE_STEPS, Odds, Pace
from outcrop.engine.sequence import Sequence
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, DraftStep, SampleSpec

HEAD_PRIOR = 0.8  # how often a head is taken to be right, until that has been measured


@dataclass
class Draft:
    most: int
    tokens: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # of each being right if those before it are
    kinds: list[tuple[Hashable, ...]] = field(default_factory=list)  # the odds that each will teach
    draws: list[SampleSpec] = field(default_factory=list)  # the head's, which the step uses again: masks are costly
    borrowed: list[int] = field(default_factory=list)  # state buffers

    @property
    def chances(self) -> list[float]:
        return list(accumulate(self.rates, mul))

    def add(self, token: int, rate: float, *kinds: Hashable) -> None:
        self.tokens.append(token)
        self.rates.append(rate)
        self.kinds.append(kinds)


class Drafter:
    def __init__(self, runner: Runner, slots: PromptCache, config: Config) -> None:
        self._runner, self._slots, self._config = runner, slots, config
        limits = runner.limits
        self._odds, self.pace, self._steps = Odds(), Pace(limits.experts_per_token / (limits.experts or 1)), 0
        self._drafts = dict[Sequence, Draft]()

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, BatchItem]:
        """The next step, for sequences that are all answering."""
        layout = self._runner.limits
        room = max(layout.draft_rows - len(sequences), 0)
        # Recurrent state cannot be rewound, so each draft token needs a slot for the state before it.
        free = self._slots.states.borrow()
        room = min(room, len(free) if layout.state_bytes else room)
        self._steps, self._drafts = self._steps + 1, {each: self._look_up(each, room) for each in sequences}
        fixed, probing = self._config.spec is not None, self._steps % PROBE_STEPS == 0
        room = 0 if self.pace.unsure and not fixed else room
        heads = self._run_head(free[:room], fixed, probing) if layout.mtp_sequences and room else 0
        chances = [draft.chances for draft in self._drafts.values()]
        depths = self.pace.depths(chances, room, heads, fixed)
        parts = {}
        for (sequence, draft), depth in zip(self._drafts.items(), depths, strict=True):
            draws = sequence.draws(draft.tokens[:depth], draft.draws)
            count, start = len(draws), sequence.holding.length
            draft.borrowed = [free.pop() for _ in range(count - 1) if layout.state_bytes]
            marks = {start + 1 + at: layout.state_address(buffer) for at, buffer in enumerate(draft.borrowed)}
            parts[sequence] = BatchItem(
                sequence.tokens, sequence.holding, count, draws, marks, draft.tokens[: count - 1]
            )
        return parts

    def _look_up(self, sequence: Sequence, room: int) -> Draft:
        length, limit = len(sequence.tokens), sequence.request.max_tokens
        most = min(room, self._runner.limits.draft_depth, self._runner.limits.context - length - 1)
        most = most if limit is None else min(most, limit - sequence.generated - 1)
        draft = Draft(most if most > 0 and self._slots.grow(sequence.slot, length + most) else 0)
        tokens, matched = sequence.lookup(sequence.tokens, draft.most) if draft.most else ([], 0)
        for at, token in enumerate(tokens):
            order = min(matched + at, 128).bit_length()  # a copy that has lasted long tends to go on
            rate = self._odds.of(kind := ("lookup", order), 1 / (1 + 6 / 2**order))
            if token in sequence.request.end_tokens or rate < self._config.spec_min_p:
                break
            draft.add(token, rate, kind)
        return draft

    def _run_head(self, spares: list[int], fixed: bool, probing: bool) -> int:
        """Replaces the lookups that the head is likely to beat. Returns how often it ran.

        Each run adds a token to every draft that is still `going`. `rows` is the size of the step so far, `tokens` how
        many it is expected to give, and `chance` that of the best draft being right to its end.
        """
        runner, odds, count, room = self._runner, self._odds, len(self._drafts), len(spares)
        first = odds.of(("head", 0), HEAD_PRIOR)
        going = [each for each, draft in self._drafts.items() if draft.most and first > max(draft.rates[:1], default=0)]
        spare = dict(zip(going[: runner.limits.mtp_sequences], spares, strict=False))
        going, rows, tokens, chance, depth = list(spare), count, float(count), 1.0, 0
        while going := going[: count + room - rows]:
            expected = "head", min(depth, 2)
            likely = chance * odds.of(expected, HEAD_PRIOR)
            due = fixed or (probing and not depth)
            if not due and not self.pace.pays(likely, rows, tokens, depth, 1 / len(going)):
                break
            if not depth:
                self._drafts |= {each: Draft(self._drafts[each].most) for each in going}
            began = time.perf_counter()
            result = runner.run(DraftStep([self._head_part(each, spare[each]) for each in going]))
            guesses = zip(going, result.tokens, result.confidences, strict=False)
            self.pace.time_head(time.perf_counter() - began)
            going, depth, chance = [], depth + 1, 0.0
            for sequence, token, confidence in guesses:
                if token >= 0 and token not in sequence.request.end_tokens and confidence >= self._config.spec_min_p:
                    rate = odds.of(kind := ("confidence", int(5 * confidence)), max(confidence, 0.5))
                    (draft := self._drafts[sequence]).add(token, rate, kind, expected)
                    rows, tokens, chance = rows + 1, tokens + draft.chances[-1], max(chance, draft.chances[-1])
                    going += [sequence] * (depth < draft.most)
                else:  # or a head that never gives a draft would be run for ever
                    odds.learn(expected, False)
        return depth

    def _head_part(self, sequence: Sequence, spare: int) -> BatchItem:
        """The head's state goes back and forth between two slots that the step will overwrite anyway."""
        (state, scratch), draft = sequence.holding.slots, self._drafts[sequence]
        draft.draws.append(sequence.draw(ahead := draft.tokens))
        slots = [scratch, spare] if len(ahead) % 2 else [spare if ahead else state, scratch]
        holding = SequenceMemory(slots, sequence.holding.pages, sequence.holding.length + len(ahead))
        return BatchItem(sequence.tokens, holding, 1, draft.draws[-1:], drafts=ahead)

    def settle(self, sequence: Sequence, part: BatchItem, drawn: list[int]) -> int:
        """Commits the state after the last right token of the draft. Returns how many of the drawn tokens stand."""
        right = next((at for at, token in enumerate(part.drafts) if token != drawn[at]), len(part.drafts))
        draft = self._drafts.pop(sequence)
        self._slots.commit(sequence.slot, right + 1, draft.borrowed[right] if right < len(draft.borrowed) else None)
        for guess, kinds, token in zip(draft.tokens, draft.kinds, drawn[: right + 1], strict=False):
            for kind in kinds:  # the first guess that was not verified is checked too, for nothing
                self._odds.learn(kind, guess == token)
        sequence.answer_cost.update(drafted=len(part.drafts), accepted=right)
        return right + 1
