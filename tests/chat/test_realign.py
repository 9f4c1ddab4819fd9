import random

import numpy as np
import pytest
from support.scripted import CHATML, END, HI, METADATA, START, THINK, TOKENS, conversation

from outcrop.cache.snapshot import Outline, Snapshot
from outcrop.chat import realign as module
from outcrop.chat.prompt.template import Template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.turns import Turns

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


TOKENIZER = Tokenizer(METADATA)


def realign(tokenizer, prompt, *known):
    realigner = module.Realigner(tokenizer, Turns(Template(CHATML, tokenizer), tokenizer))
    return realigner.realign(np.array(prompt, np.int32), lambda _: known).tolist()


def meaning(tokenizer, ids):
    special = set(tokenizer.special.values())
    return [part for i in ids for part in ([f"special {i}"] if i in special else tokenizer.piece(i))]


@pytest.mark.parametrize("metadata", [BYTE_LEVEL, SENTENCEPIECE])
def test_an_answer_is_reused_whole_and_the_meaning_never_changes(metadata, monkeypatch):
    monkeypatch.setattr(module, "STRIDE", 5)
    tokenizer, rng = Tokenizer(metadata), random.Random(0)
    plain, special = ["h", "i", "hi", " ", "é"], ["<think>", "<|im_end|>", "<|im_start|>"]

    def spelled(parts, faithful):
        """Word by word or byte by byte. The unfaithful spell out some special tokens too."""
        ways = [[tokenizer.encode(p), *[list(p.encode())] * (p in plain or not faithful)] for p in parts]
        return [token for options in ways for token in rng.choice(options)]

    for _ in range(300):
        parts = rng.choices(plain + special, k=rng.randrange(1, 30))
        prompt, said = [START, *tokenizer.encode("".join(parts))], spelled(parts, True)
        other = conversation([], rng.choices(range(266), k=3))
        assert realign(tokenizer, prompt, other, conversation([START], said)) == [START, *said]
        answers = rng.sample([said, spelled(parts, False), spelled(parts[:3] + parts[4:], False)], 2)
        known = [conversation([START], answer) for answer in answers]
        for ours in (prompt, [START, *tokenizer.encode("".join(parts), parse_special=False)]):
            assert meaning(tokenizer, realign(tokenizer, ours, *known)) == meaning(tokenizer, ours)


def test_the_longest_match_wins_and_then_the_tokenizers_own_spelling():
    prompt = [START, HI, END, HI, THINK]
    by_letters, whole = conversation([START], [*b"hi", END]), conversation([START], [HI, END])
    assert realign(TOKENIZER, prompt) == realign(TOKENIZER, prompt, conversation([], [7])) == prompt
    assert realign(TOKENIZER, prompt, by_letters, whole) == realign(TOKENIZER, prompt, whole, by_letters) == prompt
    assert realign(TOKENIZER, prompt, conversation([START], [HI]), by_letters) == [START, *b"hi", END, HI, THINK]


@pytest.mark.parametrize(
    "known",
    [
        conversation([START, *b"hi!"], b"?"),  # A client sent these ids.
        conversation([START, *b"h"], b"i!"),  # The user had typed half of the word.
        conversation([START], b"h"),  # The answer ends inside the word.
        conversation([START], b"hi, you"),  # The text only starts like the answer.
    ],
)
def test_only_an_answer_that_is_continued_keeps_its_spelling(known):
    assert realign(TOKENIZER, [START, HI, *b"!"], known) == [START, HI, *b"!"]


def test_an_edited_answer_keeps_its_spelling_up_to_the_edit():
    known = conversation([START], [*b"hi, you", END])
    assert realign(TOKENIZER, [START, HI, *b"!", HI, END], known) == [START, *b"hi!", HI, END]


def test_the_models_last_token_counts_although_it_has_no_state():
    known = Snapshot(
        np.array([START, *b"h"], np.int32), (), {}, outline=Outline(answers=((1, 3),), next_token=ord("i"))
    )
    assert realign(TOKENIZER, [START, HI, *b"!"], known) == [START, *b"hi!"]


def test_where_answers_were_not_recorded_only_the_assistants_turns_count():
    def chat(question, answer):
        return [START, *b"user\n", *question, END, *b"\n", START, *b"assistant\n", *answer, END]

    def unrecorded(tokens):
        return Snapshot(np.array(tokens, np.int32), (), {}, outline=Outline(unrecorded=len(tokens)))

    assert realign(TOKENIZER, chat([HI], [HI]), unrecorded(chat([HI], b"hi"))) == chat([HI], b"hi")
    assert realign(TOKENIZER, chat([HI], [HI]), unrecorded(chat(b"hi", b"hi"))) == chat([HI], [HI])
