"""gpt-oss. Its answer is a run of messages, each on a channel: reasoning, text, or one call that ends the turn."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.markup import NAME
from outcrop.chat.syntax.reasoning import ReasoningSyntax

RECIPIENT = f" to=functions.{NAME}"
CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
ADDRESSES = [address for channel in CHANNELS for address in (channel + RECIPIENT, RECIPIENT + channel)]
CONTENT_TYPES = (" <|constrain|>json", " json", " code", "")

HARMONY = Dialect(
    "gpt-oss",
    ReasoningSyntax(
        opener="<|channel|>analysis<|message|>",
        closer="<|end|><|start|>assistant",
        text_headers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        field="thinking",
    ),
    CallSyntax(
        JsonArguments(),
        openers=("",),
        heads=tuple(f"{address}{kind}<|message|>" for address in ADDRESSES for kind in CONTENT_TYPES),
    ),
    text_before_calls=False,
)
