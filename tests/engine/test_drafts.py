"""Drafts change the speed and nothing else: from lookups and from a head, with neighbours, guides and the cache."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from support import mtp
from support.cached import ATTENTION, HYBRID, OPTIONS, Reply, path_of, text
from support.converted import TOKENS, tiny_file
from support.edited import Copy
from support.steps import Talk, logits, open_rigged, running

from outcrop.config import Config
from outcrop.engine.request import Failed, Request, Scored
from outcrop.errors import ModelError, OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import BatchItem, DraftStep, SampleSpec
from outcrop.sampling import Sampling


@contextmanager
def serving(path, **options):
    with ModelFile(path) as file:
        scheduler = open_rigged(file, Config(**OPTIONS | {"cache_spill_mib": 0} | options))
        try:
            yield scheduler
        finally:
            scheduler.close()
    assert scheduler.failure is None


def among(tokens, prompt, count=40, temperature=0, seed=None, guide=None, **sampling):
    """A random model that may choose among few tokens soon repeats itself, and is often guessed."""
    options = Sampling(
        temperature=temperature, top_k=0, top_p=1, min_p=0, seed=seed, logit_bias=dict.fromkeys(tokens, 100), **sampling
    )
    return Request(prompt, count, options, n_probs=2, guide=guide)


def answers(scheduler, requests):
    return [reply.wait() for reply in [Reply(scheduler, request) for request in requests]]


@pytest.mark.parametrize("spec", [None, 3])
@pytest.mark.parametrize("name", [HYBRID, ATTENTION, "gemma4", "qwen4exp+head", "qwen35moe+head"])
def test_answers_are_those_without_drafts(name, spec):
    requests = [
        among([5, 6], text(0, 30)),
        among([5, 6, 7], text(1, 70), temperature=1, seed=1, presence_penalty=0.3, repeat_last_n=3),
        among([8, 9], text(2, 9), temperature=0.7, seed=2),
    ]
    with serving(path_of(name), spec=0, parallel=1, prompt_cache=0) as plain:
        expected = answers(plain, requests)
        follow = among([5, 6], [*expected[0].history, 1, 2])
        (later,) = answers(plain, [follow])
    with serving(path_of(name), spec=spec) as drafting:
        found = [*answers(drafting, requests[:1]), *answers(drafting, requests), *answers(drafting, [follow])]
    assert [reply.tokens for reply in found] == [reply.tokens for reply in (expected[0], *expected, later)]
    assert found[-1].cached == len(expected[0].history) - 1
    drafted, right = (sum(getattr(each.timings, key) for each in found) for key in ("draft_n", "draft_n_accepted"))
    assert 0 < right <= drafted and (right < drafted or not spec)
    assert not any(reply.timings.draft_n for reply in expected)


@pytest.mark.parametrize("name", [HYBRID, "gemma4", "qwen4exp+head"])
def test_drafts_on_the_gpu(gpu, name):
    request = among([5, 6, 7], text(0, 20), 16, temperature=0.3, seed=0)
    with serving(path_of(name), spec=0) as cpu, serving(path_of(name), spec=3, device="cuda", expert_cache=10) as card:
        (expected,), (found,) = answers(cpu, [request]), answers(card, [request])
    assert found.history == expected.history and 0 < found.timings.draft_n_accepted < found.timings.draft_n


def test_sampled_answers_keep_their_distribution():
    """The first four tokens of 600 answers, against the probabilities that single steps give."""
    prompt, runs = [5, 6, 5, 5, 6, 6, 5, 6] * 3, 600
    paths = [[5 + (n >> bit & 1) for bit in range(4)] for n in range(16)]
    with running(tiny_file(HYBRID)) as runner:
        scores = [logits(runner, [prompt + path], [28])[0][-5:-1, 5:7] for path in paths]
    chances = [
        np.prod((np.exp(s) / np.exp(s).sum(1, keepdims=True))[range(4), np.array(p) - 5])
        for s, p in zip(scores, paths, strict=True)
    ]
    with serving(tiny_file(HYBRID), spec=3, parallel=1) as scheduler:
        found = answers(scheduler, [among([5, 6], prompt, 4, 1, seed) for seed in range(runs)])
    counts, expected = Counter(tuple(reply.history[-4:]) for reply in found), runs * np.array(chances)
    assert (
        sum((counts[tuple(path)] - mean) ** 2 / mean for path, mean in zip(paths, expected, strict=True)) < 37.7
    )  # p = 0.001
    assert runs / 10 < sum(r.timings.draft_n_accepted for r in found) < 0.9 * sum(r.timings.draft_n for r in found)


@pytest.mark.parametrize(
    ("name", "window"), [*((name, 0) for name in mtp.NAMES), *((name, 64) for name in mtp.NAMES if name != "qwen35")]
)
def test_the_head_against_its_oracle(name, window):
    tokens, drafts, found = TOKENS[:50], [], []
    with running(mtp.head_file(name), prefill=16, prefill_window=window) as runner:
        talk = Talk(runner, tokens)
        talk.window(45) if window else [talk.step(15) for _ in range(3)]
        talk.step(1), talk.step(3)
        slots = [talk.memory.slots[0], *runner.layout.capacity.draft_states]
        for depth in range(3):
            memory = SequenceMemory(slots[depth : depth + 2], talk.memory.pages, 49 + depth)
            result = runner.run(DraftStep([BatchItem(tokens, memory, 1, [SampleSpec()], drafts=drafts)]))
            drafts += result.tokens
            found.append(runner.logits(0))
            assert result.confidences[0] == pytest.approx(1 / np.exp(found[-1] - found[-1].max()).sum(), 1e-3)
    if name in mtp.WITH_FORMULAS:
        expected = mtp.reference(name, tokens, 3)
    else:
        expected = mtp.llamacpp_drafts(mtp.head_file(name), tokens, 3)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_confidence_gates_drafts():
    request, counts = among([5, 6, 7, 8], text(0, 30), temperature=1, seed=0), []
    for least in (0, 0.45, 1):
        with serving(path_of("qwen4exp+head"), spec=3, spec_min_p=least) as scheduler:
            counts.append(answers(scheduler, [request])[0].timings.draft_n)
    assert counts[0] > counts[1] > counts[2] == 0


def drafted(path, **options):
    """Checks an answer against the same without drafts."""
    request = among([5, 6, 7], text(0, 40), 60, temperature=1, seed=0)
    with serving(path, **options | {"spec": 0}) as plain, serving(path, **{"spec": 3} | options) as scheduler:
        (expected,), (found,) = answers(plain, [request]), answers(scheduler, [request])
    assert found.tokens == expected.tokens
    return found, scheduler


@pytest.mark.parametrize(
    "options",
    [
        {"max_context": 64, "parallel": 1},
        {"max_context": 65, "parallel": 256},
        {"prefill": 2, "parallel": 1, "spec": 31},
        {"spec": 31, "kv": "int8", "kv_resident": 0},
    ],
    ids=str,
)
def test_drafts_at_the_limits(options):
    found, _ = drafted(path_of("qwen4exp+head"), **options)
    assert found.timings.draft_n_accepted and len(found.history) == options.get("max_context", 100)


@pytest.mark.parametrize("window", [0, 64])
def test_a_head_with_larger_experts_than_the_models_on_the_disk(tmp_path, window):
    copy = Copy(path_of("qwen4exp+head"))
    for name in [name for name in copy.tensors if "_exps" in name and not name.startswith("blk.4.")]:
        copy.quantize(name, "Q8_0")
    path, options = copy.write(tmp_path / "m.gguf"), {"prefill": 8, "prefill_window": window, "parallel": 1}
    found, scheduler = drafted(path, resident_budget_gib=0.0012, **options)
    plan = scheduler.runner.plan
    assert (
        plan.ssd_frames > 40
        and plan.window_tokens == window
        and plan.needs.expert_sizes[-1] > 3 * plan.needs.largest_expert
    )
    assert 0 < found.timings.draft_n_accepted == drafted(path, **options)[0].timings.draft_n_accepted


@pytest.mark.parametrize("ratios", [[0], []])
def test_a_head_without_a_compress_ratio_takes_the_models(tmp_path, ratios):
    copy = Copy(whole := path_of("qwen4exp+head"))
    copy.set("attention.compress_ratios", np.int32([0, 0, 0, 4, *ratios]))
    (expected, _), (found, scheduler) = drafted(whole), drafted(copy.write(tmp_path / "m.gguf"))
    assert scheduler.runner.segment.drafts and found.timings.draft_n_accepted == expected.timings.draft_n_accepted


def test_a_head_that_lacks_a_tensor_is_left_out_unless_it_was_asked_for(tmp_path, caplog):
    copy = Copy(path_of("qwen4exp+head"))
    del copy.tensors["blk.4.attn_q.weight"]
    _, scheduler = drafted(path := copy.write(tmp_path / "m.gguf"))
    assert not scheduler.runner.segment.drafts
    assert caplog.text.count("without the MTP head") == 1 and "blk.4.attn_q" in caplog.text
    with pytest.raises(ModelError, match="attn_q"):
        drafted(path, mtp="m.gguf")


def test_a_head_that_gives_no_numbers_harms_no_answer_and_is_soon_left_alone(tmp_path):
    copy = Copy(path_of("qwen4exp+head"))
    copy.tensors["blk.4.nextn.eh_proj.weight"][:] = np.nan
    drafted(path := copy.write(tmp_path / "m.gguf"))
    kinds = []
    with serving(path) as scheduler:
        scheduler.runner.before = lambda work: kinds.append(type(work))
        answers(scheduler, [Request(text(0, 10), 200, Sampling(temperature=5, top_k=0, seed=0))])
    assert DraftStep in kinds[:10] and kinds[-100:].count(DraftStep) < 25


def test_state_without_the_heads_is_not_reused(tmp_path):
    request, reused = among([5], text(0, 70), 2), []
    for spec in (0, None, None):
        with serving(path_of("qwen35moe+head"), spec=spec, cache_spill_mib=64, cache_dir=tmp_path) as scheduler:
            reused.append(
                answers(scheduler, [replace(request, prompt=[*request.prompt, *[5] * 3 * len(reused)])])[0].cached
            )
    assert reused[:2] == [0, 0] and reused[2] > 70


class Cycle:
    """Allows only 5, 6, 7, 5, 6 and so on, with every seventh token free."""

    def __init__(self, fails_at=None):
        self.count, self.fails_at = 0, fails_at

    def allowed(self, ahead=()):
        if (at := self.count + len(ahead)) == self.fails_at:
            raise OutcropError("no way on")
        return None if at % 7 == 6 else np.uint32([1 << 5 + at % 3])

    def accept(self, token):
        self.count += 1
        return token


@pytest.mark.parametrize("name", [HYBRID, "qwen4exp+head"])
def test_a_guide_binds_drafts_too(name):
    found = []
    for spec in (0, 4):
        with serving(path_of(name), spec=spec) as scheduler:
            found += answers(scheduler, [among([9], text(0, 30), 50, guide=(guide := Cycle()))])
        assert found[-1].history[30:] == [9 if at % 7 == 6 else 5 + at % 3 for at in range(50)] and guide.count == 50
    assert found[0].tokens == found[1].tokens and found[1].timings.draft_n_accepted > 10


def test_the_head_and_the_step_share_each_mask():
    class Counting(Cycle):
        def allowed(self, ahead=()):
            asked[self.count, tuple(ahead)] += 1
            return super().allowed(ahead)

    asked = Counter()
    with serving(path_of("qwen4exp+head"), spec=4) as scheduler:
        (found,) = answers(scheduler, [among([9], text(0, 30), 20, guide=Counting())])
    assert found.timings.draft_n_accepted and set(asked.values()) == {1}


def test_a_guide_that_fails_only_after_a_draft_fails_no_answer():
    class Wary(Cycle):
        def allowed(self, ahead=()):
            if len(ahead) > 1:
                raise OutcropError("too far")
            return super().allowed(ahead)

    with serving(path_of("qwen4exp+head"), spec=4) as scheduler:
        (found,) = answers(scheduler, [among([9], text(0, 30), 20, guide=Wary())])
    assert len(found.tokens) == 20 and found.timings.draft_n_accepted


@pytest.mark.parametrize(("guide", "banned", "message"), [(Cycle(3), [], "no way on"), (Cycle(), [6], "no token")])
def test_a_guide_that_fails_ends_only_its_answer(guide, banned, message):
    with serving(tiny_file(HYBRID)) as scheduler:
        request = Request([1, 2], 9, Sampling(logit_bias=dict.fromkeys(banned, -np.inf)), guide=guide)
        failing, other = Reply(scheduler, request), Reply(scheduler, among([5], [1, 2], 20))
        with pytest.raises(AssertionError, match=f"{Failed.__name__}.*{message}"):
            failing.wait()
        assert len(other.wait().tokens) == 20


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("length", [1, 9, 45])
def test_a_prompt_is_scored(length, count):
    prompt = TOKENS[:length]
    with running(tiny_file(HYBRID)) as runner:
        rows = logits(runner, [prompt], [length])[0][:-1]
    expected = (rows - np.log(np.exp(rows).sum(1, keepdims=True)))[range(length - 1), prompt[1:]]
    with serving(tiny_file(HYBRID), kv="f32", prefill_window=64) as scheduler:
        plain, *scoring = answers(
            scheduler, [replace(among([5, 6], prompt, count), score_prompt=n > 0) for n in range(3)]
        )
    for reply in scoring:
        (scored,) = [event.tokens for event in reply.events if isinstance(event, Scored)]
        assert [token.id for token in scored] == prompt[1:] and reply.tokens == plain.tokens
        np.testing.assert_allclose([token.logprob for token in scored], expected, atol=1e-4)
