"""Scripted answers. Each is read token by token, byte by byte, and in two pieces cut at every place."""

import json
import random
from itertools import pairwise

import pytest
from support.chatting import DSML, ask, dsml, joined, play, refused, say, tool

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.parser import AnswerParser
from outcrop.chat.dialects import DIALECTS
from outcrop.chat.tools import read_tools

STRING = {"type": "string"}
TOOLS = [tool("write", ["path"], path=STRING, text=STRING, n={"type": "integer"}), tool("stop")]
CALLS = [("write", '{"path": "a \\"é\\"}", "n": 3}', True), ("stop", "{}", True)]
FIRST, SECOND = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments, _ in CALLS)


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(expected, pieces, finished=True):
    parser = AnswerParser(expected)
    steps = [*(parser.feed(piece.encode()) for piece in pieces), parser.end(finished=finished)]
    calls = joined([delta for step in steps for delta in step.calls])
    return "".join(step.reasoning for step in steps), "".join(step.text for step in steps), calls


def read(runtime, text, reason="eos", stop=None, **fields):
    conversation = ask(**{"tools": TOOLS} | fields)
    answer, bytewise = (
        play(runtime.prepare_chat(conversation, stop=stop), tokens, reason)
        for tokens in (runtime.tokenizer.encode(text), text.encode())
    )
    result = (answer.reasoning, answer.text, answer.calls)
    assert (bytewise.reasoning, bytewise.text, bytewise.calls, bytewise.finish) == (*result, answer.finish)
    expected = runtime.prompter.render(conversation)[1]
    for cut in range(0 if answer.finish == "stop" else min(len(text), 500)):
        assert parse(expected, [text[:cut], text[cut:]], reason == "eos") == result
    return answer


WRITTEN = [
    ("qwen-xml", "Hm.\n</think>\n\nOK.\n\n" + xml("write", path='a "é"}', n=3) + "\n" + xml("stop")),
    ("qwen-coder", "OK.\n\n" + xml("write", path='a "é"}', n=3) + "\n" + xml("stop")),
    (
        "qwen-json",
        f"<think>\nHm.\n</think>\n\nOK.\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    ),
    ("smollm", f"OK.\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    ("granite", f"OK.<|tool_call|>[{FIRST}, {SECOND}]"),
    ("granite", f"OK. <tool_call>[{FIRST}, {SECOND}]"),
    ("nemo", f'OK.[TOOL_CALLS][{FIRST[:-1]}, "id": "abcdefgh1"}}, {SECOND}]'),
    ("mistral", f"OK.[TOOL_CALLS]write[CALL_ID]abcdefgh1[ARGS]{CALLS[0][1]}[TOOL_CALLS]stop[ARGS]{{}}"),
    ("ministral", f"[THINK]Hm.[/THINK]OK.[TOOL_CALLS]write[ARGS]{CALLS[0][1]}[TOOL_CALLS]stop[ARGS]{{}}"),
    ("deepseek-4", "OK.\n\n" + dsml("deepseek-4", [(name, json.loads(arguments)) for name, arguments, _ in CALLS])),
]


@pytest.mark.parametrize(("family", "text"), WRITTEN, ids=[family for family, _ in WRITTEN])
def test_row_12_parallel_calls_in_each_format(load, family, text):
    answer = read(runtime := load(family), text)
    assert (answer.reasoning, answer.text, answer.calls) == ("Hm." * ("Hm." in text), "OK.", CALLS)
    assert (answer.finish, len(set(answer.ids))) == ("tool_calls", 2)
    assert refused(runtime, ask(tools=TOOLS), text) is None
    assert refused(runtime, ask(tools=TOOLS), text.replace("path", "oath")).startswith("oath")
    alone = say(runtime, ask(tools=TOOLS, parallel_tool_calls=False), runtime.tokenizer.encode(text))
    assert (alone.text, alone.calls, alone.finish) == ("OK.", CALLS[:1], "tool_calls")


@pytest.mark.parametrize("lead", ["{", "<|python_tag|>{", '{"type": "function", '])
def test_llamas_unmarked_calls(load, lead):
    runtime, call = load("llama"), f'{lead}"name": "write", "parameters": {CALLS[0][1]}}}'
    assert (read(runtime, call).text, read(runtime, call).calls) == ("", CALLS[:1])
    assert refused(runtime, ask(tools=TOOLS), call) is None
    assert refused(runtime, ask(tools=TOOLS), call.replace("3", "x")) == "x}}"
    for text in ('{"name": "Ada", "parameters": {}}', 'Like {"name": "write", "parameters": 5}'):
        assert (read(runtime, text).text, refused(runtime, ask(tools=TOOLS), text)) == (text, None)


@pytest.mark.parametrize("value", ["\tpass\n", "\n\n a ", "", "x = '</parameter>'\n</function></tool_call>", "null"])
def test_row_9_strings_keep_their_white_space(load, value):
    runtime, text = load("qwen-coder"), xml("write", path=value)
    assert json.loads(read(runtime, text).calls[0][1]) == {"path": value}
    assert refused(runtime, ask(tools=TOOLS), text) is None


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[4, 5]", [4, 5]),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "null", None),
        (STRING, "123", "123"),
        ({"$ref": "#/$defs/text"}, "[4,5]", "[4,5]"),
        ({"allOf": [{"$ref": "#/$defs/tree"}]}, '{"left": {}}', {"left": {}}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "boolean"}, "false", False),
        ({"$ref": "#/$defs/loop"}, "NaN", "NaN"),
        ({}, '{"a": 1.5}', {"a": 1.5}),
    ],
)
def test_row_10_arguments_are_typed_by_their_schema(load, schema, text, value):
    runtime, declared = load("qwen-coder"), tool("f", x=schema)
    tree = {"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}}}
    declared["function"]["parameters"]["$defs"] = {"text": STRING, "tree": tree, "loop": {"$ref": "#/$defs/loop"}}
    assert read(runtime, xml("f", x=text), tools=[declared]).calls == [("f", json.dumps({"x": value}), True)]
    assert refused(runtime, ask(tools=[declared]), xml("f", x=text)) is None


@pytest.mark.parametrize(
    ("schema", "is_string", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "true", "7", "7"),
        ({"type": ["string", "integer"]}, "false", "7", 7),
        ({"type": ["string", "null"]}, "true", "null", "null"),
        ({"type": ["string", "null"]}, "false", "null", None),
        ({}, "true", '{"a": 1}', '{"a": 1}'),
        ({}, "false", '{"a": 1}', {"a": 1}),
        (STRING, "false", '"a\\nb"', "a\nb"),
        (STRING, "false", "7", "7"),
        ({"type": "integer"}, "true", "7", 7),
    ],
)
def test_dsml_says_which_of_the_schemas_types_a_value_has(load, schema, is_string, text, value):
    runtime = load("deepseek-4")
    tools = [tool("f", x=schema)]
    call = dsml("deepseek-4", [("f", {"x": text})]).replace('"true"', f'"{is_string}"')
    assert read(runtime, call, tools=tools).calls == [("f", json.dumps({"x": value}), True)]
    assert refused(runtime, ask(tools=tools), call) is None


def test_dsml_that_is_cut_in_its_last_tag_leaks_no_markup(load):
    text = dsml("deepseek-4", [("write", {"path": "a"})])
    answer = read(load("deepseek-4"), text[: text.rindex(DSML) + 3], "limit")
    assert (answer.text, answer.calls) == ("", [("write", '{"path": "a"}', True)])


def test_row_11_a_final_call_is_recovered_from_unclosed_reasoning(load):
    runtime, call = load("qwen-xml"), xml("stop")
    answer = read(runtime, f"Use <tool_call> now.\n{call}\n")
    assert (answer.reasoning, answer.calls, answer.finish) == ("Use <tool_call> now.", CALLS[1:], "tool_calls")
    answer = read(runtime, "Say <tool_call><function=stop> or so.</think>Go on.")
    assert (answer.text, answer.chunks[-3].text) == ("Go on.", ".")  # half a call holds nothing back
    answer = read(runtime, f"Like {call}\n</think>\n\nNo.")
    assert (answer.reasoning, answer.text, answer.calls, answer.finish) == (f"Like {call}", "No.", [], "eos")
    for text, reason in ((f"{call} or not", "eos"), (call, "limit"), (xml("undeclared"), "eos"), (call[:-20], "eos")):
        assert (read(runtime, text, reason).reasoning, read(runtime, text, reason).calls) == (text, [])


@pytest.mark.parametrize("family", ["qwen-coder", "smollm"])
def test_row_13_a_long_argument_streams(load, family):
    arguments = {"path": "a", "text": 'line "one"\n' * 2000}
    call = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': arguments})}\n</tool_call>"
    runtime, text = load(family), xml("write", **arguments) if family == "qwen-coder" else call
    answer = play(runtime.prepare_chat(ask(tools=TOOLS)), text.encode())
    assert json.loads(answer.calls[0][1]) == arguments
    assert max(len(delta.arguments) for chunk in answer.chunks for delta in chunk.tool_calls) < 20
    assert all(a.tool_calls or b.tool_calls for a, b in pairwise(answer.chunks[100:-100]))


@pytest.mark.parametrize(("family", "text"), WRITTEN, ids=[family for family, _ in WRITTEN])
def test_row_14_a_call_that_is_cut_short_stays_open_and_can_be_replayed(load, family, text):
    answer = read(runtime := load(family), text[: text.index("a ", text.index("path")) + 1], "limit")
    assert (answer.calls, answer.finish) == ([("write", '{"path": "a', False)], "limit")
    call = {"id": "1", "function": {"name": "write", "arguments": answer.calls[0][1]}}
    replayed = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Bad."}]
    assert "incomplete_arguments" in runtime.render(ask(messages=[*ask().messages, *replayed], tools=TOOLS))
    between = read(runtime, text[: text.rindex("stop") + 2], "limit")
    assert (between.text, between.calls, between.finish) == ("OK.", CALLS[:1], "limit")


def test_row_22_the_start_of_a_stop_string_never_leaks(load):
    runtime = load("qwen-coder")
    assert [read(runtime, text, stop="HALT").text for text in ("ok HALT!", "ok HA")] == ["ok ", "ok HA"]
    answer = read(runtime, "HA" + xml("write", path="HALT"), stop="HALT")
    assert (answer.text, answer.calls) == ("HA", [("write", '{"path": "HALT"}', True)])
    assert read(runtime, "HALT" + xml("stop"), stop="HALT").calls == []


@pytest.mark.parametrize("stop", [None, "a long string that never comes", "</think>", "Hm"])
def test_row_23_stop_strings_do_not_move_the_end_of_reasoning(load, stop):
    answer = read(load("qwen-xml"), "Hm. a long\n</think>\n\nYes, a long", stop=stop)
    assert (answer.reasoning, answer.text) == ("Hm. a long", "Yes, a long")


def test_row_24_bad_bytes_are_replaced(load):
    runtime, data = load("qwen-xml"), "🙂".encode() + b"\xff" + "中".encode()[:2]
    generation = runtime.prepare_chat(ask())
    answer = play(generation, [*data, *b"</think>", *data])
    assert (answer.reasoning, answer.text, answer.finish) == ("🙂\ufffd\ufffd", "🙂\ufffd\ufffd", "eos")
    assert generation.reasoning_tokens == len(data + b"</think>")


def test_markup_that_is_not_a_call_is_text(load):
    runtime = load("qwen-coder")
    for text, fields in [("See  <tool_call> and <think>. ", {}), (xml("other"), {}), (xml("stop"), {"tools": []})]:
        assert read(runtime, text, **fields).text == text


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_any_text_parses_alike_however_it_is_cut(dialect):
    rng, closed, form = random.Random(0), 0, dialect.calls
    tools = tuple(read_tools(TOOLS).values())
    in_json = form.openers[0] + form.write([call[:2] for call in CALLS])
    not_json = {
        "Qwen XML": xml("write", path="a", n="[1]"),
        "GLM": "<tool_call>write<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
        "Gemma 4": '<|tool_call>call:write{path:<|"|>a<|"|>,n:[1,{b:<|"|>c<|"|>}]}<tool_call|>',
    }
    for release in ("3.2", "4", "4.1"):
        not_json[f"DeepSeek V{release}"] = dsml(
            f"deepseek-{release}", [("write", {"path": "a", "n": [1]}), ("stop", {})]
        )
    whole = not_json.get(dialect.name, in_json)
    scraps = [*form.openers, *form.tails, form.closer, "<think>", "</think>", "[/THINK]", "</parameter>\n", "```"]
    scraps += ["</arg_value>", '<|"|>', *(dialect.reasoning.markers if dialect.reasoning else ())]
    scraps += [form.after, *form.arguments.markers]
    scraps += ["<parameter=n>", '{"arguments": {}', *'\n "\\{}[]<,é`']
    for _ in range(600):
        a, b = sorted(rng.choices(range(len(whole)), k=2))
        text = "".join(rng.choices([*scraps, whole[:a], whole[:b], whole[a:], *[whole] * 6], k=rng.randrange(7)))
        reasoning = rng.choice(["open", "possible", "over"]) if dialect.reasoning else "over"
        expected = AnswerFormat(reasoning=reasoning, dialect=dialect, tools=tools, parallel_calls=rng.random() < 0.8)
        finished = rng.random() < 0.8
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=4)), len(text)]
        result = parse(expected, [text], finished)
        assert parse(expected, text, finished) == result, text
        assert parse(expected, [text[a:b] for a, b in pairwise(cuts)], finished) == result, text
        closed += sum(isinstance(json.loads(arguments), dict) for _, arguments, done in result[2] if done)
    assert closed > 50
