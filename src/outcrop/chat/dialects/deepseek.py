"""DeepSeek's markup language, DSML. One block holds all of a turn's calls, and each release spells it anew."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.markup import NAME
from outcrop.chat.syntax.raw_strings import Tags
from outcrop.chat.syntax.reasoning import THINK_TAGS
from outcrop.chat.syntax.tagged_arguments import TaggedArguments

DSML = "\uff5cDSML\uff5c"  # This is one token, with full-width bars.


def _dialect(name: str, prefix: str, block: str) -> Dialect:
    """`prefix` starts the name of every tag."""
    tags = Tags(
        before_key=f'<{prefix}parameter name="',
        after_key='" string="true">',
        after_json_key='" string="false">',
        after_value=f"</{prefix}parameter>",
        end=f"</{prefix}invoke>",
    )
    calls = CallSyntax(
        TaggedArguments(tags),
        gap="\n\n",
        openers=(f"<{prefix}{block}>",),
        heads=(f'\n<{prefix}invoke name="{NAME}">\n',),
        between="",
        after=f"\n</{prefix}{block}>",
    )
    return Dialect(name, THINK_TAGS, calls)


DEEPSEEK_V3_2 = _dialect("DeepSeek V3.2", DSML, "function_calls")
DEEPSEEK_V4 = _dialect("DeepSeek V4", DSML, "tool_calls")
DEEPSEEK_V4_1 = _dialect("DeepSeek V4.1", DSML + " ", "calls")
