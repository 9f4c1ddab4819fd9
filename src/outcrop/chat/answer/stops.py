"""Holds back the part of an answer that could become a stop string."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


def unfinished(text: str, words: Sequence[str]) -> int:
    """Where the longest ending of `text` begins that could grow into one of the sorted `words`, else its length."""
    for start in range(len(text)):
        after = bisect_left(words, text[start:])
        if after < len(words) and words[after].startswith(text[start:]):
            return start
    return len(text)


class TextStream:
    """The result does not depend on how the text is cut up: the stop string that is complete first wins."""

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self._stops = sorted(filter(None, stops))
        self._held = ""
        self.stopped_by: str | None = None

    def feed(self, more: str, *, last: bool = False) -> str:
        """The text that is now certain. With `last`, all that was held back."""
        if self.stopped_by:
            return ""
        text = self._held + more
        if not self._stops:
            return text
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            _, start, self.stopped_by = min(found)
            return text[:start]
        certain = len(text) if last else unfinished(text, self._stops)
        self._held = text[certain:]
        return text[:certain]
