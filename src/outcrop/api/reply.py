"""A whole answer, put together from its chunks."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from outcrop.api.generation import Chunk, FinishReason
from outcrop.chat.conversation import CallDelta
from outcrop.engine.request import Timings
from outcrop.errors import OutcropError


@dataclass(frozen=True)
class ToolCall:
    """A call that the model has finished."""

    id: str
    name: str
    arguments: dict[str, Any]


class CallAssembler:
    """Holds the deltas of the call that is open. One thread may use it."""

    def __init__(self) -> None:
        self._deltas: list[CallDelta] = []

    def feed(self, deltas: Iterable[CallDelta]) -> Iterator[ToolCall]:
        """Gives the calls that these close. A call that was cut short is never given."""
        for delta in deltas:
            if delta.name is not None:
                self._deltas = []
            self._deltas.append(delta)
            if delta.closed:
                first = self._deltas[0]
                arguments = json.loads("".join(each.arguments for each in self._deltas), strict=False)
                yield ToolCall(first.id or "", first.name or "", arguments)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An answer that has ended. One that was cancelled has what had been read of it, and no timings."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: FinishReason | Literal["cancelled"]
    timings: Timings | None
    _schema: type[BaseModel] | None = field(default=None, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to be appended to the messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message

    @property
    def parsed(self) -> Any:
        """The text as an instance of the class that was given as `json_schema`, or else as plain JSON."""
        if self.finish_reason != "eos":
            raise OutcropError(f"The answer is not whole JSON, since it ended with {self.finish_reason!r}.")
        try:
            return self._schema.model_validate_json(self.text) if self._schema else json.loads(self.text)
        except (ValidationError, json.JSONDecodeError) as error:
            raise OutcropError(f"The answer does not fit json_schema: {error}") from error


def assemble(chunks: list[Chunk], schema: type[BaseModel] | None) -> Reply:
    last = chunks[-1] if chunks else Chunk()
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=tuple(CallAssembler().feed(delta for chunk in chunks for delta in chunk.tool_calls)),
        finish_reason=last.finish_reason or "cancelled",
        timings=last.timings,
        _schema=schema,
    )
