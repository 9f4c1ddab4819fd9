"""A prompt that has been encoded, and is ready for any number of answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import index

from outcrop.chat.answer.format import AnswerFormat
from outcrop.errors import RequestError
from outcrop.runner.images import ImageSpan


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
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
