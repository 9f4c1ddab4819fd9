"""Gives a client's messages one spelling, so that what it rewrites between turns does not change the prompt.

Nothing here remembers earlier requests: a history must render alike after a restart, to match the cache on disk.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from outcrop.chat.conversation import Json
from outcrop.chat.prompt.template import image_mark
from outcrop.chat.syntax.reasoning import ReasoningSyntax
from outcrop.chat.tools import Tool, as_json
from outcrop.errors import RequestError
from outcrop.images import Image, read_part

Message = dict[str, Any]
MAPPING = (dict, Mapping)  # The first is much quicker to test for.
MAX_ARGUMENTS = 1 << 20  # Arguments of more characters are not parsed, since parsing holds the GIL.
MAX_IMAGES = 1024
MAX_REORDERED = 256  # A result may pass this many earlier ones, so that sorting them takes linear time.
ROLES = ("system", "developer", "user", "assistant", "tool")
UNKNOWN_CALL = "call99999"


def _text(
    content: object, tools: Mapping[str, Tool], field: str, images: list[Image] | None, *, is_question: bool
) -> str:
    """What cannot be read becomes a placeholder, except in the question, which could not be answered without it."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field}.content must be text or a list of parts.")
    pieces = []
    separator = ""  # Texts stand on lines of their own. Models were trained with nothing around an image.
    for number, part in enumerate(content):
        kind = part.get("type") if isinstance(part, MAPPING) else None
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise RequestError(f'{field}.content has a part that is not like {{"type": "text", "text": "Hello"}}.')
        if images is not None and "image" in kind:
            image = read_part(part, str(part.get("place") or f"{field}.content[{number}]")[:80])
            if image:
                pieces.append(_marked(image, images))
                separator = ""
                continue
        text = _text_of_part(part, tools, field)
        if text is None:
            text = _placeholder(kind, field, sees=images is not None, is_question=is_question)
        pieces.append(separator + text)
        separator = "\n"
    return "".join(pieces)


def _marked(image: Image, images: list[Image]) -> str:
    if len(images) == MAX_IMAGES:
        raise RequestError(f"The messages have over {MAX_IMAGES:,} images. Send fewer.")
    images.append(image)
    return image_mark(len(images) - 1)


def _text_of_part(part: Json, tools: Mapping[str, Tool], field: str) -> str | None:
    text = part.get("refusal" if part["type"] == "refusal" else "text")
    if isinstance(text, str):  # Clients also use other APIs' types for text, such as input_text.
        return text
    if part["type"] != "tool_reference":
        return None
    name = str(part.get("tool_name"))
    tool = tools.get(name)
    definition = "\n" + as_json(tool.shown, field) if tool and tool.deferred else ""
    return f"The tool {name} can now be called.{definition}"


def _placeholder(kind: str, field: str, *, sees: bool, is_question: bool) -> str:
    what = "image" if "image" in kind else kind[:40]
    readable = "text and images" if sees else "text"
    problem = f"{field} has a part of type {what}, but this model reads only {readable}. Leave it out"
    reason = f"this model reads only {readable}"
    if what == "image" and sees:
        problem = f"{field} refers to an image, and Outcrop fetches nothing. Send the image itself, in base64"
        reason = "only its address was sent"
    elif what == "image":
        problem += ", or load a vision tower with --mmproj"
    if is_question:
        raise RequestError(f"{problem}.")
    return f"[{what} left out: {reason}]"


def _call(call: object, number: int, tools: Mapping[str, Tool], field: str) -> Message:
    function = call.get("function") if isinstance(call, MAPPING) else None
    if not isinstance(function, MAPPING) or not isinstance(function.get("name"), str):
        raise RequestError(f'{field}.tool_calls must each be like {{"function": {{"name": ..., "arguments": ...}}}}.')
    name = function["name"]
    given = function.get("arguments") or {}
    arguments = given
    if isinstance(given, str):
        try:
            arguments = json.loads(given) if len(given) <= MAX_ARGUMENTS else None
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, MAPPING):  # A call that was cut short must not spoil the rest of its conversation.
        arguments = {"incomplete_arguments": given}
    if name in tools:
        arguments = tools[name].tidy(arguments)
    # Clients' ids vary, and Mistral's templates take only nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _set_reasoning(message: Message, reasoning: str, syntax: ReasoningSyntax | None) -> None:
    """Some clients send reasoning back in its tags, at the start of the text."""
    tagged = syntax.split(message["content"]) if syntax else None
    if tagged:
        reasoning = reasoning or tagged[0]
        message["content"] = tagged[1]
    # Without this field, Qwen's templates take all that comes before a closer in the text for reasoning, and drop it.
    if reasoning or (syntax and syntax.closer in message["content"]):
        message["reasoning_content"] = reasoning


def _question(messages: list[Json]) -> int | None:
    """The place of the user message that is to be answered now. One that follows results only carries their images."""
    spoken = [place for place, message in enumerate(messages) if message["role"] not in ("system", "developer")]
    roles = [messages[place]["role"] for place in spoken[-2:]]
    return spoken[-1] if roles[-1:] == ["user"] and roles != ["tool", "user"] else None


def _insert_result(tidied: list[Message], result: Message) -> None:
    """Most templates show no ids, which leaves the model only the order. So results take their calls' order."""
    place = len(tidied)
    lowest = max(place - MAX_REORDERED, 0)
    while place > lowest and tidied[place - 1]["role"] == "tool":
        if tidied[place - 1]["tool_call_id"] <= result["tool_call_id"]:
            break
        place -= 1
    tidied.insert(place, result)


def tidy(
    messages: Iterable[Json],
    tools: Mapping[str, Tool],
    template_source: str,
    syntax: ReasoningSyntax | None,
    images: list[Image] | None = None,
) -> list[Message]:
    """Content as text, calls with parsed arguments, results in their calls' order, and one leading system message.

    For a model that sees, `images` receives the images, whose marks stand in the text.
    """
    messages = list(messages) if isinstance(messages, Iterable) else []
    if not messages or not all(isinstance(m, MAPPING) and isinstance(m.get("role"), str) for m in messages):
        raise RequestError('Messages must be a list like [{"role": "user", "content": "Hello"}].')
    question = _question(messages)
    tidied: list[Message] = []
    call_ids: dict[str, str] = {}  # This maps the client's ids to ours.
    call_count = 0
    for place, given in enumerate(messages):
        field = f"messages[{place}]"
        role = "system" if given["role"] == "developer" else given["role"]
        if role not in ROLES and f"'{role}'" not in template_source and f'"{role}"' not in template_source:
            raise RequestError(f"{field} has the role {role!r:.40}. Use one of {', '.join(ROLES)}.")
        content = _text(given.get("content"), tools, field, images, is_question=place == question)
        message = {**given, "role": role, "content": content}
        calls = message.pop("tool_calls", None) or ()
        reasoning = message.pop("reasoning_content", None) or ""
        if not isinstance(calls, list | tuple) or not isinstance(reasoning, str):
            raise RequestError(f"{field} needs a list as its tool_calls, and text as its reasoning_content.")
        if role == "assistant":
            _set_reasoning(message, reasoning, syntax)
            for call in calls:
                ours = _call(call, call_count, tools, field)
                message.setdefault("tool_calls", []).append(ours)
                call_ids[str(call.get("id"))] = ours["id"]
                call_count += 1
        if role == "tool":
            message["tool_call_id"] = call_ids.get(str(given.get("tool_call_id")), UNKNOWN_CALL)
            _insert_result(tidied, message)
        else:
            tidied.append(message)
    leading = next((place for place, message in enumerate(tidied) if message["role"] != "system"), len(tidied))
    if leading > 1:
        content = "\n\n".join(message["content"] for message in tidied[:leading])
        tidied[:leading] = [{**tidied[0], "content": content}]
    return tidied
