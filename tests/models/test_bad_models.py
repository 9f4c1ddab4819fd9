"""Files that are sound as GGUF and wrong as models."""

import math
import random
import re
import resource
from pathlib import Path

import numpy as np
import pytest
from support.converted import NAMES, TOKENS, tiny_file
from support.edited import Copy

from outcrop import Engine
from outcrop.errors import ModelError, OutcropError

NUMBERS = [0, 1, 3, -1, 1000, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 64) - 1]
OTHERS = [None, True, "", "4", ["a"], 0.0, -2.5, 1e38, 1e-45, math.nan, math.inf, np.float64(1e308), np.float64(5e-324)]
ARRAYS = [np.int32([4]), np.int32([-1, 0, 2, 3]), np.uint64([(1 << 64) - 1] * 4), np.float32([4] * 4)]


def answer(path):
    with Engine(path, device="cpu", threads=1, prefill=16, parallel=1) as engine:
        return [chunk.token for chunk in engine.generate(TOKENS[:24], max_tokens=3)]


def refusal(copy, folder):
    with pytest.raises(ModelError) as caught:
        answer(path := copy.write(folder / "m.gguf"))
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_an_unknown_architecture(tmp_path):
    copy = Copy(tiny_file("llama"))
    copy.metadata["general.architecture"] = "mamba"
    assert re.search("'mamba'.*qwen4exp", refusal(copy, tmp_path))


@pytest.mark.parametrize("name", ["qwen4exp-odd", "granitemoe", "llama"])
def test_each_tensor_is_needed_in_its_shape(tmp_path, name):
    copy = Copy(tiny_file(name))
    whole = copy.tensors
    for key in [key for key in whole if not re.match(r"blk\.[02]\.|output\.|rope_freqs", key)]:
        copy.tensors = {other: data for other, data in whole.items() if other != key}
        assert "lacks the tensor" in refusal(copy, tmp_path), key
        copy.tensors = whole | {key: whole[key][..., 1:]}
        assert f"{key} has the shape" in refusal(copy, tmp_path)


@pytest.mark.parametrize("extra", ["blk.0.attn_q.bias", "output.bias", "blk", "blk.x.y", "blk.4.attn_q.weight"])
def test_an_extra_tensor(tmp_path, extra):
    copy = Copy(tiny_file("llama"))
    copy.tensors[extra] = np.ones(256, np.float32)
    assert repr(extra) in refusal(copy, tmp_path)


def test_an_older_deepseek_is_not_taken_for_a_damaged_glm(tmp_path):
    copy = Copy(tiny_file("deepseek2"))
    copy.set("attention.key_length_mla", None)
    copy.set("rope.scaling.type", "yarn")
    copy.set("rope.scaling.factor", 40.0)
    copy.set("rope.scaling.original_context_length", 64)
    assert "runs only GLM-4.7-Flash" in refusal(copy, tmp_path)


def test_weights_that_were_rotated(tmp_path):
    copy = Copy(tiny_file("llama"))
    copy.metadata["prism.hadamard.version"] = 1
    assert "'prism.hadamard.version'" in refusal(copy, tmp_path)


def test_a_vocabulary_that_does_not_say_how_to_split_text(tmp_path, caplog):
    copy = Copy(tiny_file("llama"))
    del copy.metadata["tokenizer.ggml.pre"]
    assert len(answer(copy.write(tmp_path / "m.gguf"))) == 4
    assert "does not say how to split text" in caplog.text


def test_a_quantised_norm(tmp_path):
    copy = Copy(tiny_file("llama"))
    copy.quantize("output_norm.weight", "Q8_0")
    assert "output_norm.weight is quantised" in refusal(copy, tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("block_count", 3, "beyond its block_count of 3"),
        ("block_count", 5, "lacks the tensor blk.4."),
        ("expert_used_count", 12, "expert_used_count is not from 1 to 11"),
        ("attention.head_count", None, "lacks attention.head_count"),
        ("attention.compress_ratios", np.int32([4, 0, 0, 0]), "sparse attention off"),
        ("ple.head_offsets", np.uint64([0, 0, 0, 10**6]), "outside their table"),
        ("rope.scaling.type", "longrope", "'longrope'"),
    ],
)
def test_metadata_that_contradicts_the_model(tmp_path, key, value, message):
    copy = Copy(tiny_file("qwen4exp-odd"))
    copy.set(key, value)
    assert message in refusal(copy, tmp_path)


@pytest.mark.parametrize("tensor", ["token_embd", "blk.1.ffn_down_exps", "blk.3.attn_output", "output"])
def test_weights_that_are_not_numbers(tmp_path, tensor):
    copy = Copy(tiny_file("qwen4exp-odd"))
    copy.tensors[f"{tensor}.weight"][:] = math.nan
    with pytest.raises(OutcropError, match="not a number"):
        answer(copy.write(tmp_path / "m.gguf"))


@pytest.fixture
def little_memory():
    """Makes a huge allocation fail, even one that is never touched."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (held + (2 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def mutations(copy):
    """Every key, with those that the file could have had, and wrong values for it."""
    optional = "nextn_predict_layers rope.scaling.attn_factor attention.scale rope.scaling.yarn_beta_fast"
    absent = [f"{copy.architecture}.{key}" for key in optional.split()]
    absent += [f"general.sampling.{key}" for key in ("temp", "top_k", "penalty_last_n")]
    for key, value in (dict.fromkeys(absent) | copy.metadata).items():
        near = [value - 1, value + 1, 2 * value] if type(value) is int else []
        if isinstance(value, np.ndarray | list):
            near = [value[len(value) // 2 :], value[::-1]]
        yield from ((key, wrong) for wrong in (*near, *NUMBERS, *OTHERS, *ARRAYS))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_any_metadata_works_or_is_refused(tmp_path, name, little_memory):
    copy = Copy(tiny_file(name))
    outcomes = set()
    if name != "deepseek2":  # It refuses YaRN.
        copy.set("rope.scaling.type", "yarn")
        copy.set("rope.scaling.factor", 2.0)
        copy.set("rope.scaling.original_context_length", 1024)
    sound = copy.metadata
    for key, value in random.Random(name).sample(list(mutations(copy)), 100 if name.endswith("odd") else 20):
        print(key, repr(value)[:80])
        copy.metadata = sound | {key: value}
        try:
            answer(copy.write(tmp_path / "m.gguf"))
            outcomes.add("works")
        except OutcropError as error:
            assert "The engine stopped" not in str(error)  # which wraps any other exception
            outcomes.add("refused")
    assert outcomes == {"works", "refused"}
