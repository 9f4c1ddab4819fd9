"""Gives a client's messages one spelling, so that what it rewrites between turns does not change the prompt.

Nothing here remembers earlier requests: a history must render alike after a restart, to match the cache on disk.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from outcrop.chat.conversation import Json
from outcrop.chat.tools import Tool, as_json
from outcrop.errors import RequestError

Message = dict[str, Any]
MAPPING = (dict, Mapping)  # the first is much quicker to test for
MAX_ARGUMENTS = 1 << 20  # characters that are parsed, which holds the GIL
MAX_REORDERED = 256  # results that a later one may pass, so that sorting them takes linear time
ROLES = ("system", "developer", "user", "assistant", "tool")


def _text(content: object, role: str, tools: Mapping[str, Tool], field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field}.content must be text or a list of parts.")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, MAPPING) else None
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise RequestError(f'{field}.content has a part that is not like {{"type": "text", "text": "Hello"}}.')
        if kind == "text":
            texts.append(part["text"])
        elif kind == "tool_reference":
            tool = tools.get(name := str(part.get("tool_name")))
            definition = "\n" + as_json(tool.shown, field) if tool and tool.deferred else ""
            texts.append(f"The tool {name} can now be called.{definition}")
        else:
            what = "image" if "image" in kind else kind[:40]
            if role != "tool":
                raise RequestError(f"{field} has a part of type {what}, but Outcrop reads only text. Leave it out.")
            texts.append(f"[{what} left out: this model reads only text]")
    return "\n".join(texts)


def _call(call: object, number: int, tools: Mapping[str, Tool], field: str) -> Message:
    function = call.get("function") if isinstance(call, MAPPING) else None
    if not isinstance(function, MAPPING) or not isinstance(name := function.get("name"), str):
        raise RequestError(f'{field}.tool_calls must each be like {{"function": {{"name": ..., "arguments": ...}}}}.')
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given) if len(given) <= MAX_ARGUMENTS else None
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, MAPPING):  # a call that was cut short must not spoil the rest of its conversation
        arguments = {"incomplete_arguments": given}
    arguments = tools[name].tidy(arguments) if name in tools else arguments
    # Clients' ids vary, and Mistral's templates take only nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tidy(messages: Iterable[Json], tools: Mapping[str, Tool], template: str) -> list[Message]:
    """Content as text, calls with parsed arguments, results in their calls' order, and one leading system message."""
    messages = list(messages) if isinstance(messages, Iterable) else []
    if not messages or not all(isinstance(m, MAPPING) and isinstance(m.get("role"), str) for m in messages):
        raise RequestError('Messages must be a list like [{"role": "user", "content": "Hello"}].')
    result, ids, count = list[Message](), dict[str, str](), 0
    for place, given in enumerate(messages):
        field, role = f"messages[{place}]", "system" if given["role"] == "developer" else given["role"]
        if role not in ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
            raise RequestError(f"{field} has the role {role!r:.40}. Use one of {', '.join(ROLES)}.")
        message = {**given, "role": role, "content": _text(given.get("content"), role, tools, field)}
        calls, reasoning = message.pop("tool_calls", None) or (), message.pop("reasoning_content", None) or ""
        if not isinstance(calls, list | tuple) or not isinstance(reasoning, str):
            raise RequestError(f"{field} needs a list as its tool_calls, and text as its reasoning_content.")
        if role == "assistant" and reasoning:
            message["reasoning_content"] = reasoning
        for call in calls if role == "assistant" else ():
            message.setdefault("tool_calls", []).append(tidied := _call(call, count, tools, field))
            ids[str(call.get("id"))], count = tidied["id"], count + 1
        at = len(result)
        if role == "tool":  # most templates show no ids, which leaves the model only the order
            own = message["tool_call_id"] = ids.get(str(given.get("tool_call_id")), "call99999")
            while at and result[at - 1]["role"] == role:
                if result[at - 1]["tool_call_id"] <= own or len(result) - at == MAX_REORDERED:
                    break
                at -= 1
        result.insert(at, message)
    leading = next((place for place, message in enumerate(result) if message["role"] != "system"), len(result))
    if leading > 1:
        result[:leading] = [{**result[0], "content": "\n\n".join(m["content"] for m in result[:leading])}]
    return result
