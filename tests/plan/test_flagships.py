"""`outcrop plan` on files that have each flagship's published shapes, and no weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from outcrop.cli import main
from outcrop.kernels.capabilities import cuda_capabilities

MAKE = Path(__file__).parents[2] / "benchmarks/make_family.py"
GIB = 1 << 30


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(family, vram, *options):
        path = tmp_path / "m.gguf"
        if not path.exists():
            subprocess.run([sys.executable, MAKE, family, path, "--header-only"], check=True)
        assert not main(
            ["plan", "-m", str(path), "--json", "--device", "cuda", "--vram-budget-gib", str(vram), *options]
        )
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.parametrize(
    ("family", "experts", "kv_per_token"),
    [
        ("gpt-oss-120b", 36 * 128, 18 * 8 * 2 * 64 * 2),
        ("glm-4.5-air", 45 * 128, 46 * 8 * 2 * 128 * 2),
        ("glm-4.7-flash", 46 * 64, 47 * 576 * 2),
        ("gemma-4-26b", 30 * 128, 5 * 2 * 2 * 512 * 2),
        ("qwen3-next", 48 * 512, 12 * 2 * 2 * 256 * 2),
    ],
)
def test_a_mixture_fits_the_card_and_pays_only_for_the_kv_that_it_needs(plan, family, experts, kv_per_token):
    short, long = (plan(family, 16, "-c", str(context), "-np", "2") for context in (8192, 16384))
    assert long["experts"] == experts
    assert long["cache_slots"] > 0 and long["vram_bytes"] <= 16 * GIB
    assert long["kv_bytes"] - short["kv_bytes"] == 8192 * kv_per_token
    assert long["sliding_kv_bytes"] == short["sliding_kv_bytes"]
    assert bool(long["sliding_kv_bytes"]) == family.startswith(("gpt-oss", "gemma"))


def test_a_dense_model_leaves_to_ram_what_the_card_cannot_hold(plan):
    whole = plan("qwen3.8-27b", 24)
    assert whole["experts"] == 0 and whole["vram_bytes"] <= 24 * GIB
    split = plan("qwen3.8-27b", 16)
    assert split["experts"] == 64 > split["cache_slots"] > 48
    assert split["vram_bytes"] <= 16 * GIB


def test_sliding_windows_give_up_slots_before_dense_layers(plan):
    window_bytes = 50 * 16 * 2 * 256 * 2 * (1024 + 64)
    whole = plan("gemma-4-31b", 22.5)
    assert whole["experts"] == 0 and whole["vram_bytes"] <= 22.5 * GIB
    assert whole["parallel"] == 1 and whole["sliding_kv_bytes"] == 2 * window_bytes
    assert plan("gemma-4-31b", 32, "-c", "32k")["parallel"] == 4
    asked = plan("gemma-4-31b", 22.5, "-np", "3")
    assert asked["parallel"] == 3 and asked["cache_slots"] < asked["experts"]


@pytest.mark.parametrize(
    ("family", "vram", "parallel"), [("gemma-4-26b", 12, 2), ("gemma-4-26b", 24, 4), ("gpt-oss-120b", 12, 4)]
)
def test_sliding_windows_give_up_slots_only_for_many_experts(plan, family, vram, parallel):
    assert plan(family, vram, "-c", "32k")["parallel"] == parallel


@pytest.mark.parametrize(
    ("context", "architecture", "chunk"), [("16384", 86, 8192), ("131072", 86, 1024), ("131072", 61, 512)]
)
def test_attention_ends_before_a_displays_watchdog(plan, monkeypatch, context, architecture, chunk):
    """GLM-4.5-Air's 96 heads take 6.4 GFLOP for each token at the end of its context."""
    card = cuda_capabilities(processors=28, architecture=architecture, has_watchdog=True)
    monkeypatch.setattr("outcrop.runner.devices.cuda_capabilities", lambda: card)
    options = "-c", context, "--ram-gib", "96"
    assert plan("glm-4.5-air", 48, *options)["prefill_chunk"] == chunk
    assert plan("glm-4.5-air", 48, *options, "--prefill", "8192")["prefill_chunk"] == 8192
