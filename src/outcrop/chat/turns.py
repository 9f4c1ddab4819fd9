"""Finds the turns of a conversation in token ids, so that a prompt which a client rendered itself has them too."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.chat.dialects import REASONING_SYNTAXES
from outcrop.chat.prompt.template import Template
from outcrop.chat.tokenizer import Tokenizer, Tokens
from outcrop.errors import OutcropError

# The contents and roles of sample messages. No template has these words of its own.
PROBE = {"QUESTION1": "user", "ANSWER2": "assistant", "QUESTION3": "user"}


@dataclass(frozen=True)
class _Markers:
    """The tokens that open each role's turn. They are empty if the template has none that text could not imitate."""

    user: list[int]
    assistant: list[int]


class Turns:
    """Learns the template's markers on first use, and never changes afterwards. Any thread may call it."""

    def __init__(self, template: Template | None, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer

    def find(self, prompt: Sequence[int] | Tokens) -> tuple[int, list[int]]:
        """Where the system prompt and tools end, or 0, and where each assistant turn starts."""
        ids = np.asarray(prompt)
        users = _positions(ids, self._markers.user)
        assistants = _positions(ids, self._markers.assistant)
        root = min(users[:1] + assistants[:1]) if users else 0
        return root, assistants

    def answers(self, tokens: Tokens) -> list[tuple[int, int]]:
        """The start and end of each assistant turn's content, which runs from its marker to an end token."""
        marker = self._markers.assistant
        starts = [position + len(marker) for position in _positions(tokens, marker)]
        ends = np.append(np.flatnonzero(np.isin(tokens, list(self._tokenizer.end_tokens))), len(tokens))
        return [(start, int(ends[np.searchsorted(ends, start)])) for start in starts]

    @cached_property
    def _markers(self) -> _Markers:
        """They are what the template puts between the sample messages."""
        messages = [{"role": role, "content": content} for content, role in PROBE.items()]
        try:
            rest = self._template.render(messages).text if self._template else ""
        except OutcropError:
            return _Markers([], [])
        openings = []
        for content in PROBE:
            opening, _, rest = rest.partition(content)
            openings.append(opening)
        before_first_question, before_answer, before_question = openings
        ends = self._tokenizer.end_tokens
        user = self._marker(before_question, ends)
        if not user and before_first_question.endswith(before_question):
            user = self._marker(before_question, ())  # GLM ends its turn by opening the user's.
        # What is left opens the turn that is to be generated, which a template may write in another way.
        before_any_answer = commonprefix([_before_reasoning(before_answer), _before_reasoning(rest)])  # noqa: RUF071
        return _Markers(user=user, assistant=self._marker(before_any_answer, ends))

    def _marker(self, text: str, ends: Container[int]) -> list[int]:
        """From the first control token that is not one of `ends`, and without space that the turn's text may join."""
        ids = self._tokenizer.encode(text.rstrip())
        while ids and (ids[0] in ends or not self._tokenizer.is_control(ids[0])):
            del ids[0]
        return ids


def _before_reasoning(text: str) -> str:
    """Which of its tags a turn has depends on the request. A closer that separates messages is no such tag."""
    for syntax in REASONING_SYNTAXES:
        text = text.partition(syntax.opener)[0]
        if not syntax.text_headers:
            text = text.partition(syntax.closer)[0]
    return text


def _positions(ids: NDArray[Any], marker: list[int]) -> list[int]:
    if not marker:
        return []
    candidates = np.arange(max(len(ids) - len(marker) + 1, 0))
    found = candidates[ids[: len(candidates)] == marker[0]]
    for offset, token in enumerate(marker[1:], 1):
        found = found[ids[found + offset] == token]
    return [int(position) for position in found]
