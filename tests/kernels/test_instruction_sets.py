"""Which of the CPU's kernels run."""

import pytest
from support.converted import tiny_file

from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.kernels.cpu import pool
from outcrop.runner.load import load


@pytest.mark.parametrize(
    ("present", "limit", "chosen"),
    [
        (pool.INSTRUCTIONS, "auto", "AVX-512 VNNI"),
        (pool.INSTRUCTIONS, "avx2", "AVX2"),
        (pool.INSTRUCTIONS, "avx-vnni", "AVX-VNNI"),
        (("portable", "AVX2", "AVX-512 VNNI"), "avx-vnni", "AVX2"),
        (pool.INSTRUCTIONS, "portable", "portable"),
        (("portable", "AVX2"), "avx512", "AVX2"),
    ],
)
def test_the_best_set_within_the_limit_is_chosen(monkeypatch, present, limit, chosen):
    monkeypatch.setattr(pool, "instruction_sets", lambda: present)
    assert pool.best_instructions(limit) == chosen


def test_the_option_reaches_the_pool():
    config = Config(device="cpu", threads=1, max_context=128, cpu_instructions="portable")
    with ModelFile(tiny_file("mixtral")) as file:
        loaded = load(file, config)
        loaded.close()
    assert loaded.device_names == "CPU (portable)"
