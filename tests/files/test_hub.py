import hashlib
import json
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import mtp
from support.converted import tiny_file
from support.edited import Copy
from support.hub import DATA, REPO

from outcrop import preview
from outcrop.cli import main
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.files.gguf.header import read_header
from outcrop.files.hub import download, failures, hollow
from outcrop.files.names import choose, gguf_models
from outcrop.files.safetensors import list_tensors
from outcrop.models.bundle import attach_mtp_head
from outcrop.opening import locate
from outcrop.system import File

PUBLISHED = [
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "MTP/mtp-Model-shared-Q4_K_M.gguf",
    "mtp-Model-Q8_0.gguf",
    "Model-MTP-Q4_K_M.gguf",
    "Model-MTP-UD-Q4_K_M.gguf",
    "model.q8_0.gguf",
    "Model-BF16.gguf",
    "a/Model-Q2_0.gguf",
    "b/Model-Q2_0.gguf",
    "UD-Q4_K_XL/Model-UD-Q4_K_XL-00002-of-00002.gguf",
    "UD-Q4_K_XL/Model-UD-Q4_K_XL-00001-of-00002.gguf",
    "IQ3_S/modèle 1.gguf",
]


def interrupt(label, done, total):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        (None, "Model-MTP-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Model-MTP-UD-Q4_K_M.gguf"),
        ("Q8_0", "model.q8_0.gguf"),
        ("q4_k_xl", "UD-Q4_K_XL/Model-UD-Q4_K_XL-00001-of-00002.gguf"),
        ("IQ3_S", "IQ3_S/modèle 1.gguf"),
        ("b/Model-Q2_0.gguf", "b/Model-Q2_0.gguf"),
    ],
)
def test_choosing_a_quant(wanted, name):
    assert choose(REPO, gguf_models(PUBLISHED), wanted) == name


@pytest.mark.parametrize("wanted", ["F16", "Q4_K", "Q3_S"])
def test_part_of_a_name_is_not_a_quant(wanted):
    with pytest.raises(ModelError, match=f"has no {wanted} model.*IQ3_S, BF16, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL"):
        choose(REPO, gguf_models(PUBLISHED), wanted)


def test_an_ambiguous_quant_lists_its_files():
    with pytest.raises(ModelError, match=r"more than one Q2_0.* one of a/Model-Q2_0\.gguf, b/Model-Q2_0\.gguf\.$"):
        choose(REPO, gguf_models(PUBLISHED), "Q2_0")


def test_every_shard_comes_and_then_the_network_is_not_asked(hub):
    hub.files = {name: name.encode() * 9 for name in PUBLISHED}
    shards = sorted(name for name in PUBLISHED if "K_XL" in name)
    reports = []
    path = locate(f"{REPO}:Q4_K_XL", lambda *report: reports.append(report))
    assert hub.served == [(name, 0) for name in shards]
    assert [shard.read_bytes() for shard in sorted(path.parent.iterdir())] == [hub.files[name] for name in shards]
    assert reports == sorted(reports) and reports[-1] == (f"Downloading {REPO}", *[18 * len(shards[0])] * 2)
    before = hub.requests
    assert locate(f"{REPO}:Q4_K_XL") == locate(REPO) == locate(f"https://huggingface.co/{REPO}") == path
    assert hub.requests == before
    assert Path(huggingface_hub.hf_hub_download(REPO, shards[0], local_files_only=True)) == path


def test_a_head_is_not_fetched_for_an_architecture_that_has_none(hub):
    hub.files = {"m-Q8_0.gguf": tiny_file("llama").read_bytes(), "MTP/mtp-m-Q8_0.gguf": DATA}
    with ModelFile(locate(REPO)) as file, pytest.raises(ModelError, match="Leave out --mtp"):
        attach_mtp_head(file, Config(mtp=REPO))
    assert len(hub.served) == 1


def test_a_head_is_offered_then_fetched_when_asked_for_then_found(hub, tmp_path, caplog):
    caplog.set_level("INFO", "outcrop")
    main, head = mtp.split(mtp.head_file("qwen4exp"), tmp_path / "m.gguf", tmp_path / "h.gguf")
    small = "MTP/mtp-m-shared-Q4_K_M.gguf"
    hub.files = {"Q8_0/m-Q8_0.gguf": main.read_bytes(), "MTP/mtp-m-Q8_0.gguf": DATA, small: head.read_bytes()}
    hub.files[small] += bytes(20_000_000)

    def layers(choice):
        with ModelFile(locate(REPO)) as file:
            attach_mtp_head(file, Config(mtp=choice))
            return file.mtp_layers

    assert layers(None) == layers(None) == 0 and len(hub.served) == 1
    assert caplog.messages == [f"{REPO} has an MTP head for faster decoding (0.02 GB). --mtp {REPO} downloads it."]
    with pytest.raises(ModelError, match=f"no Q2_0 MTP head.*{small}"):
        layers(f"{REPO}:Q2_0")
    hub.files["README.md"] = b"so that the head arrives under another commit"
    assert layers(REPO) == 1 and hub.served[1:] == [(small, 0)]
    before = hub.requests
    assert layers(None) == layers(REPO) == 1 and hub.requests == before


def test_a_model_with_a_head_is_offered_none(hub, caplog):
    caplog.set_level("INFO", "outcrop")
    hub.files = {"m.gguf": mtp.head_file("qwen35moe").read_bytes(), "mtp-m.gguf": DATA}
    assert locate(REPO).name == "m.gguf" and not caplog.messages


def test_a_lost_shard_alone_is_fetched_again(hub):
    hub.files = {"m-00001-of-00002.gguf": DATA, "m-00002-of-00002.gguf": DATA[1:]}
    second = locate(REPO).with_name("m-00002-of-00002.gguf")
    second.resolve().unlink()
    locate(REPO)
    assert second.read_bytes() == DATA[1:] and hub.served[2:] == [(second.name, 0)]


def test_an_older_commit_still_serves_its_quant(hub):
    hub.files = {"m-Q8_0.gguf": DATA, "modèle #1-Q2_0.gguf": DATA[1:]}
    first = locate(f"{REPO}:Q8_0")
    hub.files["README.md"] = b"new"
    assert locate(f"{REPO}:Q2_0").read_bytes() == DATA[1:]
    assert locate(f"{REPO}:Q8_0") == first


def test_cut_connections_are_resumed(hub):
    hub.cuts = [1000] * 5
    assert locate(REPO).read_bytes() == DATA
    assert [start for _, start in hub.served] == [0, 1000, 2000, 3000, 4000, 5000]


def test_a_later_run_resumes(hub, monkeypatch):
    hub.cuts = [3000] + [0] * len(failures.RETRY_SECONDS)
    with pytest.raises(ModelError, match="what has arrived is kept"):
        locate(REPO)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=7000))  # room for just the rest
    assert locate(REPO).read_bytes() == DATA
    assert hub.served[-1] == ("m.gguf", 3000)


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_run_resumes_unless_the_file_changed(hub, changed):
    hub.cuts = [3000]
    with pytest.raises(KeyboardInterrupt):
        locate(REPO, interrupt)
    hub.files["m.gguf"] = DATA[::-1] if changed else DATA
    assert locate(REPO).read_bytes() == hub.files["m.gguf"]
    assert hub.served[-1] == ("m.gguf", 0 if changed else 3000)


def test_a_large_file_comes_in_ranges(hub, monkeypatch):
    monkeypatch.setattr(download, "MAX_RANGE", 4000)
    assert locate(REPO).read_bytes() == DATA
    assert [start for _, start in hub.served] == [0, 4000, 8000]


def test_a_mirror_without_ranges(hub):
    hub.ranges = False
    hub.cuts = [3000]
    assert locate(REPO).read_bytes() == DATA


@pytest.mark.parametrize("sha256_in", ["listing", "header", None])
def test_an_etag_of_64_digits_need_not_be_the_sha256(hub, sha256_in, caplog):
    hub.sha256_in = sha256_in
    hub.etag = lambda data: hashlib.blake2s(data).hexdigest()
    assert locate(REPO).read_bytes() == DATA
    assert ("Only the size of m.gguf was checked" in caplog.text) == (sha256_in is None)


@pytest.mark.parametrize("sha256_in", ["listing", "header"])
def test_wrong_bytes_are_not_kept(hub, sha256_in):
    hub.sha256_in = sha256_in
    hub.etag = lambda data: hashlib.md5(data).hexdigest()
    hub.spoil = lambda data: data[::-1]
    with pytest.raises(ModelError, match="arrived damaged"):
        locate(REPO)
    hub.spoil = bytes
    assert locate(REPO).read_bytes() == DATA


def test_a_disk_without_links(hub, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert locate(REPO).read_bytes() == DATA


def test_a_full_disk_is_noticed_first(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=len(DATA) - 1))
    with pytest.raises(ModelError, match="HF_HOME"):
        locate(REPO)
    assert not hub.served


@pytest.mark.parametrize(
    ("refusal", "words"),
    [((404, "RepoNotFound"), "Check the spelling"), ((403, "GatedRepo"), "is gated"), ((418, ""), "HTTP 418")],
)
def test_refusals(hub, refusal, words):
    hub.refuse = lambda _: (refusal[0], {"X-Error-Code": refusal[1]})
    with pytest.raises(ModelError, match=words):
        locate(REPO)
    assert hub.requests == 1


@pytest.mark.parametrize(("token", "words"), [(None, "hf auth login"), ("secret", "Your token has no access")])
def test_a_gated_repository_lists_its_files_and_withholds_them(hub, monkeypatch, token, words):
    monkeypatch.setattr(failures, "get_token", lambda: token)
    hub.refuse = lambda request: "/resolve/" in request.path and (403 if token else 401, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(ModelError, match=f"is gated.* terms at {constants.ENDPOINT}/{REPO}") as caught:
        locate(REPO)
    assert words in str(caught.value) and not hub.slept


STAGES = {"listing": ("GET", "/api/"), "metadata": ("HEAD", "/owner/"), "bytes": ("GET", "/store/")}


def is_at(stage, request):
    method, start = STAGES[stage]
    return request.command == method and request.path.startswith(start)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "90"}, 90),
        ({"Retry-After": "Thu, 01 Jan 1970 00:02:00 GMT"}, 120),
        ({"RateLimit": '"resolvers";r=0;t=200', "Retry-After": "5"}, 201),
        ({"RateLimit": '"api";r=9;t=200', "Retry-After": "soon"}, 0),
    ],
)
def test_the_wait_that_the_hub_asks_for_is_kept(hub, stage, headers, seconds):
    hub.refuse = lambda request: is_at(stage, request) and not hub.slept and (429, headers)
    assert locate(REPO).read_bytes() == DATA and hub.slept == [seconds]


def test_a_wait_of_hours_is_reported_instead(hub):
    hub.refuse = lambda _: (429, {"Retry-After": "7200"})
    with pytest.raises(ModelError, match="a wait of 120 minutes"):
        locate(REPO)
    assert not hub.slept


@pytest.mark.parametrize("stage", STAGES)
def test_an_outage_of_ten_minutes_is_outlasted(hub, stage, caplog):
    hub.refuse = lambda request: is_at(stage, request) and sum(hub.slept) < 600 and (503, {})
    assert locate(REPO).read_bytes() == DATA
    assert "(HTTP 503). Trying again in 30 s." in caplog.text


def test_lost_connections_are_outlasted_but_no_connection_at_all_is_reported_at_once(hub, monkeypatch):
    hub.cuts = [3000] + [0] * 25
    assert locate(REPO).read_bytes() == DATA and sum(hub.slept) > 600
    hub.slept.clear()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ModelError, match="Cannot download"):
            locate("owner/other")
    assert sum(hub.slept) <= 1


def test_offline(hub, monkeypatch):
    path = locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO) == path
    with pytest.raises(ModelError, match="Unset HF_HUB_OFFLINE"):
        locate(f"{REPO}:Q8_0")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["pytorch_model.bin", "config.json", "tokenizer.json"], "has no GGUF file"),
        (["../../m.gguf"], "has no GGUF file"),
        (["m-00001-of-00002.gguf"], "lacks the shard m-00002"),
    ],
)
def test_a_repository_without_a_whole_model(hub, names, words):
    hub.files = dict.fromkeys(names, DATA)
    with pytest.raises(ModelError, match=words):
        locate(REPO)
    assert not hub.served


def test_safetensors_are_fetched_and_converted(hub, original):
    hub.files = {path.name: path.read_bytes() for path in original("llama").iterdir()}
    wanted = set(hub.files)
    hub.files |= dict.fromkeys(["consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"], DATA)
    with pytest.raises(ModelError, match="Leave out ':Q4_K_M'"):
        locate(f"{REPO}:Q4_K_M")
    path = locate(REPO)
    assert (path.name, ModelFile(path).metadata["general.name"]) == ("repo-Q8_0.gguf", "repo")
    assert {name for name, _ in hub.served} == wanted
    before = hub.requests
    assert locate(REPO) == path and hub.requests == before


def test_an_unknown_architecture_is_refused_before_its_weights(hub):
    hub.files = {"config.json": b'{"model_type": "bert"}', "tokenizer.json": b"{}", "model.safetensors": DATA}
    with pytest.raises(ModelError, match="'bert' model"):
        locate(REPO)
    assert ("model.safetensors", 0) not in hub.served


@pytest.fixture
def large(hub, tmp_path, monkeypatch):
    """Publishes a tiny model in shards, and makes it count as large. Returns its local copy."""

    def publish(**metadata):
        (copy := Copy(tiny_file("qwen3moe"))).metadata.update(metadata)
        (folder := tmp_path / "upload").mkdir()
        copy.write(folder / "m.gguf", split_max_tensors=20)
        hub.files = {f"Q8_0/{path.name}": path.read_bytes() for path in folder.iterdir()}
        assert len(hub.files) > 1
        return folder

    monkeypatch.setattr(preview, "LARGE_DOWNLOAD", 1000)
    return publish


def planned(capsys, model, *options):
    assert main(["plan", "-m", str(model), "--json", "--vram-budget-gib", "8", "--ram-gib", "8", *options]) == 0
    plan = json.loads(capsys.readouterr().out)
    return {key: value for key, value in plan.items() if key not in ("ram_bytes", "process_bytes")}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_model_is_planned_from_its_headers(hub, large, ranges, tmp_path, monkeypatch, capsys):
    local = large()
    monkeypatch.setattr(preview, "LARGE_DOWNLOAD", 10**12)
    monkeypatch.setattr(hollow, "FIRST_GGUF_BYTES", 512)
    hub.ranges = ranges
    assert planned(capsys, REPO) == planned(capsys, local)
    headers = sum(
        min(tensor.offset for tensor in read_header(path, File.open(path)).tensors) for path in local.iterdir()
    )
    assert not ranges or hub.served_bytes <= 2 * headers < sum(map(len, hub.files.values())) / 4
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", ["mixtral", "qwen4exp"])
def test_safetensors_are_planned_without_their_weights_or_a_conversion(hub, original, name, home, tmp_path, capsys):
    hub.files = {path.name: path.read_bytes() for path in original(name).iterdir()}
    remote = planned(capsys, REPO)
    weights = sum(tensor.nbytes for tensor in list_tensors(original(name)) if tensor.dtype != "I64")
    assert hub.served_bytes == sum(map(len, hub.files.values())) - weights
    assert planned(capsys, original(name)) == remote
    assert not home.exists() and not (tmp_path / "cache").exists()
    assert planned(capsys, locate(REPO)) == remote


def test_a_head_is_planned_from_its_header(hub, tmp_path, capsys):
    model, head = mtp.split(mtp.head_file("qwen4exp"), tmp_path / "m.gguf", tmp_path / "h.gguf")
    hub.files = {"m-Q8_0.gguf": model.read_bytes(), "mtp-m-Q8_0.gguf": head.read_bytes()}
    plan = planned(capsys, REPO, "--mtp", REPO)
    assert plan["draft_bytes"] > 0 and plan == planned(capsys, model, "--mtp", str(head))
    assert not (tmp_path / "cache").exists()


def test_the_verdict_names_a_file_of_the_repository(hub, capsys):
    data = tiny_file("qwen3moe").read_bytes()
    hub.files = {"m-Q8_0.gguf": data, "m-Q2_0.gguf": data[:1000], "m-BF16.gguf": data + data}
    assert main(["plan", "-m", f"{REPO}:Q8_0", "--device", "cpu", "--ram-gib", "0.001"]) == 0
    assert capsys.readouterr().out.endswith(f"the nearest is {REPO}:Q2_0.\n")


def test_the_plan_comes_before_a_large_download_and_only_then(hub, large, capsys, caplog):
    large()
    command = ["run", "-m", REPO, "--device", "cpu", "-n", "1", "Hello"]
    assert main(command) == 0
    err = capsys.readouterr().err
    assert err.index("SSD remainder") < err.index(f"Downloading {REPO}") and "is a download of" in err + caplog.text
    requests = hub.requests
    assert main(command) == 0
    assert hub.requests == requests


def test_a_large_model_that_cannot_run_is_not_downloaded(large, tmp_path, capsys):
    large(**{"qwen3moe.expert_count": 3})
    assert main(["run", "-m", REPO, "Hello"]) == 1
    assert f"error: {REPO}/Q8_0/m-00001" in capsys.readouterr().err
    assert not (tmp_path / "cache").exists()
