"""What the model wrote, and what the user wrote, through all three APIs. The scripted model obeys the mask."""

import json

import pytest
from support import apis, scripted
from support.apis import HELLO, every_api, result, streamed_or_not, xml_call
from support.chatting import source
from support.scripted import END, START

STRING = {"type": "string"}
SPAN = {"type": "object", "properties": {"end": {"type": "integer"}, "start": {"type": "integer"}}}
TOOLS = {"write": {"type": "object", "properties": {"text": STRING, "span": SPAN}}}
CALL = xml_call("write", text="a")
FILE = f'<parameters>\n  <parameter key="host">db</parameter>\n</parameter>\n{CALL}\n</parameters>\n'
FENCED = f"Never run:\n```\n{CALL}\n```"
# For each fault: what the model writes, and the text and the calls' arguments that the client must get.
ANSWERS = {
    43: ("Start with `<tool_call>`, or <tool_call> bare.", "Start with `<tool_call>`, or <tool_call> bare.", []),
    44: (FENCED, FENCED, []),
    45: ("I will.\n" + CALL.removeprefix("<tool_call>\n"), "I will.", [{"text": "a"}]),
    47: (xml_call("write", text=FILE), "", [{"text": FILE}]),
    48: (
        xml_call("write", span='{"start":1,\n"end":2}', text="a"),
        "",
        [{"span": {"start": 1, "end": 2}, "text": "a"}],
    ),
    49: (CALL + "\n", "", [{"text": "a"}]),
    "text after a call": (CALL + "\nDone.", "Done.", [{"text": "a"}]),
}


@pytest.fixture(scope="module")
def client():
    with apis.serving() as client:
        yield client


@pytest.fixture
def load(client, tmp_path):
    def load(template="qwen-xml"):
        changes = {"tokenizer.chat_template": source(template), "llama.context_length": 65536}
        changes["tokenizer.ggml.tokens"] = [*scripted.TOKENS, "</think>"]
        changes["tokenizer.ggml.token_type"] = [*scripted.METADATA["tokenizer.ggml.token_type"], 4]
        client.load(scripted.write_model(tmp_path / "m.gguf", changes), scripted.stand_in(), max_context=40000)
        return client.runtime.loop

    yield load
    client.runtime.close()


def last_prompt(client, engine):
    return client.runtime.tokenizer.decode(engine.runs[-1].request.prompt)


@every_api
@streamed_or_not
def test_the_client_gets_what_the_model_wrote(client, load, api, stream):
    engine = load()
    for fault, (answer, text, arguments) in ANSWERS.items():
        engine.script = f"Hm.\n</think>\n\n{answer}".encode()
        reply = client.ask(api, stream, HELLO, TOOLS)
        assert (reply.reasoning, reply.text, reply.arguments) == ("Hm.", text, arguments), fault
        assert (reply.finish, engine.runs[-1].overruled) == ("tool_calls" if arguments else "stop", []), fault


@every_api
@streamed_or_not
def test_faults_46_54_control_tokens_end_reasoning_and_match_stop_strings(client, load, api, stream):
    load().script = [*b"Hm.", END, *b"Yes.", START, *b"user"]
    reply = client.ask(api, stream, **{"stop_sequences" if api == "messages" else "stop": ["<|im_start|>"]})
    assert (reply.reasoning, reply.text, reply.finish) == ("Hm.", "Yes.", "stop")


@every_api
@streamed_or_not
def test_a_call_that_may_be_cut_is_reported_as_incomplete(client, load, api, stream):
    load().script = ("</think>" + xml_call("write", text="a\n</parameter>\n<parameter=other>\nb")).encode()
    assert client.ask(api, stream, HELLO, TOOLS).finish == "length"


@every_api
def test_fault_50_an_old_image_becomes_a_placeholder(client, load, api):
    image = {
        "chat": {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        "responses": {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    }[api]
    engine = load()
    engine.script = b"</think>"
    client.ask(api, False, [{"role": "user", "content": [image]}, {"role": "assistant", "content": "No."}, *HELLO])
    assert "[image left out" in last_prompt(client, engine)


@every_api
@pytest.mark.parametrize("template", ["qwen-xml", "mistral"])
def test_faults_51_52_compacted_and_interrupted_histories_render(client, load, api, template):
    engine = load(template)
    engine.script = ("</think>" + CALL if template == "qwen-xml" else '[TOOL_CALLS]write[ARGS]{"text": "a"}').encode()
    reply = client.ask(api, False, HELLO, TOOLS)
    tool_round = [*reply.history, result(api, reply.calls[0][0], "RESULT")]
    client.ask(api, False, tool_round, TOOLS)
    assert "RESULT" in last_prompt(client, engine)
    client.ask(api, False, [*HELLO, *tool_round, {"role": "user", "content": "AND NOW"}], TOOLS)
    assert "AND NOW" in last_prompt(client, engine).partition("RESULT")[2]


@every_api
def test_fault_53_reasoning_in_tags_gives_the_same_prompt(client, load, api):
    engine = load()
    engine.script = f"Hm.\n</think>\n\nSo.\n\n{CALL}".encode()
    reply = client.ask(api, False, HELLO, TOOLS)
    answered = result(api, reply.calls[0][0], "ok")
    client.ask(api, False, [*HELLO, *reply.history, answered], TOOLS)
    apart = last_prompt(client, engine)
    tagged = json.loads(json.dumps(reply.history).replace('"So."', json.dumps("<think>\nHm.\n</think>\n\nSo.")))
    if api == "chat":
        del tagged[0]["reasoning_content"]
    else:
        del (tagged if api == "responses" else tagged[0]["content"])[0]
    client.ask(api, False, [*HELLO, *tagged, answered], TOOLS)
    assert last_prompt(client, engine) == apart and apart.count("Hm.") == 1


def test_props_are_truthful_about_an_unknown_template(client, load, caplog):
    text = b'<minimax:tool_call>\n<invoke name="write">\n</invoke>\n</minimax:tool_call>'
    load("MiniMax-M2").script = b"</think>" + text
    assert "does not know how this model's chat template writes tool calls" in caplog.text
    assert client.get("/props").json()["chat_template_caps"]["supports_tool_calls"] is False
    assert client.ask("chat", False, HELLO, TOOLS).text == text.decode()
