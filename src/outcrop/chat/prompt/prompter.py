"""From a conversation to a prompt, and to the format of the answer that it asks for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from outcrop.chat.answer.format import AnswerFormat, ReasoningState, ToolChoice
from outcrop.chat.conversation import Conversation, Json
from outcrop.chat.prompt import history
from outcrop.chat.prompt.abilities import find_abilities
from outcrop.chat.prompt.detection import detect
from outcrop.chat.prompt.efforts import EFFORTS, nearest_levels
from outcrop.chat.prompt.fitting import Fitter
from outcrop.chat.prompt.history import Message
from outcrop.chat.prompt.template import RenderedPrompt, Template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.tools import Tool, read_tools
from outcrop.errors import RequestError
from outcrop.images import Image

log = logging.getLogger(__name__)

ENDING_CHARACTERS = 256  # A tag that ends a prompt is looked for in this many.


@dataclass(frozen=True)
class Capabilities:
    """What works with a template, with all that Outcrop adds to it. The names are llama-server's."""

    supports_system_role: bool
    supports_tools: bool
    supports_tool_calls: bool
    supports_parallel_tool_calls: bool
    supports_preserve_reasoning: bool


def _allowed(tools: dict[str, Tool], names: Sequence[str] | None) -> dict[str, Tool]:
    if names is None:
        return tools
    for name in names:
        if name not in tools:
            raise RequestError(f"allowed_tools names {name!r:.80}, which is not in tools. Declare it, or leave it out.")
    return {name: tool for name, tool in tools.items() if name in names}


def _callable_tools(conversation: Conversation, declared: dict[str, Tool]) -> tuple[tuple[Tool, ...], ToolChoice]:
    choice = conversation.tool_choice
    tools = _allowed(declared, conversation.allowed_tools)
    if choice in ("auto", "none") and not declared:
        return (), "auto"
    if choice == "none" or (choice == "auto" and not tools):
        return (), "none"
    if choice == "auto":
        return tuple(tools.values()), "auto"
    if choice == "required" and tools:
        return tuple(tools.values()), "required"
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = str(function.get("name")) if isinstance(function, Mapping) else None
    if name in tools:
        return (tools[name],), "required"
    raise RequestError("tool_choice must be auto or none; or, with tools, required or one of those tools.")


class Prompter:
    """Owns what is known of one template, which it probes when it is built. Any thread may call it."""

    def __init__(self, template: Template, tokenizer: Tokenizer, variables: Json, reasoning_budget: int) -> None:
        """`variables` and `reasoning_budget` are the defaults for every conversation."""
        self._template = template
        self._variables = variables
        self._reasoning_budget = reasoning_budget
        detected = detect(template, tokenizer)
        if detected.unknown:
            log.warning(
                "Outcrop does not know how this model's chat template writes %s, so clients get that as plain text. "
                "If the model knows another format, give its template with --chat-template-file.",
                " and ".join(detected.unknown),
            )
        self.dialect = detected.dialect
        abilities = find_abilities(template)
        self._fitter = Fitter(template, abilities, self.dialect)
        calls = self.dialect.calls
        self.capabilities = Capabilities(
            supports_system_role=abilities.system,
            supports_tools=calls is not None,
            supports_tool_calls=calls is not None,
            supports_parallel_tool_calls=calls is not None and calls.between is not None,
            supports_preserve_reasoning=abilities.past_reasoning and self.dialect.reasoning is not None,
        )

    @cached_property
    def _efforts(self) -> dict[str, str]:
        return nearest_levels(self._template)

    def _budget(self, conversation: Conversation) -> int:
        effort = conversation.reasoning_effort
        budget = conversation.reasoning_budget
        if effort not in (None, *EFFORTS):
            raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}.")
        if budget is not None and (not isinstance(budget, int) or budget < -1):
            raise RequestError(f"reasoning_budget must be a number of tokens, or -1 for no limit, not {budget!r:.40}.")
        if conversation.thinking is False or effort == "none":
            return 0
        return self._reasoning_budget if budget is None else budget

    def _template_variables(self, conversation: Conversation, budget: int) -> dict[str, Any]:
        own = conversation.variables
        if not isinstance(own, Mapping) or not all(isinstance(name, str) for name in own):
            raise RequestError('chat_template_kwargs must be a mapping like {"enable_thinking": False}.')
        variables = {**self._variables, "add_generation_prompt": conversation.add_generation_prompt}
        if budget == 0 or conversation.thinking or conversation.reasoning_effort:
            variables["enable_thinking"] = budget != 0
        if budget != 0 and conversation.reasoning_effort:
            variables["reasoning_effort"] = self._efforts[conversation.reasoning_effort]
        return variables | dict(own)

    def render(self, conversation: Conversation, sees_images: bool = False) -> tuple[RenderedPrompt, AnswerFormat]:
        declared = read_tools(conversation.tools)
        tools, tool_choice = _callable_tools(conversation, declared)
        if tool_choice == "required" and not self.dialect.calls:
            raise RequestError(
                "tool_choice demands a call, but Outcrop does not know how this model's chat template writes one. "
                "Use tool_choice auto, or another template with --chat-template-file."
            )
        budget = self._budget(conversation)
        variables = self._template_variables(conversation, budget)
        images: list[Image] | None = [] if sees_images else None
        messages = history.tidy(conversation.messages, declared, self._template.source, self.dialect.reasoning, images)
        begun = self._take_begun_answer(messages, conversation)
        shown = [tool.shown for tool in declared.values() if not tool.deferred]
        prompt = self._template.render(self._fitter.fit(messages, shown), {"tools": shown or None} | variables)
        said = begun.get("content", "")
        prompt, reasoning = self._begin_answer(prompt, begun.get("reasoning_content", ""), said, budget)
        return replace(prompt, images=images or ()), AnswerFormat(
            dialect=self.dialect,
            reasoning=reasoning,
            reasoning_budget=budget,
            begun=said,
            tools=tools if self.dialect.calls else (),
            tool_choice=tool_choice,
            parallel_calls=bool(conversation.parallel_tool_calls),
            constraint=conversation.constraint,
        )

    def _take_begun_answer(self, messages: list[Message], conversation: Conversation) -> Message:
        """Removes and gives a last message of the assistant's, which is to be continued. Else it is empty."""
        last = messages[-1]
        if len(messages) == 1 or last["role"] != "assistant" or "tool_calls" in last:
            return {}
        if not conversation.add_generation_prompt:
            return {}
        if last["content"] and conversation.constraint:
            field = conversation.constraint.field
            raise RequestError(f"{field} cannot apply to an answer that is already begun. Drop one of them.")
        return messages.pop()

    def _begin_answer(
        self, prompt: RenderedPrompt, thought: str, said: str, budget: int
    ) -> tuple[RenderedPrompt, ReasoningState]:
        """Adds what the assistant has already thought and said, and tells where that leaves its reasoning."""
        tags = self.dialect.reasoning
        quote = self._template.quote
        ending = prompt.text[-ENDING_CHARACTERS:].rstrip()
        if not tags or (ending.endswith(tags.closer) and not tags.text_headers):
            return prompt.followed_by(quote(said)), "over"
        opened = ending.endswith(tags.opener)
        if not opened and not thought and (said or budget != 0 or not tags.text_headers):
            return (prompt.followed_by(tags.before_text + quote(said)), "over") if said else (prompt, "possible")
        opening = "" if opened else tags.opener + tags.padding
        if budget != 0 and not said:
            return prompt.followed_by(opening + quote(thought)), "open"
        closed = opening + quote(thought.strip()) + tags.padding + tags.closer + tags.gap
        if tags.text_headers and not said:  # A call may still come in place of text.
            return prompt.followed_by(closed), "possible"
        return prompt.followed_by(closed + tags.before_text + quote(said)), "over"
