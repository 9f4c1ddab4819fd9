"""Arguments in Gemma's notation: like JSON, but keys are bare, and strings lie between markers with no escapes."""

import json
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property

import regex

from outcrop.chat.syntax.calls import Call, Entry, Write
from outcrop.chat.syntax.json_arguments import json_type
from outcrop.chat.syntax.reader import NeedMore, Pattern, Reader
from outcrop.chat.syntax.rules import BARE_KEY, Rules
from outcrop.chat.syntax.tagged_arguments import PYTHON_LITERALS
from outcrop.chat.tools import Tool

MAX_DEPTH = 200
PUNCTUATION = regex.compile(r"\s*(?P<mark>[][{},])")
SCALAR = regex.compile(r"\s*(?P<word>[\w.+-]++)(?=[\s\S])")
IN_QUOTES = regex.compile(r"""(?P<quote>["'])(?P<key>.*)(?P=quote)""")  # The model may put a key in ordinary quotes.
CLOSERS = {"{": "}", "[": "]"}


@cache
def _key(quote: str) -> Pattern:
    marker = regex.escape(quote)
    return regex.compile(rf"\s*(?:(?P<key>(?P<bare>{BARE_KEY}))|{marker}(?P<key>[^\n]*?){marker})\s*:")


@cache
def _marker(quote: str, before: str = "") -> Pattern:
    return regex.compile(before + regex.escape(quote))


@cache
def _after_string(quote: str, closers: str) -> Pattern:
    """What shows that a marker ends its string: the next key or item, or the end of all that is open, by `closers`."""
    if not closers:
        return regex.compile("")
    following = _key(quote).pattern if closers[-1] == "}" else rf"\s*(?:[\[{{\w-]|{regex.escape(quote)})"
    closed = regex.escape(closers[-1]) + _after_string(quote, closers[:-1]).pattern
    return regex.compile(rf"\s*(?:,{following}|{closed})")


class Stage(Enum):
    VALUE = auto()
    FIRST = auto()  # A bracket has opened, and may close at once.
    KEY = auto()
    STRING = auto()
    AFTER_VALUE = auto()


class BareArgumentReader:
    """An `ArgumentReader`, which writes JSON. One thread uses it. A shallow copy is independent."""

    def __init__(self, quote: str, call: Call, offset: int) -> None:
        self.entry: Entry | None = Entry(call.tool, offset)
        self.may_end = True
        self._quote = quote
        self._call = call
        self._start = offset
        self._stage = Stage.VALUE
        self._closers = ""  # These close what is open, the innermost last.
        self._searched = offset  # No marker that is still to be judged begins before this.

    @property
    def in_json_string(self) -> bool:
        return self._stage is Stage.STRING

    def read(self, reader: Reader, write: Write) -> bool:
        going = True
        while going and (self._closers or self._stage is Stage.VALUE):
            match self._stage:
                case Stage.VALUE:
                    going = self._read_value(reader, write)
                case Stage.FIRST:
                    if not self._close(reader, write):
                        self._begin_member()
                case Stage.KEY:
                    going = self._read_key(reader, write)
                case Stage.STRING:
                    going = self._read_string(reader, write)
                case Stage.AFTER_VALUE:
                    going = self._close(reader, write) or self._read_comma(reader, write)
        return going

    def _take(self, reader: Reader, marks: str) -> str:
        """The next character, if it is one of these."""
        found = reader.look(PUNCTUATION, reader.at)
        if not found or found["mark"] not in marks:
            return ""
        reader.at = found.end()
        return found["mark"]

    def _begin_member(self) -> None:
        self._stage = Stage.KEY if self._closers[-1] == "}" else Stage.VALUE

    def _close(self, reader: Reader, write: Write) -> bool:
        closer = self._take(reader, self._closers[-1])
        if closer:
            write(closer)
            self._closers = self._closers[:-1]
            self._stage = Stage.AFTER_VALUE
        return bool(closer)

    def _read_comma(self, reader: Reader, write: Write) -> bool:
        if not self._take(reader, ","):
            return False
        write(", ")
        self._begin_member()
        return True

    def _read_key(self, reader: Reader, write: Write) -> bool:
        found = reader.look(_key(self._quote), reader.at)
        if not found:
            return False
        in_quotes = IN_QUOTES.fullmatch(found["bare"] or "")
        key = in_quotes["key"] if in_quotes else found["key"]
        write(json.dumps(key, ensure_ascii=False) + ": ")
        reader.at = found.end()
        self._stage = Stage.VALUE
        return True

    def _read_value(self, reader: Reader, write: Write) -> bool:
        opener = self._take(reader, "{[" if self._closers else "{")
        if opener:
            write(opener)
            self._closers += CLOSERS[opener]
            self._stage = Stage.FIRST
            return len(self._closers) <= MAX_DEPTH
        if not self._closers:
            return False
        marker = reader.look(_marker(self._quote, r"\s*"), reader.at)
        if marker:
            write('"')
            reader.at = marker.end()
            self._searched = marker.end()
            self._stage = Stage.STRING
            return True
        scalar = reader.look(SCALAR, reader.at)
        word = PYTHON_LITERALS.get(scalar["word"], scalar["word"]) if scalar else ""
        if not scalar or not json_type(word):
            return False
        write(word)
        reader.at = scalar.end()
        self._stage = Stage.AFTER_VALUE
        return True

    def _read_string(self, reader: Reader, write: Write) -> bool:
        """A marker belongs to the string unless the arguments go on after it. No grammar can wait to see that."""
        while True:
            self._searched, marker = reader.find(_marker(self._quote), self._searched)
            write(json.dumps(reader.text[reader.at : self._searched], ensure_ascii=False)[1:-1])
            reader.at = self._searched
            if not marker and reader.ended:
                return False
            if not marker:
                raise NeedMore
            if not self._call.must_fit:
                self.entry = None
                if not reader.look(_after_string(self._quote, self._closers), marker.end()):
                    self._searched = marker.end()
                    continue
                self.entry = Entry(self._call.tool, self._start)
            write('"')
            reader.at = marker.end()
            self._stage = Stage.AFTER_VALUE
            return True


@dataclass(frozen=True)
class BareArguments:
    """An `ArgumentSyntax`."""

    quote: str

    @cached_property
    def opening(self) -> Pattern:
        return regex.compile(r"\s*\{")

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.quote,)

    def reader(self, call: Call, offset: int) -> BareArgumentReader:
        return BareArgumentReader(self.quote, call, offset)

    def rule(self, rules: Rules, tool: Tool) -> tuple[str, str]:
        body = " | ".join(rules.variant(variant, tool.parameters) for variant in tool.shapes)
        name = rules.add(f"WS? ({body})")
        return name, name

    def prelude(self, entry: Entry) -> str:
        return ""
