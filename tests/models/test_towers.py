"""Vision towers and their tokens' positions against transformers: on the CPU, and on the card or the emulator."""

import random

import numpy as np
import pytest
from support import seeing
from support.edited import Copy
from support.steps import Talk, logits, running

from outcrop.config import Config
from outcrop.convert.converter import convert, convert_tower
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import towers_beside
from outcrop.models.vision.registry import build_tower
from outcrop.models.vision.tower import Tile
from outcrop.runner.work import Encode

OPTIONS = {"image_max_tokens": seeing.MAX_TOKENS}


def model_of(name):
    return seeing.folder_of(name) / "model.gguf"


def in_steps(runner, name, step):
    """The logits at every position, and the expected ones."""
    tokens, expected = seeing.expected(name)
    images = seeing.encoded(runner, name, tokens)
    counts = []
    while sum(counts) < len(tokens):
        counts.append(images.whole_count(sum(counts), min(step, len(tokens) - sum(counts))))
    return logits(runner, [tokens], counts, images=images)[0], expected


@pytest.mark.parametrize("step", [128, 13])
@pytest.mark.parametrize("name", seeing.NAMES)
def test_matches_transformers(name, step):
    with running(model_of(name), **OPTIONS) as runner:
        np.testing.assert_allclose(*in_steps(runner, name, step), atol=5e-4)


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4", "llama"])
def test_our_conversion_matches_transformers(name, tmp_path):
    seeing.save(name, tmp_path)
    convert(tmp_path, tmp_path / "m.gguf", "F32")
    convert_tower(tmp_path, tmp_path / "mmproj-m.gguf", "F32")
    with running(tmp_path / "m.gguf", **OPTIONS) as runner:
        np.testing.assert_allclose(*in_steps(runner, name, 128), atol=5e-4)


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4", "llama"])
def test_matches_transformers_on_the_gpu(gpu, name):
    """In fp16, a near tie between experts or blocks may go the other way for a few tokens."""
    with running(model_of(name), device="cuda", kv="fp16", **OPTIONS) as runner:
        assert not runner.plan.tower_in_ram
        found, expected = in_steps(runner, name, 128)
    errors = np.abs(found - expected).max(1)
    assert np.median(errors) < 0.02 and np.quantile(errors, 0.75) < 0.1


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4"])
def test_a_prefill_window_with_images(name):
    tokens, expected = seeing.expected(name)
    with running(model_of(name), prefill=80, prefill_window=256, **OPTIONS) as runner:
        talk = Talk(runner, tokens, images=seeing.encoded(runner, name, tokens))
        found = [talk.window(len(tokens) - 1), talk.step(1)]
    np.testing.assert_allclose(found, expected[-2:], atol=5e-4)


def test_the_tower_borrows_expert_slots_and_takes_none_for_good(gpu):
    name = "qwen35moe"
    tokens, expected = seeing.expected(name)
    options = {"device": "cuda", "prefill": 8, "prefill_window": 0, "pcie_frac": 0.5, **OPTIONS}
    with running(model_of(name), no_mmproj=True, **options) as runner:
        options["vram_budget_gib"] = (runner.plan.vram - (300 << 10)) / (1 << 30)
    with running(model_of(name), no_mmproj=True, **options) as runner:
        slots = runner.plan.cache_frames
    with running(model_of(name), **options) as runner:
        assert slots - 1 <= runner.plan.cache_frames < 64  # Its one more launch takes a few bytes.
        images = seeing.encoded(runner, name, tokens)
        assert runner.frames_in_service[0] < runner.plan.cache_frames
        found = logits(runner, [tokens[:24]], [8], images=images)[0]
    np.testing.assert_allclose(found, expected[:24], atol=0.02)


def test_the_cpu_reads_an_image_that_the_card_has_no_room_for(gpu):
    name = "llama"
    tokens, _ = seeing.expected(name)
    with running(model_of(name), **OPTIONS) as runner:
        expected = seeing.encoded(runner, name, tokens)
    options = {"device": "cuda", "prefill": 1, "parallel": 1, **OPTIONS}
    with running(model_of(name), no_mmproj=True, **options) as runner:
        budget = (runner.plan.vram + (100 << 10)) / (1 << 30)
    with running(model_of(name), vram_budget_gib=budget, **options) as runner:
        assert runner.plan.tower_in_ram
        span = expected.spans[0]
        found = runner.run(Encode(span, span.pixels())).embeddings
    np.testing.assert_allclose(found, expected.embeddings[span.digest], atol=1e-4)


def test_a_quantised_tower_with_the_swapped_names_of_early_converters(tmp_path):
    copy = Copy(seeing.folder_of("llama") / "mmproj.gguf")
    for name in [name for name in copy.tensors if "ffn_up" in name]:
        if name.endswith("weight"):
            copy.quantize(name, "Q8_0")
        other = name.replace("ffn_up", "ffn_down")
        copy.tensors[name], copy.tensors[other] = copy.tensors[other], copy.tensors[name]
    with running(model_of("llama"), mmproj=copy.write(tmp_path / "t.gguf"), **OPTIONS) as runner:
        np.testing.assert_allclose(*in_steps(runner, "llama", 128), atol=0.05)


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4", "llama"])
def test_any_image_is_framed_within_its_limit(name):
    rng = random.Random(0)
    with ModelFile(seeing.folder_of(name) / "mmproj.gguf") as file:
        tower = build_tower(file, Config())
    for _ in range(2000):
        width, height = (int(10 ** rng.uniform(0, 4.5)) for _ in range(2))
        limit = rng.choice([tower.max_tokens, rng.randint(4, tower.max_tokens)])
        tiles = [part for part in tower.frame(width, height, limit).parts if isinstance(part, Tile)]
        assert 0 < min(tile.tokens for tile in tiles) <= sum(tile.tokens for tile in tiles) <= limit


@pytest.mark.parametrize(
    ("tower", "problem"),
    [("gemma4/mmproj.gguf", "is for gemma4 models"), ("qwen4exp/model.gguf", "is not a vision tower")],
)
def test_another_models_tower_is_refused_by_name(tower, problem):
    name, file = tower.split("/")
    with pytest.raises(ModelError, match=problem), running(model_of("qwen4exp"), mmproj=seeing.folder_of(name) / file):
        pass


@pytest.mark.parametrize(
    ("files", "found"),
    [
        (["A-Q4_0.gguf", "A-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"], ["mmproj-F16.gguf", "mmproj-F32.gguf"]),
        (["Q4/A-Q4_0-00001-of-00002.gguf", "Q8/A-Q8_0.gguf", "mmproj-model-f16.gguf"], ["mmproj-model-f16.gguf"]),
        (["A-Q4_0.gguf", "B-Q4_0.gguf", "mmproj-F16.gguf"], []),
        (["A-Q4_0.gguf", "B-Q4_0.gguf", "mmproj-B-f16.gguf", "A.mmproj-Q8_0.gguf"], ["A.mmproj-Q8_0.gguf"]),
        (["A-Q4_0.gguf", "mmproj-B-f16.gguf"], []),
    ],
)
def test_which_towers_beside_a_model_are_its_own(tmp_path, files, found):
    paths = [tmp_path / "models" / name for name in files]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert [path.name for path in towers_beside(paths[0])] == found
