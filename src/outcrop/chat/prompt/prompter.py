"""From a conversation to a prompt: finds out what a template can do, and makes up for what it cannot."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from outcrop.chat import formats
from outcrop.chat.answer.format import AnswerFormat, Thoughts
from outcrop.chat.conversation import Conversation, Json
from outcrop.chat.prompt import history
from outcrop.chat.prompt.history import Message
from outcrop.chat.prompt.template import RenderedPrompt, Template, Verbatim
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.tools import Tool, as_json, read_tools
from outcrop.errors import RequestError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PROBE = "outcrop_probe"


@dataclass(frozen=True)
class Abilities:
    """What a template does by itself."""

    tools: bool  # it lists them
    calls: bool  # it shows past ones
    notes: bool  # it shows a later system message in its place
    repeats: bool  # it lets a role speak twice in a row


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


def _choose(choice: str | Json, tools: dict[str, Tool]) -> tuple[tuple[Tool, ...], Literal["auto", "none", "required"]]:
    if choice == "auto" or (choice == "none" and not tools):
        return tuple(tools.values()), "auto"
    if choice == "none":
        return (), "none"
    if choice == "required" and tools:
        return tuple(tools.values()), "required"
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if isinstance(function, Mapping) and (tool := tools.get(str(function.get("name")))):
        return (tool,), "required"
    raise RequestError("tool_choice must be auto or none; or, with tools, required or one of those tools.")


class Prompter:
    def __init__(self, template: Template, tokenizer: Tokenizer, variables: Json, budget: int) -> None:
        self._template, self._variables, self._budget = template, variables, budget
        self.format = formats.detect(template.source)
        self._thoughts = Thoughts("[THINK]", "[/THINK]", "") if "[THINK]" in template.source else Thoughts()
        self._thinks = self._thoughts.opener in template.source or self._thoughts.opener in tokenizer.special

    def _probe(self, *messages: Json, **variables: Any) -> str:
        """What the template makes of a question and these messages, or nothing if it refuses them."""
        try:
            opening = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
            return self._template.render([*opening, *messages], variables).text
        except RequestError:
            return ""

    @cached_property
    def _able(self) -> Abilities:
        call = {"id": "call00000", "type": "function", "function": {"name": PROBE, "arguments": {}}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        noted = self._probe({"role": "assistant", "content": "ANSWER"}, {"role": "system", "content": PROBE})
        return Abilities(
            tools=PROBE in self._probe(tools=[Tool(PROBE, "d", {"type": "object", "properties": {}}).shown]),
            calls=PROBE in self._probe(called, {"role": "tool", "content": "r", "tool_call_id": call["id"]}),
            notes=PROBE in noted.partition("ANSWER")[2],
            repeats=PROBE in self._probe({"role": "user", "content": PROBE}),
        )

    @cached_property
    def capabilities(self) -> Capabilities:
        thought = {"role": "assistant", "content": "a", "reasoning_content": PROBE}
        return Capabilities(
            supports_system_role=bool(self._probe()),
            supports_tools=True,
            supports_tool_calls=True,
            supports_parallel_tool_calls=self.format.between is not None,
            supports_preserve_reasoning=PROBE in self._probe(thought, {"role": "user", "content": "q"}),
        )

    @cached_property
    def _efforts(self) -> dict[str, str]:
        """For each effort, the next higher that the template takes, or else its highest."""
        taken = [effort for effort in EFFORTS[1:] if self._probe(reasoning_effort=effort)] or list(EFFORTS)
        return {e: next((t for t in EFFORTS[rank:] if t in taken), taken[-1]) for rank, e in enumerate(EFFORTS)}

    def _controls(self, conversation: Conversation) -> tuple[dict[str, Any], int]:
        """The template's variables, and the reasoning budget."""
        effort, thinking, budget = conversation.reasoning_effort, conversation.thinking, conversation.reasoning_budget
        if effort not in (None, *EFFORTS):
            raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}.")
        if budget is not None and (not isinstance(budget, int) or budget < -1):
            raise RequestError(f"reasoning_budget must be a number of tokens, or -1 for no limit, not {budget!r:.40}.")
        own = conversation.variables
        if not isinstance(own, Mapping) or not all(isinstance(name, str) for name in own):
            raise RequestError('chat_template_kwargs must be a mapping like {"enable_thinking": False}.')
        if thinking is False or effort == "none":
            budget = 0
        elif budget is None:
            budget = self._budget
        variables = dict(self._variables)
        if not budget or thinking or effort:
            variables["enable_thinking"] = bool(budget)
        if budget and effort:
            variables["reasoning_effort"] = self._efforts[effort]
        return variables | dict(own), budget

    def _teach(self, messages: list[Message], tools: list[Json]) -> None:
        """Says how to call tools, where a template that writes no calls does not, or only in its own system message."""
        has_system, lists = messages[0]["role"] == "system", self._able.tools
        if lists and (self._able.calls or not has_system):
            return
        listed = "\n".join(["These are your tools:", *(as_json(tool, "tools") for tool in tools), ""]) * (not lists)
        example = self.format.openers[0] + self.format.write([("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        own = messages[0]["content"] + "\n\n" if has_system else ""
        lesson = f"{self._template.quote(own + listed)}When a tool is needed, respond with {example}"
        messages[:has_system] = [{"role": "system", "content": Verbatim(lesson)}]

    def _fitted(self, messages: list[Message]) -> Iterator[tuple[Message, bool]]:
        """Each message in a form that the template shows, and whether it must join the one before, if that can be."""
        able, previous = self._able, None
        for place, message in enumerate(messages):
            role, calls, joins = message["role"], message.get("tool_calls", ()), False
            if role == "system" and place and not able.notes:
                # As a turn of its own it would count as a new question, and some templates drop reasoning before one.
                role, joins = "tool" if previous == "tool" else "user", True
                message = {**message, "role": role}
            elif role == "tool" and not able.tools:
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                role, joins, message = "user", True, {"role": "user", "content": result}
            elif calls and not able.calls:
                named = [(c["function"]["name"], as_json(c["function"]["arguments"], "arguments")) for c in calls]
                said, written = map(self._template.quote, (message["content"], self.format.write(named)))
                message = {
                    "role": role,
                    "content": Verbatim(said + "\n" * bool(said) + self.format.openers[0] + written),
                }
            elif calls and self.format.between is None:
                yield from (({**message, "tool_calls": [call]}, False) for call in calls[:-1])
                message = {**message, "tool_calls": calls[-1:]}
            yield message, role == previous and (joins or (role == "user" and not able.repeats))
            previous = role

    def _fit(self, messages: list[Message]) -> list[Message]:
        turns = list[list[Message]]()
        for message, joins in self._fitted(messages):
            if not joins:
                turns.append([])
            turns[-1].append(message)
        return [{**t[0], "content": "\n\n".join(m["content"] for m in t)} if t[1:] else t[0] for t in turns]

    def render(self, conversation: Conversation) -> tuple[RenderedPrompt, AnswerFormat]:
        tools = read_tools(conversation.tools)
        callable_tools, choice = _choose(conversation.tool_choice, _allowed(tools, conversation.allowed_tools))
        variables, budget = self._controls(conversation)
        messages = history.tidy(conversation.messages, tools, self._template.source)
        continues = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        begun = messages.pop() if continues and conversation.add_generation_prompt else {}
        if begun.get("content") and conversation.constraint:
            raise RequestError(
                f"{conversation.constraint.field} cannot apply to an answer that is already begun. Drop one of them."
            )
        messages = self._fit(messages)
        if shown := [tool.shown for tool in tools.values() if not tool.deferred]:
            self._teach(messages, shown)
        given = {"tools": shown or None, "add_generation_prompt": conversation.add_generation_prompt}
        prompt = self._template.render(messages, given | variables)
        prompt, reasoning = self._begin(prompt, begun.get("reasoning_content", ""), begun.get("content", ""), budget)
        parallel = bool(conversation.parallel_tool_calls)
        return prompt, AnswerFormat(
            self._thoughts, reasoning, budget, self.format, callable_tools, choice, parallel, conversation.constraint
        )

    def _begin(
        self, prompt: RenderedPrompt, thought: str, said: str, budget: int
    ) -> tuple[RenderedPrompt, Literal["possible", "open", "over"]]:
        """Adds what the assistant has already thought and said, and tells where that leaves its reasoning."""
        tags, quote, ending = self._thoughts, self._template.quote, prompt.text[-64:].rstrip()
        if said.startswith(tags.opener):
            thought, _, said = said.removeprefix(tags.opener).partition(tags.closer)
            thought, said = thought.lstrip() or tags.pad, said.lstrip()
        opened = ending.endswith(tags.opener)
        if not self._thinks or ending.endswith(tags.closer) or (said and not thought and not opened):
            return prompt.followed_by(quote(said)), "over"
        if not opened and not thought:
            return prompt, "possible"
        more = (tags.opener + tags.pad) * (not opened)
        if budget and not said:
            return prompt.followed_by(more + quote(thought)), "open"
        closing = tags.pad + tags.closer + 2 * tags.pad
        return prompt.followed_by(more + quote(thought.strip()) + closing + quote(said)), "over"
