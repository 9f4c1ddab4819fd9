"""Arguments that are one JSON object."""

import json

import regex

from outcrop.chat import schemas
from outcrop.chat.syntax.calls import Call, Entry, Write
from outcrop.chat.syntax.reader import NeedMore, Reader
from outcrop.chat.syntax.rules import Rules
from outcrop.chat.tools import Tool

STRUCTURE = regex.compile(r'[][{}"]')
STRING_END_OR_ESCAPE = regex.compile(r'"|\\')


def json_type(text: str) -> str | None:
    """None if the text is not JSON."""
    try:
        return schemas.type_of(json.loads(text, parse_constant=int))  # `int` refuses NaN and Infinity, as JSON does.
    except (ValueError, RecursionError):
        return None


class JsonReader:
    """Passes on the JSON object or array that begins at `start`, as it is written. One thread uses it."""

    def __init__(self, start: int) -> None:
        self._start = start
        self._scanned = start  # After a backslash, this may lie one past the end of the text.
        self._depth = 0
        self.in_json_string = False

    def read(self, reader: Reader, write: Write) -> bool:
        """Tells whether it was complete and valid."""
        complete = self._scan(reader.text)
        end = self._scanned if complete else len(reader.text)
        write(reader.text[reader.at : end])
        reader.at = end
        if not complete and not reader.ended:
            raise NeedMore
        return complete and json_type(reader.text[self._start : end]) is not None

    def _scan(self, text: str) -> bool:
        while True:
            found = (STRING_END_OR_ESCAPE if self.in_json_string else STRUCTURE).search(text, self._scanned)
            if not found:
                self._scanned = max(self._scanned, len(text))
                return False
            self._scanned = found.end()
            if found[0] == "\\":
                self._scanned += 1
            elif found[0] == '"':
                self.in_json_string = not self.in_json_string
            else:
                self._depth += 1 if found[0] in "{[" else -1
                if not self._depth:
                    return True


class JsonArgumentReader(JsonReader):
    """An `ArgumentReader`. The grammar holds the whole object, so the entry never changes."""

    def __init__(self, call: Call, offset: int) -> None:
        super().__init__(offset)
        self.entry: Entry | None = Entry(call.tool, offset)
        self.may_end = True
        self._begun = False

    def read(self, reader: Reader, write: Write) -> bool:
        if not self._begun:
            reader.at = reader.after_space(reader.at)
            if not reader.text.startswith("{", reader.at):
                return False
            self._begun = True
        return super().read(reader, write)


class JsonArguments:
    """An `ArgumentSyntax`."""

    opening = regex.compile(r'\s*\{\s*["}]')
    markers: tuple[str, ...] = ()
    quote = ""

    def reader(self, call: Call, offset: int) -> JsonArgumentReader:
        return JsonArgumentReader(call, offset)

    def rule(self, rules: Rules, tool: Tool) -> tuple[str, str]:
        if tool.strict:
            body = rules.exact({**tool.parameters, "type": "object"}, tool)
        else:
            body = " | ".join(rules.variant(variant, tool.parameters) for variant in tool.shapes)
        name = rules.add(f"WS? ({body})")
        return name, name

    def prelude(self, entry: Entry) -> str:
        return ""
