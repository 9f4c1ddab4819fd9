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

    def shows(self, control: str) -> bool:
        """Whether a control token in an answer is read as its text. Any other is left out."""
        if self.partly_unknown:
            return True
        if self.reasoning and control in self.reasoning.opener + self.reasoning.closer + self.reasoning.gap:
            return True
        return self.calls is not None and any(control in marker for marker in self.calls.markers)


PLAIN = Dialect("plain text")
