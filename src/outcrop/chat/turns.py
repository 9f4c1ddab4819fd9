"""Finds the turns of a conversation in token ids, so that a prompt which a client rendered itself has them too."""

from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix

import numpy as np

from outcrop.chat.dialects import REASONING_OPENERS
from outcrop.chat.prompt.template import Template
from outcrop.chat.tokenizer import Tokenizer, Tokens
from outcrop.errors import OutcropError

PROBE = {"QUESTION1": "user", "ANSWER2": "assistant", "QUESTION3": "user"}  # words that no template has of its own


class Turns:
    def __init__(self, template: Template | None, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer

    @cached_property
    def _markers(self) -> tuple[list[int], list[int]]:
        """The tokens that open a user's and an assistant's turn: what the template puts between sample messages."""
        try:
            messages = [{"role": role, "content": content} for content, role in PROBE.items()]
            text = self._template.render(messages).text if self._template else ""
        except OutcropError:
            return [], []
        between = []
        for content in PROBE:
            before, _, text = text.partition(content)
            between.append(before)
        return self._marker(between[2]), self._marker(commonprefix([between[1], text]))  # noqa: RUF071

    def _marker(self, text: str) -> list[int]:
        """From the opening control token, without what depends on the turn: thinking, and space that text may join."""
        for opener in REASONING_OPENERS:
            text = text.partition(opener)[0]
        ids = self._tokenizer.encode(text.rstrip())
        while ids and (ids[0] in self._tokenizer.end_tokens or not self._tokenizer.is_control(ids[0])):
            del ids[0]
        return ids

    def find(self, prompt: Sequence[int] | Tokens) -> tuple[int, list[int]]:
        """Where the system prompt and tools end, and where each assistant turn starts."""
        ids = np.asarray(prompt)

        def places(marker: list[int]) -> list[int]:
            found = np.flatnonzero(ids[: max(len(ids) - len(marker) + 1, 0)] == marker[0])
            for offset, token in enumerate(marker):
                found = found[ids[found + offset] == token]
            return [int(place) for place in found]

        users, assistants = (places(marker) if marker else [] for marker in self._markers)
        return min(users[:1] + assistants[:1]) if users else 0, assistants
