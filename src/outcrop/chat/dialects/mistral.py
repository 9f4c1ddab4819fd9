"""Mistral. Its older models write their calls as one JSON list."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import JSON_TAILS, CallSyntax, json_heads
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.markup import ID, NAME
from outcrop.chat.syntax.reasoning import ReasoningSyntax

REASONING = ReasoningSyntax("[THINK]", "[/THINK]")

MISTRAL = Dialect(
    "Mistral",
    REASONING,
    CallSyntax(
        JsonArguments(),
        openers=("[TOOL_CALLS]",),
        heads=(f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]"),
        between="[TOOL_CALLS]",
    ),
)

MISTRAL_LIST = Dialect(
    "Mistral list",
    REASONING,
    CallSyntax(
        JsonArguments(),
        openers=("[TOOL_CALLS]",),
        before="[",
        heads=json_heads("arguments"),
        tails=JSON_TAILS,
        between=", ",
        after="]",
    ),
)
