"""Gemma 4's assistant drafts from the model's own KV, and changes no answer."""

from dataclasses import replace

import numpy as np
import pytest
from support import assistant, mtp, seeing
from support.cached import Talker, text
from support.edited import Copy
from support.steps import Pools, Talk, running

from outcrop.runner.images import ImageSpan
from outcrop.runner.work import BatchItem, DraftStep, SampleSpec, Step

DEPTH = 3
TOKENS = text(0, 300)


@pytest.fixture
def model():
    return assistant.folder() / assistant.MODEL


def drafts_of(runner, talks):
    """[sequence, depth, vocabulary]: the logits of greedy drafts after the first token that each has not read."""
    drafts = [[] for _ in talks]
    found = []
    for depth in range(DEPTH):
        items = []
        for talk, draft in zip(talks, drafts, strict=True):
            length = talk.memory.length
            memory = replace(talk.memory, length=length + depth)
            items.append(BatchItem(talk.tokens[: length + 1], memory, 1, [SampleSpec()], drafts=list(draft)))
        for draft, token in zip(drafts, runner.run(DraftStep(items)).tokens, strict=True):
            draft.append(token)
        found.append([runner.logits(sample) for sample in range(len(talks))])
    return np.array(found).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("steps", "window"),
    [([1], 0), ([40, 23], 0), ([64, 5], 0), ([80, 46, 1], 0), ([1, 1], 190)],
    ids=["first-token", "page-end", "full-window", "ring-end", "prefill-window"],
)
def test_drafts_equal_those_of_both_oracles(model, steps, window):
    with running(model, prefill=80, prefill_window=256) as runner:
        talk = Talk(runner, TOKENS)
        if window:
            talk.window(window)
        for count in steps:
            talk.step(count)
        (found,) = drafts_of(runner, [talk])
    tokens = TOKENS[: talk.memory.length + 1]
    np.testing.assert_allclose(found, assistant.reference(tokens, DEPTH), atol=1e-3)
    expected = mtp.llamacpp_drafts(model, tokens, DEPTH, assistant.folder() / assistant.HEAD)
    np.testing.assert_allclose(found, expected, atol=0.1)  # Its GELU goes through fp16, in the model too.


def after_a_wrong_draft(runner):
    """Drafts for two sequences, and for one alone. The first is past the window, and keeps 2 of its last 6 rows."""
    pools = Pools(runner)
    long = Talk(runner, TOKENS[:80], pools)
    short = Talk(runner, TOKENS[100:120], pools)
    for _ in range(3):
        long.step(24)  # A GPU would round the inputs of a longer step.
    short.step(5)
    wrong = BatchItem([*TOKENS[:74], 1, 2, 3, 4], long.memory, 6, [SampleSpec()])
    runner.run(Step([short.item(1), wrong]))
    short.memory.commit(1)
    long.memory.commit(2)
    return np.concatenate([drafts_of(runner, [long, short]), drafts_of(runner, [long])])


def test_a_batch_drafts_from_the_rows_that_stand(model):
    with running(model) as runner:
        found = after_a_wrong_draft(runner)
    long, short = (assistant.reference(tokens, DEPTH) for tokens in (TOKENS[:75], TOKENS[100:107]))
    np.testing.assert_allclose(found, [long, short, long], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"device": "cuda:0,0,0", "kv": "f32"}, 1e-3),
        ({"device": "cuda", "kv": "fp16"}, 2e-2),
        ({"device": "cuda", "kv": "int8", "gpu_kernels": "pascal"}, 1e-1),
    ],
    ids=["three-cards", "fp16", "pascal-int8"],
)
def test_the_gpu_drafts_as_the_cpu_does(gpu, model, options, tolerance):
    with running(model, kv=options["kv"]) as runner:
        expected = after_a_wrong_draft(runner)
    with running(model, prefill=32, **options) as runner:
        assert runner.loaded.segments[-1].layout.own_layers.start <= 2  # The head reads the KV of layers 2 and 3.
        found = after_a_wrong_draft(runner)
    np.testing.assert_allclose(found, expected, atol=tolerance)


def count_head_runs(talker, monkeypatch):
    """Returns a list that gets the number of sequences in each run of the head."""
    runs = []
    runner = talker.scheduler.runner
    run = runner.run

    def counted(work, *rest):
        if isinstance(work, DraftStep):
            runs.append(len(work.items))
        return run(work, *rest)

    monkeypatch.setattr(runner, "run", counted)
    return runs


@pytest.mark.parametrize(("spec", "parallel"), [(None, 3), (3, 3), (31, 1)])
def test_answers_are_those_without_drafts(model, monkeypatch, spec, parallel):
    with Talker(model, spec=spec, parallel=parallel, prefill=80) as talker:
        runs = count_head_runs(talker, monkeypatch)
        replies = [talker.send(text(length, length), 40, among=(5, 6, 7)) for length in (1, 50, 110)]
        timings = [talker.check(reply).timings for reply in replies]
    assert runs
    if spec:
        assert max(runs) == parallel
        assert 0 < sum(each.draft_n_accepted for each in timings) < sum(each.draft_n for each in timings)


def test_answers_on_the_gpu_are_those_without_drafts(gpu, model):
    with Talker(model, spec=3, device="cuda", parallel=1) as talker:
        timings = talker.ask(text(0, 10), 8, among=(5, 6)).timings
    assert 0 < timings.draft_n_accepted < timings.draft_n


def test_drafts_after_a_restart_are_those_of_a_cold_start(model, tmp_path):
    with Talker(model, spec=3, cache_spill_mib=16, cache_dir=tmp_path) as talker:
        history = talker.ask(text(0, 90), 20, among=(5, 6, 7)).history
        talker.restart()
        warm = talker.ask(history, 30, among=(5, 6, 7))
        talker.restart()  # What has been learnt about drafts must be the same too.
        cold = talker.ask(history, 30, among=(5, 6, 7), cache_prompt=False)
    assert (warm.cached, cold.cached) == (len(history) - 1, 0)
    assert (warm.timings.draft_n, warm.timings.draft_n_accepted) == (
        cold.timings.draft_n,
        cold.timings.draft_n_accepted,
    )


def test_drafts_follow_an_image(tmp_path):
    sighted = seeing.folder_of("gemma4") / "model.gguf"
    vocabulary = Copy(sighted).metadata["tokenizer.ggml.tokens"]
    head = Copy(assistant.folder() / assistant.HEAD)
    head.metadata["tokenizer.ggml.tokens"] = vocabulary
    output = head.tensors["token_embd.weight"]
    head.tensors["token_embd.weight"] = np.resize(output, (len(vocabulary), output.shape[1]))
    pixels = np.random.default_rng(0).integers(0, 256, (24 * 5, 24 * 4, 3), np.uint8)
    prompt = [1, seeing.START, *[seeing.PLACEHOLDER] * 20, seeing.END]
    with Talker(sighted, mtp=str(head.write(tmp_path / "head.gguf")), spec=3, image_max_tokens=20) as talker:
        reply = talker.ask(prompt, 20, among=(5, 6), images=[ImageSpan(2, 5, 4, b"1", lambda: pixels)])
        assert talker.scheduler.runner.limits.mtp_sequences and reply.timings.draft_n_accepted


def test_the_models_last_experts_are_not_taken_for_the_heads(model, tmp_path):
    copy = Copy(model)
    for name in [name for name in copy.tensors if name.endswith("_exps.weight") and not name.startswith("blk.3.")]:
        copy.quantize(name, "Q8_0")
    with running(copy.write(tmp_path / "m.gguf"), mtp=str(assistant.folder() / assistant.HEAD)) as runner:
        needs = runner.plan.needs
    assert needs.mtp_weights and needs.largest_expert == needs.expert_sizes[-1] > needs.expert_sizes[0]
