"""The engine's loop, over real tiny models on the CPU."""

import logging
import math
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from support import steps, tiny
from support.converted import TOKENS, tiny_file
from support.scripted import PATIENCE

from outcrop.config import Config
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Failed, Finished, Progress, Request, Token
from outcrop.errors import ContextOverflowError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.sampling import Sampling

MODEL, PROMPT = "qwen4exp-odd", TOKENS[:40]


def greedy(prompt=PROMPT, max_tokens=12, **sampling):
    return Request(prompt, max_tokens, Sampling(temperature=0, **sampling))


def seeded(seed, prompt=PROMPT, max_tokens=20):
    return Request(prompt, max_tokens, Sampling(temperature=1.5, seed=seed, presence_penalty=0.5))


class Answer:
    """A submitted request. The engine is held at the first event of the type `pause`, until `resume` is set."""

    def __init__(self, scheduler, request, pause=(), watch=lambda event: None):
        self.watch = watch
        self.events, self.pause = [], pause
        self.paused, self.resume, self.ended = threading.Event(), threading.Event(), threading.Event()
        self.cancel = scheduler.submit(request, self.emit)
        scheduler.answers.append(self)
        assert not pause or self.paused.wait(PATIENCE)

    def emit(self, event):
        self.watch(event)
        self.events.append(event)
        if isinstance(event, self.pause):
            self.paused.set()
            self.resume.wait(PATIENCE)
        if isinstance(event, Finished | Failed):
            self.ended.set()

    def of(self, kind):
        assert self.ended.wait(PATIENCE)
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def tokens(self):
        return [token.id for token in self.of(Token)]

    @property
    def reason(self):
        return self.of(Finished)[0].reason


@contextmanager
def serving(name=MODEL, **options):
    """Also checks that every request ends exactly once, with its last event."""
    options = {"device": "cpu", "threads": 1, "kv": "f32", "deterministic": True, "prefill": 16} | options
    with ModelFile(tiny_file(name)) as file:
        scheduler = EngineLoop.open(file, Config(**{"max_context": 256, "cache_spill_mib": 0} | options))
        scheduler.answers = []
        try:
            yield scheduler
        finally:
            scheduler.close()
    assert scheduler.failure is None
    for answer in scheduler.answers:
        (ending,) = answer.of(Finished | Failed)
        assert ending is answer.events[-1] and ending.timings.predicted_n == len(answer.tokens)


@pytest.fixture
def scheduler():
    with serving() as scheduler:
        yield scheduler


def together(scheduler, requests):
    """All are submitted before the first has read its prompt."""
    answers = [Answer(scheduler, requests[0], Progress), *(Answer(scheduler, request) for request in requests[1:])]
    answers[0].resume.set()
    return answers


def raw_logits(tokens):
    with steps.running(tiny_file(MODEL)) as runner:
        return steps.logits(runner, [tokens], [128])[0]


@pytest.mark.parametrize("name", tiny.NAMES)
def test_greedy_answers_and_probabilities_equal_transformers(tmp_path, name):
    tiny.save(name, tmp_path)
    prompts = TOKENS[:50], TOKENS[60:67]
    with serving(name, deterministic=False) as scheduler:
        answers = together(scheduler, [Request(prompt, 24, Sampling(temperature=0), n_probs=3) for prompt in prompts])
        for prompt, answer in zip(prompts, answers, strict=True):
            rows = tiny.logits(tmp_path, prompt + answer.tokens)[len(prompt) - 1 : -1]
            rows -= np.log(np.exp(rows).sum(1, keepdims=True))
            assert (answer.tokens, len(rows)) == (rows.argmax(1).tolist(), 24)
            for token, row in zip(answer.of(Token), rows, strict=True):
                np.testing.assert_allclose(token.top, [(i, row[i]) for i in np.argsort(-row)[:3]], atol=1e-3)
                assert token.logprob == token.top[0][1]


def test_seeds_repeat(scheduler):
    first, again, *others = (Answer(scheduler, seeded(seed)).tokens for seed in (7, np.int64(7), 8, -7, None, None))
    assert first == again
    assert len({tuple(tokens) for tokens in (first, *others)}) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_penalty": 3.0},
        {"repeat_penalty": 0.5, "repeat_last_n": 5},
        {"presence_penalty": 2.0, "repeat_last_n": -1},
        {"frequency_penalty": -0.4},
        {"logit_bias": {5: 4.0, PROMPT[-1]: 3.0}, "repeat_penalty": 1.2, "frequency_penalty": 0.7},
    ],
)
def test_penalties_and_bias(scheduler, options):
    request = greedy(max_tokens=40, **options)
    tokens, sampling = PROMPT + Answer(scheduler, request).tokens, request.sampling
    assert tokens != PROMPT + Answer(scheduler, greedy(max_tokens=40)).tokens
    for end, row in enumerate(raw_logits(tokens)[len(PROMPT) - 1 : -1], len(PROMPT)):
        row[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        start = 0 if sampling.repeat_last_n < 0 else max(end - sampling.repeat_last_n, 0)
        for token in set(tokens[start:end]):
            row[token] *= sampling.repeat_penalty ** -np.sign(row[token])
        for token, count in Counter(tokens[max(start, len(PROMPT)) : end]).items():  # These count the answer only.
            row[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        assert tokens[end] == row.argmax()


def test_bans_hold_and_leave_the_probabilities_raw(scheduler):
    bias = dict.fromkeys(range(2, scheduler.vocab_size), -math.inf)
    answer = Answer(scheduler, Request(PROMPT, 30, Sampling(temperature=50, min_p=0, logit_bias=bias), n_probs=1000))
    assert set(answer.tokens) == {0, 1}
    top = answer.of(Token)[0].top
    assert [token for token, _ in top[:5]] == np.argsort(-raw_logits(PROMPT)[-1])[:5].tolist()
    assert (len(top), sum(math.exp(logprob) for _, logprob in top)) == (320, pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize("limit", [0, 1, 2])
@pytest.mark.parametrize("length", [1, 16, 40])
def test_short_limits(scheduler, length, limit):
    answer = Answer(scheduler, greedy(PROMPT[:length], limit))
    assert (answer.tokens, answer.reason) == (Answer(scheduler, greedy(PROMPT[:length])).tokens[:limit], "limit")
    assert answer.of(Progress) == [Progress(done, length) for done in (*range(16, length, 16), length)]
    assert answer.events[-1].timings.prompt_n == length


def test_an_end_token_ends_an_answer_but_not_a_prompt(scheduler):
    free = Answer(scheduler, greedy()).tokens
    answer = Answer(scheduler, Request(PROMPT, None, Sampling(temperature=0), frozenset({free[4], PROMPT[-1]})))
    assert (answer.tokens, answer.reason) == (free[:5], "eos")


@pytest.mark.parametrize("context", [2, 64, 65, 100])
def test_the_context_limit(context):
    with serving(max_context=context, parallel=1) as scheduler:
        assert scheduler.context == context and f"context {context}" in scheduler.summary
        for length in (1, context - 1):
            answer = Answer(scheduler, greedy(TOKENS[:length], None))
            assert (len(answer.tokens), answer.reason) == (context - length, "context")
        with pytest.raises(ContextOverflowError, match=f"{context} tokens"):
            Answer(scheduler, greedy(TOKENS[:context]))


@pytest.mark.parametrize("phase", [Progress, Token], ids=["prefilling", "decoding"])
def test_cancelling_frees_the_place_for_the_next(phase):
    with serving(parallel=1) as scheduler:
        solo = Answer(scheduler, greedy()).tokens
        victim = Answer(scheduler, greedy(TOKENS, None), phase)
        waiting, heir = Answer(scheduler, greedy()), Answer(scheduler, greedy())
        for answer in (waiting, victim, victim):
            answer.cancel()
        victim.resume.set()
        assert (victim.reason, waiting.reason, len(waiting.events)) == ("cancelled", "cancelled", 1)
        assert len(victim.tokens) in ({0} if phase is Progress else {1, 2, 3})
        assert heir.tokens == solo
        heir.cancel()  # too late, so it does nothing
        assert Answer(scheduler, greedy()).tokens == solo


@pytest.mark.parametrize(("parallel", "prefill"), [(1, 16), (3, 16), (5, 2)])
def test_more_requests_than_places(parallel, prefill):
    requests = [seeded(i, TOKENS[i : 30 + i - 4 * i % 29], 3 + 2 * i) for i in range(9)]
    with serving(parallel=parallel, prefill=prefill) as scheduler:
        solo = [Answer(scheduler, request).tokens for request in requests]
        assert [answer.tokens for answer in together(scheduler, requests)] == solo


@pytest.mark.parametrize("name", [MODEL, "llama"])
def test_a_kv_pool_too_small_for_all(caplog, name):
    requests = [seeded(i, TOKENS[i : 20 + 20 * i], None if i % 2 else 140) for i in range(4)]
    with serving(name, max_context=192, parallel=3) as scheduler, caplog.at_level(logging.WARNING):
        solo = [Answer(scheduler, request).tokens for request in requests]
        assert not caplog.text
        assert [answer.tokens for answer in together(scheduler, requests)] == solo
    assert "--max-context" in caplog.text


def test_closing_ends_what_is_in_flight():
    with serving(parallel=2, max_context=4096) as scheduler:
        answers = [Answer(scheduler, greedy(TOKENS, None), Token)]
        answers += [Answer(scheduler, greedy(TOKENS, None)) for _ in range(3)]
        answers[0].resume.set()
    assert [answer.reason for answer in answers] == ["cancelled"] * 4
    with pytest.raises(OutcropError, match="closed"):
        Answer(scheduler, greedy())


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Request([]), "empty"),
        (Request([1, -1]), "outside the vocabulary"),
        (Request([320]), "outside the vocabulary"),
        (Request([1], -1), "max_tokens"),
        (Request([1], n_probs=-1), "n_probs"),
        (Request([1], n_probs=1001), "n_probs"),
        (greedy(logit_bias={320: 1}), "logit_bias.*outside the vocabulary"),
        (greedy(logit_bias=dict.fromkeys(range(320), -math.inf)), "bans every token"),
    ],
)
def test_invalid_requests_harm_nothing(scheduler, bad, message):
    with pytest.raises(RequestError, match=message):
        Answer(scheduler, bad)
    assert Answer(scheduler, greedy([1], 1)).reason == "limit"
