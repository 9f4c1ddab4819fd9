"""What the guide allows, checked against scripted answers and by walking it at random."""

import json
import random

import numpy as np
import pytest
from support.chatting import RESPELT, TEMPLATES, ask, dsml, play, refused, tool
from support.scripted import END, permits

from outcrop.chat.conversation import Constraint
from outcrop.errors import RequestError

SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {"type": "object", "properties": {"n": SMALL}, "required": ["n"], "additionalProperties": False}
JSON = Constraint("json_schema", SCHEMA, "response_format")
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(12000)}}
TOOLS = [tool("f", ["n"], n=SMALL, mode={"enum": ["x", "y"]}), tool("g")]


def strict(declared):
    return {**declared, "function": {**declared["function"], "strict": True}}


def walk(runtime, generation, rng):
    """A model that says anything it is allowed to. Drafts must be told what the answer itself is told later."""
    guide, tokens, size = generation.request.guide, [], len(runtime.tokenizer)

    def pick(mask):
        return rng.choice([token for token in range(size) if permits(mask, token)])

    while END not in tokens and len(tokens) < 3000:
        draft, masks = [], []
        while len(draft) < 3 and END not in draft:
            masks.append(guide.allowed(draft))
            draft.append(pick(masks[-1]))
        for token, mask in list(zip(draft, masks, strict=True))[: rng.randrange(1, 4)]:
            assert np.array_equal(guide.allowed(), mask)
            guide.accept(token)
            tokens.append(token)
    return play(generation, tokens[:-1])


@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - RESPELT))
def test_whatever_is_allowed_is_a_valid_call_or_answer(load, family):
    runtime, rng = load(family, reasoning_budget=5), random.Random(0)
    for _ in range(4):
        answer = walk(runtime, runtime.prepare_chat(ask(tools=TOOLS, tool_choice="required")), rng)
        assert (answer.finish, answer.text) == ("tool_calls", "")
        for name, arguments, _ in answer.calls:
            found = json.loads(arguments)
            assert (
                found == {}
                if name == "g"
                else found.pop("n") in range(10) and found in ({}, {"mode": "x"}, {"mode": "y"})
            )
        named = ask(tools=TOOLS, tool_choice={"function": {"name": "g"}}, parallel_tool_calls=False)
        ((name, arguments, closed),) = walk(runtime, runtime.prepare_chat(named), rng).calls
        assert (name, json.loads(arguments), closed) == ("g", {}, True)
        answer = walk(runtime, runtime.prepare_chat(ask(tools=TOOLS, constraint=JSON)), rng)
        assert answer.calls if answer.finish == "tool_calls" else json.loads(answer.text)["n"] in range(10)


def test_a_rejected_draft_leaves_no_mask_behind(load):
    runtime = load("glm")
    asked = ask(tools=TOOLS, tool_choice="required", thinking=False)
    drafting, plain = (runtime.prepare_chat(asked).request.guide for _ in range(2))
    drafting.allowed([*b"<tool_call>f\n"])
    other = [*b"<tool_call>g\n"]
    assert np.array_equal(drafting.allowed(other), plain.allowed(other))


def test_a_vocabulary_may_fill_its_last_word_of_the_mask(load):
    runtime = load("smollm", words=[f"word{n}" for n in range(-len(load("smollm").tokenizer) % 32)])
    assert len(runtime.tokenizer) % 32 == 0
    assert refused(runtime, ask(tools=TOOLS), '<tool_call>\n{"name": "f", "arguments": {"n": x') == "x"


def test_free_stretches_have_no_mask(load):
    runtime = load("qwen-xml")
    assert runtime.prepare_chat(ask(thinking=False)).request.guide is None
    guide = runtime.prepare_chat(ask(tools=TOOLS)).request.guide
    for token in runtime.tokenizer.encode(
        "A <tool_call> is a thought.</think>\n\nText. <tool_call>\n<function=f>\n<parameter"
    ):
        assert guide.allowed() is None
        guide.accept(token)
    assert [token for token in range(256) if permits(guide.allowed(), token)] == [*b"="]


def test_a_token_may_reach_past_the_start_of_the_arguments(load):
    runtime = load("mistral")
    guide = runtime.prepare_chat(ask(tools=TOOLS)).request.guide
    for token in [*b"[TOOL_CALLS]f[ARGS", runtime.tokenizer.special[']{"m']]:
        guide.accept(token)
    assert [token for token in range(256) if permits(guide.allowed(), token)] == [*b"o"]


@pytest.mark.parametrize(("family", "opening"), [("qwen-xml", ""), ("qwen-json", "<think>")])
def test_constraints_wait_for_the_end_of_reasoning(load, family, opening):
    runtime, asked = load(family), ask(constraint=JSON)
    assert refused(runtime, asked, opening + 'Any {thing\n</think>\n\n{"n": 4}') is None
    assert refused(runtime, asked, opening + '</think>\n\n{"n": 42}') == "2}"
    assert refused(runtime, asked, opening + "No answer") == ""
    assert refused(runtime, ask(constraint=JSON, thinking=False), "<think>") == "<think>"


@pytest.mark.parametrize(("family", "opening"), [("qwen-xml", ""), ("qwen-json", "<think>")])
def test_the_budget_forces_the_closing_tag(load, family, opening):
    runtime = load(family, reasoning_budget=3)
    assert refused(runtime, ask(), opening + "abcd") == "d"
    assert refused(runtime, ask(), opening + "abc\n</think>\n\nA long answer.") is None
    assert refused(runtime, ask(), opening + "a</think>A long answer.") is None
    assert refused(runtime, ask(reasoning_budget=4), opening + "abcde") == "e"
    assert refused(runtime, ask(reasoning_budget=-1), opening + "abcdefgh</think>A") is None


def test_xml_arguments_come_in_any_order_but_once_and_complete(load):
    runtime, asked = load("qwen-coder"), ask(tools=TOOLS, tool_choice="required")
    n, mode = "<parameter=n>\n1\n</parameter>\n", "<parameter=mode>\nx\n</parameter>\n"
    for body, fits in [(n + mode, True), (mode + n, True), (n, True), (mode, False), (n + n, False), ("", False)]:
        assert (refused(runtime, asked, f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>") is None) == fits


def test_a_strict_tools_raw_strings_are_bounded(load):
    runtime, asked = (
        load("qwen-coder"),
        ask(tools=[strict(tool("f", s={"type": "string", "pattern": "^a/", "maxLength": 4}))]),
    )
    for value, fits in [("a/cd", True), ("a/\n", True), ("a/cde", False), ("ba/", False)]:
        text = f"<tool_call>\n<function=f>\n<parameter=s>\n{value}\n</parameter>\n</function>\n</tool_call>"
        assert (refused(runtime, asked, text) is None) == fits


@pytest.mark.parametrize("family", ["deepseek-4", "deepseek-4.1"])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_control_token_inside_the_tags_keeps_a_strict_call_in_its_grammar(load, family, tool_choice):
    runtime = load(family)
    declared = strict(tool("f", ["n"], free={"type": "string"}, short={"type": "string", "maxLength": 2}, n=SMALL))
    asked = ask(tools=[declared], tool_choice=tool_choice, thinking=False)

    def unwanted(**arguments):
        return refused(runtime, asked, "\n\n" + dsml(family, [("f", arguments)] * 2))

    assert unwanted(free="a", short="bc", n=4) is None
    assert unwanted(free="a", n=42).startswith("2<")
    assert unwanted(n=4, short="bcd").startswith("d<")


@pytest.mark.parametrize("key", ["mod", "modest", "other"])
def test_an_undeclared_key_may_start_like_a_declared_one(load, key):
    declared = tool("f", mode=SMALL)
    declared["function"]["parameters"]["additionalProperties"] = True
    calls = {
        "qwen-coder": f"<tool_call>\n<function=f>\n<parameter={key}>\na\n</parameter>\n</function>\n</tool_call>",
        "glm": f"<tool_call>f<arg_key>{key}</arg_key><arg_value>a</arg_value></tool_call>",
        "deepseek-4": dsml("deepseek-4", [("f", {key: "a"})]),
    }
    for family, call in calls.items():
        assert refused(load(family), ask(tools=[declared], thinking=False), call) is None


def test_tool_choice_none_keeps_the_prompt_and_bans_the_opener(load):
    runtime, asked = load("granite"), ask(tools=TOOLS, tool_choice="none")
    assert runtime.render(asked) == runtime.render(ask(tools=TOOLS))
    assert refused(runtime, asked, "So <|tool_call|>[") == "<|tool_call|>["
    assert (
        refused(runtime, asked, "So ``<|tool_call|>`` or\n```\n<|tool_call|>\n```\n<|tool_call|>[") == "<|tool_call|>["
    )


@pytest.mark.parametrize("grammar", ['root ::= ("yes" | "no") [0-9]', 'start: ("yes" | "no") /[0-9]/'])
def test_grammars_apply_to_raw_prompts(load, grammar):
    runtime = load("smollm")
    generation = runtime.prepare(runtime.encode([1], Constraint("grammar", grammar)))
    text = walk(runtime, generation, random.Random(0)).text
    assert text[:-1] in ("yes", "no") and text[-1].isdigit()


@pytest.mark.parametrize("family", ["qwen-coder", "smollm"])
def test_row_15_large_and_odd_tools_are_taken_unless_they_are_strict(load, family):
    nested = {"type": "array", "items": {"type": "object", "properties": {"s": {"type": "string", "maxLength": 50000}}}}
    odd = tool("odd", x={"type": "array", "items": {"type": "string", "pattern": "["}})
    wide = tool("wide", [f"k{i}" for i in range(70)], **{f"k{i}": SMALL for i in range(70)})
    runtime, tools = load(family), [*(tool(f"t{i}", ["x"], x=nested) for i in range(30)), odd, wide]
    tools.append({"function": {"name": "deep", "parameters": CHAIN}})

    def call(name, value):
        if family == "smollm":
            return f'<tool_call>\n{{"name": "{name}", "arguments": {{"x": {value}}}}}\n</tool_call>'
        return f"<tool_call>\n<function={name}>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"

    assert refused(runtime, ask(tools=tools), call("t29", '[{"s": "abc"}]')) is None
    assert refused(runtime, ask(tools=tools), call("t29", '[{"s": 5}]')).startswith("5")
    assert refused(runtime, ask(tools=tools), call("odd", '["any"]')) is None
    assert refused(runtime, ask(tools=tools), call("odd", "5")).startswith("5")
    assert refused(runtime, ask(tools=tools), call("deep", "5")) is None
    with pytest.raises(RequestError, match="strict tool odd's schema cannot be enforced"):
        runtime.prepare_chat(ask(tools=[strict(odd)]))


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("json_schema", {"type": "string", "pattern": "["}),
        ("json_schema", {"type": "array", "uniqueItems": True}),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}),
        ("json_schema", {"$ref": "#/missing"}),
        ("json_schema", {"const": float("nan")}),
        ("json_schema", {"const": "\ud800"}),
        ("json_schema", "{}"),
        ("grammar", "root ::= missing"),
        ("grammar", "start: ("),
        ("grammar", ""),
        pytest.param("grammar", "start: " + "(" * 50000 + '"a"' + ")" * 50000, id="deep Lark"),
        pytest.param("grammar", "root ::= " + "(" * 50000 + '"a"' + ")" * 50000, id="deep GBNF"),
        pytest.param("grammar", "start: a0\n" + "".join(f'a{i}: "x" a{i + 1}\n' for i in range(40000)), id="rules"),
        pytest.param("json_schema", CHAIN, id="references"),
        pytest.param("grammar", "#" * (2 << 20), id="long"),
    ],
)
def test_row_15_an_output_that_cannot_be_enforced_is_refused_by_its_field(load, kind, source):
    with pytest.raises(RequestError, match=r"^the_field "):
        load("smollm").prepare_chat(ask(constraint=Constraint(kind, source, "the_field", strict=True)))
