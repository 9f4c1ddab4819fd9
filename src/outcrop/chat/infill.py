"""Prompts for filling a gap in a file, in the order prefix, suffix, middle."""

from collections.abc import Sequence
from dataclasses import dataclass

from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import RequestError

# By GGUF's names for them: the usual texts of each token, for files that do not give its id.
TOKENS = {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>"),
    "fim_sep": ("<|file_sep|>", "<file_sep>"),
    "fim_rep": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "fim_pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
}


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str
    start: str = ""  # The gap begins with this text, which the model continues.
    other_files: Sequence[tuple[str, str]] = ()  # Each is a name and a text.


def _markers(tokenizer: Tokenizer) -> dict[str, int]:
    found = {name: tokenizer.special[t] for name, texts in TOKENS.items() for t in texts if t in tokenizer.special}
    return found | {name: token for name, token in tokenizer.named.items() if name in TOKENS}


def endings(tokenizer: Tokenizer) -> frozenset[int]:
    """A model that goes on to another file, or pads, has filled the gap."""
    return frozenset(token for name, token in _markers(tokenizer).items() if name in ("fim_sep", "fim_rep", "fim_pad"))


def encode(tokenizer: Tokenizer, gap: Gap) -> list[int]:
    markers = _markers(tokenizer)
    if not markers.keys() >= {"fim_pre", "fim_suf", "fim_mid"}:
        raise RequestError("This model has no fill-in-the-middle tokens. Use one that was trained for it.")
    extra = gap.other_files
    parts = [("fim_rep", "project\n")] if extra and "fim_rep" in markers and "fim_sep" in markers else []
    parts += [("fim_sep", f"{name}\n{text}\n") for name, text in extra]
    parts += [("fim_sep", "file\n")] if extra and "fim_sep" in markers else []
    ids = tokenizer.opening.copy()
    for marker, text in [*parts, ("fim_pre", gap.prefix + gap.start), ("fim_suf", gap.suffix), ("fim_mid", "")]:
        ids += [markers[marker]] if marker in markers else []
        ids += tokenizer.encode(text, parse_special=False)
    return ids
