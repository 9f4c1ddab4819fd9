"""Splits an answer into reasoning, text and tool calls while it is written, however it is cut into pieces.

The parser is a coroutine that reads like one for a whole text. A bare `yield` waits for more.
"""

import json
import secrets
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.stops import unfinished
from outcrop.chat.conversation import CallDelta
from outcrop.chat.formats import ARGUMENTS_END, ID, KEY, NAME, VALUE_END
from outcrop.chat.tokenizer import any_of
from outcrop.chat.tools import WORD, Tool, choices, type_of

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]
PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates write past calls
_finder = cache(any_of)


@dataclass
class Parsed:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


def _discard(text: str) -> None:
    """A sink that keeps nothing."""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_type(text: str) -> str | None:
    try:
        return type_of(json.loads(text, parse_constant=int))  # `int` refuses NaN and Infinity, as JSON does
    except (ValueError, RecursionError):
        return None


class Reader:
    """A text that is still growing, and a place in it."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False
        self.starved = False  # it has looked past the end

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        self.starved |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Waits[None]:
        while (yield from self.peek()).isspace():
            self.at += 1

    def take(self, *patterns: str, exact: bool = False) -> Waits[str | None]:
        """Reads the first pattern that fits, ignoring white space, and gives its NAME or "". Else it reads nothing."""
        start = self.at
        for pattern in patterns:
            name = ""
            for wanted in pattern if exact else "".join(pattern.split()):
                if not exact:
                    yield from self.skip_space()
                if wanted in (NAME, ID):
                    word = self.at
                    while WORD.match((yield from self.peek())):
                        self.at += 1
                    name += self.text[word : self.at] * (wanted == NAME)
                elif (yield from self.peek()) == wanted:
                    self.at += 1
                else:
                    break
            else:
                return name
            self.at = start
        return None

    def until(self, markers: tuple[str, ...], sink: Sink, *, trim: bool = False) -> Waits[str | None]:
        """Passes on all before the first marker, and gives that marker, still unread. `trim` holds back the white
        space before it, which is left unread too."""
        words, longest = sorted(markers), max(map(len, markers), default=0)
        while True:
            tail = max(self.at, len(self.text) - longest)
            certain = len(self.text) if self.ended else tail + unfinished(self.text[tail:], words)
            found = _finder(markers).search(self.text, self.at)
            marker = found[0] if found and found.start() <= certain else None
            text = self.text[self.at : found.start() if found and marker else certain]
            text = text.rstrip() if trim and (marker or not self.ended) else text
            self.at += len(text)
            sink(text)
            if marker or self.ended:
                return marker
            yield

    def json(self, sink: Sink) -> Waits[bool]:
        """Passes on an object or array as it is written, and tells whether it was complete and valid."""
        start, depth, inside, escaped = self.at, 0, False, False
        while (yield from self.peek()):
            begin = self.at
            for character in self.text[begin:]:
                self.at += 1
                if inside:
                    inside, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    inside, depth = character == '"', depth + (character in "{[") - (character in "}]")
                if not depth:
                    sink(self.text[begin : self.at])
                    return _json_type(self.text[start : self.at]) is not None
            sink(self.text[begin:])
        return False


class Parser:
    def __init__(self, expected: AnswerFormat) -> None:
        self._expected, self._format = expected, expected.format
        self._tools = {tool.name: tool for tool in expected.tools}
        self._openers = tuple(filter(None, self._format.openers)) if self._tools else ()
        self._reader, self._out = Reader(), Parsed()
        self._deltas = list[CallDelta]()  # not yet given out
        self._count, self._tentative, self._finished = 0, False, False
        self.called = False  # there were calls, and the last one closed
        self.thinking = expected.reasoning == "open"
        self._steps = self._answer()

    def reads(self, control: str) -> bool:
        """Whether a control token is part of the markup, and so must be fed as its text."""
        form, tags = self._format, self._expected.thoughts
        calls = (*form.openers, *form.heads, *form.tails) if self._tools else ()
        thoughts = (tags.opener, tags.closer) if self._expected.reasoning != "over" else ()
        return any(control in markup for markup in (*calls, *thoughts))

    def feed(self, text: str, *, last: bool = False, finished: bool = False) -> Parsed:
        """What is now certain. `finished` says that the model ended its turn, and was not cut short."""
        self._reader.text += text
        self._reader.ended, self._finished = last, finished
        next(self._steps, None)
        out, self._out = self._out, Parsed()
        if not self._tentative:
            out.calls, self._deltas = self._deltas, []
        return out

    def _think(self, text: str) -> None:
        self._out.reasoning += text

    def _say(self, text: str) -> None:
        self._out.text += text

    def _argue(self, text: str) -> None:
        if text:
            self._deltas.append(CallDelta(self._count - 1, arguments=text))

    def _pass_on(self, marker: str, start: int, sink: Sink) -> None:
        """A marker that opened no call is text, with the space before it."""
        self._reader.at = self._reader.text.index(marker, start) + len(marker)
        sink(self._reader.text[start : self._reader.at])

    def _answer(self) -> Waits[None]:
        reader, expected, openers = self._reader, self._expected, self._openers
        if self.thinking or (
            expected.reasoning == "possible" and (yield from reader.take(expected.thoughts.opener)) is not None
        ):
            self.thinking = True
            yield from self._reasoning()
            self.thinking = False
            yield from reader.skip_space()
        if self._tools and (expected.constraint or "" in self._format.openers):
            yield from self._calls()
            openers = ()
        while opener := (yield from reader.until(openers, self._say, trim=bool(openers))):
            start = reader.at
            if not (yield from self._calls()):
                self._pass_on(opener, start, self._say)

    def _reasoning(self) -> Waits[None]:
        """A model may go from reasoning to its calls without closing it. Calls count here only if they end the turn."""
        reader, closer = self._reader, self._expected.thoughts.closer
        while (yield from reader.peek()) == "\n":  # not spaces, which may continue a thought that the prompt began
            reader.at += 1
        while marker := (yield from reader.until((closer, *self._openers), self._think, trim=True)):
            if marker == closer:
                yield from reader.take(closer)
                return
            start, self._tentative = reader.at, True
            called = (yield from self._calls()) and self.called and not (yield from reader.peek())
            self._tentative = False
            if not (called and self._finished and closer not in reader.text[start:]):
                self._deltas, self._count, self.called = [], 0, False
                self._pass_on(marker, start, self._think)

    def _calls(self) -> Waits[bool]:
        """Reads a run of calls and the space after it, or nothing if no declared tool is called here."""
        reader, form, before = self._reader, self._format, self._count
        leads = [opener + form.before for opener in form.openers]
        while leads:
            start = reader.at
            name = yield from reader.take(*(lead + head for lead in leads for head in form.heads))
            if name is None or name not in self._tools:
                reader.at = start
                break
            self._deltas.append(CallDelta(self._count, f"call_{secrets.token_hex(12)}", name))
            self._count += 1
            yield from reader.skip_space()
            if form.xml:
                self.called = yield from self._xml(self._tools[name])
            else:
                self.called = (yield from reader.peek()) == "{" and (yield from reader.json(self._argue))
            if not self.called:
                if not self._tentative:  # what follows a broken call cannot be told from its arguments
                    yield from reader.until((), _discard)
                return True
            self._deltas.append(CallDelta(self._count - 1, closed=True))
            reader.starved = False
            yield from reader.take(*form.tails)
            leads = [] if form.between is None else [form.between]
        if self._count > before:
            yield from reader.take(form.after)
            yield from reader.skip_space()
            if reader.starved:  # all that is left is markup that was cut short
                reader.at = len(reader.text)
        return self._count > before

    def _xml(self, tool: Tool) -> Waits[bool]:
        reader, comma = self._reader, ""
        self._argue("{")
        while (yield from reader.take(KEY)) is not None:
            key = list[str]()
            if not (yield from reader.until((">",), key.append)):
                return False
            yield from reader.take(">\n", ">", exact=True)
            self._argue(f"{comma}{_quoted(''.join(key))}: ")
            if not (yield from self._value(tool, "".join(key))) or (yield from reader.take(VALUE_END)) is None:
                return False
            comma = ", "
        if closed := (yield from reader.take(ARGUMENTS_END)) is not None:
            self._argue("}")
        return closed

    def _value(self, tool: Tool, key: str) -> Waits[bool]:
        """Strings are written raw and other values as JSON, so only the schema tells `123` from "123"."""
        reader, ends, start = self._reader, ("\n" + VALUE_END, VALUE_END), self._reader.at
        types = tool.types(key)
        if "string" not in types and (yield from reader.peek()) in ("{", "["):
            return (yield from reader.json(self._argue))
        null = "null" in types and (yield from reader.take(*("null" + end for end in ends), exact=True)) is not None
        reader.at = start
        if types - {"null"} == {"string"} and not null:
            self._argue('"')
            end = yield from reader.until(ends, lambda text: self._argue(_quoted(text)[1:-1]))
            self._argue('"' if end else "")
        elif end := (yield from reader.until(ends, _discard)):
            text = reader.text[start : reader.at]
            literal = PYTHON.get(text.strip(), text.strip())
            listed = any(text in choices(variant) for variant in tool.variants(key))
            self._argue(literal if _json_type(literal) in types - {"string"} and not listed else _quoted(text))
        return bool(end)
