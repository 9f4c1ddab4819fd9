"""Arguments that each stand between tags, as in Qwen's XML. Strings are raw, and other values are JSON.

Nothing in a raw string is escaped, so it may hold the very tags that end it. `RawString` tells the two apart.
"""

from __future__ import annotations

import json
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import regex

from outcrop.chat import schemas
from outcrop.chat.conversation import Json
from outcrop.chat.syntax import markup
from outcrop.chat.syntax.calls import Call, Entry, Write
from outcrop.chat.syntax.json_arguments import JsonReader, json_type
from outcrop.chat.syntax.raw_strings import RawString, Tags
from outcrop.chat.syntax.reader import NeedMore, Pattern, Reader
from outcrop.chat.syntax.rules import ANY_TEXT, Rules, literal, raw_text, tracked_keys
from outcrop.chat.tools import Tool, as_json

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Some templates write past calls so.
ANY_CHARACTER = regex.compile(r"[\s\S]")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_raw(variant: Json) -> bool:
    return variant.get("type", "string") == "string" and not schemas.choices(variant)


def _is_bounded(variant: Json, tool: Tool) -> bool:
    """Only a strict tool's raw strings are held to their length and pattern."""
    return tool.strict and bool(variant.keys() & {"pattern", "minLength", "maxLength"})


def _as_json(text: str, variants: list[Json], said_json: bool) -> str:
    """The schema tells the number 123 from the string. Where it takes both, the model may have said which it means."""
    bare = PYTHON_LITERALS.get(text.strip(), text.strip())
    if said_json and json_type(bare) in schemas.types(variants):
        return bare
    if any(text in schemas.choices(variant) for variant in variants):
        return _quoted(text)
    return bare if json_type(bare) in schemas.types(variants) - {"string"} else _quoted(text)


class Stage(Enum):
    START = auto()
    KEY = auto()  # The next key comes, or the end of the arguments.
    VALUE = auto()  # A value begins.
    RAW = auto()
    JSON = auto()  # It is inside an object or array.
    SCALAR = auto()  # It is inside a value that the grammar keeps free of tags.
    VALUE_END = auto()


class TaggedArgumentReader:
    """An `ArgumentReader`. One thread uses it, and `copy` gives an independent one."""

    def __init__(self, tags: Tags, call: Call, offset: int) -> None:
        self.entry: Entry | None = Entry(call.tool, offset)
        self.may_end = True
        self._tags = tags
        self._call = call
        self._stage = Stage.START
        self._written: tuple[str, ...] = ()  # The last of these keys is the one being read.
        self._variants: list[Json] = []  # These are the schemas of that key's value.
        self._said_json = False  # The key's tag says that its value is JSON.
        self._value_start = offset
        self._is_text = False  # That value is a string, unless it is a permitted `null`.
        self._streaming = False  # Its opening quote has been written.
        self._raw: RawString | None = None
        self._json: JsonReader | None = None

    def __copy__(self) -> TaggedArgumentReader:
        twin = object.__new__(TaggedArgumentReader)
        vars(twin).update(vars(self), _raw=copy(self._raw), _json=copy(self._json))
        return twin

    @property
    def in_json_string(self) -> bool:
        return self._json is not None and self._json.in_json_string

    def read(self, reader: Reader, write: Write) -> bool:
        going = True
        while going:
            match self._stage:
                case Stage.START:
                    write("{")
                    self._stage = Stage.KEY
                case Stage.KEY:
                    end = reader.look(self._tags.arguments_end, reader.at)
                    if end:
                        reader.at = end.end()
                        return self._close(write)
                    going = self._read_key(reader, write)
                case Stage.VALUE:
                    self._begin_value(reader)
                case Stage.RAW:
                    going = self._read_raw(reader, write)
                case Stage.JSON:
                    assert self._json
                    going = self._json.read(reader, write)
                    self._stage = Stage.VALUE_END
                case Stage.SCALAR:
                    going = self._read_scalar(reader, write)
                case Stage.VALUE_END:
                    end = reader.look(self._tags.spaced_value_end, reader.at)
                    going = end is not None
                    reader.at = end.end() if end else reader.at
                    self._stage = Stage.KEY
        return False

    def _close(self, write: Write) -> bool:
        if self._call.must_fit and self._call.tool.missing(self._written):
            return False
        write("}")
        return True

    def _read_key(self, reader: Reader, write: Write) -> bool:
        found = reader.look(self._tags.key, reader.at)
        if not found or not self._call.tool.takes(found["key"], self._written):
            return False
        reader.at = found.end()
        comma = ", " if self._written else ""
        write(f"{comma}{_quoted(found['key'])}: ")
        self._written += (found["key"],)
        self._variants = self._call.tool.variants(found["key"])
        self._said_json = False
        if any(_is_raw(variant) and not _is_bounded(variant, self._call.tool) for variant in self._variants):
            self.entry = None
            self.may_end = False
            self._said_json = found["plain"] is None
            if self._tags.after_json_key and not self._said_json:
                self._variants = [{"type": "string"}]
        self._stage = Stage.VALUE
        return True

    def _begin_value(self, reader: Reader) -> None:
        first = reader.look(ANY_CHARACTER, reader.at)
        framed = first is not None and first[0] == self._tags.frame
        start = reader.at + 1 if framed else reader.at
        types = schemas.types(self._variants)
        if any(map(_is_raw, self._variants)):
            self._raw = RawString(self._tags, self._call, self._written, start, framed)
            self._is_text = types - {"null"} == {"string"} and not self._said_json
            self._streaming = False
            self._stage = Stage.RAW
        elif "string" not in types and reader.text.startswith(("{", "["), reader.after_space(start)):
            start = reader.after_space(start)
            self._json = JsonReader(start)
            self._stage = Stage.JSON
        else:
            self._stage = Stage.SCALAR
        self._value_start = start
        reader.at = start

    def _read_scalar(self, reader: Reader, write: Write) -> bool:
        _, end = reader.find(self._tags.value_end, reader.at)
        if not end:
            if reader.ended:
                return False
            raise NeedMore
        write(_as_json(reader.text[reader.at : end.start()], self._variants, self._said_json))
        reader.at = end.end()
        self._stage = Stage.KEY
        return True

    def _read_raw(self, reader: Reader, write: Write) -> bool:
        assert self._raw
        certain, after = self._raw.scan(reader)
        self.may_end = self._raw.may_end
        if self.may_end:  # The grammar of a bounded string has done its work, and would not let the turn end.
            self.entry = None
        decided = after is not None or reader.ended
        if self._is_text and not self._streaming and (decided or certain - self._value_start > len("null")):
            is_null = reader.text[self._value_start : certain] == "null" and "null" in schemas.types(self._variants)
            self._streaming = not is_null
            write('"' if self._streaming else "")
        if self._streaming:
            write(_quoted(reader.text[reader.at : certain])[1:-1])
            reader.at = certain
        if not decided:
            raise NeedMore
        if after is None:
            return False
        if self._streaming:
            write('"')
        else:
            write(_as_json(reader.text[self._value_start : certain], self._variants, self._said_json))
        reader.at = after
        self.entry = Entry(self._call.tool, after, self._written)
        self.may_end = True
        self._stage = Stage.KEY
        return True


@dataclass(frozen=True)
class TaggedArguments:
    """An `ArgumentSyntax`."""

    tags: Tags
    quote = ""

    @cached_property
    def opening(self) -> Pattern:
        # Tokens such as `=path` reach into the key, so the grammar must take over one character before it.
        return regex.compile(rf"\s*{markup.pattern(self.tags.key_stem, self.tags.end[:-1])}")

    @property
    def markers(self) -> tuple[str, ...]:
        return self.tags.before_key, *self.tags.key_ends, self.tags.after_value, self.tags.end

    def reader(self, call: Call, offset: int) -> TaggedArgumentReader:
        return TaggedArgumentReader(self.tags, call, offset)

    def rule(self, rules: Rules, tool: Tool) -> tuple[str, str]:
        """The grammar takes anything once a raw string begins. The reader enters it again where that has ended."""
        tags = self.tags
        end = literal(tags.end)
        key_tags = [tags.before_key + markup.NAME + key_end for key_end in tags.key_ends]
        members = {
            key: f"{rules.markup(*key_tags, name=key)} {self._value(rules, tool, key)}" for key in tool.properties
        }
        other = None
        if tool.takes_others:
            other = f"{rules.markup(*key_tags, name=None)} REST?"
        if not members:
            name = rules.add(f"WS? ({other} | {end})" if other else f"WS? {end}")
            return name, f'":" {name}'
        rest = rules.name()
        options = [f"WS? {option}" for option in rules.any_order(tool.merged_shape, members, other, rest)]
        options.append(f"WS? {end} {rules.if_complete(tool.merged_shape)}")
        rules.define(f"{rest}::_ ", " | ".join(options))
        resumed = rules.name()
        marks = [f'"{bit}," {resumed}::set_bit({bit})' for bit in tracked_keys(tool.merged_shape).values()]
        rules.define(f"{resumed}::_ ", " | ".join([*marks, f'":" {rest}::_']))
        return f"{rest}::0x0", f"{resumed}::0x0"

    def prelude(self, entry: Entry) -> str:
        bits = tracked_keys(entry.tool.merged_shape)
        return "".join(f"{bits[key]}," for key in entry.written if key in bits) + ":"

    def _value(self, rules: Rules, tool: Tool, key: str) -> str:
        end = literal(self.tags.after_value)
        frame = f"{literal(self.tags.frame)}?" if self.tags.frame else ""
        options = []
        for variant in tool.variants(key):
            choices = schemas.choices(variant)
            if choices:
                texts = [choice if isinstance(choice, str) else as_json(choice, key) for choice in choices]
                options.append(f"{rules.terminal(f'{frame} ({_either(texts)}) {frame}')} {end}")
            elif not _is_raw(variant):
                value = rules.exact(variant, tool) if tool.strict else rules.variant(variant, tool.parameters)
                in_python = {"boolean": ' | "True" | "False"', "null": ' | "None"'}.get(variant["type"], "")
                options.append(f"WS? ({value}{in_python}) WS? {end}")
            elif _is_bounded(variant, tool):
                options.append(rules.terminal(self._bounded(variant)))
            else:
                return "REST?"
        return f"({' | '.join(options)})"

    def _bounded(self, variant: Json) -> str:
        """A raw string of the right length and pattern, the tags that end it, and then anything."""
        tags = self.tags
        following = _either([tags.before_key, tags.end])
        ending = f"{literal(tags.after_value)} WS? ({following})"
        return f"{literal(tags.frame)} {raw_text(variant, ending)} {literal(tags.frame)} {ending} {ANY_TEXT}"


def _either(texts: list[str]) -> str:
    return " | ".join(map(literal, texts))
