"""Finds where a raw string argument ends, although it may hold the very tags that end it.

A closing tag ends the string only if what follows continues the call. Where the text can be read both ways, the string
never ends, so that a call which may have been cut is not reported as whole.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property

import regex

from outcrop.chat.syntax import markup
from outcrop.chat.syntax.calls import Call
from outcrop.chat.syntax.reader import LINE_END, Match, NeedMore, Pattern, Reader


@dataclass(frozen=True)
class Tags:
    """Each argument is `before_key KEY after_key frame VALUE frame after_value`, and `end` follows the last."""

    before_key: str
    after_key: str
    after_value: str
    end: str
    frame: str = ""  # This one character at each end of a value is no part of it.
    after_json_key: str = ""  # If there is one, it replaces `after_key` before a value that is not a raw string.

    @cached_property
    def key_ends(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.after_key, self.after_json_key)))

    @cached_property
    def key_stem(self) -> str:
        return self.before_key[:-1]

    @cached_property
    def key_start(self) -> Pattern:
        return regex.compile(rf"\s*{regex.escape(self.key_stem)}")

    @cached_property
    def key(self) -> Pattern:
        """The group `key` is the key, and the group `plain` is absent if `after_json_key` follows it."""
        ends = f"(?P<plain>{markup.pattern(self.after_key)})|{markup.pattern(*self.key_ends)}"
        return regex.compile(rf"\s*{markup.pattern(self.before_key)}(?P<key>[^<>\n]+)(?:{ends})")

    @cached_property
    def key_on_its_own_line(self) -> Pattern:
        ends = markup.pattern(*self.key_ends)
        return regex.compile(rf"(?m)^[ \t]*{regex.escape(self.before_key)}[^<>\n]+{ends}\r?$")

    @cached_property
    def value_end(self) -> Pattern:
        frame = f"{regex.escape(self.frame)}?" if self.frame else ""
        return regex.compile(frame + regex.escape(self.after_value))

    @cached_property
    def spaced_value_end(self) -> Pattern:
        return regex.compile(rf"\s*{regex.escape(self.after_value)}")

    @cached_property
    def arguments_end(self) -> Pattern:
        return regex.compile(rf"\s*{regex.escape(self.end)}")


@cache
def _example_borders(tags: Tags, head: str) -> Pattern:
    """Matches where a call that a string quotes begins, laid out as the template would, or where it ends."""
    quoted_head = regex.escape(head.lstrip()).replace("\\" + markup.NAME, markup.NAME).replace("\\\n", r"\r?\n")
    begins = quoted_head.replace(markup.NAME, f"{markup.NAME_CHARACTER}{{1,{markup.MAX_NAME}}}")
    return regex.compile(rf"(?P<begins>{begins}\s*{regex.escape(tags.before_key)})|{regex.escape(tags.end)}")


class Verdict(Enum):
    """What a closing tag turns out to be."""

    CONTENT = auto()
    END = auto()
    END_UNLESS_ANOTHER = auto()  # The call looks whole, but text follows, which may hold the string's real end.
    AMBIGUOUS = auto()


class RawString:
    """Scans one raw string. One thread uses it. Its fields are immutable, so a shallow copy is independent."""

    def __init__(self, tags: Tags, call: Call, written: tuple[str, ...], start: int, framed: bool) -> None:
        self.may_end = False  # The string holds tags that could have ended the call.
        self._tags = tags
        self._call = call
        self._written = written
        self._start = start
        self._framed = framed
        self._searched = start  # No closing tag that is still to be judged begins before this.
        self._stretch = start  # The text after the latest closing tag begins here.
        self._in_example = False  # That tag lay inside a call that the string quotes.
        self._ambiguous = False
        self._likely_end: Match | None = None  # This tag was judged END_UNLESS_ANOTHER.

    def scan(self, reader: Reader) -> tuple[int, int | None]:
        """The offset up to which the text surely belongs to the string; and, if it ends there, that after its tag."""
        while True:
            self._searched, tag = reader.find(self._tags.value_end, self._searched)
            if not tag:
                break
            try:
                verdict = self._judge(reader, tag)
            except NeedMore:
                break
            if verdict is Verdict.END:
                return tag.start(), tag.end()
            if verdict is not Verdict.CONTENT:
                self._likely_end = tag if verdict is Verdict.END_UNLESS_ANOTHER else None
                self._ambiguous = verdict is Verdict.AMBIGUOUS
            self._in_example = self._is_in_example(reader.text, tag)
            self._stretch = tag.end()
            self._searched = tag.end()
        if self._likely_end and reader.finished:
            return self._likely_end.start(), self._likely_end.end()
        if self._likely_end and not reader.ended:
            return self._likely_end.start(), None
        return self._searched, None

    def _is_in_example(self, text: str, tag: Match) -> bool:
        borders = _example_borders(self._tags, self._call.syntax.heads[0])
        inside = self._in_example
        for border in borders.finditer(text, self._stretch, tag.start()):
            inside = border["begins"] is not None
        return inside

    def _judge(self, reader: Reader, tag: Match) -> Verdict:
        tags = self._tags
        end = reader.look(tags.arguments_end, tag.end())
        self.may_end |= end is not None
        if self._ambiguous or self._is_in_example(reader.text, tag):
            return Verdict.CONTENT
        stretch = reader.text[self._stretch : tag.start()]
        framed = tag[0] != tags.after_value
        if not framed and tags.key_stem in stretch.rpartition("\n")[2]:  # It closes an element on its own line.
            return Verdict.CONTENT
        opened = tags.key_on_its_own_line.search(stretch) is not None  # The string may have opened what this closes.
        if end:
            return self._judge_end_of_call(reader, end.end(), opened)
        if self._needs_another_key(stretch) and reader.look(tags.key_start, tag.end()):
            return Verdict.END
        key = reader.look(tags.key, tag.end())
        if not key:
            return Verdict.CONTENT
        if self._call.tool.takes(key["key"], self._written):
            # If a required key was only quoted, it will come again, and a repeated key leaves the call unclosed.
            return Verdict.END if not opened or key["key"] in self._call.tool.required else Verdict.AMBIGUOUS
        # Either the string quotes this key, or the model has made up an argument.
        return Verdict.CONTENT if opened or (self._framed and not framed) else Verdict.AMBIGUOUS

    def _needs_another_key(self, stretch: str) -> bool:
        """After one plain line, with a required argument to come, a key is a key. The grammar then helps to name it."""
        plain = self._stretch == self._start and "\n" not in stretch and self._tags.key_stem not in stretch
        return plain and self._call.tool.missing(self._written)

    def _judge_end_of_call(self, reader: Reader, offset: int, opened: bool) -> Verdict:
        syntax = self._call.syntax
        after = reader.skip(syntax.closing, offset)
        closed = after > offset or not syntax.closer
        after = reader.skip(syntax.ending, after)
        is_cut = reader.was_cut_in(syntax.next_head, after) or reader.was_cut_in(syntax.ending, after)
        if reader.is_blank_from(after) or is_cut:
            return Verdict.END if closed or reader.finished else Verdict.CONTENT
        head = reader.look(syntax.next_head, after)
        if head and head["name"] in self._call.tools:
            return Verdict.AMBIGUOUS if opened else Verdict.END
        if not closed:
            return Verdict.CONTENT
        # Text after such a call makes it no call, so there is no reason to hold that text back.
        is_prose = self._call.must_be_last or (self._call.must_end_line and not reader.look(LINE_END, after))
        return Verdict.END if is_prose else Verdict.END_UNLESS_ANOTHER
