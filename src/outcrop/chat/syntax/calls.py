"""How a family writes its tool calls: the markup around them, and the syntax of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import regex

from outcrop.chat.syntax import markup
from outcrop.chat.syntax.markup import ID, NAME
from outcrop.chat.syntax.reader import Pattern, Reader
from outcrop.chat.syntax.rules import Rules, literal
from outcrop.chat.tools import Tool

Write = Callable[[str], None]
NOTHING = regex.compile("(?!)")


@dataclass(frozen=True)
class Entry:
    """A place in a call from which the grammar takes over."""

    tool: Tool
    offset: int  # This is where in the answer's text.
    written: tuple[str, ...] = ()  # These arguments lie before it.


@dataclass(frozen=True)
class Call:
    """What the reader of one call's arguments needs to know."""

    syntax: CallSyntax
    tool: Tool
    tools: Mapping[str, Tool]  # These are all that may be called.
    must_fit: bool  # The request was promised arguments that fit the schema.
    must_be_last: bool  # The call counts only if the turn ends with its run of calls.
    must_end_line: bool  # It counts only if nothing follows it on its line.


class ArgumentReader(Protocol):
    """Reads one call's arguments. Its fields are immutable, so that a shallow copy is independent."""

    entry: Entry | None  # None leaves the model free. A new object makes the grammar start again.
    may_end: bool  # False where no grammar applies, but the end of the turn would leave the call cut.

    @property
    def in_json_string(self) -> bool: ...

    def read(self, reader: Reader, write: Write) -> bool:
        """Writes them as JSON as they come, and tells whether they were whole. It goes on after a `NeedMore`."""


class ArgumentSyntax(Protocol):
    @property
    def opening(self) -> Pattern:
        """Matches the least text after a head that shows that arguments follow, and not prose."""

    @property
    def markers(self) -> tuple[str, ...]: ...

    @property
    def quote(self) -> str:
        """What stands on both sides of a string within a value. It is empty where values are JSON."""

    def reader(self, call: Call, offset: int) -> ArgumentReader: ...

    def rule(self, rules: Rules, tool: Tool) -> tuple[str, str]:
        """Adds a tool's grammar, and gives two rules: for its arguments, and for an entry's `prelude` and the rest."""

    def prelude(self, entry: Entry) -> str:
        """The text that puts the second of those rules in the state that it would have at an entry."""


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is `opener before CALL (between CALL)... after`, and a CALL is `head arguments tail closer`.

    Of alternatives, the first is what the template writes. The tool's name is in the head, or else in the tail.
    """

    arguments: ArgumentSyntax
    openers: tuple[str, ...]  # An empty one means that a call at the start of an answer needs no opener.
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ()
    closer: str = ""
    between: str | None = None  # None means that the family makes one call a turn.
    before: str = ""
    after: str = ""
    gap: str = ""  # The template writes this white space before the opener, even where no text precedes it.

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """All the markup. A control token that is part of it is read as its text."""
        around = (self.closer, self.between or "", self.before, self.after)
        return (*self.openers, *self.heads, *self.tails, *around, *self.arguments.markers)

    @cached_property
    def has_raw_strings(self) -> bool:
        """Whether strings lie between markers, without escapes."""
        return bool(self.arguments.markers)

    @cached_property
    def last_tag(self) -> str:
        """The tag that every call ends with, if there is one."""
        return self.closer.strip() or "".join(self.arguments.markers[-1:])

    @cached_property
    def looks_like_data(self) -> bool:
        """Whether a call that lacks its opener is plain JSON, which an answer may hold for other reasons."""
        return self.heads[0].lstrip().startswith("{")

    @cached_property
    def _head(self) -> str:
        """A head that is only a name could be any word, so its arguments must be seen to follow."""
        confirmed = f"(?={self.arguments.opening.pattern})" if self.heads[0] == NAME else ""
        return markup.pattern(*self.heads) + confirmed

    @cached_property
    def first_head(self) -> Pattern:
        """Matches up to the arguments of a run's first call. The group `opener` is absent if that was left out."""
        opener = markup.pattern(*filter(None, self.openers)) if any(self.openers) else NOTHING.pattern
        before = rf"(?:{markup.pattern(self.before)}\s*)?" if self.before else ""
        return regex.compile(rf"(?:(?P<opener>{opener})\s*)?{before}{self._head}")

    @cached_property
    def next_head(self) -> Pattern:
        """Matches from the end of a call up to the arguments of the next."""
        if self.between == "":
            return regex.compile(rf"\s*{self._head}")
        separator = markup.pattern(self.between or ";")
        needed = "" if self.looks_like_data else "?"
        return regex.compile(rf"\s*(?:{separator}\s*){needed}{self._head}")

    @cached_property
    def tail(self) -> Pattern:
        return regex.compile(rf"\s*{markup.pattern(*self.tails)}") if self.tails else NOTHING

    @cached_property
    def closing(self) -> Pattern:
        """Models miscount their braces, and one too many before the closer does no harm."""
        slack = r"[\s}]*" if self.looks_like_data else r"\s*"
        return regex.compile(slack + markup.pattern(self.closer)) if self.closer else NOTHING

    @cached_property
    def ending(self) -> Pattern:
        return regex.compile(rf"\s*{markup.pattern(self.after)}") if self.after else NOTHING

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """What follows the opener, for tools' names and the text of their arguments."""
        tail = self.tails[0] if self.tails else ""
        written = [self.heads[0].replace(NAME, name) + arguments + tail + self.closer for name, arguments in calls]
        between = "\n" if self.between is None else self.between
        return self.before + between.join(written) + self.after

    def grammar(self, rules: Rules, tools: Sequence[Tool], *, demanded: bool, parallel: bool) -> str:
        """In Lark. Its text starts with a `prelude`, which says where in a call the answer is.

        If calls are `demanded`, it covers the whole run. Otherwise it covers one call's arguments, and then anything.
        """
        named_heads = [head for head in self.heads if NAME in head]
        calls = []
        entries = []
        for number, tool in enumerate(tools):
            arguments, resumed = self.arguments.rule(rules, tool)
            calls.append(f"{rules.markup(*named_heads, name=tool.name)} {arguments}")
            entries.append(f'"{number};" {resumed}')
        if not demanded:
            return rules.lark(f"({' | '.join(entries)}) REST?")
        tails = [tail for tail in self.tails if NAME not in tail]
        call_end = " ".join(f"WS? {rules.markup(*parts)}" for parts in (tails, [self.closer]) if any(parts))
        call = rules.add(" | ".join(calls))
        more = ""
        if parallel and self.between is not None:
            between = f"{rules.markup(self.between)} WS? " if self.between else ""
            more = f"(WS? {between}{call} {call_end})*"
        after = f"WS? {rules.markup(self.after)}" if self.after else ""
        lead = "".join(f"{rules.markup(part)} WS? " for part in (self.openers[0], self.before) if part)
        if self.gap:
            lead = f"{literal(self.gap)}? {lead}"
        return rules.lark(f'(";" {lead or "WS? "}{call} | {" | ".join(entries)}) {call_end} {more} {after} WS?')

    def prelude(self, tools: Sequence[Tool], entry: Entry | None) -> str:
        """What the grammar takes before the answer's text from an entry on. None is the start of a demanded run."""
        if entry is None:
            return ";"
        number = [tool.name for tool in tools].index(entry.tool.name)
        return f"{number};{self.arguments.prelude(entry)}"


def json_heads(arguments_key: str) -> tuple[str, ...]:
    """The heads of a call that is one JSON object, with its keys in either order."""
    return f'{{"name": "{NAME}", "{arguments_key}": ', f'{{"{arguments_key}": '


JSON_TAILS = ("}", f', "id": "{ID}"}}', f', "name": "{NAME}"}}')
