"""Waiting, leaving, queueing, failing and unloading: over the scripted engine, and the real one where it matters."""

import json
import logging
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from support import apis, scripted
from support.apis import APIS, body, every_api, streamed_or_not
from support.converted import tiny_file
from support.edited import Copy
from support.emulator import Emulator
from support.scripted import PATIENCE, WAIT
from support.steps import open_rigged
from support.waiting import eventually

from outcrop import system
from outcrop.api.runtime import Runtime
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.kernels.device import OutOfMemoryError
from outcrop.server.anthropic import messages

REAL = {"device": "cpu", "threads": 1, "max_context": 2048, "parallel": 1, "prefill": 32, "prefill_window": 0}
LONG = [{"role": "user", "content": "abcdefghij" * 100}]


@pytest.fixture(scope="module")
def running():
    with apis.serving(sse_ping_interval=0.02, max_queue=3) as client:
        yield client


@pytest.fixture
def client(running):
    yield running
    running.runtime.close()
    eventually(lambda: not running.server.service.tasks)


@pytest.fixture
def engine(client, tmp_path):
    stand_in = scripted.stand_in()
    client.load(scripted.write_model(tmp_path / "m.gguf"), stand_in, parallel=1, max_context=100_000)
    return stand_in


@pytest.fixture
def real(client):
    client.load(tiny_file("qwen4exp"), open_rigged, **REAL)
    return client.runtime.loop


@contextmanager
def held_before(scheduler, step, then=lambda: None):
    """Stops the real engine before its n-th step. Gives an event that is set when it gets there."""
    reached, released, count = threading.Event(), threading.Event(), iter(range(10**9))

    def held(work):
        if next(count) == step:
            reached.set()
            released.wait(PATIENCE)
            then()

    scheduler.runner.before = held
    try:
        yield reached
    finally:
        released.set()


def unread(client, path, sent):
    """A connection that has sent a request, and reads nothing."""
    connection, data = socket.socket(), json.dumps(sent).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect((client.base_url.host, client.base_url.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection


def cancelled(client):
    """How many of the answers that the engine still holds."""
    return sum(not task.generation.running for task in [*client.server.service.tasks.values()])


def load(client):
    gauges = client.gauges()
    return gauges["requests_processing"], gauges["requests_deferred"]


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        ("/v1/messages", "'type': 'ping'"),
        ("/v1/responses", "'type': 'response.in_progress'"),
        *((path, ": read ") for path in ("/v1/chat/completions", "/v1/completions", "/completion")),
    ],
)
def test_fault_27_a_silent_engine_does_not_make_a_silent_stream(client, engine, path, sign):
    engine.script = [gate := threading.Event(), *b"@"]
    events = map(str, client.events(path, {"prompt": "hi", "messages": apis.HELLO, "input": "hi"}))
    for _ in range(4):
        assert "@" not in next(event for event in events if sign in event)
    gate.set()
    assert "@" in "".join(events)


def test_a_long_wait_for_messages_is_filled_with_empty_thinking(client, engine, monkeypatch):
    monkeypatch.setattr(messages, "PING_SECONDS", 0)
    engine.script = [gate := threading.Event(), *b"ok"]
    with client.anthropic.messages.stream(**body("messages")) as events:
        assert [next(e for e in events if e.type == "content_block_delta").delta.thinking for _ in "ab"] == ["", ""]
        gate.set()
        assert [block.type for block in events.get_final_message().content] == ["thinking", "text"]
        assert events.get_final_text() == "ok"


@every_api
@streamed_or_not
def test_fault_28_a_retry_resumes_the_prompt_that_its_client_left(client, real, api, stream):
    with held_before(real, 19) as reached:
        with unread(client, APIS[api], body(api, LONG, stream=stream)):
            assert reached.wait(PATIENCE)
        eventually(lambda: cancelled(client) == 1)
    assert client.ask(api, stream, LONG, limit=1).cached == 20 * 32


def test_fault_29_queued_requests_do_not_outlive_their_clients(client, real):
    before = client.gauges()["prompt_tokens_total"]
    with ThreadPoolExecutor(1) as other, held_before(real, 2) as reached, ExitStack() as waiting:
        sent = {"prompt": [1, 2, 3], "n_predict": 5, "ignore_eos": True, "top_k": 7}
        first = other.submit(client.post, "/completion", json=sent)
        assert reached.wait(PATIENCE)
        for api, stream in zip(APIS, (True, False, True), strict=True):
            waiting.enter_context(unread(client, APIS[api], body(api, stream=stream)))
        eventually(lambda: load(client) == (1, 3))
        (slot,) = client.get("/slots").json()
        assert (slot["id_task"] >= 0, slot["params"]["top_k"], slot["params"]["n_predict"]) == (True, 7, 5)
        assert slot["next_token"] == {"has_next_token": True, "n_remain": 4, "n_decoded": 1}
        waiting.close()
        eventually(lambda: cancelled(client) == 3)
    assert first.result().json()["tokens_predicted"] == 5
    assert (load(client), client.gauges()["prompt_tokens_total"] - before) == ((0, 0), 3)
    assert client.get("/slots").json()[0]["id_task"] == -1


@every_api
@streamed_or_not
def test_fault_33_a_dead_engine_fails_those_who_wait_and_is_replaced(client, real, api, stream):
    def refuse():
        raise OutOfMemoryError("no memory left")

    with ThreadPoolExecutor(2) as clients:
        with held_before(real, 1, refuse):
            replies = [clients.submit(client.post, APIS[api], json=body(api, LONG, stream=stream)) for _ in "ab"]
            eventually(lambda: load(client) == (1, 1))
        for reply in (each.result() for each in replies):
            assert (reply.status_code, "no memory left" in reply.text) == (200 if stream else 500, True)
    assert load(client) == (0, 0) and client.get("/health").is_success
    assert client.ask(api, stream, limit=1).prompt and client.runtime.loop is not real


def test_an_engine_that_cannot_be_replaced_fails_its_health(client, engine, monkeypatch):
    def refuse(*_):
        raise OutOfMemoryError("no memory left")

    monkeypatch.setattr(engine, "__init__", refuse)
    engine.latest.failure = OutcropError("the GPU has gone")
    eventually(lambda: client.runtime.status().failure)
    for refused in (client.get("/health"), *(client.post(path, json=body(api)) for api, path in APIS.items())):
        assert (refused.status_code, "no memory left" in refused.text) == (503, True)


def test_a_full_queue_takes_several_answers_whole_or_not_at_all(client, engine):
    engine.script = [WAIT]
    assert "--max-queue" in client.post(APIS["chat"], json=body("chat", n=5)).json()["error"]["message"]
    with unread(client, APIS["chat"], body("chat", n=2)):
        eventually(lambda: len(engine.latest.runs) == 2)
        refused = [
            client.post(APIS["chat"], json=body("chat", n=3)),
            client.post("/completion", json={"prompt": [*"abc"]}),
        ]
        with unread(client, APIS["chat"], body("chat", n=2)):
            eventually(lambda: len(engine.latest.runs) == 4)
            refused += [client.post(path, json=body(api, stream=True)) for api, path in APIS.items()]
    answers = {(each.status_code, each.headers["retry-after"], each.json()["error"]["type"]) for each in refused}
    assert (answers, len(engine.latest.runs)) == ({(429, "2", "rate_limit_error")}, 4)
    eventually(lambda: load(client) == (0, 0))
    engine.script = b"ok"
    assert len(client.ask("chat", True, n=4).raw["choices"]) == 4


def test_a_client_that_stops_reading_holds_up_nobody(client, engine):
    engine.script = [*b"a" * 2000, *b"HALT", WAIT]  # with its probabilities, more than sockets buffer
    with unread(client, "/completion", {"prompt": "a", "stream": True, "n_probs": 100, "stop": "HALT"}):
        eventually(lambda: engine.latest.runs)
        assert engine.latest.runs[0].cancelled.wait(PATIENCE)
        eventually(lambda: load(client) == (0, 0))
        engine.script = b"ok"
        assert client.ask("chat", True).text == "ok"


def test_an_unloaded_model_comes_back_with_its_conversations(client, real):
    supervisor, sent = client.runtime.supervisor, {"prompt": [*range(200)], "n_predict": 1, "return_tokens": True}
    sent["prompt"] += client.post("/completion", json=sent).json()["tokens"]
    ram = weakref.ref(real.cache.ram)
    supervisor.unload_after(PATIENCE)
    assert not client.get("/props").json()["is_sleeping"]
    supervisor.unload_after(0)
    assert ram() is None
    assert all(client.get(path).is_success for path in ("/health", "/slots", "/metrics", "/v1/models", "/monitor"))
    for bad in (body("chat", LONG * 3), body("chat", top_p=7)):
        assert client.post(APIS["chat"], json=bad | {"stream": True}).status_code == 400
    assert client.get("/props").json()["is_sleeping"]
    assert client.post("/completion", json=sent).json()["tokens_cached"] == 200
    assert client.runtime.loop is not real


def test_unloading_frees_the_card(client, gpu, monkeypatch):
    close, closed = gpu.close, []
    monkeypatch.setattr(gpu, "close", lambda card: closed.append(close(card)))
    client.load(tiny_file("qwen4exp-odd"), device="cuda", threads=1, max_context=64, prefill=4, vram_budget_gib=1)
    client.runtime.supervisor.unload_after(0)
    assert len(closed) == 1
    assert client.post("/completion", json={"prompt": [1], "n_predict": 1}).json()["tokens_predicted"] == 1


@pytest.mark.parametrize("left", [0, 100_000], ids=["no room for a context", "no room for the weights"])
def test_a_card_that_is_taken_while_unloaded_gives_errors_until_it_is_free(client, monkeypatch, left):
    def open_card(*_):
        if not free:
            raise OutOfMemoryError("The emulated GPU ran out of memory.")
        return Emulator(free)

    free, sent = 1 << 30, {"prompt": [*range(10)], "n_predict": 1, "return_tokens": True}
    monkeypatch.setattr("outcrop.kernels.cuda.card.card_count", lambda: 1)
    monkeypatch.setattr("outcrop.kernels.cuda.card.Card", open_card)
    client.load(tiny_file("qwen4exp-odd"), threads=1, max_context=64, prefill=4, vram_reserve_mib=0)
    sent["prompt"] += client.post("/completion", json=sent).json()["tokens"]
    client.runtime.supervisor.unload_after(0)
    free = left
    refused = client.post("/completion", json=sent)
    assert (refused.status_code, "ran out of memory" in refused.text) == (500, True)
    assert client.get("/health").is_success
    free = 1 << 30
    assert client.post("/completion", json=sent).json()["tokens_cached"] == 10
    assert client.runtime.loop.on_gpu


def test_loading_again_keeps_streams_alive_and_can_be_retried(client, engine, monkeypatch, caplog):
    supervisor, opening, gate = client.runtime.supervisor, engine.__init__, threading.Event()
    engine.script = [WAIT]
    with unread(client, APIS["chat"], body("chat")):
        eventually(lambda: engine.latest.runs)
        supervisor.unload_after(0)
        assert not engine.latest.closed
    eventually(lambda: supervisor.unload_after(0) or engine.latest.closed)

    def taken(*_):
        raise OutcropError("the card is full")

    monkeypatch.setattr(engine, "__init__", taken)
    assert "the card is full" in client.post(APIS["chat"], json=body("chat")).json()["error"]["message"]
    monkeypatch.setattr(engine, "__init__", lambda *args: gate.wait(PATIENCE) and opening(*args))
    engine.script, events = b"@", client.events(APIS["messages"], body("messages"))
    assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
    with unread(client, APIS["chat"], body("chat")):
        eventually(lambda: load(client) == (0, 2))
    eventually(lambda: cancelled(client) == 1)
    gate.set()
    assert "@" in str([*events])
    eventually(lambda: not client.server.service.tasks)
    assert len(engine.latest.runs) == 1


def test_closing_does_not_wait_for_the_model_to_load_again(client, engine, monkeypatch):
    def load_for_ever(self, file, config, progress):
        reached.set()
        eventually(lambda: progress("Loading", 0, 1))

    first, reached = client.runtime.loop, threading.Event()
    client.runtime.supervisor.unload_after(0)
    monkeypatch.setattr(engine, "__init__", load_for_ever)
    with ThreadPoolExecutor(1) as other:
        reply = other.submit(client.post, "/completion", json={"prompt": [1]})
        assert reached.wait(PATIENCE)
        client.runtime.close()
    assert "The engine is closing" in reply.result().text and client.runtime.loop is first


def test_draining_lets_answers_end_and_turns_others_away(client, engine, monkeypatch):
    monkeypatch.setattr(service := client.server.service, "draining", False)
    engine.script = [gate := threading.Event(), *b"ok"]
    with ThreadPoolExecutor(2) as threads:
        reply = threads.submit(client.ask, "responses", True)
        eventually(lambda: service.tasks)
        drained = threads.submit(client.server.drain)
        eventually(lambda: client.get("/health").status_code == 503)
        refused = client.post(APIS["messages"], json=body("messages"))
        assert (refused.status_code, refused.json()["error"]["type"], drained.done()) == (
            503,
            "overloaded_error",
            False,
        )
        gate.set()
        assert (drained.result(PATIENCE), reply.result().text) == (None, "ok")


def test_no_prompt_or_key_reaches_the_log(client, real, caplog):
    caplog.set_level(logging.DEBUG, "outcrop")
    secret, key = [{"role": "user", "content": "SECRET"}], {"x-api-key": "SECRET"}
    for api, path in APIS.items():
        for sent in (
            body(api, secret, limit=2, ignore_eos=True),
            body(api, secret * 300),
            body(api, [{"role": "SECRET"}]),
        ):
            client.post(path, json=sent, headers=key)
    eventually(lambda: caplog.text.count(" POST /v1/") == 9)
    assert (caplog.text.count("wrote 2 at"), "SECRET" in caplog.text) == (3, False)


def test_the_default_context_does_not_shrink_at_a_reload(tmp_path, monkeypatch):
    copy = Copy(tiny_file("llama"))
    copy.set("context_length", 131072)
    path = copy.write(tmp_path / "m.gguf")
    monkeypatch.setattr(system, "available_ram", lambda: 64 << 30)
    with closing(Runtime(path, Config(device="cpu", threads=1))) as runtime:
        runtime.supervisor.unload_after(0)
        monkeypatch.setattr(system, "available_ram", lambda: 600 << 20)
        runtime.supervisor.load()
        with closing(Runtime(path, Config(device="cpu", threads=1))) as fresh:
            assert fresh.status().context < runtime.status().context == 131072
