"""Tiny models on the CPU, against transformers and llama.cpp."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import llamacpp, tiny
from support.converted import NAMES, TOKENS, tiny_file
from support.edited import Copy
from support.formats import random_matrix
from support.steps import Rig, logits, running
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outcrop.convert.converter import convert
from outcrop.files.gguf import QUANTS, ModelFile
from outcrop.kernels.args import PAGE
from outcrop.memory.settings import Settings
from outcrop.models.text.qwen4exp import read_ngrams

SEQUENCES = [TOKENS + TOKENS[::-2], TOKENS[99:28:-1]]  # of three pages and of two
MIXED = [(37, 5), (1, 1), (2, 0), (23, 41), (1, 1), (1, 3), (0, 1)]  # borders before, at and after a page's
WHOLE = [(256, 0), (0, 256)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def run(path, steps=MIXED, **options):
    with running(path, prefill=256, **options) as runner:
        return np.concatenate(logits(runner, SEQUENCES, steps))


def by_transformers(folder):
    return np.concatenate([tiny.logits(folder, tokens) for tokens in SEQUENCES])


def by_llamacpp(path):
    return np.concatenate([llamacpp.logits(path, tokens, f32_cache=True) for tokens in SEQUENCES])


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3, equal_nan=False)


def types(path):
    with ModelFile(path) as file:
        return {name: tensor.quant.name for name, tensor in file.tensors.items()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A checkpoint by name, and its logits according to transformers."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        tiny.save(name.removesuffix("-odd"), folder, **(tiny.ODD if name.endswith("-odd") else {}))
        return folder, by_transformers(folder)

    return make


@pytest.mark.parametrize("steps", [MIXED, WHOLE, [1]], ids=["mixed", "whole", "single"])
@pytest.mark.parametrize("name", NAMES)
def test_files_from_llamacpp(original, name, steps):
    assert min(map(len, SEQUENCES)) > PAGE
    assert_near(run(tiny_file(name), steps), original(name)[1])


@pytest.mark.parametrize("name", NAMES)
def test_files_from_our_converter(original, tmp_path, name):
    folder, expected = original(name)
    convert(folder, path := tmp_path / "m.gguf", "F32")
    assert_near(run(path), expected)


@pytest.mark.parametrize(
    ("name", "options", "tensor"),
    [
        ("qwen4exp", {}, "hc_attn_down_inject"),
        ("qwen4exp", {"merged": False}, "hc_attn_inject"),
        ("qwen4exp-odd", {"merged": False, "fused_experts": True}, "ffn_gate_up_exps"),
        ("qwen35moe", {"fused_experts": True}, "ffn_gate_up_exps"),
        ("qwen2", {"fused_qkv": True}, "attn_qkv"),
        ("gpt_oss", {"fused_qkv": True}, "attn_qkv"),
        ("glm4moe", {"fused_qkv": True}, "attn_qkv"),
        ("llama", {"fused_qkv": True}, "attn_qkv"),
        ("qwen3next", {"fused_qkv": True}, "attn_qkv"),
    ],
)
def test_tensor_layouts(original, tmp_path, name, options, tensor):
    folder, expected = original(name)
    llamacpp.convert(folder, path := tmp_path / "m.gguf", **options)
    assert f"blk.0.{tensor}.weight" in types(path)
    assert_near(run(path), expected)


@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("qwen3moe", {"rope_type": "linear", "factor": 3.0}),
        ("qwen3moe", YARN),
        ("qwen3moe", YARN | {"truncate": False}),
        ("mixtral", YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.3}),
        ("qwen4exp", YARN),
    ],
)
def test_rope_scaling(original, tmp_path, name, scaling):
    tiny.save(name, tmp_path, rope_parameters=tiny.CONFIGS[name]["rope_parameters"] | scaling)
    expected = by_transformers(tmp_path)
    assert np.abs(expected - original(name)[1]).max() > 0.1
    for converter, kind in ((llamacpp.convert, "f32"), (convert, "F32")):
        converter(tmp_path, path := tmp_path / f"{converter.__module__}.gguf", kind)
        assert_near(run(path), expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"scale_linear": 2.0},
        {"scaling.factor": 2.0},
        {"scaling.type": "linear", "scaling.factor": 0.0, "scaling.attn_factor": 1.2},
    ],
)
def test_rope_keys_of_older_files(original, tmp_path, keys):
    copy = Copy(tiny_file("llama"))
    for key, value in keys.items():
        copy.set(f"rope.{key}", value)
    expected = by_llamacpp(path := copy.write(tmp_path / "m.gguf"))
    assert np.abs(expected - original("llama")[1]).max() > 0.1
    assert_near(run(path), expected)


@pytest.mark.parametrize("name", ["qwen4exp", "qwen35moe"])
def test_a_draft_head_is_ignored(original, tmp_path, name):
    copy = Copy(tiny_file(name))
    copy.tensors |= {key.replace("blk.3.", "blk.4."): data for key, data in copy.tensors.items() if "blk.3." in key}
    copy.tensors["blk.4.nextn.eh_proj.weight"] = np.ones((128, 256), np.float32)
    copy.set("block_count", 5)
    copy.set("nextn_predict_layers", 1)
    assert_near(run(copy.write(tmp_path / "m.gguf")), original(name)[1])


def test_an_older_file_of_qwen3_next(original, tmp_path):
    folder, expected = original("qwen3next")
    saved = load_file(folder / "model.safetensors")
    copy = Copy(tiny_file("qwen3next"))
    copy.set("full_attention_interval", None)
    copy.set("attention.recurrent_layers", None)
    for layer in range(3):
        del copy.tensors[f"blk.{layer}.attn_qkv.weight"], copy.tensors[f"blk.{layer}.attn_gate.weight"]
        copy.tensors[f"blk.{layer}.ssm_in.weight"] = saved[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
    assert_near(run(copy.write(tmp_path / "m.gguf")), expected)


def test_flash_next_without_the_size_of_its_blocks_takes_the_usual_one(original, tmp_path, caplog):
    copy = Copy(tiny_file("qwen4exp"))
    copy.set("attention.compress_ratios", np.int32([0] * 4))
    assert_near(run(copy.write(tmp_path / "m.gguf")), original("qwen4exp")[1])
    assert caplog.text.count("Taking Flash-Next's 4") == 1


def as_mxfp4(matrices):
    """Blocks and scales as gpt-oss is published, and the values that they stand for."""
    rng = np.random.default_rng(0)
    experts, cols, rows = matrices.shape
    blocks = rng.integers(0, 256, (experts, rows, cols // 32, 16), np.uint8)
    scales = rng.integers(119, 122, blocks.shape[:-1], np.uint8)
    values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32)
    return blocks, scales, values.contiguous().numpy()


def test_gpt_oss_keeps_its_published_mxfp4(original, tmp_path):
    packed, plain = (shutil.copytree(original("gpt_oss")[0], tmp_path / name) for name in ("packed", "plain"))
    packed_tensors = load_file(packed / "model.safetensors")
    plain_tensors = dict(packed_tensors)
    for name in [name for name in plain_tensors if re.search(r"experts.*_proj$", name)]:
        blocks, scales, plain_tensors[name] = as_mxfp4(packed_tensors.pop(name))
        packed_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(packed_tensors, packed / "model.safetensors")
    save_file(plain_tensors, plain / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    for folder in (packed, plain):
        convert(folder, folder / "m.gguf", "F32")
    found, expected = (Copy(folder / "m.gguf").tensors for folder in (packed, plain))
    names = [name for name in expected if name.endswith("_exps.weight")]
    assert len(names) == 12 and {found[name][1] for name in names} == {"MXFP4"}
    for name in names:
        np.testing.assert_array_equal(gguf.dequantize(found[name][0], gguf.GGMLQuantizationType.MXFP4), expected[name])


@pytest.mark.parametrize("name", ["qwen35moe", "qwen3"])
def test_nvfp4_is_multiplied_by_its_tensors_scales(tmp_path, name):
    rng = np.random.default_rng(0)
    scaled, exact = Copy(tiny_file(name)), Copy(tiny_file(name))
    for key, tensor in list(scaled.tensors.items()):
        if re.search(r"(ffn_(gate|up|down)(_exps|_shexp)?|attn_[qk]).weight", key) and tensor.shape[-1] % 64 == 0:
            raw, values = random_matrix(QUANTS["NVFP4"], tensor.size // tensor.shape[-1], tensor.shape[-1], rng)
            scales = rng.uniform(0.1, 0.5, tensor.shape[:-2] or 1).astype(np.float32)
            scaled.tensors[key] = raw.reshape(*tensor.shape[:-1], -1), "NVFP4"
            scaled.tensors[key.replace("weight", "scale")] = scales
            scaled.tensors[key.replace("weight", "input_scale")] = scales * 7
            exact.tensors[key] = values.reshape(tensor.shape) * scales.reshape(*tensor.shape[:-2], 1, 1)
    expected = by_llamacpp(exact.write(tmp_path / "exact.gguf"))
    assert np.median((run(scaled.write(tmp_path / "m.gguf")) - expected).std(1)) < 0.02 * expected.std()


def test_a_split_set(original, tmp_path):
    """The first shard has no tensors, and a layer's experts straddle files."""
    Copy(tiny_file("qwen4exp")).write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    assert_near(run(sorted(tmp_path.iterdir())[3]), original("qwen4exp")[1])


def test_the_ngram_hash_of_the_published_model():
    primes = np.array([n for n in range(20_000_001, 20_000_172) if (n % np.arange(2, 4473)).all()], np.uint64)
    published = {
        "heads_per_ngram": 8,
        "eos_token_id": 248044,
        "layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "head_vocab_sizes": primes,
        "head_offsets": primes.cumsum() - primes,
    }
    with ModelFile(tiny_file("qwen4exp")) as file:
        file.metadata |= {f"qwen4exp.ple.{key}": value for key, value in published.items()}
        rows_of = read_ngrams(Settings(file)).hash
    rows = rows_of(np.array([-1, -1, 100, 200, 300, 248044, 100]))
    assert rows[2, [0, 7, 8, 15]].tolist() == [6129193, 149309416, 172664702, 311036336]
    assert rows[4].tolist() == rows[0].tolist()
    tokens = [-1, -1, *np.random.default_rng(0).choice([0, 100, 248044, 248319], 60).tolist()]
    assert [rows_of.of_last(tokens[first : first + 3]) for first in range(60)] == rows_of(np.array(tokens)).tolist()


def assert_quantised_like_llamacpp(path, exact):
    """Each rounds activations in its own way, so both are measured against the same weights in F32."""
    copy = Copy(path)
    for name, tensor in copy.tensors.items():
        if isinstance(tensor, tuple):
            copy.tensors[name] = gguf.dequantize(tensor[0], gguf.GGMLQuantizationType[tensor[1]])
    expected = by_llamacpp(copy.write(exact))
    theirs = np.median((by_llamacpp(path) - expected).std(1))
    for steps in (MIXED, WHOLE):
        assert np.median((run(path, steps) - expected).std(1)) < 1.25 * theirs < 0.05 * expected.std()


@pytest.mark.parametrize("name", ["qwen4exp-q4", "mixtral-q4"])
def test_q4_k_m(tmp_path, name):
    assert {"Q4_K", "Q6_K"} <= set(types(tiny_file(name)).values())
    assert_quantised_like_llamacpp(tiny_file(name), tmp_path / "exact.gguf")


def test_types_that_differ_between_gate_and_up_and_between_layers(tmp_path):
    copy = Copy(tiny_file("qwen35moe"))
    kinds = cycle(["Q4_0", "Q8_0", "F16", "Q5_1", "MXFP4", "BF16", "Q4_1"])
    for name in sorted(copy.tensors):
        if re.search(r"ffn_(gate|up|down)_(exps|shexp)|attn_[qkv]\.", name):
            copy.quantize(name, next(kinds))
    found = types(path := copy.write(tmp_path / "m.gguf"))
    assert all(found[f"blk.{i}.ffn_gate_exps.weight"] != found[f"blk.{i}.ffn_up_exps.weight"] for i in range(4))
    assert_quantised_like_llamacpp(path, tmp_path / "exact.gguf")


@pytest.mark.parametrize("name", ["qwen4exp", "qwen35moe", "mixtral", "gemma4", "deepseek4", "glm5next"])
def test_a_step_without_a_commit_leaves_no_trace(name):
    attempts = []

    class Rehearsing(Rig):
        def run(self, step):
            for attempt in (step.items, [replace(item, tokens=item.tokens[::-1]) for item in step.items]):
                attempts.append(super().run(replace(step, items=attempt)).tokens)
            return super().run(step)

    with running(tiny_file(name)) as runner:
        expected = logits(runner, SEQUENCES, MIXED)
    with running(tiny_file(name), runner_class=Rehearsing) as runner:
        found = logits(runner, SEQUENCES, MIXED)
    assert attempts[::2] != attempts[1::2]
    assert np.concatenate(found).tobytes() == np.concatenate(expected).tobytes()


@pytest.mark.parametrize("kv", ["fp16", "f32"])
@pytest.mark.parametrize(
    "name",
    ["qwen4exp", "qwen4exp-odd", "qwen4exp-q4", "llama", "mixtral-q4", "gpt_oss", "deepseek2", "deepseek4", "glm5next"],
)
def test_deterministic_results_ignore_chunks_neighbours_and_threads(name, kv):
    alone = run(tiny_file(name), WHOLE, deterministic=True, kv=kv)
    assert alone.std() > 0.3
    for steps, threads in ((MIXED, 2), ([(1, 9)], 1), ([(100, 71)], 3)):
        assert run(tiny_file(name), steps, deterministic=True, kv=kv, threads=threads).tobytes() == alone.tobytes()
