"""A place in a text that is still growing."""

from functools import cache

import regex

Pattern = regex.Pattern[str]
Match = regex.Match[str]

NOT_SPACE = regex.compile(r"\S")
LINE_END = regex.compile(r"[ \t]*[\r\n]")


class NeedMore(Exception):
    """The text so far does not decide the question. Whoever asked will ask again when there is more."""


@cache
def _never_complete(pattern: Pattern) -> Pattern:
    return regex.compile(f"(?:{pattern.pattern})(*FAIL)")


class Reader:
    """Owns the text of one answer and the offset `at` before which all has been dealt with. One thread uses it.

    No answer that it gives depends on how the text was cut into pieces, provided that no match of a pattern is the
    start of a longer one. Its fields are immutable, so a shallow copy is independent.
    """

    def __init__(self, begun: str = "") -> None:
        self.text = begun
        self.at = len(begun)
        self.ended = False  # No more text will come.
        self.finished = False  # The model ended its turn itself, and was not cut short.

    def look(self, pattern: Pattern, start: int) -> Match | None:
        """The match that begins at `start`."""
        found = pattern.match(self.text, start, partial=not self.ended)
        if found and found.partial:
            raise NeedMore
        return found

    def skip(self, pattern: Pattern, start: int) -> int:
        """The offset after the match that begins at `start`, or `start` if there is none."""
        found = self.look(pattern, start)
        return found.end() if found else start

    def find(self, pattern: Pattern, start: int) -> tuple[int, Match | None]:
        """The offset before which no match can begin, and the match that begins there if it is complete."""
        found = pattern.search(self.text, start, partial=not self.ended)
        if not found:
            return len(self.text), None
        if found.partial:
            return found.start(), None
        # A search prefers any complete match to a partial one, even to one that begins earlier.
        earlier = None if self.ended else _never_complete(pattern).search(self.text, start, partial=True)
        if earlier and earlier.start() < found.start():
            return earlier.start(), None
        return found.start(), found

    def after_space(self, start: int) -> int:
        """The offset of the next character that is not white space, or the length of a text that has ended."""
        found = NOT_SPACE.search(self.text, start)
        if found:
            return found.start()
        if self.ended:
            return len(self.text)
        raise NeedMore

    def is_blank_from(self, start: int) -> bool:
        return self.after_space(start) == len(self.text)

    def was_cut_in(self, pattern: Pattern, start: int) -> bool:
        """Whether the answer was cut short inside a match that begins at `start`."""
        if not self.ended or self.finished:
            return False
        found = pattern.match(self.text, start, partial=True)
        return found is not None and found.partial
