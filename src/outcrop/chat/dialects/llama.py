"""Llama 3. A call is the whole answer, and usually has no opener."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import JSON_TAILS, CallSyntax, json_heads
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.markup import NAME

LLAMA = Dialect(
    "Llama 3",
    calls=CallSyntax(
        JsonArguments(),
        openers=("", "<|python_tag|>"),
        heads=(*json_heads("parameters"), f'{{"type": "function", "name": "{NAME}", "parameters": '),
        tails=JSON_TAILS,
    ),
)
