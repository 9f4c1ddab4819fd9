"""The real server on a loopback port, over the scripted engine."""

import itertools
import json
import logging
import math
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from fastapi import HTTPException
from pydantic import TypeAdapter
from support import scripted
from support.scripted import BOS, END, HI, PATIENCE, START, WAIT

from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.errors import OutcropError
from outcrop.files.gguf import ModelChangedError
from outcrop.server.app import Server
from outcrop.server.http import guard, intake
from outcrop.server.llamacpp.completion import CompletionRequest

ALLOWED = "http://app.example:3000"


@pytest.fixture(scope="module")
def running():
    options = Serving(port=0, allow_host=("Box.example",), allow_origin=(f"{ALLOWED}/",))
    with Server(options) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=PATIENCE) as client:
        yield server, client


@pytest.fixture
def engine(running, tmp_path):
    model = scripted.write_model(tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": True})
    with closing(Runtime(model, Config(), open_loop=scripted.stand_in())) as runtime:
        running[0].serve(runtime)
        yield runtime.loop


@pytest.fixture
def client(running, engine, caplog):
    yield running[1]
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def complete(client, prompt="hi", **fields):
    return client.post("/completion", json={"prompt": prompt, **fields})


def stream(client, prompt="hi", **fields):
    response = complete(client, prompt, stream=True, **fields)
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


def error(response, status):
    assert response.status_code == response.json()["error"]["code"] == status
    return response.json()["error"]


def test_health_follows_the_engine(client, engine, running):
    assert [client.get(path).json() for path in ("/health", "/v1/health?x=1")] == [{"status": "ok"}] * 2
    engine.failure = ModelChangedError("m.gguf")  # No new engine can mend that.
    running[0].service.runtime.supervisor.watch(0)
    assert "overwritten" in error(client.get("/health"), 503)["message"]
    assert "overwritten" in error(complete(client), 503)["message"]
    running[0].serve(None)
    assert error(client.get("/health"), 503) == {"code": 503, "message": "Loading model", "type": "unavailable_error"}


def test_a_whole_reply(client, engine):
    engine.script = b"ok"
    reply = complete(client, return_tokens=True, n_probs=2, unknown_field=1, top_k=None).json()
    expected = {"content": "ok", "tokens": [*b"ok", END], "stop": True, "stop_type": "eos", "stopping_word": ""}
    expected |= {"tokens_evaluated": 2, "tokens_predicted": 3, "truncated": False, "model": "m.gguf"}
    assert expected.items() <= reply.items()
    timings = {"cache_n": 0, "prompt_n": 2, "prompt_per_second": 200, "predicted_n": 3, "predicted_per_token_ms": 20}
    assert timings.items() <= reply["timings"].items()
    first, _, last = reply["completion_probabilities"]
    assert (first["id"], first["token"], first["logprob"], last["id"]) == (ord("o"), "o", -0.5, END)
    assert [(entry["token"], entry["logprob"]) for entry in first["top_logprobs"]] == [("o", -0.5), ("p", -1.5)]
    assert complete(client).json()["tokens"] == []


@pytest.mark.parametrize(
    ("script", "fields", "content", "stop_type"),
    [
        ([*b"ok HALT!", WAIT], {"stop": ["HALT"]}, "ok ", "word"),
        (b"ok HA", {"stop": ["HALT"]}, "ok HA", "eos"),
        ("🙂".encode() + b"\xff\xe4\xb8", {}, "🙂\ufffd\ufffd", "eos"),
        (b"abc", {"n_predict": 2}, "ab", "limit"),
        (b"abc", {"n_predict": 0}, "", "limit"),
        ([HI, END, HI, HI], {"n_predict": 2, "ignore_eos": True}, "hihi", "limit"),
        (b"a" * 600, {"n_predict": 64000}, "a" * 510, "limit"),
    ],
)
def test_streamed_and_whole_agree(client, engine, script, fields, content, stop_type):
    engine.script = script
    whole, events = complete(client, return_tokens=True, **fields).json(), stream(client, **fields)
    assert whole["content"] == "".join(event["content"] for event in events) == content
    assert whole["tokens"] == [token for event in events for token in event["tokens"]]
    assert [event["stop"] for event in events] == [False] * len(whole["tokens"]) + [True]
    for ending in (whole, events[-1]):
        assert (ending["stop_type"], ending["timings"]["predicted_n"]) == (stop_type, len(whole["tokens"]))
        assert (ending["stopping_word"], ending["truncated"]) == ("HALT" * (stop_type == "word"), len(content) == 510)


def test_progress_probabilities_and_timings_in_a_stream(client):
    half, full, _, token, _ = stream(
        client, [1, 96], n_predict=2, return_progress=True, timings_per_token=True, n_probs=1
    )
    assert [(e["prompt_progress"]["processed"], e["prompt_progress"]["total"]) for e in (half, full)] == [
        (1, 2),
        (2, 2),
    ]
    assert (token["completion_probabilities"][0]["token"], token["timings"]["predicted_n"]) == ("b", 2)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|im_start|>hi", [[BOS, START, HI]]),
        ([1, 2], [[1, 2]]),
        ([1, "hi", 2], [[1, HI, 2]]),
        (["hi", 2], [[BOS, HI, 2]]),
        (["hi"], [[BOS, HI]]),
        (["hi", [5, "a"], [7]], [[BOS, HI], [5, 97], [7]]),
    ],
)
def test_prompt_forms(client, engine, prompt, expected):
    replies = complete(client, prompt, n_predict=1, return_tokens=True).json()
    assert [run.request.prompt for run in engine.runs] == expected
    answers = [(reply["index"], reply["tokens"]) for reply in (replies if len(expected) > 1 else [replies])]
    assert answers == [(place, [(ids[-1] + 1) % engine.vocab_size]) for place, ids in enumerate(expected)]
    assert sorted(e["index"] for e in stream(client, prompt, n_predict=1) if e["stop"]) == list(range(len(expected)))


@pytest.mark.parametrize("biases", [[[5, False], ["ab", 2], [6, 0]], {"5": False, "ab": 2.0, "6": 0}])
def test_sampling_fields(client, engine, biases):
    reply = complete(client, n_predict=0, logit_bias=biases, seed=-1, top_k=-1, temperature=0, presence_penalty=1.5)
    sampling = engine.runs[0].request.sampling
    assert sampling.logit_bias == {5: -math.inf, 97: 2, 98: 2, 6: 0}
    assert (sampling.seed >= 0, sampling.top_k, sampling.temperature, sampling.presence_penalty) == (True, 0, 0, 1.5)
    assert reply.json()["generation_settings"]["top_p"] == 0.95
    assert "Infinity" not in reply.text


def test_overflow_is_refused_before_the_stream_starts(client):
    refused = error(complete(client, [1] * 700, stream=True), 400)
    assert (refused["type"], refused["n_prompt_tokens"], refused["n_ctx"]) == ("exceed_context_size_error", 700, 512)


def test_one_bad_prompt_cancels_its_batch(client, engine):
    engine.script = [WAIT]
    assert "vocabulary" in error(complete(client, [[1], [9999]]), 400)["message"]
    assert engine.runs == []
    assert "empty" in error(complete(client, [[1], []]), 400)["message"]
    assert engine.runs[0].cancelled.is_set()


def test_an_engine_failure_reaches_the_client(client, engine):
    engine.script = [HI, OutcropError("out of memory")]
    assert error(complete(client), 500)["message"] == "out of memory"
    assert stream(client)[-1] == {"error": {"code": 500, "message": "out of memory", "type": "server_error"}}


def connect(client, head, body=b""):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE)
    connection.sendall(f"POST /completion HTTP/1.1\r\nHost: localhost\r\n{head}\r\n\r\n".encode() + body)
    return connection


@pytest.mark.parametrize("streamed", [True, False])
def test_leaving_cancels_even_while_queued(client, engine, streamed):
    engine.script = [WAIT]
    body = json.dumps({"prompt": ["a", "b"], "stream": streamed}).encode()
    with connect(client, f"Content-Length: {len(body)}", body):
        assert all(engine.submitted.acquire(timeout=PATIENCE) for _ in range(2))
        assert client.get("/health").is_success
        assert not any(run.cancelled.is_set() for run in engine.runs)
    assert all(run.cancelled.wait(PATIENCE) for run in engine.runs)


def test_tokenize_and_detokenize(client):
    def tokenize(**fields):
        return client.post("/tokenize", json=fields).json()["tokens"]

    assert tokenize(content="hi<|im_end|>") == [HI, END]
    assert tokenize(content="<|im_end|>", parse_special=False, add_special=True) == [BOS, *b"<|im_end|>"]
    pieces = [{"id": HI, "piece": "hi"}, {"id": 0xC3, "piece": [0xC3]}, {"id": 0xA9, "piece": [0xA9]}]
    assert tokenize(content="hié", with_pieces=True) == pieces
    assert client.post("/detokenize", json={"tokens": [HI, END, 0xC3]}).json() == {"content": "hi<|im_end|>\ufffd"}
    assert "9999" in error(client.post("/detokenize", json={"tokens": [9999]}), 400)["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not UTF-8"),
        (b'{"prompt": ' + b"1" * 5000 + b"}", "number"),
        (b"{" + b'"":"",' * 600_001, "1,200,000 keys and values"),
        (b"[" + b"1," * 1_200_001, "1,200,000 keys and values"),
        (("[" * 129 + "]" * 129).encode("utf-16"), "128 levels"),
        (b"{}", "prompt"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": [1.5]}', "prompt: Input should be text"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "a", "grammar": "root ::= x"}', "grammar"),
        (b'{"prompt": "a", "json_schema": {}, "grammar": "root ::= [a]"}', "cannot both"),
        (b'{"prompt": "a", "n_cmpl": 0}', "n_cmpl"),
        (b'{"prompt": [' + b'"a",' * 256 + b'"a"]}', "256 prompts"),
        (b"[" * 100_000, "128 levels"),
        (b"[" + b"{}," * 250_000, "250,000 lists and objects"),
        (json.dumps({"prompt": "a", "n": 256, "logit_bias": [[1, 1]] * 1025}).encode(), "logit_bias takes at most"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_bodies_are_explained(client, engine, body, message):
    refused = error(client.post("/completion", content=body), 400)
    assert message in refused["message"]
    assert (refused["type"], engine.runs) == ("invalid_request_error", [])


def test_no_value_in_any_field_gives_a_5xx(client, engine):
    engine.script, rng = b"ok", random.Random(0)
    odd = [None, True, -1, 0, 1.5, 10**30, 10**400, math.inf, "", "1", "\ud800", "²", [], {}]
    odd += [[value] for value in odd] + [[[a, b]] for a in odd for b in odd[:7:2]] + [{"\ud800": 1}, {"9" * 5000: 1}]
    routes = dict.fromkeys(CompletionRequest.model_fields, "/completion") | {
        "content": "/tokenize",
        "tokens": "/detokenize",
    }
    for field, route in routes.items():
        for value in odd if field in ("prompt", "logit_bias", "stop", "content") else rng.sample(odd[:28], 8):
            response = client.post(route, content=json.dumps({"prompt": "a", field: value}))
            assert response.status_code in (200, 400), (field, value)


def test_unknown_routes_and_methods(client):
    assert error(client.get("/nothing"), 404)["type"] == "not_found_error"
    assert error(client.get("/completion"), 405)["type"] == "invalid_request_error"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_limits_count_what_is_outside_strings(monkeypatch, encoding):
    def read(value):
        return intake.read_json(json.dumps(value).encode(encoding), TypeAdapter(object))

    for name, limit in {"MAX_CONTAINERS": 4, "MAX_VALUES": 4, "MAX_NESTING": 4}.items():
        monkeypatch.setattr(intake, name, limit)
    assert read(fits := {"a": ['\\"[,[[:', "\\", [{}], "[[,,{{"]}) == fits
    for value, excess in (([[]] * 4, "lists"), (["\\", *range(5)], "values"), ([[[[[]]]]], "lists")):
        with pytest.raises(HTTPException, match=excess):
            read(value)


def test_others_are_served_while_a_body_is_parsed(client, engine, monkeypatch):
    engine.script, reached, released = b"ok", threading.Event(), threading.Event()
    read = intake.read_json
    monkeypatch.setattr(intake, "read_json", lambda *args: reached.set() or (released.wait() and read(*args)))
    with ThreadPoolExecutor(1) as other:
        slow = other.submit(client.post, "/completion", content='{"prompt": "é"}'.encode("utf-16"))
        try:
            assert reached.wait(PATIENCE) and client.get("/health").is_success
        finally:
            released.set()
    assert (slow.result().json()["content"], engine.runs[0].request.prompt) == ("ok", [BOS, *"é".encode()])


def test_large_bodies_are_refused_declared_or_not(client, monkeypatch):
    with connect(client, f"Content-Length: {guard.MAX_BODY + 1}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    monkeypatch.setattr(guard, "MAX_BODY", 1000)
    assert "limit" in error(client.post("/completion", content=iter([b" " * 600] * 2)), 413)["message"]


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "[::1]:8080", "192.0.2.1", "box.example:80"])
def test_allowed_hosts(client, host):
    assert client.get("/health", headers={"Host": host}).is_success


@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"Host": "localhost.other.example"}, "--allow-host"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "--allow-host"),
        ({"Origin": "https://other.example"}, "--allow-origin"),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, "--allow-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "--allow-origin"),
        ({"Origin": "null"}, "--allow-origin"),
    ],
)
def test_faults_38_39_other_origins_and_hosts_are_refused_before_any_work(client, engine, headers, remedy):
    for path, stream in itertools.product(("/completion", "/v1/chat/completions", "/v1/messages"), (False, True)):
        sent = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "stream": stream}
        response = client.post(path, json=sent, headers=headers)
        assert (response.status_code, remedy in response.json()["error"]["message"]) == (403, True)
        assert ("access-control-allow-origin" in response.headers, engine.runs) == (False, [])


def test_own_and_allowed_origins(client, running):
    assert client.get("/health", headers={"Origin": running[0].url}).is_success
    preflight = client.options("/completion", headers={"Origin": ALLOWED, "Access-Control-Request-Method": "POST"})
    for response in (preflight, client.get("/health", headers={"Origin": ALLOWED})):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ALLOWED)
        assert "access-control-allow-credentials" not in response.headers


def test_cache_fields_pass_both_ways(client, engine):
    engine.reused = 3
    first, *_, token, last = stream(client, [1] * 8, n_predict=1, return_progress=True, timings_per_token=True)
    assert first["prompt_progress"]["cache"] == last["tokens_cached"] == 3
    assert [(part["timings"]["cache_n"], part["timings"]["prompt_n"]) for part in (token, last)] == [(3, 5)] * 2
    complete(client, n_predict=1, cache_prompt=False, id_slot=0)
    assert [(run.request.cache_prompt, run.request.slot) for run in engine.runs] == [(True, None), (False, 0)]


def test_slots_are_listed_but_actions_need_a_folder(client, engine):
    (slot,) = client.get("/slots?fail_on_no_slot=1").json()
    assert (slot["id"], slot["n_ctx"], slot["is_processing"]) == (0, 512, False)
    engine.script = [WAIT]
    with client.stream("POST", "/completion", json={"prompt": "hi", "stream": True}):
        assert client.get("/slots").json()[0]["is_processing"]
        assert "--parallel" in error(client.get("/slots?fail_on_no_slot=1"), 503)["message"]
    assert "--slot-save-path" in error(client.post("/slots/0?action=erase"), 400)["message"]
