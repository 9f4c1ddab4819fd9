"""`outcrop pull`, `list` and `rm`, and what a server without a model is offered."""

import json
import os
import shutil

import pytest
from filelock import FileLock
from huggingface_hub import constants, scan_cache_dir
from support import mtp
from support.converted import tiny_file
from support.edited import Copy
from support.hub import DATA, REPO

from outcrop.cli import main
from outcrop.cli.sizes import file_size
from outcrop.convert import converter, store
from outcrop.errors import ModelError
from outcrop.files import no_progress
from outcrop.files.hub.cache import OWN_WEIGHTS, cache_of, lock_of
from outcrop.files.hub.download import download
from outcrop.files.hub.remote import list_files
from outcrop.library import pulled
from outcrop.opening import locate


@pytest.fixture
def outcrop(hub, capsys):
    """Runs a command, which must end with that status. Returns all that it printed."""

    def run(*args, status=0):
        ended = main(list(map(str, args)))
        printed = "".join(capsys.readouterr())
        assert ended == status, printed
        return printed

    return run


@pytest.fixture
def listed(outcrop):
    return lambda key="kind": {entry["name"]: entry[key] for entry in json.loads(outcrop("list", "--json"))}


@pytest.fixture
def gguf():
    return tiny_file("qwen3moe").read_bytes()


@pytest.fixture
def safetensors(hub, original):
    hub.files = {path.name: path.read_bytes() for path in original("llama").iterdir()}


def interrupt(label, done, total):
    raise KeyboardInterrupt


def test_pulled_models_open_by_their_names_without_the_network(hub, gguf, original, tmp_path, monkeypatch):
    other = Copy(tiny_file("llama"))
    other.metadata["general.architecture"] = "bert"
    other.write(tmp_path / "bert.gguf")
    names = ["m-Q8_0.gguf", "m-UD-Q8_0.gguf", "a/m-Q2_0.gguf", "b/m-Q2_0.gguf", "plain.gguf"]
    hub.files = dict.fromkeys([*names, "m-F16-00001-of-00002.gguf", "mmproj-F16.gguf", "mtp-m.gguf"], gguf)
    hub.files |= {"bert-Q4_0.gguf": (tmp_path / "bert.gguf").read_bytes(), "junk-Q5_0.gguf": DATA}
    snapshot_with_everything(hub, REPO)
    hub.files = {path.name: path.read_bytes() for path in original("llama").iterdir()}
    snapshot_with_everything(hub, "other/program")
    locate("owner/converted")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    quants = "a/m-Q2_0.gguf", "b/m-Q2_0.gguf", "plain.gguf", "Q8_0", "UD-Q8_0"
    assert [model.name for model in pulled()] == ["owner/converted", *(f"{REPO}:{quant}" for quant in quants)]
    for model in pulled():
        assert locate(model.name) == model.path and model.size == model.path.stat().st_size


def snapshot_with_everything(hub, repo):
    """As another program would download it."""
    download(list_files(repo), list(hub.files), no_progress)
    (cache_of(repo) / OWN_WEIGHTS).unlink(missing_ok=True)


@pytest.mark.parametrize("flags", [(), ("--no-mmproj",)])
def test_a_gguf_repository_brings_its_vision_tower(hub, gguf, outcrop, flags):
    hub.files = {"m-Q8_0.gguf": gguf, "mmproj-F32.gguf": DATA[1:], "mmproj-F16.gguf": DATA}
    assert f"{REPO} is ready" in outcrop("pull", REPO, *flags)
    assert {name for name, _ in hub.served} == {"m-Q8_0.gguf"} | (set() if flags else {"mmproj-F16.gguf"})
    outcrop("pull", REPO)
    assert locate(REPO).with_name("mmproj-F16.gguf").read_bytes() == DATA and len(hub.served) == 2


def test_rm_keeps_what_another_model_uses(hub, gguf, outcrop, listed):
    head = mtp.head_file("qwen4exp").read_bytes()
    hub.files = {"m-Q8_0.gguf": gguf, "twin-Q6_K.gguf": gguf, "Q2_0/m-Q2_0.gguf": head, "mmproj-F16.gguf": DATA}
    for quant in ("Q8_0", "Q6_K", "Q2_0"):
        outcrop("pull", f"{REPO}:{quant}")
    sizes = {"Q8_0": len(gguf), "Q6_K": len(gguf), "Q2_0": len(head), "mmproj-F16.gguf": len(DATA)}
    assert listed("bytes") == {f"{REPO}:{name}": size for name, size in sizes.items()}
    assert f"Name one: {REPO}:Q2_0, " in outcrop("rm", REPO, status=1)
    assert f"Did you mean {REPO}:Q6_K?" in outcrop("rm", f"{REPO}:Q8_0", f"{REPO}:Q6K", status=1)
    assert "frees 0.0 kB" in outcrop("rm", f"{REPO}:q8_0")
    assert f"frees {file_size(len(head))}" in outcrop("rm", f"{REPO}:Q2_0")
    assert listed() == {f"{REPO}:Q6_K": "GGUF", f"{REPO}:mmproj-F16.gguf": "vision tower"}
    assert locate(REPO).read_bytes() == gguf and not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    outcrop("rm", REPO)
    assert not cache_of(REPO).exists() and "no models yet" in outcrop("list")


def test_rm_deletes_every_shard_under_every_commit(hub, outcrop, listed, tmp_path):
    Copy(tiny_file("qwen3moe")).write(tmp_path / "m-Q8_0.gguf", split_max_tensors=20)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    size = sum(map(len, hub.files.values()))
    outcrop("pull", REPO)
    hub.files["README.md"] = b"Another program fetched this commit."
    snapshot_with_everything(hub, REPO)
    assert listed("bytes") == {f"{REPO}:Q8_0": size}
    outcrop("rm", f"{REPO}:Q8_0")
    assert [path.read_bytes() for path in cache_of(REPO).glob("blobs/*")] == [hub.files["README.md"]]


def test_rm_never_deletes_a_users_own_files(hub, gguf, outcrop, checkpoint, listed, tmp_path):
    hub.files = {"m-Q8_0.gguf": gguf}
    snapshot = locate(REPO).parent
    mine = [tmp_path / "mine.gguf", snapshot / "mine-Q4_0.gguf"]
    for path in mine:
        path.write_bytes(gguf)
    (snapshot / "linked-Q2_0.gguf").symlink_to(mine[0])
    folder = checkpoint("llama")
    mine += [*folder.iterdir(), locate(folder).with_name("notes.txt")]
    mine[-1].touch()
    assert listed()[str(folder)] == "conversion"
    assert "leaves your files alone" in outcrop("rm", mine[0], status=1)
    assert "never deletes a folder of your own" in outcrop("rm", "--original", folder, status=1)
    outcrop("rm", folder, f"{REPO}:Q2_0", f"{REPO}:Q8_0")
    assert "was not downloaded" in outcrop("rm", REPO, status=1)
    assert all(path.exists() for path in mine) and list(listed()) == [f"{REPO}:Q4_0"]


def test_an_unfinished_download_is_listed_and_removed_unless_it_is_running(hub, outcrop, listed):
    hub.cuts = [3000]
    with pytest.raises(KeyboardInterrupt):
        locate(REPO, interrupt)
    assert listed("bytes") == {f"{REPO}:unfinished": 3000} and not pulled()
    with FileLock(lock_of(next(cache_of(REPO).glob("blobs/*")))):
        assert "is being downloaded" in outcrop("rm", REPO, status=1)
    assert "frees 3.0 kB" in outcrop("rm", REPO) and not cache_of(REPO).exists()


def test_making_room_keeps_the_download_that_needs_it(hub, gguf, outcrop, listed):
    hub.files = {"m-Q8_0.gguf": gguf, "m-Q2_0.gguf": DATA}
    locate(f"{REPO}:Q8_0")
    hub.cuts = [3000]
    with pytest.raises(KeyboardInterrupt):
        locate(f"{REPO}:Q2_0", interrupt)
    outcrop("rm", f"{REPO}:Q8_0")
    assert listed("bytes") == {f"{REPO}:unfinished": 3000}


@pytest.mark.usefixtures("safetensors")
def test_a_conversion_runs_without_its_original(hub, outcrop, listed, home, monkeypatch):
    assert f"outcrop rm --original {REPO}" in outcrop("pull", REPO)
    path = locate(REPO)
    assert listed("original_bytes") == {REPO: sum(map(len, hub.files.values()))}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    outcrop("rm", "--original", REPO)
    assert not cache_of(REPO).exists() and listed("original_bytes") == {REPO: 0}
    assert locate(REPO) == locate(f"{REPO}:Q8_0") == path
    outcrop("run", "-m", REPO, "--device", "cpu", "-n", 1, "Hello")
    with pytest.raises(ModelError, match="not in the cache"):
        locate("another/repo")
    outcrop("rm", REPO, f"{REPO}:Q8_0")
    assert not list(home.glob("models/*/"))


@pytest.mark.usefixtures("safetensors")
@pytest.mark.parametrize("ours", [True, False])
def test_an_original_goes_with_its_conversion_unless_another_program_downloaded_it(hub, outcrop, listed, ours):
    hub.files["README.md"] = b"Outcrop never fetches this."
    if ours:
        locate(REPO)
    download(list_files(REPO), ["README.md"], no_progress)
    if not ours:
        snapshot_with_everything(hub, REPO)
        assert not listed() and f"hf cache rm model/{REPO}" in outcrop("rm", REPO, status=1)
        locate(REPO)
    assert ("stays, since another program" in outcrop("rm", REPO)) != ours
    left = {path.name for path in cache_of(REPO).glob("snapshots/*/*") if path.exists()}
    assert left == hub.files.keys() - ({"model.safetensors"} if ours else set()) and not listed()


@pytest.mark.usefixtures("safetensors")
def test_an_original_stays_if_another_program_downloaded_just_the_same_files(hub, outcrop):
    snapshot_with_everything(hub, REPO)
    locate(REPO)
    assert "stays, since another program" in outcrop("rm", REPO)
    assert {path.name for path in cache_of(REPO).glob("snapshots/*/*") if path.exists()} == hub.files.keys()


@pytest.mark.usefixtures("safetensors")
def test_a_conversion_without_a_record_of_its_original_still_counts(hub, listed, monkeypatch):
    """Those of 0.1.0 have only the digests in their folder's name."""
    path = locate(REPO)
    path.with_name(store.SOURCE).unlink()
    shutil.rmtree(cache_of(REPO) / "snapshots")
    assert [(model.name, model.path) for model in pulled()] == [(REPO, path)] and locate(REPO) == path
    shutil.rmtree(cache_of(REPO))
    assert listed() == {str(path): "conversion"}
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match=f"if it is this model's, give {path}"):
            locate(REPO)
    hub.served.clear()
    assert locate(REPO) == path and not hub.served and listed() == {REPO: "conversion"}


@pytest.mark.usefixtures("safetensors")
def test_an_interrupted_or_outdated_conversion_is_listed_but_not_offered(listed, outcrop, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        locate(REPO, lambda label, *_: label.startswith("Converting") and interrupt(label, 0, 0))
    assert listed() == {REPO: "to be converted"} and not pulled()
    outcrop("pull", REPO)
    assert listed() == {REPO: "conversion"} and pulled()
    monkeypatch.setattr(converter, "VERSION", converter.VERSION + 1)
    assert listed() == {REPO: "to be converted"} and not pulled()


def test_a_refused_folder_is_not_listed_and_costs_no_conversion(listed, checkpoint, capsys):
    folder = checkpoint("llama")
    config = folder / "config.json"
    capsys.readouterr()
    sound = config.read_text()
    refused = json.dumps(json.loads(sound) | {"model_type": "bert", "architectures": ["BertModel"]})

    def refuse():
        config.write_text(refused)
        with pytest.raises(ModelError, match=r"(?i)bert"):
            locate(folder)

    refuse()
    assert listed() == {}
    config.write_text(sound)
    path = locate(folder)
    refuse()
    assert listed() == {str(folder): "conversion"}
    assert path.exists()


def test_an_original_that_cannot_be_read_is_named(hub, checkpoint, monkeypatch):
    def forbid(folder, *_):
        raise PermissionError(13, "Permission denied", str(folder / "tokenizer.json"))

    monkeypatch.setattr(converter, "tokenizer_keys", forbid)
    with pytest.raises(ModelError, match=r"Cannot read .*tokenizer\.json: Permission denied"):
        locate(checkpoint("llama"))


def test_spoilt_weights_cost_no_conversion(listed, checkpoint, capsys):
    folder = checkpoint("llama")
    weights = folder / "model.safetensors"
    sound = weights.read_bytes()
    path = locate(folder)
    weights.write_bytes(sound[:-4096] + b"\xff" * 4096)
    with pytest.raises(ModelError, match="NaN"):
        locate(folder)
    capsys.readouterr()
    assert listed() == {str(folder): "conversion"}
    assert [each.path for each in store.conversions()] == [path]

    weights.write_bytes(sound)
    newer = locate(folder)
    assert [each.path for each in store.conversions()] == [newer] != [path]


@pytest.mark.usefixtures("hub")
def test_an_earlier_conversion_gives_way_where_both_do_not_fit(checkpoint, monkeypatch):
    folder = checkpoint("llama")
    path = locate(folder)
    real = shutil.disk_usage(path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=0) if path.exists() else real)
    os.utime(folder / "config.json", ns=(1, 1))
    newer = locate(folder)
    assert [each.path for each in store.conversions()] == [newer] != [path]


@pytest.mark.usefixtures("hub")
def test_an_earlier_conversion_stays_if_its_room_would_not_do(checkpoint, monkeypatch):
    folder = checkpoint("llama")
    path = locate(folder)
    path.write_bytes(b"short")
    full = shutil.disk_usage(path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    os.utime(folder / "config.json", ns=(1, 1))
    with pytest.raises(ModelError, match="Make room"):
        locate(folder)
    assert [each.path for each in store.conversions()] == [path]


@pytest.mark.usefixtures("hub")
def test_an_earlier_conversion_that_was_left_goes_at_the_next_start(checkpoint):
    folder = checkpoint("llama")
    path = locate(folder)
    left = path.parent.with_name(f"{store.origin_of(folder)}-{'0' * 12}")
    shutil.copytree(path.parent, left)
    assert locate(folder) == path
    assert not left.exists()


def test_a_folders_conversion_outlives_the_folder(hub, checkpoint):
    folder = checkpoint("llama")
    path = locate(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="damaged"):
        locate(folder)
    (folder / "model.safetensors").unlink()
    assert locate(folder) == path
    shutil.rmtree(folder)
    assert locate(folder) == path and [model.name for model in pulled()] == [str(folder)]
