"""Rewrites a history into one that a template takes and shows whole, so that any client's history renders."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from outcrop.chat.conversation import Json
from outcrop.chat.dialects import TAUGHT
from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.prompt.abilities import Abilities
from outcrop.chat.prompt.history import Message
from outcrop.chat.prompt.template import Template, Verbatim
from outcrop.chat.tools import as_json

NO_RESULT = "[This call has no result.]"


def _as_result_text(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _without_text_before_calls(messages: list[Message]) -> list[Message]:
    """Since the last question such text joins the reasoning. Before that the reasoning goes, as it would anyway."""
    question = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=-1)
    fitted = list(messages)
    for place, message in enumerate(messages):
        if "tool_calls" not in message or not message["content"]:
            continue
        fitted[place] = {key: value for key, value in message.items() if key != "reasoning_content"}
        if place > question:
            reasoning = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
            fitted[place] |= {"content": "", "reasoning_content": reasoning}
    return fitted


class Fitter:
    """Changes only what its template cannot do, and each message only by those next to it, so that prompts stay cached.

    It holds no state, and any thread may call it.
    """

    def __init__(self, template: Template, abilities: Abilities, dialect: Dialect) -> None:
        self._quote = template.quote
        self._able = abilities
        self._dialect = dialect
        self._names_opener = dialect.calls is None or dialect.calls.openers[0] in template.source

    def fit(self, messages: list[Message], tools: Sequence[Json]) -> list[Message]:
        """`messages` are as `history.tidy` gives them, and `tools` are those that the model is shown."""
        if not self._able.user_after_call and self._able.calls:
            messages = list(self._with_missing_results(messages))
        if not self._dialect.text_before_calls:
            messages = _without_text_before_calls(messages)
        runs: list[list[Message]] = []  # The messages of each run become one.
        for given in messages:
            for message, joins in self._fitted(given, runs[-1][-1] if runs else None):
                if joins:
                    runs[-1].append({**message, "role": runs[-1][0]["role"]})
                else:
                    runs.append([message])
        fitted = list(map(self._joined, runs))
        if tools:
            self._teach(fitted, tools)
        self._open_with_user(fitted)
        return list(map(self._with_reasoning_field, fitted))

    def _with_reasoning_field(self, message: Message) -> Message:
        if not self._dialect.reasoning or "reasoning_content" not in message:
            return message
        return message | {self._dialect.reasoning.field: message["reasoning_content"]}

    def _with_missing_results(self, messages: list[Message]) -> Iterator[Message]:
        """A user who interrupts an agent leaves its calls unanswered."""
        yield messages[0]
        for previous, message in pairwise(messages):
            if message["role"] != "tool":
                for call in previous.get("tool_calls", ()):
                    yield {"role": "tool", "content": NO_RESULT, "tool_call_id": call["id"]}
            yield message

    def _fitted(self, message: Message, previous: Message | None) -> Iterable[tuple[Message, bool]]:
        """What stands for a message, and whether each of those joins the message before it."""
        able = self._able
        role = message["role"]
        before = previous["role"] if previous else None
        if role == "assistant":
            return self._fitted_assistant(message, previous)
        if role == "tool":
            follows_call = before == "tool" or (previous is not None and "tool_calls" in previous)
            if able.results and (follows_call or able.result_without_call):
                return [(message, False)]
            return [(_as_result_text(message), before == "user")]
        if role == "system" and previous and not able.later_system:
            # As a turn of its own it would count as a new question, and some templates drop reasoning before one.
            return [({**message, "role": "user"}, before in ("user", "tool"))]
        if role == "user":
            joins = (before == "user" and not able.two_users) or (before == "tool" and not able.user_after_result)
            return [(message, joins)]
        return [(message, False)]

    def _fitted_assistant(self, message: Message, previous: Message | None) -> Iterable[tuple[Message, bool]]:
        able = self._able
        calls = message.get("tool_calls", ())
        if not calls and not message["content"] and not able.empty_assistant:
            return []
        follows_text = previous is not None and previous["role"] == "assistant" and "tool_calls" not in previous
        joins = follows_text and not able.two_assistants and not (calls and able.calls)
        if calls and not able.calls:
            return [(self._with_written_calls(message), joins)]
        if len(calls) > 1 and self._dialect.calls and self._dialect.calls.between is None:
            later = [({"role": "assistant", "content": "", "tool_calls": [call]}, False) for call in calls[1:]]
            return [({**message, "tool_calls": calls[:1]}, joins), *later]
        return [(message, joins)]

    def _with_written_calls(self, message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        named = [(function["name"], as_json(function["arguments"], "arguments")) for function in functions]
        said = self._quoted(message["content"])
        return {"role": "assistant", "content": Verbatim("\n".join(filter(None, [said, self._written(named)])))}

    def _written(self, calls: list[tuple[str, str]]) -> str:
        syntax = self._dialect.calls or TAUGHT.calls
        assert syntax
        return syntax.openers[0] + self._quote(syntax.write(calls))

    def _quoted(self, content: str) -> str:
        return content if isinstance(content, Verbatim) else self._quote(content)

    def _joined(self, run: list[Message]) -> Message:
        """The first message's fields count, and the last one's calls."""
        if len(run) == 1:
            return run[0]
        content = "\n\n".join(self._quoted(message["content"]) for message in run if message["content"])
        return {**run[-1], **run[0], "content": Verbatim(content)}

    def _teach(self, messages: list[Message], tools: Sequence[Json]) -> None:
        """Lists the tools and says how to call them, where the template does not, or only in its own system message."""
        able = self._able
        has_system = bool(messages) and messages[0]["role"] == "system"
        if able.tools and (able.calls or (self._names_opener and not has_system)):
            return
        lesson = ""
        if not able.tools:
            lesson = self._quote("\n".join(["These are your tools:", *(as_json(tool, "tools") for tool in tools), ""]))
        if self._dialect.calls and not able.calls:
            lesson += "When a tool is needed, respond with " + self._written([("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        taught = {"role": "system", "content": Verbatim(lesson)}
        if has_system:
            messages[0] = self._joined([messages[0], taught])
        else:
            messages.insert(0, taught)

    def _open_with_user(self, messages: list[Message]) -> None:
        """A history that an agent has compacted may start with the assistant, or have no user message at all."""
        able = self._able
        if not messages:
            messages.append({"role": "user", "content": ""})
        first = 1 if messages[0]["role"] == "system" else 0
        starts_with_user = first < len(messages) and messages[first]["role"] == "user"
        shows_system = able.system and (able.system_before_result or messages[-1]["role"] != "tool")
        if first and not shows_system:
            as_user = {**messages[0], "role": "user"}
            opening = [as_user, messages[1]] if starts_with_user else [as_user]
            messages[: len(opening)] = [self._joined(opening)]
            return
        # Qwen's templates do not count a user message that is only a tool's result.
        questions = (m for m in messages if m["role"] == "user" and not m["content"].startswith("<tool_response>"))
        lacks_question = next(questions, None) is None and not able.no_user
        if starts_with_user and not able.two_users:
            return
        if lacks_question or (not starts_with_user and not able.assistant_first):
            messages.insert(first, {"role": "user", "content": ""})
