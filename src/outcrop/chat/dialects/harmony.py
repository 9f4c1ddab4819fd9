"""gpt-oss. Its answer is a run of messages, each on a channel: reasoning, text, or one call that ends the turn."""

from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.markup import ID, NAME
from outcrop.chat.syntax.reasoning import ReasoningSyntax

RECIPIENT = f" to=functions.{NAME}"
CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
ADDRESSES = [address for channel in CHANNELS for address in (channel + RECIPIENT, RECIPIENT + channel)]
ADDRESSES.append(CHANNELS[0] + RECIPIENT + CHANNELS[0])  # The model sometimes names the channel twice.
CONTENT_TYPES = (" <|constrain|>json", " json", " code", "", f" <|constrain|>{ID}")

HARMONY = Dialect(
    "gpt-oss",
    ReasoningSyntax(
        opener="<|channel|>analysis<|message|>",
        closer="<|end|><|start|>assistant",
        text_headers=(
            "<|channel|>final<|message|>",
            f"<|channel|>final <|constrain|>{ID}<|message|>",
            "<|channel|>final json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        false_starts=(CHANNELS[0], f"{CHANNELS[0]} to=assistant"),
        field="thinking",
    ),
    CallSyntax(
        JsonArguments(),
        openers=("",),
        heads=tuple(f"{address}{kind}<|message|>" for address in ADDRESSES for kind in CONTENT_TYPES),
    ),
    text_before_calls=False,
)
