"""What an answer may hold."""

from dataclasses import dataclass
from typing import Literal

from outcrop.chat import formats
from outcrop.chat.conversation import Constraint
from outcrop.chat.tools import Tool


@dataclass(frozen=True)
class Thoughts:
    opener: str = "<think>"
    closer: str = "</think>"
    pad: str = "\n"  # inside each tag, and twice after the closing one


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer may hold. Its parser and its guide both follow this. The default is plain text."""

    thoughts: Thoughts = Thoughts()
    reasoning: Literal["possible", "open", "over"] = "over"  # at the end of the prompt
    budget: int = -1
    format: formats.Format = formats.QWEN_JSON
    tools: tuple[Tool, ...] = ()  # those that may be called
    choice: Literal["auto", "none", "required"] = "auto"
    parallel: bool = True
    constraint: Constraint | None = None
