"""Gemma 4."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.bare_arguments import BareArguments
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.markup import NAME
from outcrop.chat.syntax.reasoning import ReasoningSyntax

GEMMA = Dialect(
    "Gemma 4",
    ReasoningSyntax("<|channel>thought", "<channel|>", padding="\n", false_starts=("<|channel>",), recurs=True),
    CallSyntax(
        BareArguments('<|"|>'),
        openers=("<|tool_call>",),
        heads=(f"call:{NAME}",),
        closer="<tool_call|>",
        between="<|tool_call>",
    ),
    text_before_calls=False,
)
