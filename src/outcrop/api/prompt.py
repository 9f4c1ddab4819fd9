"""A prompt that has been encoded, and is ready for any number of answers."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import index

from outcrop.cache.identity import Tokens
from outcrop.chat.answer.format import AnswerFormat
from outcrop.engine.request import within_vocabulary
from outcrop.errors import RequestError
from outcrop.runner.images import ImageSpan


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    # The ids stand for a text, so other ids with the same bytes would do. A caller's own ids are never changed.
    from_text: bool = False
    answer_format: AnswerFormat = field(default_factory=AnswerFormat)
    extra_end_tokens: frozenset[int] = frozenset()  # These end the answer, besides the model's usual end tokens.
    images: Sequence[ImageSpan] = ()

    @property
    def enforced_by(self) -> str | None:
        """The request's field that holds the whole answer to a grammar, if there is one."""
        if self.answer_format.constraint:
            return self.answer_format.constraint.field
        return "tool_choice" if self.answer_format.tool_choice == "required" else None


def packed(tokens: Tokens) -> Sequence[int]:
    """The same ids in a form that numpy reads in place. Each conversion of a long list would take milliseconds."""
    return array("i", tokens.tobytes())


def only_ids(content: object, vocab_size: int) -> Sequence[int] | None:
    """The content, packed, if it is a list of nothing but valid ids. That is checked without a loop in Python."""
    if not isinstance(content, list) or not content:
        return None
    try:
        tokens = array("i", content)
    except (TypeError, OverflowError):
        return None
    return tokens if within_vocabulary(tokens, vocab_size) else None


def checked_parts(content: str | Sequence[int | str], vocab_size: int) -> list[int | str]:
    """The texts and token ids in what a caller of the public `Engine` gave, which may be anything."""
    if isinstance(content, str):
        return [content]
    if isinstance(content, bytes | bytearray) or not isinstance(content, Iterable):
        raise RequestError(f"A prompt is text or a list of token ids, not {type(content).__name__}.")
    return [part if isinstance(part, str) else checked_id(part, vocab_size) for part in content]


def checked_id(part: int, vocab_size: int) -> int:
    try:
        token = index(part)
    except TypeError:
        raise RequestError(
            f"A prompt is text or token ids, not {type(part).__name__}. Messages go to chat()."
        ) from None
    if not 0 <= token < vocab_size:
        raise RequestError(f"The token id {token} is outside the vocabulary. Use 0 to {vocab_size - 1}.")
    return token
