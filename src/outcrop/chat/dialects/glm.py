"""GLM-4.5 and later. The tool's name follows the opener with no tag of its own."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.markup import NAME
from outcrop.chat.syntax.raw_strings import Tags
from outcrop.chat.syntax.reasoning import THINK_TAGS
from outcrop.chat.syntax.tagged_arguments import TaggedArguments

GLM = Dialect(
    "GLM",
    THINK_TAGS,
    CallSyntax(
        TaggedArguments(Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", end="</tool_call>")),
        openers=("<tool_call>",),
        heads=(NAME,),
        between="<tool_call>",
    ),
)
