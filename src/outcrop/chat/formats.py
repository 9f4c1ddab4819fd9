"""How each family of models writes its tool calls. The parser, grammars and history all read this table."""

from dataclasses import dataclass

NAME, ID = "\0", "\1"  # where a pattern has the tool's name, and an id that the model made up

# Qwen's XML arguments. A value is framed by one newline at each end.
KEY, VALUE_END, ARGUMENTS_END = "<parameter=", "</parameter>\n", "</function>"


@dataclass(frozen=True)
class Format:
    """Calls are `opener before (head arguments tail between ...) after`. Of alternatives, the first is the usual."""

    sign: str  # a template that has this text uses this format
    openers: tuple[str, ...]  # an empty one: calls are unmarked, so they only count at the start of an answer
    heads: tuple[str, ...]
    tails: tuple[str, ...]
    between: str | None  # None: one call a turn
    before: str = ""
    after: str = ""
    xml: bool = False

    def write(self, calls: list[tuple[str, str]]) -> str:
        """What follows the opener, for names and their arguments in JSON."""
        written = (self.heads[0].replace(NAME, name) + arguments + self.tails[0] for name, arguments in calls)
        return self.before + (self.between or "").join(written) + self.after


_HEAD = f'{{"name": "{NAME}", "arguments": '
_LLAMA = f'"name": "{NAME}", "parameters": '
_TAG, _MISTRAL = "<tool_call>", "[TOOL_CALLS]"

QWEN_XML = Format(KEY, (_TAG,), (f"\n<function={NAME}>\n",), ("\n</tool_call>",), "\n" + _TAG, xml=True)
QWEN_JSON = Format(_TAG, (_TAG,), ("\n" + _HEAD,), ("}\n</tool_call>",), "\n" + _TAG)
GRANITE = Format("<|tool_call|>", ("<|tool_call|>", _TAG), (_HEAD,), ("}",), ", ", "[", "]")
MISTRAL = Format("[ARGS]", (_MISTRAL,), (f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]"), ("",), _MISTRAL)
MISTRAL_LIST = Format(_MISTRAL, (_MISTRAL,), (_HEAD,), ("}", f', "id": "{ID}"}}'), ", ", "[", "]")
LLAMA = Format("ipython", ("", "<|python_tag|>"), ("{" + _LLAMA, '{"type": "function", ' + _LLAMA), ("}",), None)


def detect(template: str) -> Format:
    """A model whose template has none of these is taught Qwen's JSON form."""
    return next(
        (each for each in (QWEN_XML, GRANITE, MISTRAL, MISTRAL_LIST, LLAMA) if each.sign in template), QWEN_JSON
    )
