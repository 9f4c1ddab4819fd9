"""A checkpoint in FP8 converts to the values that its codes and scales stand for."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import llamacpp
from support.edited import Copy

from outcrop.convert.converter import convert
from outcrop.errors import ModelError
from outcrop.models import conversion

WHOLE = (1 << 20, 1 << 20)
ROWS = (1, 1 << 20)
MISTRAL = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def in_blocks(*block):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def compressed(strategy, **more):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": strategy} | more}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def quantise(folder, settings, block, scale_suffix="_scale_inv"):
    """Stores the layers' projections in FP8. Returns all the tensors as floats."""
    values = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    stored = dict(values)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in values.items():
        if tensor.ndim < 2 or not ("_proj" in name or ".experts." in name):
            continue
        *experts, rows, cols = tensor.shape
        block_of_row = torch.arange(rows) // block[0]
        block_of_col = torch.arange(cols) // block[1]
        counts = [*experts, block_of_row[-1] + 1, block_of_col[-1] + 1]
        scales = ((1 + torch.rand(counts, generator=generator)) / 100).bfloat16()
        stored[name] = (100 * tensor).to(torch.float8_e4m3fn)
        stored[name + scale_suffix] = scales.reshape(experts) if block == WHOLE else scales
        values[name] = stored[name].float() * scales.float()[..., block_of_row, :][..., block_of_col]
        if settings == MISTRAL:
            stem = f"{name}_" if experts else name.removesuffix("weight")
            stored[f"{stem}activation_scale"] = torch.tensor(3.0)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    declare(folder, settings)
    return values


def declare(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def converted(folder):
    convert(folder, folder / "ours.gguf", "F32")
    return Copy(folder / "ours.gguf").tensors


@pytest.mark.parametrize(
    ("name", "settings", "block", "scale_suffix"),
    [
        ("mistral3", MISTRAL, WHOLE, "_scale_inv"),
        ("qwen3moe", in_blocks(128, 128), (128, 128), "_scale_inv"),
        ("qwen3next", in_blocks(48, 32), (48, 32), "_scale_inv"),
        ("llama", compressed("channel"), ROWS, "_scale"),
        ("glm4moe", compressed("block", block_structure=[32, 64]), (32, 64), "_scale"),
    ],
    ids=["tensors", "blocks", "odd-blocks", "rows", "compressed-blocks"],
)
def test_equals_llama_cpp(checkpoint, monkeypatch, name, settings, block, scale_suffix):
    monkeypatch.setattr(conversion, "SLICE_VALUES", 5000)  # so that slices end inside blocks
    folder = checkpoint(name)
    quantise(folder, settings, block, scale_suffix)
    llamacpp.convert(folder, folder / "theirs.gguf", merged=False)
    found = converted(folder)
    expected = Copy(folder / "theirs.gguf").tensors
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        np.testing.assert_allclose(tensor, expected[key], rtol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("name", "settings", "block"),
    [("qwen35moe", in_blocks(48, 32), (48, 32)), ("gemma4", MISTRAL, WHOLE), ("gpt_oss", in_blocks(1, 32), (1, 32))],
)
def test_stacked_experts(checkpoint, tmp_path, name, settings, block):
    folder = checkpoint(name)
    plain = shutil.copytree(folder, tmp_path / "plain")
    save_file(quantise(folder, settings, block), plain / "model.safetensors")
    np.testing.assert_equal(converted(folder), converted(plain))


def test_a_scale_for_each_group_of_a_row(checkpoint, tmp_path):
    folder = checkpoint("llama")
    plain = shutil.copytree(folder, tmp_path / "plain")
    save_file(quantise(folder, compressed("group", group_size=32), (1, 32), "_scale"), plain / "model.safetensors")
    np.testing.assert_equal(converted(folder), converted(plain))


def test_a_matrix_without_its_scales_is_named(checkpoint):
    folder = checkpoint("llama")
    quantise(folder, in_blocks(32, 32), (32, 32))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj\.weight has type F8_E4M3, but no scales"):
        converted(folder)


def test_the_shards_of_an_ngram_table_share_one_scale(checkpoint):
    folder = checkpoint("qwen4exp")
    expected = torch.from_numpy(converted(folder)["per_layer_token_embd.weight"]).to(torch.float8_e4m3fn).float() / 4
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if ".shard_" in name]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[name.partition(".shard_")[0] + ".weight_scale"] = torch.tensor([0.25])
    save_file(tensors, folder / "model.safetensors")
    declare(folder, in_blocks(128, 128))
    np.testing.assert_equal(converted(folder)["per_layer_token_embd.weight"], expected.numpy())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (in_blocks(128, 128), r"weight_scale_inv has shape \(4, 6\)"),
        (compressed("group", type="int", num_bits=4), "quantised checkpoint"),
        (compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}}, "quantised checkpoint"),
    ],
)
def test_what_would_be_misread_is_refused(checkpoint, settings, words):
    folder = checkpoint("llama")
    quantise(folder, settings, (32, 32))
    with pytest.raises(ModelError, match=words):
        converted(folder)
