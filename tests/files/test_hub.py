import hashlib
import json
import random
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import mtp
from support.converted import tiny_file
from support.edited import Copy

from outcrop.cli import main
from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.files.hub import download, outline
from outcrop.files.names import choose, gguf_models
from outcrop.models.bundle import attach_mtp_head
from outcrop.opening import locate

REPO = "owner/repo"
DATA = random.Random(0).randbytes(10_000)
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


class Hub(BaseHTTPRequestHandler):
    """Lists and serves `server.files`. Like the real hub, it redirects each download."""

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        commit = hashlib.sha1(repr({name: hash(data) for name, data in hub.files.items()}).encode()).hexdigest()
        if hub.refusal:
            return self.reply(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        if self.path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name} for name in hub.files]
            return self.reply(200, {}, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())
        name = unquote(self.path.partition(f"{commit}/")[2])
        data = hub.files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self.reply(200, headers, data)
        if not self.path.startswith("/store/"):
            return self.reply(302, {"Location": f"/store{self.path}"})
        first, last = map(int, re.findall(r"\d+", self.headers["Range"])) if hub.ranges else (0, len(data))
        hub.served.append((name, first))
        limit = hub.cuts.pop(0) if hub.cuts else None
        return self.reply(206 if hub.ranges else 200, headers, hub.spoil(data)[first : last + 1], limit)

    def reply(self, status, headers, body=b"", limit=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, home):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {"m.gguf": DATA}
        server.requests = 0
        server.served = []
        server.cuts = []
        server.refusal = None
        server.ranges = True
        server.spoil = bytes
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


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
    hub.cuts = [3000, 0, 0]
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


def test_wrong_bytes_are_not_kept(hub):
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
    hub.refusal = refusal
    with pytest.raises(ModelError, match=words):
        locate(REPO)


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
        with ModelFile(min(folder.iterdir())) as file:
            monkeypatch.setattr(outline, "USUAL_HEADER", next(iter(file.tensors.values())).offset)
        return folder

    monkeypatch.setattr(outline, "LARGE_DOWNLOAD", 1000)
    return publish


@pytest.mark.parametrize("case", ["usual", "long header", "no ranges"])
def test_a_large_model_is_planned_without_its_download(hub, large, case, tmp_path, monkeypatch, capsys):
    def planned(model):
        budgets = "--device", "cuda", "--vram-budget-gib", "8", "--resident-budget-gib", "1", "--cache-ram", "64"
        assert main(["plan", "-m", str(model), "--json", *budgets]) == 0
        plan = json.loads(capsys.readouterr().out)
        return [plan[key] for key in ("dense_bytes", "cache_bytes", "kv_bytes", "experts", "warnings")]

    local = large()
    hub.ranges = case != "no ranges"
    if case == "long header":
        monkeypatch.setattr(outline, "USUAL_HEADER", 100)
    assert planned(REPO) == planned(local)
    assert len(hub.served) == len(hub.files) * (2 if case == "long header" else 1)
    assert not (tmp_path / "cache").exists()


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
