"""Rebuilds a model's original byte-pair encoder from what a GGUF file keeps of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from outcrop.chat.encoder import PlainEncoder
from outcrop.files.gguf.tokens import SPLITS

SPACE = "▁"  # SentencePiece writes a space so.

# Byte-level vocabularies spell each byte as one printable character: itself where it can, else one from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


@dataclass(frozen=True)
class Family:
    """What happens to text before merging. A GGUF file records only a name for it."""

    splits: tuple[str, ...]  # These patterns apply in turn. No merge crosses a split.
    nfc: bool = False
    whole_words: bool = False  # A word that is in the vocabulary skips merging.
    adds_bos: bool = False  # This holds where the file does not say.


FAMILIES = {
    name: family
    for names, family in {
        "default gpt-2 phi-2": Family(SPLITS["gpt-2"]),
        "smollm refact starcoder": Family(SPLITS["smollm"]),
        "qwen2 deepseek-r1-qwen": Family(SPLITS["qwen2"], nfc=True),
        "qwen35": Family(SPLITS["qwen35"], nfc=True),
        "llama-bpe llama3 llama-v3": Family(SPLITS["llama-bpe"], whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": Family(SPLITS["llama-bpe"]),
        "glm4 glm5": Family(SPLITS["llama-bpe"], whole_words=True),
        "deepseek-v3 joyai-llm": Family(SPLITS["deepseek-v3"]),
        "gpt-4o": Family(SPLITS["gpt-4o"], whole_words=True),
        "tekken pixtral": Family(SPLITS["tekken"], whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


def _pairs(vocabulary: dict[str, int], merges: Sequence[str]) -> list[tuple[str, str]]:
    halves = (merge.partition(" ") for merge in merges)
    return [(a, b) for a, _, b in halves if a in vocabulary and b in vocabulary and a + b in vocabulary]


def byte_level(vocabulary: dict[str, int], merges: Sequence[str], family: Family) -> PlainEncoder:
    encoder = Tokenizer(models.BPE(vocabulary, _pairs(vocabulary, merges), ignore_merges=family.whole_words))
    if family.nfc:
        encoder.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.splits]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    return PlainEncoder(encoder)


def sentencepiece(vocabulary: dict[str, int], scores: dict[str, float], unknown: str | None) -> PlainEncoder:
    """SentencePiece lists no merges: it joins the neighbours that make the best-scored piece, leftmost first.

    Runs of spaces all have one score, and there the longer left half stands in for "leftmost".
    """
    halves = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
    pairs = [(left, right) for left, right in halves if left in scores and right in scores]
    pairs.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    return _over_characters(vocabulary, pairs, scores, unknown)


def listed_merges(vocabulary: dict[str, int], merges: Sequence[str], unknown: str | None) -> PlainEncoder:
    """Gemma 4 spells its pieces as SentencePiece does, but lists its merges."""
    pairs = _pairs(vocabulary, merges)
    return _over_characters(vocabulary, pairs, [left + right for left, right in pairs], unknown)


def _over_characters(
    vocabulary: dict[str, int], pairs: list[tuple[str, str]], pieces: Iterable[str], unknown: str | None
) -> PlainEncoder:
    encoder = Tokenizer(models.BPE(vocabulary, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoder.normalizer = normalizers.Replace(" ", SPACE)
    # No pattern splits the text before merging, so it can be cut only between characters that no token joins.
    joined = {piece[place : place + 2].replace(SPACE, " ") for piece in pieces for place in range(len(piece) - 1)}
    return PlainEncoder(encoder, joined)
