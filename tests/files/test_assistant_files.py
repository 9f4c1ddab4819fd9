"""Gemma 4's assistant is found, fetched, converted and refused as other MTP heads are."""

import json
import shutil

import pytest
from support import assistant
from support.converted import tiny_file
from support.edited import Copy
from support.hub import REPO

from outcrop import Engine, library, storage
from outcrop.cli import main
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.models.bundle import attach_mtp_head
from outcrop.opening import locate, with_converted_head
from outcrop.preview import preview
from outcrop.runner.recorder import declare


@pytest.fixture
def head():
    return assistant.folder() / assistant.HEAD


@pytest.fixture
def model(tmp_path):
    """It has no head beside it."""
    (tmp_path / "gemma").mkdir()
    return shutil.copy(assistant.folder() / assistant.MODEL, tmp_path / "gemma")


def has_head(model, **options):
    config = Config(**options)
    with ModelFile(model) as file:
        attach_mtp_head(file, with_converted_head(config))
        return declare(file, config).model.draft_head is not None


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def planned_draft_bytes(capsys, model, head):
    main(["plan", str(model), "--mtp", str(head), "--device", "cpu", "--json"])
    return json.loads(capsys.readouterr().out)["draft_bytes"]


@pytest.mark.parametrize("name", [assistant.HEAD, "mtp-gemma.gguf", "MTP/gemma.gguf"])
def test_it_is_found_beside_the_model_and_never_taken_for_one(tmp_path, model, head, name):
    assert not has_head(model)
    path = tmp_path / "gemma" / name
    path.parent.mkdir(exist_ok=True)
    shutil.copy(head, path)
    assert has_head(locate(tmp_path / "gemma"))
    assert not has_head(model, spec=0)
    with pytest.raises(ModelError, match="is an MTP head, not a model"):
        locate(path)


def cut(name, rows):
    return lambda copy: copy.tensors.update({name: copy.tensors[name][:rows]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (cut("nextn.post_projection.weight", 64), "for a model of width 64, not 128"),
        (cut("blk.2.attn_q.weight", 64), "attn_q.weight has the shape"),
        (lambda copy: copy.tensors.pop("output_norm.weight"), "lacks output_norm.weight"),
        (lambda copy: copy.set("block_count", None), "has no layers"),
        (lambda copy: copy.set("block_count", 4), "is not a list of 4"),
        (lambda copy: copy.set("attention.head_count", 3), "do not divide"),
    ],
)
def test_one_that_does_not_suit_is_skipped_unless_it_was_asked_for(tmp_path, model, head, caplog, change, words):
    copy = Copy(head)
    change(copy)
    path = copy.write(tmp_path / "gemma" / assistant.HEAD)
    assert not has_head(model) and words in caplog.text
    with pytest.raises(ModelError, match=f"{assistant.HEAD} does not suit model.gguf: .*{words}"):
        has_head(model, mtp=str(path))


def test_it_suits_no_other_architecture(head):
    with pytest.raises(ModelError, match="it is for 'gemma4-assistant' models"):
        has_head(tiny_file("qwen35"), mtp=str(head))


def test_a_folder_of_safetensors_is_converted_and_then_needed_no_more(tmp_path, home, model, capsys):
    folder = shutil.copytree(assistant.folder() / "assistant", tmp_path / "saved")
    planned = planned_draft_bytes(capsys, model, folder)
    assert planned > 0 and not list(home.glob("models/*/*.gguf"))
    with Engine(model, mtp=str(folder), spec=3, device="cpu", threads=1, max_context=256) as engine:
        assert engine.generate("Hello", max_tokens=8, temperature=0).reply().timings.draft_n
    shutil.rmtree(folder)
    assert has_head(model, mtp=str(folder))
    assert planned_draft_bytes(capsys, model, folder) == planned


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_repository_is_fetched_once(hub, model, head, capsys, kind):
    hub.files = {head.name: head.read_bytes()} if kind == "gguf" else files_of(assistant.folder() / "assistant")
    assert planned_draft_bytes(capsys, model, REPO) > 0
    assert has_head(model, mtp=REPO)
    before = hub.requests
    assert has_head(model, mtp=REPO) and hub.requests == before


def test_its_conversion_is_listed_as_a_head_and_served_as_no_model(hub, model):
    hub.files = files_of(assistant.folder() / "assistant")
    assert has_head(model, mtp=REPO)
    assert [(each.name, each.kind) for each in storage.stored()] == [(REPO, storage.Kind.HEAD)]
    assert library.pulled() == []
    assert not main(["rm", "--original", REPO])
    before = hub.requests
    assert has_head(model, mtp=REPO) and hub.requests == before
    assert not main(["rm", REPO])
    assert storage.stored() == []


@pytest.mark.parametrize("command", ["pull", "plan"])
@pytest.mark.parametrize("kind", ["gguf", "safetensors", "folder", "file"])
def test_given_as_the_model_it_is_neither_fetched_nor_converted(hub, tmp_path, head, capsys, command, kind):
    saved = assistant.folder() / "assistant"
    hub.files = {head.name: head.read_bytes()} if kind == "gguf" else files_of(saved)
    names = {"folder": saved, "file": shutil.copy(head, tmp_path / "small.gguf")}
    assert main([command, str(names.get(kind, REPO))]) == 1
    assert "an MTP head, not a model" in capsys.readouterr().err
    assert not [name for name, _ in hub.served if not name.endswith((".json", ".jinja"))]
    assert not list(tmp_path.glob("home/models/*/"))


def test_a_folder_that_lacks_a_file_is_told_so(tmp_path, home, model):
    folder = shutil.copytree(assistant.folder() / "assistant", tmp_path / "saved")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"lacks tokenizer\.json"):
        has_head(model, mtp=str(folder))


def test_a_whole_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, model):
    hub.files = files_of(assistant.folder() / "model")
    for name in (REPO, str(assistant.folder() / "model")):
        with pytest.raises(ModelError, match="describes a whole model"):
            has_head(model, mtp=name)
        with pytest.raises(ModelError, match="describes a whole model"), preview(model, Config(mtp=name)):
            pass
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
