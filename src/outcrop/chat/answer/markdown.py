"""Tells whether a place in a Markdown text lies inside code, where a call is only an example."""

import re
from dataclasses import dataclass
from enum import Enum, auto

# A fence may be indented, quoted, or the first thing in a list item.
FENCE = re.compile(r"(?P<prefix>(?:[ \t>]|[-*+] |\d{1,9}[.)] )*)(?P<marks>`{3,}(?![^\n]*`)|~{3,})(?P<info>.*)")
QUOTING = re.compile(r"[ \t>]*")
MAX_FENCE_INDENT = 3  # A fence that is indented further than this beyond the opening one is only code.
BACKTICKS = re.compile(r"(?P<escape>\\?)(?P<run>`+)")
INDENT = re.compile(r" {4}| {0,3}\t")
# Models also put a fence at the end of a line of prose or code, where Markdown has none.
STRAY_FENCE = re.compile(r"```[\w+#-]*\s*$")


class Place(Enum):
    PROSE = auto()
    BLOCK = auto()  # The code is fenced or indented.
    AFTER_BACKTICK = auto()  # It is in a code span if that backtick is ever matched.
    AFTER_STRAY_FENCE = auto()  # It may be in a block if another fence follows.


@dataclass(frozen=True)
class _Fence:
    """The line that opened a fenced block."""

    marks: str
    column: int
    quotes: int

    @classmethod
    def of(cls, line: re.Match[str]) -> "_Fence":
        return cls(line["marks"], len(line["prefix"].expandtabs(4)), line["prefix"].count(">"))

    def is_level_with(self, line: re.Match[str]) -> bool:
        """Whether that fence stands where it could close this one, and is no part of the code."""
        other = _Fence.of(line)
        in_list_item = QUOTING.fullmatch(line["prefix"]) is None
        near = other.quotes == self.quotes and other.column <= self.column + MAX_FENCE_INDENT
        return near and not in_list_item and other.marks.startswith(self.marks)


class CodeTracker:
    """Owns what the text from `start` on has left open. One thread uses it, with offsets that never fall.

    It reads each character about once. Its fields are immutable, so a shallow copy is independent.
    """

    def __init__(self, start: int) -> None:
        self._line_start = start
        self._read = start  # The backticks before this offset have been counted.
        self._fence: _Fence | None = None
        self._span = ""  # These backticks are unmatched in the current paragraph.
        self._indent_is_code = False  # The previous line was blank or indented code, and came after some text.
        self._has_text = False
        self._saw_stray_fence = False  # From then on, no fence is known to open a block and not to close one.

    def place(self, text: str, offset: int) -> Place:
        *ended, begun = text[self._read : offset].split("\n")
        for rest_of_line in ended:
            line_end = self._read + len(rest_of_line)
            self._span = _span_after(self._span, rest_of_line)
            self._end_line(text[self._line_start : line_end])
            self._line_start = line_end + 1
            self._read = line_end + 1
        settled = begun.rstrip("`\\")  # A run of backticks at the end may still grow.
        self._span = _span_after(self._span, settled)
        self._read += len(settled)
        if self._indent_is_code and INDENT.match(text, self._line_start, offset):
            return Place.BLOCK
        if self._saw_stray_fence or text.endswith("```", self._line_start, offset):
            return Place.AFTER_STRAY_FENCE
        if self._fence:
            return Place.BLOCK
        return Place.AFTER_BACKTICK if _span_after(self._span, begun[len(settled) :]) else Place.PROSE

    def _end_line(self, line: str) -> None:
        fence = FENCE.match(line)
        is_blank = not line.strip()
        self._has_text |= not is_blank
        self._indent_is_code = self._has_text if is_blank else self._indent_is_code and bool(INDENT.match(line))
        if not fence and line.count("```") % 2 and STRAY_FENCE.search(line):
            self._saw_stray_fence = True
        if self._fence or fence or is_blank:
            self._span = ""
        if self._fence and self._fence.quotes and not line.lstrip().startswith(">"):
            self._fence = None  # The quotation has ended, and the block with it.
        if not fence:
            return
        if not self._fence:
            self._fence = _Fence.of(fence)
        elif self._fence.is_level_with(fence) and fence["info"].strip():
            self._saw_stray_fence = True  # Models nest blocks without making the outer fence longer.
        elif self._fence.is_level_with(fence):
            self._fence = None


def _span_after(span: str, text: str) -> str:
    """The backticks that are unmatched after this text, if `span` were before it."""
    for found in BACKTICKS.finditer(text):
        if not span:
            span = found["run"][len(found["escape"]) :]
        elif found["run"] == span:
            span = ""
    return span
