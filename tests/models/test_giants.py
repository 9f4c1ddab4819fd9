"""What only GLM-5.3-Flash and DeepSeek V4 have. The tests of all architectures cover them too."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import llamacpp, mtp, tiny
from support.cached import Talker, text
from support.converted import TOKENS, tiny_file
from support.edited import Copy
from support.steps import Talk, logits, running
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outcrop.convert.converter import convert
from outcrop.errors import ModelError
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import BatchItem, DraftStep, SampleSpec

NAMES = ("glm5next", "deepseek4")
LONG = text(0, 290)  # past two of DeepSeek's blocks of 128 tokens


def run(path, tokens=TOKENS, steps=(64,), **options):
    with running(path, **options) as runner:
        return logits(runner, [tokens], steps)[0]


def respelt(path, target):
    copy = Copy(path)
    copy.metadata = {key.replace("glm5-next", "glm5next"): value for key, value in copy.metadata.items()}
    copy.architecture = copy.metadata["general.architecture"] = "glm5next"
    return copy.write(target)


def test_glms_other_spelling_and_a_head_in_either(tmp_path):
    main, head = mtp.split(mtp.head_file("glm5next"), tmp_path / "m.gguf", tmp_path / "away/h.gguf")
    with running(respelt(main, tmp_path / "other.gguf"), mtp=str(head)) as runner:
        assert runner.layout.has_mtp_head
        np.testing.assert_array_equal(logits(runner, [TOKENS], [64])[0], run(main))


@pytest.mark.parametrize(("name", "blocks"), [("glm5next", 5), ("deepseek4", 4)])
def test_a_head_that_is_announced_and_absent_is_no_fault(tmp_path, caplog, name, blocks):
    """GLM's files count its layer, and DeepSeek's do not."""
    copy = Copy(tiny_file(name))
    copy.set("block_count", blocks)
    copy.set("nextn_predict_layers", 1)
    np.testing.assert_array_equal(run(copy.write(tmp_path / "m.gguf")), run(tiny_file(name)))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", NAMES)
def test_position_biases_may_be_quantised(tmp_path, name):
    quantised, exact = Copy(tiny_file(name)), Copy(tiny_file(name))
    for key in [key for key in exact.tensors if key.endswith("_ape.weight")]:
        quantised.quantize(key, "Q4_0")
        exact.tensors[key] = gguf.dequantize(quantised.tensors[key][0], gguf.GGMLQuantizationType.Q4_0)
    found = run(quantised.write(tmp_path / "q.gguf"))
    np.testing.assert_array_equal(found, run(exact.write(tmp_path / "e.gguf")))
    assert np.abs(found - run(tiny_file(name))).max() > 0.01


def with_listed(change, path):
    copy = Copy(tiny_file("deepseek4"))
    ids = copy.tensors["blk.1.ffn_gate_tid2eid.weight"][0].view(np.int32)
    change(ids)
    return copy.write(path)


def test_an_expert_that_is_listed_twice_counts_twice(tmp_path):
    path = with_listed(lambda ids: np.copyto(ids[:, 3], ids[:, 0]), tmp_path / "m.gguf")
    np.testing.assert_allclose(run(path), llamacpp.logits(path, TOKENS, f32_cache=True), atol=1e-3)


def test_a_listed_expert_that_does_not_exist_fails_only_its_request(tmp_path):
    with Talker(with_listed(lambda ids: ids[7].fill(16), tmp_path / "m.gguf")) as talker:
        with pytest.raises(AssertionError, match="Failed"):
            talker.ask([5, 7, 9])
        assert len(talker.ask([5, 8, 9], among=[5]).tokens) == 4


@pytest.mark.parametrize(
    ("name", "key", "value", "problem"),
    [
        ("glm5next", "attention.indexer.types", np.int32([1, 1, 1, 0]), "layer 3 shares another layer's indexer"),
        ("glm5next", "attention.indexer.kpool_select_tail", False, "hides the latest tokens"),
        ("deepseek4", "attention.compress_ratios", np.int32([0, 4, 2, 4]), "layer 2 compresses by 2"),
        ("deepseek4", "expert_gating_func", 2, "its router"),
    ],
)
def test_variants_that_would_give_other_results_are_refused(tmp_path, name, key, value, problem):
    copy = Copy(tiny_file(name))
    copy.set(key, value)
    with pytest.raises(ModelError, match=problem):
        run(copy.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize("model", ["glm5next+head", "deepseek4+head"])
def test_warm_equals_cold_with_drafts_neighbours_and_a_restart(tmp_path, model):
    """The conversations part inside a block of each size, and drafts are refused across the ends of blocks."""
    options = {"spec": 3, "prefill_window": 128, "cache_spill_mib": 64, "cache_dir": tmp_path}
    with Talker(model, **options) as talker:
        first, other = [talker.send(prompt, 30, among=[5, 6, 7]) for prompt in (LONG[:241], text(1, 113))]
        # Either answer may end while the other's prompt is read, and nothing is drafted then.
        timings = [talker.check(reply).timings for reply in (first, other)]
        assert 0 < sum(each.draft_n_accepted for each in timings) < sum(each.draft_n for each in timings)
        talker.ask([*LONG[:230], 1, 2, 3])
        assert talker.ask([*LONG[:230], 4, *LONG[:40]]).cached == 230
        talker.flush()
        talker.restart()
        assert talker.ask([*first.history, *LONG[:20]], 8, among=[5, 6]).cached == len(first.history) - 1


@pytest.mark.parametrize("model", ["glm5next+head", "deepseek4+head"])
def test_warm_equals_cold_with_drafts_on_two_gpus(gpu, tmp_path, model):
    options = {"device": "cuda:0,0", "expert_cache": 20, "spec": 2, "prefill": 16, "cache_spill_mib": 64}
    with Talker(model, cache_dir=tmp_path, **options) as talker:
        first = talker.ask(LONG[:26], 6, among=[5, 6])
        assert first.timings.draft_n
        talker.flush()
        talker.restart()
        assert talker.ask([*first.history, 9], 2).cached >= 26


@pytest.mark.parametrize("name", NAMES)
def test_a_long_history_equals_both_oracles(tmp_path, name):
    tiny.save(name, tmp_path)
    found = run(tiny_file(name), LONG, steps=(127, 1, 1, 100, 30, 1))
    np.testing.assert_allclose(found, tiny.logits(tmp_path, LONG), atol=1e-3)
    np.testing.assert_allclose(found, llamacpp.logits(tiny_file(name), LONG, f32_cache=True), atol=1e-3)


def test_deepseeks_heavy_compression_in_a_window_on_the_gpu(gpu):
    expected = run(tiny_file("deepseek4"), LONG[:131])[-2:]
    with running(tiny_file("deepseek4"), prefill=32, prefill_window=128, device="cuda", expert_cache=9) as runner:
        talk = Talk(runner, LONG)
        talk.step(5)
        np.testing.assert_allclose([talk.window(125), talk.step(1)], expected, atol=1e-3)


@pytest.mark.parametrize("kernels", ["auto", "pascal"])
@pytest.mark.parametrize("name", NAMES)
def test_an_int8_cache_on_each_kind_of_gpu(gpu, name, kernels):
    """A value that is rounded the other way may change a few tokens' experts or blocks."""
    tokens = TOKENS[:36]
    expected = run(tiny_file(name), tokens, kv="int8")
    found = run(tiny_file(name), tokens, steps=(33, 2, 1), kv="int8", device="cuda", prefill=64, gpu_kernels=kernels)
    assert np.median(np.abs(found - expected).max(1)) < 0.03 * expected.std()
    assert np.median(np.abs(expected - run(tiny_file(name), tokens)).max(1)) < 0.1 * expected.std()


@pytest.mark.parametrize("source", ["one file", "two files", "announced and absent", "safetensors"])
def test_deepseeks_head_gives_llama_cpps_drafts(tmp_path, source):
    folder = mtp.deepseek_folder()
    path, options = folder / "whole.gguf", {"prefill_window": 64}
    if source == "two files":
        path, options = folder / "model.gguf", {"mtp": str(folder / "head.gguf")}
    elif source == "announced and absent":  # The published files are so.
        copy = Copy(folder / "model.gguf")
        copy.set("nextn_predict_layers", 1)
        path, options = copy.write(tmp_path / "m.gguf"), {"mtp": str(folder / "head.gguf")}
    elif source == "safetensors":
        convert(folder / "saved", path := tmp_path / "m.gguf", "F32")
    tokens, drafts, found = TOKENS[:64], [], []  # The drafts cross the end of a page.
    with running(path, prefill=16, **options) as runner:
        talk = Talk(runner, TOKENS)
        if "prefill_window" in options:
            talk.window(60)
        else:
            for _ in range(4):
                talk.step(15)
        talk.step(3)
        slots = [talk.memory.slots[0], *runner.layout.capacity.draft_states]
        for depth in range(3):
            memory = SequenceMemory(slots[depth : depth + 2], talk.memory.pages, 63 + depth)
            drafts += runner.run(DraftStep([BatchItem(tokens, memory, 1, [SampleSpec()], drafts=drafts)])).tokens
            found.append(runner.logits(0))
    np.testing.assert_allclose(found, mtp.llamacpp_drafts(folder / "whole.gguf", tokens, 3), atol=1e-3)


def as_fp8(matrix, powers_of_two, generator):
    """Codes and scales as they are published, and the values that they stand for."""
    codes = (100 * matrix).to(torch.float8_e4m3fn)
    exponents = torch.randint(-8, -4, [-(-length // 128) for length in matrix.shape], generator=generator)
    scales = (2.0**exponents).to(torch.float8_e8m0fnu) if powers_of_two else 1.1**exponents / 100
    spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return codes, scales, codes.float() * spread[: len(matrix), : matrix.shape[1]]


def as_fp4(matrix, generator):
    rows, cols = matrix.shape
    blocks = torch.randint(256, (1, rows, cols // 32, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(119, 122, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T.contiguous()
    return blocks.reshape(rows, -1).view(torch.int8), scales[0].view(torch.float8_e8m0fnu), values


@pytest.mark.parametrize(("name", "suffix"), [("glm5next", "weight_scale_inv"), ("deepseek4", "scale")])
def test_the_published_fp8_and_fp4_convert_to_their_values(tmp_path, name, suffix):
    tiny.save(name, plain := tmp_path / "plain")
    packed = shutil.copytree(plain, tmp_path / "packed")
    values = {key: tensor.clone() for key, tensor in load_file(plain / "model.safetensors").items()}
    stored = dict(values)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in values.items():
        if tensor.ndim == 2 and "layers." in key and key.endswith(".weight"):
            is_fp4 = "ffn.experts." in key
            coded = as_fp4(tensor, generator) if is_fp4 else as_fp8(tensor, name == "deepseek4", generator)
            stored[key], stored[key.removesuffix("weight") + suffix], values[key] = coded
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    for folder, tensors in ((packed, stored), (plain, values)):
        save_file(tensors, folder / "model.safetensors")
        convert(folder, folder / "m.gguf", "F32")
    found, expected = (Copy(folder / "m.gguf").tensors for folder in (packed, plain))
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        if name == "deepseek4" and "_exps" in key:
            assert tensor[1] == "MXFP4"
            tensor = gguf.dequantize(tensor[0], gguf.GGMLQuantizationType.MXFP4)
        np.testing.assert_equal(tensor, expected[key], key)
