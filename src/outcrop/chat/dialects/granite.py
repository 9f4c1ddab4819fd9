"""Granite 3. It often spells its opener in plain tokens, without the bars."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import JSON_TAILS, CallSyntax, json_heads
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.reasoning import THINK_TAGS

GRANITE = Dialect(
    "Granite 3",
    THINK_TAGS,
    CallSyntax(
        JsonArguments(),
        openers=("<|tool_call|>", "<tool_call>"),
        before="[",
        heads=json_heads("arguments"),
        tails=JSON_TAILS,
        between=", ",
        after="]",
    ),
)
