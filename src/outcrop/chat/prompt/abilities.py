"""Finds out what a template does by itself, by rendering small conversations with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outcrop.chat.conversation import Json
from outcrop.chat.prompt.template import Template
from outcrop.chat.tools import Tool
from outcrop.errors import OutcropError

NEEDLE = "outcrop_needle"  # No template has this word of its own.
TEXT = "outcrop text"
ARGUMENTS = {"text": TEXT, "count": 2}
PROPERTIES = {"text": {"type": "string", "description": "d"}, "count": {"type": "integer", "description": "d"}}
TOOL = Tool("outcrop_tool", "d", {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)})

QUESTION = {"role": "user", "content": "outcrop_question"}
ANSWER = {"role": "assistant", "content": "outcrop_answer"}
FUNCTION = {"name": TOOL.name, "arguments": ARGUMENTS}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "content": "outcrop_result", "tool_call_id": "call00000"}


def probe(template: Template, messages: Sequence[Json], **variables: Any) -> str:
    """What the template makes of these messages, or nothing if it refuses them or is broken."""
    try:
        return template.render(messages, variables).text
    except OutcropError:
        return ""


@dataclass(frozen=True)
class Abilities:
    """Each field tells whether the template takes that thing, and shows it to the model."""

    system: bool
    system_before_result: bool  # It still shows the system message when a result comes last.
    later_system: bool  # It shows one in its place.
    tools: bool
    calls: bool
    results: bool
    past_reasoning: bool
    two_users: bool
    two_assistants: bool
    empty_assistant: bool
    assistant_first: bool
    no_user: bool
    user_after_result: bool
    user_after_call: bool
    result_without_call: bool


def find_abilities(template: Template) -> Abilities:
    lists_tools = TOOL.name in probe(template, [QUESTION], tools=[TOOL.shown])
    # Some templates fail without a list of tools.
    variables = {} if probe(template, [QUESTION]) else {"tools": [TOOL.shown]}

    def rendered(*messages: Json) -> str:
        return probe(template, messages, **variables)

    def shows(*messages: Json) -> bool:
        return NEEDLE in rendered(*messages)

    system = {"role": "system", "content": NEEDLE}
    user = {"role": "user", "content": NEEDLE}
    assistant = {"role": "assistant", "content": NEEDLE}
    result = RESULT | {"content": NEEDLE}
    tool_round = rendered(QUESTION, CALL, result)
    has_calls = TEXT in tool_round
    opening = [{"role": "system", "content": "s"}] if shows(system, QUESTION) else []
    # Templates that list tools in the first user message would take whatever comes first for that.
    with_tools = probe(template, [*opening, CALL, result], tools=[TOOL.shown])
    return Abilities(
        system=bool(opening),
        system_before_result=shows(system, QUESTION, CALL, RESULT),
        later_system=NEEDLE in rendered(QUESTION, ANSWER, system).partition(ANSWER["content"])[2],
        tools=lists_tools,
        calls=has_calls,
        results=NEEDLE in tool_round and (lists_tools or has_calls),
        past_reasoning=shows(QUESTION, ANSWER | {"reasoning_content": NEEDLE}, QUESTION),
        two_users=shows(QUESTION, user),
        two_assistants=shows(QUESTION, ANSWER, assistant, QUESTION),
        empty_assistant=shows(QUESTION, ANSWER | {"content": ""}, user),
        assistant_first=shows(*opening, assistant, QUESTION) and (TEXT in with_tools or not has_calls),
        no_user=bool(rendered(*opening, ANSWER)) and (not opening or shows(system)),
        user_after_result=shows(QUESTION, CALL, RESULT, user),
        user_after_call=shows(QUESTION, CALL, user),
        result_without_call=shows(QUESTION, result),
    )
