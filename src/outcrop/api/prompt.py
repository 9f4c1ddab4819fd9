"""A prompt that has been encoded, and is ready for any number of answers."""

from dataclasses import dataclass, field

from outcrop.chat.answer.format import AnswerFormat


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # The ids stand for a text, so other ids with the same bytes would do. A caller's own ids are never changed.
    from_text: bool = False
    answer_format: AnswerFormat = field(default_factory=AnswerFormat)
    extra_end_tokens: frozenset[int] = frozenset()  # These end the answer, besides the model's usual end tokens.
