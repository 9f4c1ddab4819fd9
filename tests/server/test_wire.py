"""The less common things that real clients send: other paths, older fields, other kinds of tool and of block."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseUsage
from support import apis, scripted
from support.apis import APIS, HELLO, body, every_api, prompts, result, says, streamed_or_not, xml_call
from support.scripted import PATIENCE, WAIT

from outcrop.errors import ModelError
from outcrop.server.common.tools import CustomInput
from outcrop.server.openai import kept, responses_request

TEXT = {"type": "object", "properties": {"path": {"type": "string"}}}


def test_llama_servers_routes_without_v1(client, load):
    engine = load(max_context=512)
    says(engine, "ok")
    plain = client.openai.with_options(base_url=client.server.url)
    chat = plain.chat.completions.create(model="", messages=HELLO)
    assert (chat.choices[0].message.content, plain.responses.create(model="", input="hi").output_text) == ("ok", "ok")
    assert [model.id for model in plain.models.list()] == ["local", "other"]
    assert client.post("/completions", json={"prompt": "a"}).json()["content"].endswith("ok")
    for sdk in (plain, client.openai):
        assert sdk.responses.input_tokens.count(model="", input="hi").input_tokens == chat.usage.prompt_tokens
    for path in ("/chat/completions/input_tokens", "/v1/chat/completions/input_tokens"):
        assert client.post(path, json=body("chat")).json()["input_tokens"] == chat.usage.prompt_tokens
    with pytest.raises(openai.BadRequestError) as refused:
        plain.responses.create(model="", input="a" * 600)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(client, engine, api, mode):
    tools = {"read": TEXT, "write": TEXT}
    allowed = {"mode": mode, "tools": [apis.declare(api, "read", None)]}
    choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if api == "chat" else allowed)
    for name, fields in (("write", {}), ("read", {"tool_choice": choice})):
        says(engine, xml_call(name, path="a"))
        assert [call[1] for call in client.ask(api, True, HELLO, tools, **fields).calls] == [name]
    says(engine, xml_call("write", path="a"))
    called = [call[1] for call in client.ask(api, False, HELLO, tools, 300, tool_choice=choice).calls]
    assert "write" not in called and (called or mode == "auto")
    assert len({*prompts(client)}) == 1


def test_a_custom_tool_of_chat_completions_takes_free_text(client, engine):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "RULES"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": grammar}}, apis.declare("chat", "read", TEXT)]
    text = '+"é🙂"\\n\n\t-'
    says(engine, answer := xml_call("patch", input=text) + "\n" + xml_call("read", path="a"))
    message = ChatCompletion(**client.post(APIS["chat"], json=body("chat", HELLO, tools)).json()).choices[0].message
    custom, function = message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "patch", text)
    assert json.loads(function.function.arguments) == {"path": "a"}

    history = [*HELLO, message.model_dump(exclude_none=True), result("chat", custom.id, "patched")]
    says(engine, xml_call("patch", input=text))
    named = {"type": "custom", "custom": {"name": "patch"}}
    *events, _ = client.events(APIS["chat"], body("chat", history, tools, tool_choice=named))
    deltas = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ())]
    assert (deltas[0]["type"], "".join(delta["custom"]["input"] for delta in deltas)) == ("custom", text)
    first, second = prompts(client)
    assert "RULES" in first and answer in second and "patched" in second


@pytest.mark.parametrize("written", ['a\\n\\"b\\" \\ud83d\\ude42 é\\\\', "raw\nline", "half \\ud83d of it"])
def test_a_custom_tools_input_is_whole_wherever_it_is_cut(written):
    arguments = f'{{"input": "{written}"}}'
    for cut in range(len(arguments)):
        custom = CustomInput()
        pieces = [custom.feed(arguments[:cut]), custom.feed(arguments[cut:]), custom.close()]
        assert "".join(pieces) == custom.text == json.loads(arguments, strict=False)["input"]


@streamed_or_not
def test_the_old_functions_are_answered_in_their_own_shape(client, engine, stream):
    functions = [{"name": "read", "parameters": TEXT}]
    says(engine, xml_call("read", path="a"))
    reply = client.ask("chat", stream, functions=functions, function_call={"name": "read"})
    (message,) = reply.history
    assert (reply.finish, reply.calls) == ("function_call", [])
    assert message["function_call"] == {"name": "read", "arguments": '{"path": "a"}'}
    says(engine, "Done.")
    old = [*HELLO, message, {"role": "function", "name": "read", "content": "text"}]
    assert client.ask("chat", stream, old, functions=functions, function_call="none").text == "Done."
    call = {"id": "1", "type": "function", "function": message["function_call"]}
    new = [*HELLO, {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}, result("chat", "1", "text")]
    client.ask("chat", stream, new, {"read": TEXT})
    assert prompts(client)[1] == prompts(client)[2]


def test_documents_and_search_results_are_read_and_server_tools_skipped(client, engine):
    def text(words):
        return {"type": "text", "text": words}

    found = {"type": "search_result", "title": "T1", "source": "https://s.example/1", "content": [text("A"), text("B")]}
    documents = [
        {"type": "document", "title": "T2", "context": "C2", "source": {"type": "text", "data": "PLAIN"}},
        {"type": "document", "source": {"type": "content", "content": [text("PART")]}},
        {"type": "document", "source": {"type": "content", "content": "STRING"}},
    ]
    hosted = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "HIDDEN"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [{"type": "web_search_result", "url": "u"}]},
        {
            "type": "web_fetch_tool_result",
            "tool_use_id": "s2",
            "content": {"type": "web_fetch_result", "url": "HIDDEN"},
        },
    ]
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    history = [
        {"role": "user", "content": [found, *documents, hosted[2], text("Well?")]},
        {"role": "assistant", "content": [*hosted, text("SAID"), call]},
        result("messages", "c", [found | {"title": "T3"}, documents[1]]),
    ]
    says(engine, "ok")
    assert client.ask("messages", False, history, {"read": TEXT}).text == "ok"
    (prompt,) = prompts(client)
    assert "Title: T1\nSource: https://s.example/1\nA\nB\nTitle: T2\nContext: C2\nPLAIN\nPART\nSTRING\nWell?" in prompt
    assert "Title: T3\nSource: https://s.example/1\nA\nB\nPART" in prompt
    assert "SAID" in prompt and "HIDDEN" not in prompt
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    refused = client.post(APIS["messages"], json=body("messages", [{"role": "user", "content": [pdf]}]))
    assert (refused.status_code, "document" in refused.text) == (400, True)


def test_responses_usage_has_every_field_that_the_sdk_requires(client, engine):
    says(engine, "ok")
    engine.reused = 3
    usage = ResponseUsage(**client.ask("responses", True).raw["usage"])
    assert usage.input_tokens_details.cache_write_tokens == usage.input_tokens - 3
    one_shot = ResponseUsage.model_validate(client.ask("responses", False, cache_prompt=False).raw["usage"])
    assert one_shot.input_tokens_details.cache_write_tokens == 0


def references(reply):
    return [{"type": "item_reference", "id": item["id"]} for item in reply.history]


@streamed_or_not
def test_a_reference_stands_for_its_item(client, engine, stream):
    says(engine, "On it.\n\n" + xml_call("read", path="é"))
    reply = client.ask("responses", stream, HELLO, {"read": TEXT})
    output = result("responses", reply.calls[0][0], "text")
    for items in (reply.history, references(reply), [{"id": item["id"]} for item in reply.history]):
        client.ask("responses", stream, [*HELLO, *items, output], {"read": TEXT})
    assert len({*prompts(client)[1:]}) == 1


def test_kept_items_are_bounded_and_those_in_use_stay(client, engine, monkeypatch):
    def follow_up(items):
        return client.post(APIS["responses"], json=body("responses", [*HELLO, *items, *HELLO], store=False))

    monkeypatch.setattr(kept, "MAX_KEPT_BYTES", 4000)
    says(engine, "a" * 100)
    used, forgotten = client.ask("responses", False), client.ask("responses", False)
    for _ in range(5):
        client.ask("responses", False)
        assert follow_up(references(used)).is_success
    for reply in (forgotten, client.ask("responses", False, store=False)):
        refused = follow_up(references(reply))
        assert (refused.status_code, "Set store to false" in refused.text) == (400, True)
    monkeypatch.setattr(responses_request, "MAX_BODY", 2000)
    assert "MiB together" in follow_up(references(used) * 8).text


def test_a_prompt_need_not_open_the_assistants_turn(client, engine):
    opened, closed = (
        client.post("/apply-template", json=body("chat", **fields)).json()["prompt"]
        for fields in ({}, {"add_generation_prompt": False})
    )
    assert closed == "<|im_start|>user\nhi<|im_end|>\n" and opened.startswith(f"{closed}<|im_start|>assistant")


@pytest.mark.parametrize("path", [*APIS.values(), "/v1/completions", "/completion"])
def test_the_seed_that_is_used_is_reported(client, engine, path):
    def reported(**fields):
        reply = client.post(path, json={"prompt": "hi", "messages": HELLO, "input": "hi"} | fields).json()
        seed = reply.get("generation_settings", reply)["seed"]
        assert seed == engine.runs[-1].request.sampling.seed
        return seed

    says(engine, "ok")
    drawn = [reported(), reported(seed=-1), reported(seed=2**32 - 1)]
    assert len({*drawn}) == 3 and reported(seed=drawn[0]) == drawn[0]
    client.runtime.sampling = client.runtime.sampling.updated({"seed": 0})
    assert (reported(), reported(seed=5)) == (0, 5)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": {"read": TEXT}, "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_ignore_eos_with_a_grammar_is_refused(client, engine, fields, named):
    refused = client.post(APIS["chat"], json=body("chat", ignore_eos=True, stream=True, **fields))
    message = refused.json()["error"]["message"]
    assert (refused.status_code, "ignore_eos" in message, named in message, engine.runs) == (400, True, True, [])


def test_a_sampler_that_is_lacking_is_named_once_if_it_is_turned_on(client, engine, caplog):
    says(engine, "ok")
    off = {"dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0.0, "typical_p": 1, "top_n_sigma": -1}
    client.ask("chat", False, **off, mirostat=0, dynatemp_range=0, adaptive_target=-1)
    assert not caplog.records
    for _ in range(2):
        assert client.ask("chat", False, **off | {"dry_multiplier": 0.8, "mirostat": 2}).text == "ok"
    assert [(record.levelno, record.getMessage().split()[3]) for record in caplog.records] == [
        (logging.WARNING, "dry_multiplier."),
        (logging.WARNING, "mirostat."),
    ]


@every_api
@streamed_or_not
def test_an_answer_that_draining_cuts_gets_503(client, engine, monkeypatch, api, stream):
    engine.script = [*b"Hm", WAIT]
    with ThreadPoolExecutor(1) as other:
        waiting = other.submit(client.post, APIS[api], json=body(api, stream=stream))
        assert engine.submitted.acquire(timeout=PATIENCE)
        monkeypatch.setattr(client.server.service, "draining", True)
        client.runtime.close()
    reply = waiting.result()
    assert (reply.status_code, "shutting down" in reply.text) == (200 if stream else 503, True)
    streamed_response = stream and api == "responses"  # Its event has a code, by which Codex decides to try again.
    kind = "server_error" if streamed_response else "overloaded_error" if api == "messages" else "unavailable_error"
    assert f'"{kind}"' in reply.text


def test_a_request_that_draining_cuts_while_it_is_prepared_gets_503(client, engine, monkeypatch):
    reached, released, encode = threading.Event(), threading.Event(), client.runtime.encode_chat
    monkeypatch.setattr(client.runtime, "encode_chat", lambda it: reached.set() or (released.wait() and encode(it)))
    with ThreadPoolExecutor(1) as other:
        waiting = other.submit(client.post, APIS["chat"], json=body("chat"))
        assert reached.wait(PATIENCE)
        monkeypatch.setattr(client.server.service, "draining", True)
        client.runtime.close()
        released.set()
    assert (waiting.result().status_code, waiting.result().headers["retry-after"]) == (503, "2")


def test_a_model_that_cannot_be_read_is_not_the_clients_fault(client, engine):
    engine.script = [ModelError("m.gguf cannot be read")]
    assert client.post(APIS["chat"], json=body("chat")).status_code == 500


def test_no_webui_takes_away_only_the_page(running, tmp_path):
    model = scripted.write_model(tmp_path / "m.gguf")
    with apis.serving(no_webui=True) as bare, bare.load(model, scripted.stand_in()):
        assert [bare.get(path).status_code for path in ("/", "/web/index.html", "/props")] == [404, 404, 200]
    assert [running.get(path).status_code for path in ("/", "/web/index.html")] == [200, 200]
