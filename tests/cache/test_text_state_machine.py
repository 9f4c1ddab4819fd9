"""Clients chat in text at random: they go on, rewrite answers, fork, type, erase, and see the server restart."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product

import pytest
from support.converted import tiny_file
from support.native import serving, turn

SYSTEM = turn("system", "Hello world and the experts " * 12)
WORDS = ["the", "experts", "to", "of", "that", "rock", "é", "with"]
# The model answers in single letters, which the tokenizer would join into words.
SPELLING = {"logit_bias": [["t", 99], ["o", 99], [" ", 99]], "frequency_penalty": 9, "n_predict": 8}
MAX_TURNS = 6


@dataclass
class Chat:
    """Each text is one turn. The first after the system prompt tells its family from all others."""

    texts: list[str] = field(default_factory=list)
    asked: str = ""  # This is what the latest request had before the assistant's turn.

    @property
    def family(self):
        return self.texts[0]


class World:
    def __init__(self, model, deterministic, seed, folder, running):
        self.rng = random.Random(seed)
        self.chats = []
        self.seen = Counter()
        self._model = tiny_file(model)
        self._deterministic = deterministic
        self._folder = folder
        self._running = running
        self.restart()

    def words(self, count):
        return " ".join(self.rng.choices(WORDS, k=count))

    def restart(self):
        self._running.close()
        options = {"device": "cpu", "threads": 1, "max_context": 1024, "parallel": 2, "prompt_cache_root": 32}
        options |= {"cache_dir": self._folder, "slot_save_path": self._folder, "deterministic": self._deterministic}
        self.client = self._running.enter_context(serving(self._model, cache_ram=8, **options))

    def ask(self, chat, **fields):
        """Asks a new question, and checks that nothing which was asked before is read again."""
        before = self.client.count(chat.asked)
        chat.texts.append(turn("user", f"{self.rng.getrandbits(30)} {self.words(5)}"))
        chat.asked = SYSTEM + "".join(chat.texts)
        prompt = chat.asked + turn("assistant")
        if self._deterministic:
            reused = self.client.reused(prompt, **SPELLING, **fields)
        reply = self.client.ask(prompt, **SPELLING, **fields)
        if not self._deterministic:
            reused = reply["tokens_cached"]
        assert reused >= before
        chat.texts.append(turn("assistant", reply["content"]))
        self.seen["respelled"] += reply["tokens_evaluated"] != self.client.count(prompt)
        return reused

    def some_chat(self):
        short = [chat for chat in self.chats if len(chat.texts) < 2 * MAX_TURNS]
        return self.rng.choice(short) if short else self.begin()

    def begin(self):
        chat = Chat()
        self.ask(chat)
        self.chats.append(chat)
        return chat

    def go_on(self):
        self.ask(self.some_chat())

    def rewrite(self):
        chat = self.some_chat()
        chat.texts[-1] = turn("assistant", self.words(3))
        self.ask(chat)

    def fork(self):
        parent = self.some_chat()
        child = Chat(parent.texts.copy(), parent.asked)
        self.ask(child)
        self.chats.append(child)

    def type(self):
        text = self.words(3) + " experts"
        for end in range(len(text) - 5, len(text) + 1):
            assert self.client.ask(text[:end], **SPELLING)["tokens_evaluated"] == self.client.count(text[:end])

    def erase(self):
        chat = self.some_chat()
        self.ask(chat, id_slot=0)
        assert self.client.act("erase").json()["n_erased"]
        if self.rng.random() < 0.5:
            self.restart()
        self.chats = [each for each in self.chats if each.family != chat.family]
        shared_with_others = self.client.count(SYSTEM + turn("user")) + 4  # A few digits may agree by chance.
        assert self.client.ask(chat.asked + turn("assistant"))["tokens_cached"] <= shared_with_others


@pytest.mark.parametrize(
    ("model", "deterministic", "seed"), [*product(["qwen4exp", "qwen3moe"], [False, True], range(2))]
)
def test_texts_keep_their_tokens_and_conversations_their_state(model, deterministic, seed, tmp_path):
    with ExitStack() as running:
        world = World(model, deterministic, seed, tmp_path, running)
        moves = [world.begin, world.go_on, world.go_on, world.rewrite, world.fork, world.type, world.erase]
        moves = [*moves, world.restart] * 4
        world.rng.shuffle(moves)
        for move in moves:
            move()
            world.client.runtime.loop.call(world.client.runtime.loop.cache.check)
    assert bool(world.seen["respelled"]) != deterministic
