"""The GPU path against the CPU's: on the card if there is one, else on the emulator."""

import logging
from ctypes import c_int
from functools import cache
from itertools import product

import numpy as np
import pytest
from support.converted import NAMES, TOKENS, tiny_file
from support.edited import Copy
from support.emulator import Emulator
from support.steps import Talk, logits, running

from outcrop.kernels import structs, table

DENSE = ("llama", "qwen35", "qwen3", "qwen2", "mistral3", "gemma4_dense")
MIXTURES = [name for name in NAMES if name not in DENSE]
TIED = ("deepseek2", "gemma4", "glm5next")  # In these, one near tie between experts changes all that follows.
SEQUENCES = [TOKENS[:48], TOKENS[60:73]]
THIN, WIDE = [(7, 3), (1, 1), (1, 0), (23, 9)], [(2, 1), (40, 11), (1, 1), (5, 0)]


@cache
def on_cpu(name):
    with running(tiny_file(name)) as runner:
        return np.concatenate(logits(runner, SEQUENCES, [24]))


def on_gpu(name, steps, **options):
    with running(tiny_file(name), prefill=64, device="cuda", **options) as runner:
        return np.concatenate(logits(runner, SEQUENCES, steps)), runner.total_cost


@pytest.mark.parametrize(
    ("name", "slots"), [*product(MIXTURES, [22]), *product(["qwen4exp", "gpt_oss"], [None, 0]), *product(DENSE, [None])]
)
def test_any_share_of_experts_cached(gpu, name, slots):
    found, totals = on_gpu(name, THIN, expert_cache=slots, pcie_frac=0.5)
    np.testing.assert_allclose(found, on_cpu(name), atol=1e-4)
    used = [bool(count) for count in (totals.hits, totals.pulls, totals.misses)]
    assert name in DENSE or used == [slots != 0, slots is not None, slots is not None]


@pytest.mark.parametrize(
    ("name", "slots"), [*((name, 22) for name in NAMES if name not in TIED), ("qwen4exp", None), ("qwen4exp", 0)]
)
def test_long_steps_on_tensor_cores(gpu, name, slots):
    """In fp16, a near tie between experts or blocks may go the other way for a few tokens."""
    errors = np.abs(on_gpu(name, WIDE, expert_cache=slots, pcie_frac=0.7, kv="fp16")[0] - on_cpu(name)).max(1)
    assert np.median(errors) < 0.01 and errors.max() < 0.5 * on_cpu(name).std()


@pytest.mark.parametrize("name", ["qwen4exp", "gpt_oss", "glm4moe", "gemma4_dense"])
def test_the_kernels_without_tensor_cores(gpu, name):
    options = {"gpu_kernels": "pascal", "expert_cache": 22, "pcie_frac": 0.7}
    errors = np.abs(on_gpu(name, [*WIDE[:2], (3, 1), (1, 0), (2, 0)], **options)[0] - on_cpu(name)).max(1)
    assert np.median(errors) < 0.01 and errors.max() < 0.5 * on_cpu(name).std()


@pytest.mark.parametrize("name", TIED)
def test_long_steps_that_use_every_expert(gpu, tmp_path, name):
    copy = Copy(tiny_file(name))
    copy.set("expert_used_count", 16)
    if name == "glm5next":
        copy.set("attention.indexer.top_k", 64)  # Nor is there a choice among its blocks.
    path = copy.write(tmp_path / "m.gguf")
    with running(path) as runner:
        expected = np.concatenate(logits(runner, SEQUENCES, [24]))
    with running(path, prefill=64, device="cuda", expert_cache=22, pcie_frac=0.7, kv="fp16") as runner:
        np.testing.assert_allclose(np.concatenate(logits(runner, SEQUENCES, WIDE)), expected, atol=0.02)


@pytest.fixture
def sparse_model(tmp_path):
    """A token takes one of its 16 experts."""
    copy = Copy(tiny_file("qwen3moe"))
    copy.set("expert_used_count", 1)
    return copy.write(tmp_path / "m.gguf")


def read_in_pairs(path, steps, **options):
    """Each token comes twice, so that the two often share an expert."""
    with running(path, **options) as runner:
        return logits(runner, [[token for token in TOKENS[:16] for _ in range(2)]], steps)[0]


@pytest.mark.parametrize("slots", [None, 22])
def test_tokens_that_share_an_expert_where_few_do(gpu, sparse_model, slots):
    found = read_in_pairs(sparse_model, [4, 2], device="cuda", expert_cache=slots, pcie_frac=1)
    np.testing.assert_allclose(found, read_in_pairs(sparse_model, [32]), atol=1e-4)


def test_a_sparse_step_splits_hits_but_not_pulls(emulator, sparse_model, monkeypatch):
    """A second job of a pull would cross PCIe again, or undo a swap."""
    run = Emulator._run  # noqa: SLF001
    counts = {"hit": set(), "pull": set()}

    def run_and_note_jobs(self, launch):
        run(self, launch)
        if launch.kernel == table.DISPATCH:
            routes = launch.args.local
            for job in (structs.Job * c_int.from_address(routes.sizes).value).from_address(routes.jobs):
                counts["pull" if job.source else "hit"].add(job.count)

    monkeypatch.setattr(Emulator, "_run", run_and_note_jobs)
    read_in_pairs(sparse_model, [4], device="cuda", expert_cache=22, pcie_frac=1)
    assert counts["hit"] == {1}
    assert max(counts["pull"]) > 1


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "glm4moe", "deepseek2", "glm5next"])
def test_a_prefill_window_past_dense_layers_and_sliding_windows(gpu, name):
    with running(tiny_file(name)) as runner:
        expected = logits(runner, [TOKENS], [100])[0]
    with running(tiny_file(name), prefill=16, prefill_window=128, device="cuda", expert_cache=9) as runner:
        talk = Talk(runner, TOKENS)
        talk.step(5)
        found = [talk.window(93), talk.step(1)]
    np.testing.assert_allclose(found, expected[97:99], atol=1e-3)


@pytest.mark.parametrize("name", ["qwen35", "gemma4_dense"])
def test_a_dense_model_that_is_too_large_for_the_card(gpu, name):
    options = {"prefill": 16, "device": "cuda", "pcie_frac": 0.5, "spec": 0}
    with running(tiny_file(name), **options) as runner:
        assert not runner.layout.experts
        budget = (runner.plan.vram - (500 << 10)) / (1 << 30)
    with running(tiny_file(name), vram_budget_gib=budget, **options) as runner:
        found = np.concatenate(logits(runner, SEQUENCES, [(7, 3), (1, 1), (1, 0)]))
        assert len(runner.layout.experts) == 4 > runner.plan.cache_frames
        assert runner.total_cost.misses and runner.total_cost.pulls
    np.testing.assert_allclose(found, on_cpu(name), atol=1e-4)


def test_deterministic_results_ignore_cache_chunks_and_neighbours(gpu):
    first, totals = on_gpu("qwen4exp", THIN, deterministic=True, kv="fp16", expert_cache=9)
    assert totals.pulls and not totals.misses
    for steps, slots in ((WIDE, 0), ([(48, 0), (0, 13)], None)):
        assert (
            on_gpu("qwen4exp", steps, deterministic=True, kv="fp16", expert_cache=slots)[0].tobytes() == first.tobytes()
        )


@pytest.mark.parametrize("deterministic", [False, True])
def test_ram_that_cannot_be_pinned(gpu, monkeypatch, caplog, deterministic):
    answers = iter([True, False, True, False])
    pin = gpu.pin
    monkeypatch.setattr(gpu, "pin", lambda self, ram: pin(self, ram) if next(answers) else None)
    with caplog.at_level(logging.WARNING):
        found, totals = on_gpu("mixtral", THIN, expert_cache=8, pcie_frac=1, deterministic=deterministic)
    np.testing.assert_allclose(found, on_cpu("mixtral"), atol=1e-4)
    assert totals.pulls and totals.misses
    assert ("2 of 4 layers" in caplog.text and "host memory" in caplog.text) == deterministic
