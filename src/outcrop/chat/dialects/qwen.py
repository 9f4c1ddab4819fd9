"""Qwen, and the many families that took over its formats: Hermes, Granite 4, Nemotron and others."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import JSON_TAILS, CallSyntax, json_heads
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.markup import NAME
from outcrop.chat.syntax.raw_strings import Tags
from outcrop.chat.syntax.reasoning import THINK_TAGS
from outcrop.chat.syntax.tagged_arguments import TaggedArguments

QWEN_XML = Dialect(
    "Qwen XML",
    THINK_TAGS,
    CallSyntax(
        TaggedArguments(Tags("<parameter=", ">", "</parameter>", end="</function>", frame="\n")),
        openers=("<tool_call>",),
        heads=(f"\n<function={NAME}>\n",),
        closer="\n</tool_call>",
        between="\n<tool_call>",
    ),
)

QWEN_JSON = Dialect(
    "Qwen JSON",
    THINK_TAGS,
    CallSyntax(
        JsonArguments(),
        openers=("<tool_call>",),
        heads=tuple("\n" + head for head in json_heads("arguments")),
        tails=JSON_TAILS,
        closer="\n</tool_call>",
        between="\n<tool_call>",
    ),
)
