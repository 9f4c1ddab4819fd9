"""Each request's line in the log."""

import logging
import re

import pytest
from support import scripted
from support.apis import HELLO
from support.waiting import eventually


@pytest.fixture
def line_of(client, caplog):
    caplog.set_level(logging.INFO, "outcrop.requests")

    def line_of(send):
        caplog.clear()
        send()
        eventually(lambda: caplog.messages)
        (line,) = caplog.messages
        return re.sub(r" \d+\.\d\d s", "", re.sub(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", line))

    return line_of


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer(client, engine, line_of, stream):
    engine.script = b"abc"
    engine.reused = 2
    line = line_of(lambda: client.post("/completion", json={"prompt": "secret", "stream": stream}))
    assert line == "POST /completion 200; reused 2 of 6; read 4 at 400/s; wrote 4 at 50.0/s; eos"


def test_refusals_are_logged_and_polls_are_not(client, engine, line_of):
    assert line_of(lambda: [client.get("/health"), client.get("/a%0Ab?key=secret")]) == "GET /a%0Ab 404"
    assert line_of(lambda: client.get("/health", headers={"Origin": "http://other.test"})) == "GET /health 403"
    assert line_of(lambda: client.post("/v1/messages", content="{")) == "POST /v1/messages 400"
    assert line_of(lambda: client.post("/v1/embeddings", json={})) == "POST /v1/embeddings 404"


def test_a_stream_that_does_not_end_well_says_so(client, engine, line_of):
    def hang_up():
        with client.stream("POST", "/api/chat", json={"messages": HELLO}):
            pass

    engine.script = [scripted.WAIT]
    assert line_of(hang_up) == "POST /api/chat 200; the client left"
    engine.script = [scripted.OutcropError("It broke.")]
    assert line_of(lambda: client.post("/api/chat", json={"messages": HELLO})) == "POST /api/chat 200; failed with 500"
