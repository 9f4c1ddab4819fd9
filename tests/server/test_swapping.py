"""A server that offers all pulled models, and loads the one that a request names."""

import io
import logging
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

import ollama
import pytest
from huggingface_hub import constants
from support import apis, scripted, seeing
from support.apis import HELLO
from support.waiting import eventually

from outcrop.api.runtime import Runtime
from outcrop.config import Config
from outcrop.errors import ModelError


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Gives the path that a repository's file would have."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("OUTCROP_HOME", str(tmp_path / "home"))

    def download(repo, name):
        snapshot = tmp_path / f"models--{repo.replace('/', '--')}/snapshots/0"
        snapshot.mkdir(parents=True, exist_ok=True)
        return snapshot / name

    return download


@contextmanager
def swapping(open_loop=None):
    config = Config(device="cpu", threads=1, max_context=1024, deterministic=True)

    def open_runtime(model, progress):
        client.loaded.append(model.name)
        return Runtime(model.path, config, progress, open_loop=open_loop)

    with apis.serving() as client, closing(client.server.serve_pulled(config, open_runtime)):
        client.loaded = []
        yield client


@pytest.fixture
def stand_in():
    return scripted.stand_in(script=b"Yes")


@pytest.fixture
def client(download, stand_in):
    for repo, name in (("me/a", "a-Q4_0.gguf"), ("me/a", "a-Q8_0.gguf"), ("you/B", "b-Q4_0.gguf")):
        scripted.write_model(download(repo, name))
    with swapping(stand_in) as client:
        yield client


def ask(client, model, **fields):
    return client.post("/v1/chat/completions", json={"model": model, "messages": HELLO}, **fields)


def states(client):
    return {model.id: model.status["value"] for model in client.openai.models.list()}


def test_nothing_is_loaded_until_it_is_named(client, download):
    assert client.get("/health").is_success and client.get("/monitor").json() == {"state": "empty"}
    assert client.post("/api/show", json={"model": "b"}).json()["template"] == scripted.CHATML
    assert states(client) == dict.fromkeys(["me/a:Q4_0", "me/a:Q8_0", "you/B:Q4_0"], "unloaded")
    for name in ("you/B:Q4_0", "b", "B:latest", "hf.co/you/b:q4_0", ""):
        assert ask(client, name).json()["model"] == "you/B:Q4_0"
    assert client.loaded == ["you/B:Q4_0"] and states(client)["you/B:Q4_0"] == "loaded"
    scripted.write_model(download("new/c", "c-Q4_0.gguf"))
    assert client.post("/v1/messages/count_tokens", json={"model": "c", "messages": HELLO}).json()["input_tokens"]


def test_a_wrong_name_lists_the_choices_and_opens_nothing(client, tmp_path):
    path = scripted.write_model(tmp_path / "other.gguf")
    for name, status in (("a", 400), ("", 400), ("gpt-4", 404), (str(path), 404), ("me/absent", 404)):
        reply = ask(client, name)
        assert reply.status_code == status and "me/a:Q4_0, me/a:Q8_0" in reply.json()["error"]["message"]
    assert not client.loaded


def test_a_swap_waits_for_running_answers_and_is_not_overtaken(client, stand_in):
    go_on = threading.Event()
    stand_in.script = [*b"Ye", go_on, *b"s"]
    swapper = client.server.service.swapper
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(ask, client, "b")]
        eventually(lambda: client.server.service.tasks)
        first_loop = stand_in.latest
        for count, name in enumerate(("a:q8_0", "b"), 1):
            replies.append(pool.submit(ask, client, name))
            eventually(lambda count=count: swapper.waiting == count)
        assert not first_loop.closed and len(first_loop.runs) == 1
        go_on.set()
    assert [reply.result().json()["choices"][0]["message"]["content"] for reply in replies] == ["Yes"] * 3
    assert client.loaded == ["you/B:Q4_0", "me/a:Q8_0", "you/B:Q4_0"] and first_loop.closed


def test_a_client_that_gives_up_causes_no_swap(client, stand_in):
    stand_in.script = [scripted.WAIT]
    with client.stream("POST", "/api/chat", json={"model": "b", "messages": HELLO}):
        with pytest.raises(apis.httpx.ReadTimeout):
            ask(client, "a:q8_0", timeout=0.3)
        eventually(lambda: not client.server.service.swapper.waiting)
    assert client.loaded == ["you/B:Q4_0"]


def test_a_model_that_fails_to_load_fails_only_its_request(download, caplog):
    def open_loop(file, *rest):
        if "bad" in file.path.name:
            raise ModelError("It does not fit.")
        return scripted.stand_in(script=b"")(file, *rest)

    for name in ("good", "bad"):
        scripted.write_model(download(f"me/{name}", f"{name}.gguf"))
    with swapping(open_loop) as client:
        assert ask(client, "good").is_success
        assert ask(client, "bad").json()["error"]["message"] == "It does not fit."
        assert client.get("/health").is_success and ask(client, "good").is_success
    assert "me/bad cannot be loaded: It does not fit." in caplog.text


def test_a_swap_waits_for_an_erasure(client, stand_in):
    began = threading.Event()
    go_on = threading.Event()

    def erase_slowly(*args):
        began.set()
        go_on.wait(scripted.PATIENCE)
        return not loop.closed

    ask(client, "b")
    loop = stand_in.latest
    loop.erase_conversations = erase_slowly
    with ThreadPoolExecutor(2) as pool:
        erased = pool.submit(client.post, "/cache/erase", json={"handles": []})
        assert began.wait(scripted.PATIENCE)
        answered = pool.submit(ask, client, "a:q8_0")
        wait([answered], timeout=0.3)
        go_on.set()
    assert erased.result().json() == {"complete": True} and answered.result().is_success


def test_a_damaged_model_leaves_the_others_listed(client, download):
    path = download("me/cut", "cut.gguf")
    path.write_bytes((seeing.folder_of("llama") / "model.gguf").read_bytes()[:-1000])
    assert len(client.get("/api/tags").json()["models"]) == 4
    assert "is incomplete" in ask(client, "cut").json()["error"]["message"]


def test_a_removed_model_runs_until_it_is_swapped_out(client, download):
    ask(client, "b")
    download("you/B", "b-Q4_0.gguf").unlink()
    assert [model["name"] for model in client.get("/api/ps").json()["models"]] == ["you/B:Q4_0"]
    assert ask(client, "").is_success
    assert client.post("/api/generate", json={"model": "b", "keep_alive": 0}).json()["done_reason"] == "unload"
    scripted.write_model(download("you/B", "b-Q8_0.gguf"))
    assert ask(client, "b").json()["model"] == "you/B:Q8_0" and ask(client, "b:q4_0").status_code == 404


def test_a_conversation_with_an_image_survives_a_swap(download, caplog):
    caplog.set_level(logging.INFO, "outcrop.requests")
    for name in ("qwen4exp", "llama"):
        for file in ("model.gguf", "mmproj.gguf"):
            shutil.copy(seeing.folder_of(name) / file, download(f"me/{name}", file))
    picture = io.BytesIO()
    seeing.picture(0, (128, 128)).save(picture, "PNG")
    messages = [{"role": "user", "content": "the experts " * 30, "images": [picture.getvalue()]}]
    options = {"num_predict": 4, "temperature": 0}
    with swapping() as client, ollama.Client(client.server.url, trust_env=False) as app:
        assert "vision" in app.show("llama").capabilities
        first, other, again = (app.chat(name, messages, options=options) for name in ("qwen4exp", "llama", "qwen4exp"))
        (running,) = app.ps().models
    assert first.message == again.message != other.message
    assert (running.model, running.context_length, running.details.family) == ("me/qwen4exp", 1024, "qwen4exp")
    reused = [int(count) for count in re.findall(r"/api/chat 200 .*reused (\d+)", caplog.text)]
    assert reused[:2] == [0, 0] and reused[2] > first.prompt_eval_count - 20
