"""Tells whether a place in a Markdown text lies inside code, where a call is only an example."""

import re
from enum import Enum, auto

# A fence may be indented, quoted, or the first thing in a list item.
FENCE = re.compile(r"(?:[ \t>]|[-*+] |\d{1,9}[.)] )*(?P<marks>`{3,}(?![^\n]*`)|~{3,})(?P<info>.*)")
BACKTICKS = re.compile(r"(?P<escape>\\?)(?P<run>`+)")


class Place(Enum):
    PROSE = auto()
    FENCE = auto()
    AFTER_BACKTICK = auto()  # It is in a code span if that backtick is ever matched, and otherwise in prose.


class CodeTracker:
    """Owns what the complete lines from `start` on have left open. One thread uses it, with offsets that never fall.

    Its fields are immutable, so a shallow copy is independent.
    """

    def __init__(self, start: int) -> None:
        self._line_start = start
        self._fence = ""  # These marks opened the fence that is open.
        self._span = ""  # These backticks are unmatched in the current paragraph.

    def place(self, text: str, offset: int) -> Place:
        *lines, begun = text[self._line_start : offset].split("\n")
        for line in lines:
            self._read(line)
        self._line_start = offset - len(begun)
        if self._fence:
            return Place.FENCE
        return Place.AFTER_BACKTICK if self._span_after(begun) else Place.PROSE

    def _read(self, line: str) -> None:
        fence = FENCE.match(line)
        if self._fence:
            if fence and fence["marks"].startswith(self._fence) and not fence["info"].strip():
                self._fence = ""
        elif fence:
            self._fence = fence["marks"]
            self._span = ""
        else:
            self._span = self._span_after(line) if line.strip() else ""

    def _span_after(self, line: str) -> str:
        span = self._span
        for found in BACKTICKS.finditer(line):
            if not span:
                span = found["run"][len(found["escape"]) :]
            elif found["run"] == span:
                span = ""
        return span
