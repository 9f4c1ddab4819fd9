"""Every API's tools and calls, in the shapes that a `Conversation` takes."""

import json
from contextlib import suppress

from pydantic_core import from_json

from outcrop.server.http.replies import Json

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def function_tool(
    name: str, description: str, parameters: Json | None, *, strict: bool = False, deferred: bool = False
) -> Json:
    """Templates print a tool's keys, so those that have their default value are left out."""
    function: Json = {
        "name": name,
        "description": description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    if strict:
        function["strict"] = True
    tool: Json = {"type": "function", "function": function}
    if deferred:
        tool["defer_loading"] = True
    return tool


def custom_tool(name: str, description: str, grammar: str, *, deferred: bool = False) -> Json:
    """OpenAI's tool that takes free text. The model knows it as a function of one string, and is told its grammar."""
    if grammar:
        description += f"\n\nThe input follows this grammar:\n{grammar}"
    return function_tool(name, description, FREE_TEXT, deferred=deferred)


def function_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def custom_call(call_id: str, name: str, text: str) -> Json:
    return function_call(call_id, name, json.dumps({"input": text}, ensure_ascii=False))


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


class CustomInput:
    """Takes a custom tool's text out of the arguments of its function, as they stream. One thread may use it.

    `text` is all that `feed` and `close` have returned.
    """

    def __init__(self) -> None:
        self.text = ""
        self._arguments = ""

    def feed(self, arguments: str) -> str:
        """Returns what they add to the text."""
        self._arguments += arguments
        with suppress(ValueError):
            return self._advance(from_json(self._arguments, allow_partial="trailing-strings"))
        return ""

    def close(self) -> str:
        """Returns the rest. Only the streaming parser stops at a raw line break or a lone surrogate."""
        with suppress(ValueError, RecursionError):
            return self._advance(json.loads(self._arguments, strict=False))
        return ""

    def _advance(self, arguments: object) -> str:
        values = arguments.values() if isinstance(arguments, dict) else ()
        whole = next((value for value in values if isinstance(value, str)), "")
        new = whole[len(self.text) :]
        self.text += new
        return new
