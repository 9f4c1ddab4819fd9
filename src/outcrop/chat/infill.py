"""Prompts for filling a gap in a file, in the order prefix, suffix, middle."""

from collections.abc import Sequence
from dataclasses import dataclass

from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import RequestError

# By GGUF's names for them: the usual texts of each token, for files that do not give its id.
TOKENS = {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<|code_prefix|>", "<\uff5cfim▁begin\uff5c>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<|code_suffix|>", "<\uff5cfim▁hole\uff5c>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<|code_middle|>", "<\uff5cfim▁end\uff5c>"),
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
    special = tokenizer.special
    found = {name: special[text] for name, texts in TOKENS.items() for text in texts if text in special}
    return found | {name: token for name, token in tokenizer.named.items() if name in TOKENS}


def endings(tokenizer: Tokenizer) -> frozenset[int]:
    """A model that goes on to another file, or pads, has filled the gap."""
    return frozenset(token for name, token in _markers(tokenizer).items() if name in ("fim_sep", "fim_rep", "fim_pad"))


def encode(tokenizer: Tokenizer, gap: Gap, limit: int) -> list[int]:
    markers = _markers(tokenizer)
    if not markers.keys() >= {"fim_pre", "fim_suf", "fim_mid"}:
        raise RequestError("This model has no fill-in-the-middle tokens. Use one that was trained for it.")
    sections = [("fim_sep", f"{name}\n{text}\n") for name, text in gap.other_files]
    if sections and "fim_sep" in markers:
        sections.append(("fim_sep", "file\n"))
        if "fim_rep" in markers:
            sections.insert(0, ("fim_rep", "project\n"))
    sections += [("fim_pre", gap.prefix + gap.start), ("fim_suf", gap.suffix), ("fim_mid", "")]
    parts: list[int | str] = [*tokenizer.opening]
    for marker, text in sections:
        if marker in markers:
            parts.append(markers[marker])
        parts.append(text)
    return tokenizer.encode(parts, parse_special=False, limit=limit)
