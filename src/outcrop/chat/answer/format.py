"""What one answer may hold."""

from dataclasses import dataclass
from typing import Literal

from outcrop.chat.conversation import Constraint
from outcrop.chat.dialects.dialect import PLAIN, Dialect
from outcrop.chat.tools import Tool

ReasoningState = Literal["possible", "open", "over"]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """The answer's parser and its mask both follow this. The default is plain text."""

    dialect: Dialect = PLAIN
    reasoning: ReasoningState = "over"  # This is how the prompt leaves it.
    reasoning_budget: int = -1
    begun: str = ""  # The prompt ends with this start of the answer's text.
    tools: tuple[Tool, ...] = ()  # These may be called.
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    constraint: Constraint | None = None

    @property
    def demanded(self) -> bool:
        """Whether the request demands a call or a schema, so that the answer must fit a grammar from its start."""
        return self.tool_choice == "required" or self.constraint is not None
