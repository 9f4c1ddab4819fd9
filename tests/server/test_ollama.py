"""Ollama's API, through its own client."""

import json

import ollama
import pytest
from support import apis
from support.apis import HELLO, prompts, says, streamed_or_not, xml_call

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("read", "stat")]


@pytest.fixture
def app(client):
    with ollama.Client(client.server.url, trust_env=False) as app:
        yield app


def chat(app, stream, messages=HELLO, **fields):
    """The message, as an app puts it together, and the last part."""
    answer = app.chat("any:latest", messages, stream=stream, **fields)
    parts = list(answer) if stream else [answer]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert {part.model for part in parts} == {"any:latest"}
    message = ollama.Message(
        role="assistant",
        content="".join(part.message.content for part in parts),
        thinking="".join(part.message.thinking or "" for part in parts),
        tool_calls=[call for part in parts for call in part.message.tool_calls or ()],
    )
    return message, parts[-1]


@streamed_or_not
def test_a_round_of_tools_with_thinking(app, client, engine, stream):
    says(engine, "Look.\n\n" + xml_call("read", path="é") + "\n" + xml_call("stat", path="b"))
    message, last = chat(app, stream, tools=TOOLS, think=True)
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert (message.thinking, message.content) == ("Hm.", "Look.")
    assert calls == [("read", {"path": "é"}), ("stat", {"path": "b"})]
    assert (last.done_reason, last.prompt_eval_count) == ("stop", len(engine.runs[0].request.prompt))

    results = [{"role": "tool", "tool_name": name, "content": f"of {name}"} for name in ("stat", "read")]
    chat(app, stream, [*HELLO, message, *results], tools=TOOLS)
    first, second = prompts(client)
    assert second.startswith(first + bytes(engine.script).decode())
    assert second.index("of read") < second.index("of stat")


@streamed_or_not
def test_a_cut_call_is_never_sent(app, engine, stream):
    says(engine, xml_call("read", path="a long path"))
    message, last = chat(app, stream, tools=TOOLS, options={"num_predict": len(engine.script) - 42})
    assert (message.tool_calls, last.done_reason) == ([], "length")


def test_options_format_and_no_thinking(app, client, engine):
    engine.script = b'{"path": 7}'
    options = {"temperature": 0.25, "seed": 5, "top_k": 3, "num_ctx": 99, "num_predict": 200}
    message, _ = chat(app, False, think=False, format={"const": {"path": "x"}}, options=options)
    request = engine.runs[0].request
    assert json.loads(message.content) == {"path": "x"} and prompts(client)[0].endswith("</think>\n\n")
    assert (request.sampling.temperature, request.sampling.seed, request.sampling.top_k) == (0.25, 5, 3)
    assert json.loads(chat(app, True, think=False, format="json")[0].content) == {"path": 7}


def test_generate(app, client, engine):
    says(engine, "Yes")
    answer = app.generate("m", "Why?", system="Be brief.", logprobs=True, top_logprobs=2)
    assert (answer.thinking, answer.response, len(answer.logprobs[0].top_logprobs)) == ("Hm.", "Yes", 2)
    engine.script = b"abc"
    parts = app.generate("m", "raw text", raw=True, stream=True, options={"stop": ["c"]})
    assert "".join(part.response for part in parts) == "ab"
    assert "system\nBe brief.<|im_end|>" in prompts(client)[0] and prompts(client)[1] == "raw text"


def test_a_role_may_have_capitals(app, client, engine):
    says(engine, "Yes")
    app.chat("m", [{"role": "User", "content": "Why?"}])
    assert "user\nWhy?" in prompts(client)[0]


def test_an_empty_request_loads_or_unloads(app, client, engine):
    assert app.generate("m", keep_alive=0).done_reason == "unload" and engine.closed and not app.ps().models
    assert app.chat("m").done_reason == "load" and client.runtime.status().loaded


def test_listing(app, client):
    assert [model.model for model in app.list().models] == ["local", "other"]
    shown = app.show("other")
    assert shown.capabilities == ["completion", "tools", "thinking"] and shown.template == apis.qwen_template()
    assert shown.modelinfo["llama.context_length"] == 40000
    assert client.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("call", "status", "problem"),
    [
        (lambda app: app.embed("m", "text"), 404, "has no embeddings"),
        (lambda app: app.pull("m"), 404, "outcrop pull"),
        (lambda app: app.generate("m", "x", context=[1]), 400, "/api/chat"),
        (lambda app: app.chat("m", HELLO, options={"top_p": 7}), 400, "top_p"),
        (lambda app: list(app.generate("m", "x" * 50000, stream=True)), 400, "exceeds the available context"),
    ],
)
def test_errors_reach_the_client_as_sentences(app, call, status, problem):
    with pytest.raises(ollama.ResponseError) as raised:
        call(app)
    assert raised.value.status_code == status and problem in raised.value.error
