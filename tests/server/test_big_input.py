"""Large requests cost little to refuse, and slow ones hold up nobody. The tests count work; they use no clock."""

import json
import socket
import threading
from contextlib import ExitStack

import pytest
from support import scripted
from support.apis import APIS, HELLO, body, says
from support.scripted import PATIENCE

import outcrop
from outcrop.api import runtime
from outcrop.chat.encoder import PlainEncoder
from outcrop.server.http import workers

SIZE = 2_000_000
# Each has one token for a character, and far more commas and brackets than a body may have outside its strings.
TEXTS = {"csv": "1,[,\n,,," * (SIZE // 8), "one word": "a" * SIZE}
big_texts = pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)


@pytest.fixture
def encoded(monkeypatch):
    """The lengths of all that the encoder is given."""
    lengths, encode = [], PlainEncoder.encode
    monkeypatch.setattr(PlainEncoder, "encode", lambda self, new: lengths.extend(map(len, new)) or encode(self, new))
    return lengths


@big_texts
def test_every_route_stops_encoding_past_the_context(running, tmp_path, encoded, text):
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    changes = {"tokenizer.ggml.tokens": [*scripted.TOKENS, *marks]}
    changes["tokenizer.ggml.token_type"] = [*scripted.METADATA["tokenizer.ggml.token_type"], 3, 3, 3]
    sent = [(path, body(api, [{"role": "user", "content": text}])) for api, path in APIS.items()]
    sent += [("/completion", {"prompt": prompt}) for prompt in (text, [1, *[text[:1000]] * 2000], ["hi", text])]
    sent += [("/v1/completions", {"prompt": "a", "suffix": text})]
    sent += [("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{"text": text[:999]}] * 2000})]
    with running.load(scripted.write_model(tmp_path / "m.gguf", changes), scripted.stand_in()):
        for path, fields in sent:
            encoded.clear()
            refused = running.post(path, json=fields)
            count = next(word for word in refused.json()["error"]["message"].replace("(", "").split() if word.isdigit())
            assert (refused.status_code, int(count)) == (400, pytest.approx(SIZE, rel=0.02)), path
            assert sum(encoded) < SIZE / 10, path


@big_texts
def test_counting_and_tokenizing_go_beyond_the_context_but_not_without_end(client, load, encoded, monkeypatch, text):
    load(max_context=512)
    monkeypatch.setattr(runtime, "MAX_COUNTED", 100_000)

    def count(content):
        sent = body("messages", [{"role": "user", "content": content}])
        return client.post("/v1/messages/count_tokens", json=sent).json()["input_tokens"]

    assert count(text[:89_999]) - count("x") == 89_998
    assert client.post("/tokenize", json={"content": text[:100_000]}).json()["tokens"] == [*text[:100_000].encode()]
    encoded.clear()
    assert count(text) == pytest.approx(SIZE, rel=0.02)
    refused = client.post("/tokenize", json={"content": text})
    assert (refused.status_code, "100,000 tokens. Send it in parts" in refused.text) == (400, True)
    assert client.post("/completion", json={"prompt": "a", "logit_bias": [[text, 1]]}).status_code == 400
    assert sum(encoded) < SIZE / 5


@big_texts
def test_the_python_engine_stops_encoding_too(monkeypatch, tmp_path, encoded, text):
    scripted.install(monkeypatch)
    with outcrop.Engine(scripted.write_model(tmp_path / "m.gguf")) as engine:
        for call in (lambda: engine.generate(text), lambda: engine.chat([{"role": "user", "content": text}])):
            with pytest.raises(outcrop.ContextOverflowError) as raised:
                call()
            assert (raised.value.prompt_tokens, raised.value.context) == (pytest.approx(SIZE, rel=0.02), 512)
    assert sum(encoded) < SIZE / 10


def test_abandoned_slow_requests_delay_nobody_until_there_are_too_many(client, engine, monkeypatch):
    slow_count = 48  # This is more than asyncio's and anyio's pools have threads.
    reached, released, render = threading.Semaphore(0), threading.Event(), client.runtime.prompter.render

    def slowly(conversation, *rest):
        if conversation.variables:
            reached.release()
            released.wait(PATIENCE)
        return render(conversation, *rest)

    monkeypatch.setattr(client.runtime.prompter, "render", slowly)
    says(engine, "ok")
    data = json.dumps({"messages": HELLO, "chat_template_kwargs": {"slow": True}})
    with ExitStack() as stack:
        stack.callback(released.set)
        for path in [APIS["chat"], "/v1/messages/count_tokens"] * slow_count:
            with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
                head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
                connection.sendall((head + data).encode())
                assert reached.acquire(timeout=PATIENCE)
        assert client.ask("chat", False).text == "ok"
        assert client.post("/tokenize", json={"content": "a"}).is_success and client.get("/props").is_success
        assert (released.is_set(), len(engine.runs)) == (False, 1)
        monkeypatch.setattr(workers, "MAX_BUSY", 2 * slow_count)
        assert client.post(APIS["chat"], json=body("chat")).status_code == 429
