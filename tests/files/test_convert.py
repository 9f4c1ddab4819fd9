import json
import os
import random
import re
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assistant, llamacpp, mtp, tiny
from transformers.convert_slow_tokenizer import generate_merges

from outcrop.convert.converter import convert
from outcrop.errors import ModelError
from outcrop.files.gguf import QUANTS, ModelFile, writer
from outcrop.models import conversion

# Descriptions guessed from the folder's name, and keys that no text generator reads.
UNUSED = re.compile(r"GGUF\..*|general\.(name|basename|finetune|size_label)|.*\.(clean_spaces|add_sep_token)")


def read(path):
    """Metadata and tensors, by the gguf package's reader."""
    reader = gguf.GGUFReader(path)
    fields = {key: field for key, field in reader.fields.items() if not UNUSED.fullmatch(key)}
    return {key: field.contents() for key, field in fields.items()}, {tensor.name: tensor for tensor in reader.tensors}


def ours(folder, quant="F32"):
    convert(folder, folder / "ours.gguf", quant)
    return read(folder / "ours.gguf")


def theirs(folder, quant="F32"):
    llamacpp.convert(folder, folder / "theirs.gguf", quant.lower(), merged=False)
    return read(folder / "theirs.gguf")


def assert_same(found, expected):
    assert {key: found[0].get(key) for key in expected[0]} == expected[0]
    assert found[1].keys() == expected[1].keys()
    for name, wanted in expected[1].items():
        tensor = found[1][name]
        assert tensor.shape.tolist() == wanted.shape.tolist(), name
        if "ple_conv1d" in name and wanted.tensor_type.name == "F16":  # we keep every conv kernel in F32
            assert np.array_equal(tensor.data.astype(np.float16), wanted.data)
            continue
        assert tensor.tensor_type == wanted.tensor_type, name
        if name.endswith(("ssm_a", "rope_freqs.weight")):  # through exp or pow
            np.testing.assert_allclose(tensor.data, wanted.data, rtol=1e-5)
        else:
            assert np.array_equal(tensor.data, wanted.data), name


def split_fused_experts(tensors):
    for name in [name for name in tensors if "ffn_gate_up_exps" in name]:
        fused = tensors.pop(name)
        for half, data in zip(("gate", "up"), np.split(fused.data, 2, axis=1), strict=True):
            tensor = SimpleNamespace(shape=fused.shape // [1, 2, 1], tensor_type=fused.tensor_type, data=data)
            tensors[name.replace("gate_up", half)] = tensor


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path, {"format": "pt"})


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        convert(folder, folder / "out.gguf")
    assert str(folder) in str(caught.value)
    assert not list(folder.glob("out.gguf*"))
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "quant", "dtype"),
    [
        *((name, "F32", torch.float32) for name in tiny.NAMES),
        *((name, "Q8_0", torch.bfloat16) for name in tiny.NAMES if name != "deepseek4"),  # llama.cpp keeps its BF16.
    ],
)
def test_equals_llama_cpp(checkpoint, monkeypatch, name, quant, dtype):
    monkeypatch.setattr(conversion, "SLICE_VALUES", 5000)  # so that slices end inside heads and experts
    folder = checkpoint(name)
    rewrite(folder, lambda found: {k: v.to(dtype) if v.is_floating_point() else v for k, v in found.items()})
    edit(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=20, top_p=0.95)
    expected = theirs(folder, quant)
    if name.startswith("gemma"):  # Its tokenizer goes by merges, and these are one placeholder throughout.
        assert set(expected[0].pop("tokenizer.ggml.scores")) == {-1000}
        split_fused_experts(expected[1])
    if name == "deepseek4":  # llama.cpp takes it that the experts are MXFP4.
        expected[0].pop("general.file_type")
    assert_same(ours(folder, quant), expected)


@pytest.mark.parametrize("name", mtp.NAMES)
def test_an_mtp_head_is_kept_as_llama_cpp_keeps_it(tmp_path, name):
    expected = read(mtp.head_file(name))
    assert "blk.4.nextn.eh_proj.weight" in expected[1]
    assert_same(ours(mtp.save(name, tmp_path)), expected)


def test_an_assistant_equals_llama_cpps(tmp_path):
    expected = read(assistant.folder() / assistant.HEAD)
    del expected[0]["tokenizer.ggml.scores"]
    assert_same(ours(shutil.copytree(assistant.folder() / "assistant", tmp_path / "assistant")), expected)


def test_rows_that_blocks_do_not_fit_stay_float(tmp_path):
    tiny.save("qwen4exp", tmp_path, **tiny.ODD)
    found = ours(tmp_path, "Q8_0")
    assert found[1]["token_embd.weight"].tensor_type.name == "F16"
    assert_same(found, theirs(tmp_path, "Q8_0"))


@pytest.mark.parametrize("name", ["qwen4exp", "llama"])
def test_llama_cpp_runs_our_file(checkpoint, name):
    folder = checkpoint(name)
    tokens = list(range(10, 50))
    convert(folder, folder / "ours.gguf", "F32")
    found = llamacpp.logits(folder / "ours.gguf", tokens, f32_cache=True)
    np.testing.assert_allclose(found, tiny.logits(folder, tokens), atol=1e-3)


def test_q8_0_rounds_as_ggml_does():
    values = np.random.default_rng(0).standard_normal((5, 32), np.float32)
    values[0] = 0
    values[1] = [127, 0.49999997, -0.49999997, *np.arange(29) - 14.5]
    values[2] *= 1e-30
    assert writer.encode(values, QUANTS["Q8_0"]) == gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0).tobytes()


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "beta_fast": 16.0},
    ],
)
def test_rope_scaling_in_its_older_spelling(checkpoint, scaling):
    folder = checkpoint("qwen3moe")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling, "rope_theta": 777}))
    found = ours(folder)
    assert found[0]["qwen3moe.rope.scaling.factor"] == scaling["factor"]
    assert_same(found, theirs(folder))


@pytest.mark.parametrize("name", tiny.NAMES)
def test_the_layout_that_transformers_holds_in_memory(checkpoint, name):
    """Stacked experts, a whole n-gram table, and no multimodal wrapper."""
    folder = checkpoint(name)
    expected = ours(folder)
    model = tiny.load(folder)
    model.save_pretrained(folder / "plain", save_original_format=False, max_shard_size="1MB")
    assert (folder / "plain/model.safetensors.index.json").exists()
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, folder / "plain")
    assert_same(ours(folder / "plain"), expected)


def test_a_hybrid_with_separate_experts_and_a_stray_piece_of_a_head(checkpoint):
    folder = checkpoint("qwen35moe")
    expected = ours(folder)

    def separate(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stem, _, kind = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for number, expert in enumerate(tensors.pop(name)):
                tensors |= {
                    f"{stem}.{number}.{p}.weight": x for p, x in zip(parts, expert.chunk(len(parts)), strict=True)
                }
        return tensors | {"mtp.fc.weight": torch.zeros(2, 2)}

    rewrite(folder, separate)
    assert_same(ours(folder), expected)


def test_files_saved_on_windows(checkpoint):
    folder = checkpoint("llama")
    (folder / "chat_template.jinja").write_text("é\n{{ messages }}", "utf-8")
    expected = ours(folder)
    assert expected[0]["tokenizer.chat_template"] == "é\n{{ messages }}"
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(ours(folder), expected)


def test_tokenizer_details_equal_llama_cpp(checkpoint):
    folder = checkpoint("llama")
    rewrite(folder, lambda found: found | {"model.embed_tokens.weight": torch.ones(tiny.VOCAB + 8, 128)})
    edit(folder / "config.json", vocab_size=tiny.VOCAB + 8)
    start = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    first = {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [tiny.END_OF_TEXT + 1], "tokens": ["<|im_start|>"]}}
    adds = {"type": "TemplateProcessing", "single": [start, first], "pair": [start, first], "special_tokens": special}
    edit(folder / "tokenizer.json", normalizer={"type": "NFC"}, post_processor=adds)
    templates = [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]
    edit(folder / "tokenizer_config.json", chat_template=templates)
    found = ours(folder)
    assert found[0]["tokenizer.ggml.add_bos_token"] and found[0]["tokenizer.ggml.normalizer.nfc"]
    assert_same(found, theirs(folder))


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def split(pattern):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [step, BYTE_LEVEL | {"use_regex": False}]


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([BYTE_LEVEL], "gpt-2"),
        ([{"type": "Digits", "individual_digits": True}, BYTE_LEVEL], "smollm"),
        (split(tiny.SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "llama-bpe"),
        (split(transformers.models.qwen3_5.tokenization_qwen3_5.PRETOKENIZE_REGEX), "qwen35"),
        (split(r"\w+"), None),
        ([BYTE_LEVEL | {"add_prefix_space": True}], None),
    ],
)
def test_the_split_is_named_from_its_structure(checkpoint, steps, name):
    folder = checkpoint("llama")
    edit(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    if name:
        assert ours(folder)[0]["tokenizer.ggml.pre"] == name
    else:
        assert "splits or normalises text" in refusal(folder)


def test_a_sentencepiece_vocabulary(checkpoint):
    folder = checkpoint("mixtral")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    words = random.Random(0).choices(tiny.WORDS.replace("Ġ", "").split(), k=400)
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": tiny.VOCAB, "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(words), model_writer=file, **options)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
    vocab = {pieces.id_to_piece(number): number for number in range(tiny.VOCAB)}
    merges = generate_merges(vocab, {piece: pieces.get_score(number) for piece, number in vocab.items()})
    transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True).save_pretrained(folder)
    found = ours(folder)
    expected = theirs(folder)
    # Scores come from the merges, so only their order can agree.
    merged = [number for number, token in enumerate(found[0]["tokenizer.ggml.tokens"]) if number > 258 and token[1:]]
    orders = [np.argsort(np.array(keys.pop("tokenizer.ggml.scores"))[merged]) for keys, _ in (found, expected)]
    assert len(merged) > 30 and np.array_equal(*orders)
    assert_same(found, expected)


def test_a_sliding_window_limits_the_context(checkpoint):
    folder = checkpoint("mixtral")
    edit(folder / "config.json", sliding_window=512)
    assert ours(folder)[0]["llama.context_length"] == 512


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "gpt2"}, "describes a 'gpt2' model"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised checkpoint"),
        ({"norm_topk_prob": False}, "sets norm_topk_prob to False"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' RoPE scaling"),
        ({"rms_norm_eps": None}, "lacks the field 'rms_norm_eps'"),
        ({"head_dim": -1}, "head_dim must be a positive whole number"),
        ({"num_hidden_layers": 1 << 30}, "at most 4096"),
        ({"num_hidden_layers": 5}, "it has 4 layers"),
        ({"num_local_experts": 17}, "it has 16 of the 17 tensors"),
        ({"vocab_size": 100}, "has ids up to 319"),
    ],
)
def test_a_config_that_cannot_be_honoured(checkpoint, fields, words):
    folder = checkpoint("qwen3moe")
    edit(folder / "config.json", **fields)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(4), "q_proj.bias, which a llama model does not have"),
        ("model.layers.0.self_attn.q_proj.weight", torch.ones(4, 128), "has shape (4, 128)"),
        ("lm_head.weight", torch.ones(320, 128).to(torch.float8_e4m3fn), "has type F8_E4M3"),
        ("lm_head.weight", torch.full((320, 128), torch.nan), "NaN values in output.weight"),
        ("lm_head.weight", None, "lacks the tensor lm_head"),
    ],
)
def test_a_tensor_that_does_not_belong(checkpoint, name, tensor, words):
    folder = checkpoint("mixtral")
    rewrite(folder, lambda found: {key: value for key, value in (found | {name: tensor}).items() if value is not None})
    assert words in refusal(folder)


def test_broken_downloads(checkpoint):
    folder = checkpoint("llama")
    path = folder / "model.safetensors"
    for size in (path.stat().st_size - 1, 100, 3):
        os.truncate(path, size)
        assert f"is incomplete: it has {size:,} bytes" in refusal(folder)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder)
    edit(folder / "model.safetensors.index.json", weight_map={"x": "model-00002-of-00002.safetensors"})
    assert "shards: model-00002-of-00002.safetensors" in refusal(folder)
    for text in ("[" * 100_000, "{", "[]"):
        (folder / "config.json").write_text(text)
        assert "config.json is malformed" in refusal(folder)


def test_a_full_disk_is_noticed_first(checkpoint, monkeypatch):
    folder = checkpoint("llama")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "OUTCROP_HOME" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_mutated_fields_raise_only_model_errors(checkpoint, name):
    folder = checkpoint("qwen4exp")
    rng = random.Random(0)
    refused = 0
    text = (folder / name).read_text()
    for _ in range(25):
        root = parent = json.loads(text)
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
                break
            parent = parent[key]
        parent[key] = rng.choice([None, 0, -1, 3, 1 << 70, 0.5, "x", [], [1], {}, {"a": 1}])
        (folder / name).write_text(json.dumps(root))
        try:
            convert(folder, folder / "out.gguf")
        except ModelError:
            refused += 1
        else:
            assert ModelFile(folder / "out.gguf").architecture == "qwen4exp"
    assert refused
