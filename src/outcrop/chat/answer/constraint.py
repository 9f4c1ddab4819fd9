"""Holds an answer to its grammar, its tools and its reasoning budget, and leaves the rest of it free."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from copy import copy
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.formats import NAME
from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from outcrop.chat.answer.grammar import Grammars

Mask = NDArray[np.uint32]
TAIL = 512  # bytes in which a marker is looked for


def _mask(size: int, tokens: Sequence[int]) -> Mask:
    mask = np.zeros((size + 31) // 32, np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


def _trigger(expected: AnswerFormat) -> re.Pattern[bytes]:
    """Matches up to where the grammar of the calls takes over. An unmarked call is known by its tool's name."""
    form = expected.format
    pattern = "|".join(map(re.escape, form.openers))
    if "" in form.openers:
        heads, names = (head.partition(NAME)[0] for head in form.heads), (tool.name for tool in expected.tools)
        pattern = rf'\A\s*(?:{pattern})(?=(?:{"|".join(map(re.escape, heads))})(?:{"|".join(map(re.escape, names))})")'
    return re.compile(pattern.encode())


class AnswerGuide:
    """A `TokenConstraint`. While several grammars could still fit, a token is allowed if one of them takes it."""

    def __init__(self, expected: AnswerFormat, grammars: Grammars, tokenizer: Tokenizer) -> None:
        self._expected, self._grammars, self._tokenizer = expected, grammars, tokenizer
        self._demanded: list[LLMatcher] = []  # the answer must fit one of these from its start
        self._lazy: tuple[re.Pattern[bytes], LLMatcher] | None = None
        if expected.constraint:
            self._demanded.append(grammars.answer(expected.constraint))
        if expected.tools:
            lazy = expected.choice == "auto" and not expected.constraint
            calls = grammars.calls(expected.format, expected.tools, parallel=expected.parallel, opened=lazy)
            if lazy:
                self._lazy = _trigger(expected), calls
            else:
                self._demanded = [*self._demanded * (expected.choice == "auto"), calls]
        # A turn that owes an answer of some form must not end inside its reasoning.
        self._thinking_mask = ~_mask(len(tokenizer), list(tokenizer.end_tokens)) if self._demanded else None
        openers = [tokenizer.special[each] for each in expected.format.openers if each in tokenizer.special]
        self._text_mask = ~_mask(len(tokenizer), openers) if expected.choice == "none" and openers else None
        self._phase, self._spent, self._tail = expected.reasoning, 0, b""
        self._forced: Sequence[int] = ()
        self._matchers = [each.deep_copy() for each in self._demanded if self._phase != "open"]
        if self._matchers and self._phase == "possible" and expected.budget:
            self._matchers.append(grammars.exactly(expected.thoughts.opener).deep_copy())

    def allowed(self, ahead: Sequence[int] = ()) -> Mask | None:
        if ahead:
            draft = copy(self)
            draft._matchers = [matcher.deep_copy() for matcher in self._matchers]
            for token in ahead:
                draft.accept(token)
            return draft.allowed()
        if self._forced:
            return _mask(len(self._tokenizer), self._forced[:1])
        if self._matchers:
            masks = [np.frombuffer(matcher.compute_bitmask(), np.uint32) for matcher in self._matchers]
            if not any(matcher.is_error() for matcher in self._matchers):
                mask: Mask = np.bitwise_or.reduce(masks)
                return mask
            self._give_up(self._matchers)
        return self._thinking_mask if self._phase == "open" else self._text_mask

    def _give_up(self, failed: list[LLMatcher]) -> None:
        """A grammar can prove too costly midway. That only ends the answer if its form was promised."""
        self._matchers = []
        if self._demanded or any(tool.strict for tool in self._expected.tools):
            reason = " ".join(next(filter(None, (each.get_error() for each in failed)), "").split())[:200]
            raise RequestError(f"The answer's schema or grammar failed midway ({reason}). Simplify it.")

    def accept(self, token: int) -> int:
        self._advance(token)
        return token

    def _advance(self, token: int) -> None:
        if token in self._tokenizer.end_tokens:
            return
        if forced := bool(self._forced):
            self._forced = self._forced[1:]
        elif before := self._matchers:
            self._matchers = [matcher for matcher in before if matcher.consume_token(token)]
            if not self._matchers:
                self._give_up(before)
        if self._phase == "over" and (self._matchers or not self._lazy):
            return
        tags, budget = self._expected.thoughts, self._expected.budget
        self._tail = self._tail[-TAIL:] + self._tokenizer.piece(token)
        if self._phase == "open":
            self._spent += 1
        elif self._phase == "possible":
            if (start := self._tail.lstrip()).startswith(opener := tags.opener.encode()):
                self._phase, self._tail, self._matchers = "open", start.removeprefix(opener), []
            elif not opener.startswith(start):
                self._phase = "over"
        if self._phase == "open":
            _, closed, rest = self._tail.partition(tags.closer.encode())
            if closed:
                self._phase, self._tail = "over", rest.lstrip()
                if not rest and (forced or self._demanded):
                    self._forced = self._grammars.spell(2 * tags.pad.encode())
                self._matchers = self._started(self._demanded, self._tail) or self._started(self._demanded, b"")
            elif 0 <= budget <= self._spent and not forced:
                special = self._tokenizer.special.get(tags.closer)
                closer = self._grammars.spell(tags.closer.encode()) if special is None else [special]
                self._forced = self._grammars.spell(tags.pad.encode()) + closer
        if self._phase == "over" and self._lazy and (found := self._lazy[0].search(self._tail)):
            self._matchers = self._started([self._lazy[1]], self._tail[found.end() :])
            self._tail = b"."  # any text, so that what follows is not taken for the answer's start

    def _started(self, shared: list[LLMatcher], begun: bytes) -> list[LLMatcher]:
        """A token that completes a marker may hold more. Only grammars that take those bytes are left."""
        copies, tokens = (matcher.deep_copy() for matcher in shared), self._grammars.spell(begun)
        return [matcher for matcher in copies if matcher.consume_tokens(tokens)]


def guide(expected: AnswerFormat, grammars: Callable[[], Grammars], tokenizer: Tokenizer) -> AnswerGuide | None:
    """None if there is nothing to enforce."""
    limited = expected.budget >= 0 and expected.reasoning != "over"
    needed = limited or expected.constraint or expected.tools or expected.choice == "none"
    return AnswerGuide(expected, grammars(), tokenizer) if needed else None
