"""All that is particular to how one family of models writes an answer."""

from dataclasses import dataclass

from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.reasoning import ReasoningSyntax


@dataclass(frozen=True)
class Dialect:
    """The parser, the grammar and the prompt all follow this one object, and know no markers of their own."""

    name: str
    reasoning: ReasoningSyntax | None = None
    calls: CallSyntax | None = None
    # The template has syntax that Outcrop cannot parse, so control tokens are passed on as text for a client that can.
    partly_unknown: bool = False
    # Without this, the template has no place for text between reasoning and calls, so that joins the reasoning.
    text_before_calls: bool = True

    def shows(self, control: str) -> bool:
        """Whether a control token in an answer is read as its text. Any other is left out."""
        if self.partly_unknown:
            return True
        if self.reasoning and any(control in marker for marker in self.reasoning.markers):
            return True
        return self.calls is not None and any(control in marker for marker in self.calls.markers)


PLAIN = Dialect("plain text")
