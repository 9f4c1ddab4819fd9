"""How a family marks the reasoning that comes before its answer."""

from dataclasses import dataclass
from functools import cached_property

import regex

from outcrop.chat.syntax import markup
from outcrop.chat.syntax.reader import Pattern


def indentation(space: str) -> str:
    """Of the white space after the reasoning, the part that belongs to the answer: what indents its first line."""
    _, newline, indent = space.rpartition("\n")
    return indent if newline else ""


@dataclass(frozen=True)
class ReasoningSyntax:
    opener: str
    closer: str
    padding: str = ""  # The template writes this inside each tag.
    gap: str = ""  # The template writes this between the closer and the answer.
    # If there are any, an answer is a run of messages that the closer separates. One of these begins a message of text.
    text_headers: tuple[str, ...] = ()
    false_starts: tuple[str, ...] = ()  # The model sometimes writes one of these before the opener or a header of text.
    recurs: bool = False  # The model may reason again in the middle of its text, or write the closer there alone.
    field: str = "reasoning_content"  # The template reads past reasoning from this field of a message.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.gap, *self.text_headers, *self.false_starts

    @property
    def before_text(self) -> str:
        """What must precede an answer's text, with or without reasoning."""
        return self.text_headers[0] if self.text_headers else ""

    @cached_property
    def message_start(self) -> Pattern:
        """Matches the opener, as the group `opener`, or a header of text."""
        headers = f"|{markup.pattern(*self.text_headers)}" if self.text_headers else ""
        return regex.compile(rf"\s*{self.false_start}(?:(?P<opener>{regex.escape(self.opener)}){headers})")

    @property
    def false_start(self) -> str:
        """A regular expression for one, or for nothing."""
        return f"{markup.pattern(*self.false_starts)}?" if self.false_starts else ""

    @cached_property
    def opening(self) -> Pattern:
        return regex.compile(rf"\s*{regex.escape(self.opener)}")

    @cached_property
    def gap_pattern(self) -> Pattern:
        return regex.compile(markup.pattern(self.gap))

    def split(self, content: str) -> tuple[str, str] | None:
        """The reasoning and the text of a message that starts with its reasoning in tags, closed or not."""
        opened = self.opening.match(content)
        if not opened:
            return None
        reasoning, closer, text = content[opened.end() :].partition(self.closer)
        reasoning = reasoning.lstrip("\n")
        words = text.lstrip()
        answer = words and indentation(text.removesuffix(words)) + words
        return reasoning.rstrip() if closer else reasoning, answer


THINK_TAGS = ReasoningSyntax("<think>", "</think>", padding="\n", gap="\n\n")
