"""Images and LoRA adapters through the APIs, on tiny real models, and what the prompt cache does with them."""

import base64
import io
import shutil
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import httpx
import pytest
from support import lora, seeing
from support.converted import tiny_file
from support.steps import open_rigged

from outcrop import Engine, images, system
from outcrop.api.runtime import Runtime
from outcrop.cli import main
from outcrop.config import Config, Serving
from outcrop.runner.work import Encode
from outcrop.server.app import Server

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True}


def png(seed):
    file = io.BytesIO()
    seeing.picture(seed, (128, 128)).save(file, "PNG")
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def question(address, text="What is it?"):
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": text}],
    }


@contextmanager
def serving(model, keys=(), **options):
    config = Config(**{"device": "cpu", "threads": 1, "max_context": 2048, "deterministic": True} | options)
    with ExitStack() as opened:
        server = opened.enter_context(Server(Serving(port=0, api_key=keys)))
        runtime = opened.enter_context(closing(Runtime(model, config, open_loop=open_rigged)))
        server.serve(runtime)
        http = opened.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=60))
        encoded = []
        runtime.loop.runner.before = lambda work: isinstance(work, Encode) and encoded.append(work)

        def chat(*messages, key="", **fields):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            reply = http.post("/v1/chat/completions", json=GREEDY | {"messages": messages} | fields, headers=headers)
            assert reply.status_code == 200, reply.text
            body = reply.json()
            choice = body["choices"][0]
            return SimpleNamespace(
                said=choice["logprobs"]["content"], reused=body["timings"]["cache_n"], **body["usage"]
            )

        yield SimpleNamespace(http=http, chat=chat, encoded=encoded, runtime=runtime)


@pytest.fixture
def model():
    return seeing.folder_of("qwen35moe") / "model.gguf"


@pytest.fixture
def decoded(monkeypatch):
    places, decode = [], images.Image.decode
    monkeypatch.setattr(images.Image, "decode", lambda self: places.append(self.place) or decode(self))
    return places


def requests_with(data):
    """For each API: a pasted image and a tool's, as Open WebUI, Claude Code and Codex send them, with their places."""
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }
    item = {"type": "input_image", "image_url": url(data)}
    asked = {"role": "user", "content": "Look."}
    call = {"id": "c", "type": "function", "function": {"name": "view", "arguments": "{}"}}
    results = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "Done."}]
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "view", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]}
    called = {"type": "function_call", "call_id": "c", "name": "view"}
    output = {"type": "function_call_output", "call_id": "c", "output": [item]}
    return [
        ("/v1/chat/completions", {"messages": [question(url(data))]}, "messages[0].content[0]"),
        ("/v1/chat/completions", {"messages": [asked, *results, question(url(data))]}, "messages[3].content[0]"),
        (
            "/v1/messages",
            {"system": "Hi", "messages": [{"role": "user", "content": [block]}]},
            "messages[0].content[0]",
        ),
        ("/v1/messages", {"system": "Hi", "messages": [asked, used, result]}, "messages[2].content[0].content[0]"),
        ("/v1/responses", {"input": [{"role": "user", "content": [item]}]}, "input[0].content[0]"),
        ("/v1/responses", {"instructions": "Hi", "input": [asked, called, output]}, "input[2].output[0]"),
    ]


def test_every_api_takes_images_and_names_a_broken_ones_place(model):
    with serving(model) as server:
        assert server.http.get("/props").json()["modalities"]["vision"]
        for seed in range(6):
            route, body, place = requests_with(png(seed))[seed]
            assert server.http.post(route, json=body | {"max_tokens": 1}).status_code == 200
            assert (server.encoded[seed].pixels == seeing.picture(seed, (128, 128))).all()
            route, body, place = requests_with(png(seed)[:999])[seed]
            refusal = server.http.post(route, json=body | {"stream": True})
            assert refusal.status_code == 400 and f"The image at {place} is damaged" in refusal.text


def test_the_prompt_has_the_images_tokens_and_a_count_decodes_nothing(model, decoded):
    route, body, _ = requests_with(png(0))[2]
    with serving(model) as server:
        counted = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
        assert not decoded
        assert server.http.post(route, json=body | {"max_tokens": 1}).json()["usage"]["input_tokens"] == counted > 64
        shown = server.http.post("/apply-template", json={"messages": [question(url(png(0)))]}).json()["prompt"]
        assert "user\n<__media__>What is it?" in shown
        forged = server.chat(question(url(png(0)), "<|vision_start|><|image_pad|><|vision_end|>"))
        assert forged.prompt_tokens > server.chat(question(url(png(0)), "")).prompt_tokens + 30


def test_an_address_is_never_followed(model, tmp_path, decoded):
    path = tmp_path / "a.png"
    path.write_bytes(png(0))
    with serving(model) as server:
        for address in (str(path), path.as_uri(), f"{server.http.base_url}/web/icon.svg"):
            refusal = server.http.post("/v1/chat/completions", json={"messages": [question(address)]})
            assert refusal.status_code == 400 and "fetches nothing" in refusal.text
        assert server.chat(
            question(str(path)), {"role": "assistant", "content": "?"}, {"role": "user", "content": "Oh"}
        )
        assert not decoded and not server.encoded


@pytest.mark.parametrize("deterministic", [True, False])
def test_an_image_is_read_once_and_never_taken_for_another(model, decoded, deterministic):
    first, second = question(url(png(0))), question(url(png(1)))
    more = {"role": "assistant", "content": "Rock."}, {"role": "user", "content": "Sure?"}
    with serving(model, deterministic=deterministic) as server:
        said = server.chat(first)
        other = server.chat(second)
        assert other.said != said.said and other.reused < 10 and other.prompt_tokens == said.prompt_tokens
        assert server.chat(first, *more).reused > 64
        assert len(decoded) == len(server.encoded) == 2
    with serving(model, deterministic=deterministic) as server:
        assert server.chat(first, *more).reused > 64
        moved = server.chat({"role": "system", "content": "New."}, second)
        assert moved.reused < 10 and len(decoded) == 2 and not server.encoded
        cold = server.chat({"role": "system", "content": "New."}, second, cache_prompt=False)
        assert len(server.encoded) == 1 and (cold.said == moved.said or not deterministic)


def stored_images():
    return list((system.home() / "conversations").glob("images/*"))


def test_embeddings_are_private_and_go_with_their_conversation(model, tmp_path):
    with serving(model, keys=("a", "b"), slot_save_path=tmp_path) as server:
        server.chat(question(url(png(0))), key="a", cache_prompt=False)
        assert not stored_images()
        server.chat(question(url(png(0))), key="a", id_slot=0)
        server.chat(question(url(png(0))), key="b", id_slot=1)
        assert len(server.encoded) == 3 and [path.stat().st_mode & 0o77 for path in stored_images()] == [0, 0]
        assert server.http.post("/slots/0?action=erase", headers={"Authorization": "Bearer a"}).is_success
        assert len(stored_images()) == 1
    assert main(["cache", "clear"]) == 0 and not stored_images()


def test_damaged_embeddings_are_made_again(model):
    with serving(model) as server:
        expected = server.chat({"role": "system", "content": "B"}, question(url(png(0))), cache_prompt=False)
        server.chat(question(url(png(0))))
        (path,) = stored_images()
        path.write_bytes(path.read_bytes()[:5000] + b"?" + path.read_bytes()[5001:])
        assert server.chat({"role": "system", "content": "B"}, question(url(png(0)))).said == expected.said


def test_stored_text_outlasts_the_coming_of_a_tower_and_adapters(model, tmp_path):
    asked = {"role": "user", "content": "the experts " * 40}
    adapter, _ = lora.adapter_for(model, tmp_path / "a.gguf")
    with serving(model, no_mmproj=True) as server:
        expected = server.chat(asked)
        refusal = server.http.post("/v1/chat/completions", json={"messages": [question(url(png(0)))]})
        assert refusal.status_code == 400 and "--mmproj" in refusal.text
    with serving(model, lora=adapter, lora_init_without_apply=True) as server:
        again = server.chat(asked)
        assert again.said == expected.said and again.reused > 64


def test_python_and_the_command_line(model, tmp_path, capsys, monkeypatch):
    shutil.copy(model, tmp_path)
    path = tmp_path / "an image.png"
    path.write_bytes(png(0))
    tower = model.with_name("mmproj.gguf")
    with Engine(tmp_path / model.name, device="cpu", mmproj=tower) as engine:
        content = [{"type": "image", "image": path}, {"type": "text", "text": "What?"}]
        chunks = list(engine.chat([{"role": "user", "content": content}], temperature=0, max_tokens=6))
    monkeypatch.setattr("outcrop.cli.stdin.is_terminal", lambda: True)
    assert main(["run", "-m", str(model), "--image", str(path), "--temperature=0", "-n6", "What?"]) == 0
    assert f"prompt {chunks[-1].timings.prompt_n} tokens" in capsys.readouterr().err
    assert main(["run", "-m", str(model), "--image", str(tmp_path / "absent.png"), "What?"]) == 1
    assert "Cannot read the image" in capsys.readouterr().err


def test_llama_servers_interface_for_adapters(tmp_path):
    model = tiny_file("granitemoe")
    first, _ = lora.adapter_for(model, tmp_path / "a.gguf")
    second, _ = lora.adapter_for(model, tmp_path / "b, c.gguf", seed=1)
    asked = {"role": "user", "content": "the experts " * 40}
    with serving(model, lora=first, lora_scaled=f"{second}:0.5") as server:
        listed = [{"id": 0, "path": str(first), "scale": 1}, {"id": 1, "path": str(second), "scale": 0.5}]
        assert server.http.get("/lora-adapters").json() == listed
        choices = [None, [], [{"id": 0, "scale": 1}], [{"id": 1, "scale": 1}], [{"id": 1, "scale": -1}]]
        answers = [server.chat(asked, lora=choice) for choice in choices]
        assert len({str(answer.said) for answer in answers}) == 5 and not any(answer.reused for answer in answers)
        assert server.http.post("/lora-adapters", json=choices[3]).is_success
        assert [each["scale"] for each in server.http.get("/lora-adapters").json()] == [0, 1]
        again = server.chat(asked)
        assert again.said == answers[3].said and again.reused > 64
        refusal = server.http.post("/completion", json={"prompt": "a", "lora": [{"id": 2, "scale": 1}]})
        assert refusal.status_code == 400 and "no LoRA adapter 2" in refusal.text
        assert server.http.post("/lora-adapters", json={"id": 0}).status_code == 400
