"""Holds back the part of an answer that could become a stop string."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import compress


def unfinished(text: str, words: Sequence[str]) -> int:
    """Where the longest ending of `text` begins that could grow into one of the sorted `words`, else its length."""
    for start in range(len(text)):
        after = bisect_left(words, text[start:])
        if after < len(words) and words[after].startswith(text[start:]):
            return start
    return len(text)


class TextStream:
    """Owns the end of an answer's text that may be the start of a stop string. One thread uses it.

    The result does not depend on how the text is cut up: the stop string that is complete first wins.
    """

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self.stopped_by: str | None = None
        self._stops = sorted(filter(None, stops))
        self._held = ""
        self._visible: list[bool] = []  # This has an entry for each character that is held.

    def watches(self, control: str) -> bool:
        """Whether a stop string holds this control token, or names more than half of it, as `<|im_end` does."""
        long_stops = [stop for stop in self._stops if 2 * len(stop) > len(control)]
        return any(control in stop or stop in control for stop in long_stops)

    def feed(self, more: str, *, last: bool = False, visible: bool = True) -> str:
        """The text that is now certain; with `last`, all of it. Text that is not `visible` only serves to match."""
        if self.stopped_by:
            return ""
        if not self._stops:
            return more
        text = self._held + more
        self._visible += [visible] * len(more)
        starts = {stop: text.find(stop) for stop in self._stops}
        matches = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if matches:
            _, certain, self.stopped_by = min(matches)
        else:
            certain = len(text) if last else unfinished(text, self._stops)
        shown = "".join(compress(text[:certain], self._visible))
        self._held = text[certain:]
        del self._visible[:certain]
        return shown
