from dataclasses import replace

import pytest

from outcrop.config import AutoChunk, Config, Serving
from outcrop.errors import OutcropError


def test_text_and_values_mean_the_same():
    typed = Config(threads=8, vram_budget_gib=16, deterministic=True, spec=0, expert_cache=0, prefill=None)
    text = Config.load(
        threads="8", vram_budget_gib="16", deterministic="yes", spec="0", expert_cache="0", prefill="auto"
    )
    assert text == typed
    assert (typed.threads, typed.vram_budget_gib, typed.expert_cache, typed.prefill) == (8, 16.0, 0, None)


def test_given_beats_environment_beats_default(monkeypatch):
    for name, value in {"THREADS": "3", "PARALLEL": "2", "KV": "", "ALLOW_HOST": "a, b"}.items():
        monkeypatch.setenv(f"OUTCROP_{name}", value)
    config = Config.load(threads="auto")
    assert (config.threads, config.parallel, config.kv) == (None, 2, "fp16")
    assert Serving.load().allow_host == ("a", "b")
    assert Config().parallel is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("threads", 0),
        ("threads", 2.5),
        ("threads", True),
        ("prompt_cache", None),
        ("max_context", -1),
        ("pcie_frac", 1.5),
        ("vram_budget_gib", "nan"),
        ("vram_budget_gib", "inf"),
        ("device", "tpu"),
        ("device", []),
        ("device", "cuda:"),
        ("device", "cuda:0,"),
        ("device", "cuda:-1"),
        ("vram_budget_gib", "12,"),
        ("vram_budget_gib", "12,0"),
        ("vram_budget_gib", []),
        ("deterministic", "maybe"),
        ("spec", 32),
        ("prefill", "auto:0"),
        ("prefill", "auto:many"),
        ("chat_template_kwargs", "[1]"),
        pytest.param("chat_template_kwargs", "[" * 100_000, id="nested"),
    ],
)
def test_bad_values_are_named(name, value):
    with pytest.raises(OutcropError, match=f"^{name} must be .*, not "):
        Config(**{name: value})


def test_a_limit_for_the_chunk_is_typed_and_survives_a_copy():
    config = replace(Config(prefill="auto:512"), spec=0)
    assert (config.prefill, str(config.prefill), Config(prefill="512").prefill) == (AutoChunk(512), "auto:512", 512)


@pytest.mark.parametrize(
    ("options", "variables", "budget"),
    [
        ({"reasoning": "on"}, {"enable_thinking": True}, -1),
        ({"reasoning": "on", "chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}, -1),
        ({"reasoning": "off"}, None, 0),
        ({}, None, -1),
    ],
)
def test_reasoning_sets_the_templates_variable_or_the_budget(options, variables, budget):
    config = Config(**options)
    assert (config.chat_template_kwargs, config.reasoning_budget) == (variables, budget)


@pytest.mark.parametrize("keys", ["", " ", ",", ["secret", ""], ["secret", 5]])
def test_a_blank_key_is_refused_without_showing_the_others(keys):
    with pytest.raises(OutcropError, match=r"^api_key ") as caught:
        Serving(api_key=keys)
    assert "secret" not in str(caught.value)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("OUTCROP_PCIE_FRAC", "half")
    with pytest.raises(OutcropError, match="OUTCROP_PCIE_FRAC must be auto or a number from 0 to 1, not 'half'"):
        Config.load()


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(OutcropError, match=r"no option 'n_ctx'.*max_context"):
        Config.load(n_ctx=1)
