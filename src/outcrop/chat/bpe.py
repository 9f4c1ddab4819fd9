"""Rebuilds a model's original byte-pair encoder from what a GGUF file keeps of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from outcrop.files.tokens import SPLITS

SPACE = "▁"  # how SentencePiece writes a space

# Byte-level vocabularies spell each byte as one printable character: itself where it can, else one from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Family:
    """What happens to text before merging. A GGUF file records only a name for it."""

    splits: tuple[str, ...]  # applied in turn; no merge crosses a split
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # where the file does not say


FAMILIES = {
    name: family
    for names, family in {
        "default gpt-2 phi-2": Family(SPLITS["gpt-2"]),
        "smollm refact starcoder": Family(SPLITS["smollm"]),
        "qwen2 deepseek-r1-qwen": Family(SPLITS["qwen2"], nfc=True),
        "qwen35": Family(SPLITS["qwen35"], nfc=True),
        "llama-bpe llama3 llama-v3": Family(SPLITS["llama-bpe"], whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": Family(SPLITS["llama-bpe"]),
        "tekken pixtral": Family(SPLITS["tekken"], whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


def byte_level(vocabulary: dict[str, int], merges: Sequence[str], family: Family) -> Tokenizer:
    halves = (merge.partition(" ") for merge in merges)
    pairs = [(a, b) for a, _, b in halves if a in vocabulary and b in vocabulary and a + b in vocabulary]
    encoder = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=family.whole_words))
    if family.nfc:
        encoder.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.splits]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    return encoder


def sentencepiece(vocabulary: dict[str, int], scores: dict[str, float], unknown: str | None) -> Tokenizer:
    """SentencePiece lists no merges: it joins the neighbours that make the best-scored piece, leftmost first.

    Runs of spaces all have one score, and there the longer left half stands in for "leftmost".
    """
    pairs = [(p[:cut], p[cut:]) for p in scores for cut in range(1, len(p)) if p[:cut] in scores and p[cut:] in scores]
    pairs.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    encoder = Tokenizer(models.BPE(vocabulary, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoder.normalizer = normalizers.Replace(" ", SPACE)
    return encoder
