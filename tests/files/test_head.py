import logging
import shutil

import numpy as np
import pytest
from support import mtp
from support.edited import Copy, raw_bytes

from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.files.names import gguf_heads
from outcrop.models.bundle import attach_mtp_head
from outcrop.opening import locate


def contents(path, choice=None):
    with ModelFile(path) as file:
        attach_mtp_head(file, Config(mtp=choice))
        tensors = {name: (tensor.shape, raw_bytes(file, name).tobytes()) for name, tensor in file.tensors.items()}
        return {key: np.asarray(value).tolist() for key, value in file.metadata.items()}, tensors


def source_of_head(path, choice=None):
    with ModelFile(path) as file:
        attach_mtp_head(file, Config(mtp=choice))
        return file.tensors["blk.4.attn_q.weight"].path if file.mtp_layers else None


@pytest.fixture
def pair(tmp_path):
    return mtp.split(mtp.head_file("qwen4exp"), tmp_path / "mes modèles/Q4/m.gguf", tmp_path / "away/x/h.gguf")


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", mtp.NAMES)
def test_a_split_model_is_whole_again(tmp_path, name, shared):
    main, head = mtp.split(mtp.head_file(name), tmp_path / "m.gguf", tmp_path / "h.gguf", shared)
    assert contents(main, head) == contents(mtp.head_file(name)) != contents(main)


def test_a_heads_own_embedding_and_output_are_ignored(pair):
    copy = Copy(pair[1])
    for name in ("token_embd", "output", "blk.4.nextn.embed_tokens", "blk.4.nextn.shared_head_head"):
        copy.tensors[f"{name}.weight"] = np.ones((320, 128), np.float32)
    assert contents(pair[0], copy.write(pair[1])) == contents(mtp.head_file("qwen4exp"))


def test_only_a_choice_replaces_the_models_own_head(pair, tmp_path):
    whole = shutil.copyfile(mtp.head_file("qwen4exp"), tmp_path / "whole.gguf")
    head = pair[1].rename(tmp_path / "mtp-m.gguf")
    assert source_of_head(whole) == whole and source_of_head(whole, head) == head
    assert contents(whole, head) == contents(whole, whole) == contents(whole)


@pytest.mark.parametrize("place", ["Q4/mtp-m.gguf", "Q4/m-head.GGUF", "Q4/MTP/h.gguf", "MTP/h.gguf", "mtp-m.gguf"])
def test_a_head_is_found_and_never_taken_for_the_model(pair, place):
    main = pair[0]
    root = pair[0].parents[1]
    (root / place).parent.mkdir(exist_ok=True)
    assert source_of_head(main) is None
    head = pair[1].rename(root / place)
    assert source_of_head(main) == head
    assert locate(root) == locate(main.parent) == main
    for refuse in (locate, source_of_head):
        with pytest.raises(ModelError, match=r"is an MTP head, not a model.*--mtp"):
            refuse(head)


def test_small_shared_heads_come_first():
    names = ["MTP/m-shared-Q4_K_M.gguf", "MTP/m-shared-Q8_0.gguf", "mtp-m-Q8_0.gguf", "mtp-m-BF16.gguf"]
    assert gguf_heads([*reversed(names), "m-MTP-Q4_K_M.gguf", "MTP/._m.gguf", "MTP/README.md"]) == names


def test_a_whole_model_beside_it_is_not_a_head(pair, caplog):
    shutil.copyfile(mtp.head_file("qwen4exp"), pair[0].with_name("other-MTP-F32.gguf"))
    assert source_of_head(pair[0]) is None and not caplog.records


def test_a_head_may_stack_its_matrices(pair):
    copy = Copy(pair[1])
    parts = [copy.tensors.pop(f"blk.4.hc_attn_{part}.weight") for part in ("down", "inject")]
    copy.tensors["blk.4.hc_attn_down_inject.weight"] = np.concatenate(parts)
    assert source_of_head(pair[0], copy.write(pair[1])) == pair[1]


FAULTS = {
    "for 'llama' models": lambda copy: copy.metadata.update({"general.architecture": "llama"}),
    "holds no MTP head": lambda copy: copy.set("nextn_predict_layers", "one"),
    "follows 48 layers": lambda copy: copy.set("block_count", 49),
    "expert_count is 512, not 16": lambda copy: copy.set("expert_count", 512),
    "has 2 tokens, not 320": lambda copy: copy.metadata.update({"tokenizer.ggml.tokens": ["a", "b"]}),
    "lacks blk.4.nextn.hnorm": lambda copy: copy.tensors.pop("blk.4.nextn.hnorm.weight"),
    "lacks blk.4.ffn_up_exps": lambda copy: copy.tensors.pop("blk.4.ffn_up_exps.weight"),
    "attn_k.weight has shape": lambda copy: copy.tensors.update({"blk.4.attn_k.weight": np.ones((4, 4), "f4")}),
    "is incomplete": None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unsuitable_head_is_refused_if_chosen_and_skipped_if_found(pair, caplog, fault):
    main = pair[0]
    bad = pair[0].with_name("mtp-a.gguf")
    before = contents(pair[0])
    if change := FAULTS[fault]:
        change(copy := Copy(pair[1]))
        copy.write(bad)
    else:
        bad.write_bytes(pair[1].read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"mtp-a.gguf.*{fault}"):
        contents(main, bad)
    assert contents(main) == before
    assert [(record.levelno, fault in record.message) for record in caplog.records] == [(logging.WARNING, True)]
    good = pair[1].rename(main.with_name("mtp-b.gguf"))
    assert source_of_head(main) == good


@pytest.mark.parametrize("choice", ["", ".", "absent.gguf", "folder/absent.gguf", "x" * 5000, "~nobody-here/a"])
def test_a_choice_that_is_no_file(pair, choice):
    with ModelFile(pair[0]) as file, pytest.raises(ModelError, match=r"is not a file|Cannot open"):
        attach_mtp_head(file, Config(mtp=choice))
