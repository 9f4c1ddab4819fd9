import random

import numpy as np
import pytest
from support.scripted import END, HI, METADATA, START, THINK, TOKENS

from outcrop.chat import realign as module
from outcrop.chat.tokenizer import Tokenizer

MERGES = ["h i", "hi hi", "Ġ h", "Ã ©", "i Ã", "< |"]
BYTE_LEVEL = METADATA | {
    "tokenizer.ggml.tokens": TOKENS + [merge.replace(" ", "") for merge in MERGES[1:]],
    "tokenizer.ggml.token_type": METADATA["tokenizer.ggml.token_type"] + [1] * 5,
    "tokenizer.ggml.merges": MERGES,
}
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.ggml.tokens": [f"<0x{byte:02X}>" for byte in range(256)] + TOKENS[256:] + ["h", "i", "é", "▁", "▁h"],
    "tokenizer.ggml.token_type": [6] * 256 + [3, 3, 3, 4] + [1] * 6,
    "tokenizer.ggml.scores": [0.0] * 266,
}


def realign(tokenizer, prompt, *known):
    return module.realign(prompt, [np.array(tokens, np.int32) for tokens in known], tokenizer).tolist()


def meaning(tokenizer, ids):
    return [part for i in ids for part in ([f"control {i}"] if tokenizer.is_control(i) else tokenizer.piece(i))]


@pytest.mark.parametrize("metadata", [BYTE_LEVEL, SENTENCEPIECE])
def test_what_was_said_is_reused_whole_and_the_meaning_never_changes(metadata, monkeypatch):
    monkeypatch.setattr(module, "STRIDE", 5)
    tokenizer, rng = Tokenizer(metadata), random.Random(0)
    words = ["h", "i", "hi", " ", "é", "<think>", "<|im_end|>", "<|im_start|>"]

    def spelled(parts, faithful):
        """Word by word or byte by byte. The unfaithful spell out some control tokens too."""
        free = [not faithful or "|" not in part for part in parts]
        ways = [[tokenizer.encode(p), *[list(p.encode())] * ok] for p, ok in zip(parts, free, strict=True)]
        return [token for options in ways for token in rng.choice(options)]

    for _ in range(500):
        parts = rng.choices(words, k=rng.randrange(1, 30))
        prompt, said = tokenizer.encode("".join(parts)), spelled(parts, True)
        said = said[: rng.randint(1, len(said))]
        assert realign(tokenizer, prompt, rng.choices(range(270), k=3), said)[: len(said)] == said
        for ours in (prompt, tokenizer.encode("".join(parts), parse_special=False)):
            known = rng.sample([said, spelled(parts, False), spelled(parts[:3] + parts[4:], False)], 2)
            assert meaning(tokenizer, realign(tokenizer, ours, *known)) == meaning(tokenizer, ours)


def test_the_longest_match_wins_and_then_the_tokenizers_own_spelling():
    tokenizer, prompt = Tokenizer(METADATA), [START, HI, END, HI, THINK]
    assert realign(tokenizer, prompt) == realign(tokenizer, prompt, [], [7]) == prompt
    assert realign(tokenizer, prompt, [START, *b"hi", END], [START, HI, END]) == prompt
    assert realign(tokenizer, prompt, [START, HI], [START, *b"hi", END, 9]) == [START, *b"hi", END, HI, THINK]
