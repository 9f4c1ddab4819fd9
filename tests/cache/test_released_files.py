"""What the release da9a208 stored opens whole. format_1/make.py wrote the archives with that release."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.native import serving

from outcrop.cache.disk import Folder
from outcrop.experts import profile
from outcrop.files.gguf import ModelFile

OPTIONS = {"device": "cpu", "threads": 1, "max_context": 1024, "parallel": 1, "prompt_cache_root": 32, "quiet": True}


@pytest.fixture(params=["attention", "hybrid"])
def released(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1") / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("OUTCROP_HOME", str(tmp_path / "home"))
    return tmp_path


def recorded(released):
    return json.loads((released / "next.json").read_text())


def goes_on_alike(client, then):
    """It reuses as many tokens as the release did, and gives the same answer."""
    reply = client.ask(then["prompt"], n_predict=8)
    assert (reply["tokens_cached"], reply["tokens"]) == (then["cached"], then["tokens"])
    assert [each["logprob"] for each in reply["completion_probabilities"]] == pytest.approx(then["logprobs"], abs=0.01)
    assert then["cached"] > 32


@pytest.mark.parametrize("conversation", range(3))
def test_its_cache_folder_serves_every_conversation(released, conversation):
    then = recorded(released)["store"][conversation]
    with serving(released / "model.gguf", **OPTIONS) as client:
        goes_on_alike(client, then)


def test_its_conversations_stay_beside_new_ones(released):
    first, second, _ = recorded(released)["store"]
    for then in (first, second):
        with serving(released / "model.gguf", **OPTIONS) as client:
            goes_on_alike(client, then)
    stored = [entry.snapshot.tokens.tolist() for entry in Folder(released / "home/conversations").scan()]
    for then in (first, second):
        assert any(tokens[: len(then["prompt"])] == then["prompt"] for tokens in stored)


@pytest.mark.parametrize("kv", ["fp16", "int8", "f32"])
def test_its_slot_files_restore_with_every_checkpoint(released, kv):
    options = OPTIONS | {"kv": kv, "cache_spill_mib": 0, "slot_save_path": released / "slots"}
    with serving(released / "model.gguf", **options) as client:
        restored = client.act("restore", kv).json()
        assert restored["n_read"] == (released / "slots" / kv).stat().st_size
        for then in recorded(released)["slots"][kv]:
            goes_on_alike(client, then)


def test_its_slot_files_restore_into_a_copy_of_the_model_that_kept_its_time(released):
    copy = shutil.copy2(released / "model.gguf", released / "a copy.gguf")
    with serving(copy, **OPTIONS, cache_spill_mib=0, slot_save_path=released / "slots") as client:
        assert client.act("restore", "fp16").status_code == 200
        goes_on_alike(client, recorded(released)["slots"]["fp16"][0])
    os.utime(copy)
    with serving(copy, **OPTIONS, cache_spill_mib=0, slot_save_path=released / "slots") as client:
        assert "the time of the model's file" in client.act("restore", "fp16").json()["error"]["message"]


def test_its_expert_profile_is_found(released):
    (path,) = (released / "home/profiles").iterdir()
    stored = np.frombuffer(path.read_bytes().partition(b"\n")[2], "<f4").reshape(-1, 4)
    with ModelFile(released / "model.gguf") as file:
        np.testing.assert_array_equal(profile.load(file, stored.shape), stored)
    assert stored.any()
