"""OpenAI's `tool_choice`. Chat Completions nests what it names under the type's key, and Responses does not."""

from dataclasses import dataclass
from typing import Annotated, Literal

from outcrop.errors import RequestError
from outcrop.server.common.body import either
from outcrop.server.common.notices import note_skipped
from outcrop.server.common.tools import named_choice
from outcrop.server.http.replies import Json

ToolChoice = Annotated[Literal["auto", "none", "required"] | Json, either("auto, none, required or a tool")]
CLIENT_TOOLS = ("function", "custom")


@dataclass(frozen=True)
class ChosenTools:
    """The values of `Conversation.tool_choice` and `Conversation.allowed_tools`."""

    choice: str | Json
    allowed: list[str] | None = None


def flat_name(namespace: str, name: str) -> str:
    """The one name that the model knows a namespace's tool by."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _details(entry: Json) -> Json:
    nested = entry.get(str(entry.get("type")))
    return nested if isinstance(nested, dict) else entry


def _name(entry: Json) -> str:
    details = _details(entry)
    return flat_name(str(details.get("namespace") or ""), str(details.get("name")))


def read_tool_choice(choice: str | Json) -> ChosenTools:
    if isinstance(choice, str):
        return ChosenTools(choice)
    if choice.get("type") == "allowed_tools":
        return _read_allowed(_details(choice))
    if "type" not in choice and "function" in choice:
        choice = choice | {"type": "function"}
    if choice.get("type") not in CLIENT_TOOLS:
        raise RequestError("tool_choice can only name a function or a custom tool. Use auto or required.")
    return ChosenTools(named_choice(_name(choice)))


def _read_allowed(details: Json) -> ChosenTools:
    mode = details.get("mode") or "auto"
    tools = details.get("tools")
    if mode not in ("auto", "required") or not isinstance(tools, list) or not all(isinstance(t, dict) for t in tools):
        raise RequestError(
            "tool_choice of the type allowed_tools needs a list of tools, and the mode auto or required."
        )
    names = []
    for tool in tools:
        if tool.get("type") in CLIENT_TOOLS:
            names.append(_name(tool))
        else:
            note_skipped(str(tool.get("type")))
    return ChosenTools(mode, names)
