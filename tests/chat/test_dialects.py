"""Every template that llama.cpp ships: its dialect is found or reported, and any client's history renders."""

import json
import re

import pytest
from support import llamacpp
from support.chatting import ask, refused, say, tool
from support.scripted import METADATA

from outcrop.chat.prompt.prompter import Prompter
from outcrop.chat.prompt.template import Template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import RequestError

TOKENIZER = Tokenizer(METADATA)
EDIT = tool("edit", ["path"], path={"type": "string", "description": "d"}, n={"type": "integer", "description": "d"})
# Parts of the templates' names. Every other template has a syntax for calls that no dialect knows.
KNOWN = {
    "Qwen XML": "Qwen3-Coder|Qwen3.5|Nemotron-3-Nano|StepFun|LFM3",
    "Qwen JSON": "Qwen-Q|Hermes|Bielik|MiMo|Reka|granite-4|SmolLM3|LFM2-8B|2.5-Instruct|Distill-Llama|gemma-2|Phi|rwkv",
    "Granite 3": "granite-3",
    "Mistral": "Mistral-Small|Ministral|Devstral",
    "Mistral list": "Nemo-Instruct",
    "Llama 3": "meta-llama",
    "GLM": "GLM|Spark2|ling-3|Laguna",
    "Gemma 4": "gemma-4",
    "gpt-oss": "gpt-oss",
    "DeepSeek V3.2": "DeepSeek-V3.2",
    "DeepSeek V4": "DeepSeek-V4",
}
NOT_FOR_CHAT = "tts|ASR|translategemma"
# These fail with any tools or any past answer, in `transformers` too, unless they are given variables of their own.
NEEDS_MORE = "firefunction|llama-cpp-deepseek-r1"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, ASKED, AGAIN = said("system", "Wsystem"), said("user", "Wasked"), said("user", "Wagain")
ANSWER, SECOND = said("assistant", "Wanswer"), said("assistant", "Wsecond")
CALL = said("assistant", "", tool_calls=[{"id": "1", "function": {"name": "edit", "arguments": {"path": "Wpath"}}}])
RESULT = said("tool", "Wresult", tool_call_id="1")
HISTORIES = [
    [SYSTEM],
    [SYSTEM, ASKED, ANSWER, AGAIN],
    [SYSTEM, CALL, RESULT],
    [CALL, RESULT, ANSWER, ASKED],
    [SYSTEM, ASKED, CALL, RESULT, AGAIN],
    [SYSTEM, ANSWER, ASKED],
    [ASKED, ANSWER, SECOND, AGAIN],
    [ASKED, ANSWER, CALL, RESULT],
    [ASKED, CALL, AGAIN],
    [SYSTEM, RESULT, ASKED],
    [ASKED, ANSWER, RESULT],
    [ASKED, said("assistant", ""), AGAIN],
    [SYSTEM, ASKED, CALL, RESULT, said("system", "Wnote"), ANSWER, AGAIN],
]


def test_every_template_is_known_or_reported_and_shows_any_history(caplog):
    paths = sorted((llamacpp.source() / "models/templates").glob("*.jinja"))
    assert len(paths) > 80
    for path in (path for path in paths if not re.search(NOT_FOR_CHAT, path.stem)):
        caplog.clear()
        prompter = Prompter(Template(path.read_text(), TOKENIZER), TOKENIZER, {}, -1)
        expected = next((name for name, names in KNOWN.items() if re.search(names, path.stem)), "unknown")
        assert prompter.dialect.name == expected, path.stem
        assert prompter.capabilities.supports_tool_calls == (expected != "unknown") == (not caplog.text), path.stem
        for messages in () if re.search(NEEDS_MORE, path.stem) else HISTORIES:
            text = prompter.render(ask(messages=messages, tools=[EDIT]))[0].text
            assert [word for word in re.findall(r"W\w+", json.dumps(messages)) if word not in text] == [], path.stem


@pytest.mark.parametrize(("name", "reasons"), [("MiniMax-M2", True), ("ByteDance-Seed-OSS", False)])
def test_an_unknown_template_gets_no_grammar(load, caplog, name, reasons):
    runtime = load(name)
    assert (
        ("tool calls and reasoning" not in caplog.text) == (runtime.prompter.dialect.reasoning is not None) == reasons
    )
    assert runtime.encode_chat(ask(tools=[EDIT])).answer_format.tools == ()
    with pytest.raises(RequestError, match="does not know how"):
        runtime.prepare_chat(ask(tools=[EDIT], tool_choice="required"))


def received(answer):
    return answer.reasoning, answer.text, answer.calls


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HARMONY_CALL = '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"path": "a"}'
CALLED = [("edit", '{"path": "a"}', True)]


@pytest.mark.parametrize(
    ("answer", "meant"),
    [
        (FINAL + "So.", ("", "So.", [])),
        (THOUGHT * 2 + FINAL + "So.", ("Hm.\n\nHm.", "So.", [])),
        (HARMONY_CALL, ("", "", CALLED)),
        (THOUGHT + HARMONY_CALL.replace("commentary", "analysis"), ("Hm.", "", CALLED)),
        (f"<|channel|>commentary<|message|>A.<|end|><|start|>assistant{THOUGHT}{FINAL}B.", ("Hm.", "A.\n\nB.", [])),
        (f"<|channel|>commentary{THOUGHT}<|channel|>commentary to=assistant{FINAL}So.", ("Hm.", "So.", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("<|channel|>final json<|message|>{}", ("", "{}", [])),
        (HARMONY_CALL.replace("json", "write"), ("", "", CALLED)),
        (HARMONY_CALL.replace("edit ", "edit<|channel|>commentary "), ("", "", CALLED)),
    ],
)
def test_harmony_messages_may_come_in_any_order(load, answer, meant):
    runtime = load("gpt-oss")
    assert received(say(runtime, ask(tools=[EDIT]), runtime.tokenizer.encode(answer))) == meant


def test_harmony_continues_an_answer_and_skips_reasoning_on_the_right_channel(load):
    runtime = load("gpt-oss")

    def ending(**fields):
        return runtime.tokenizer.decode(runtime.encode_chat(ask(**fields)).tokens).rpartition("Go.<|end|>")[2]

    assert ending(messages=[*ask().messages, ANSWER]) == f"<|start|>assistant{FINAL}Wanswer"
    assert ending(thinking=False) == "<|start|>assistant" + THOUGHT.replace("Hm.", "")
    assert received(say(runtime, ask(thinking=False), runtime.tokenizer.encode(FINAL + "So."))) == ("", "So.", [])


@pytest.mark.parametrize("family", ["gpt-oss", "gemma", "glm", "glm-4.6"])
def test_reasoning_and_text_before_a_call_reach_the_next_prompt(load, family):
    runtime = load(family)
    both = CALL | {"content": "Wsaid", "reasoning_content": "Wthought"}
    text = runtime.prompter.render(ask(messages=[ASKED, both, RESULT], tools=[EDIT]))[0].text
    assert re.findall(r"W[a-z]+", text.partition("Wasked")[2]) == ["Wthought", "Wsaid", "Wpath", "Wresult"]
    later = runtime.prompter.render(ask(messages=[ASKED, both, RESULT, AGAIN], tools=[EDIT]))[0].text
    assert "Wsaid" in later


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [('{path:<|"|>a<|"|>,n:x}', "x}"), ("{other:1}", "other"), ("{n:1}", "}"), ("{path:1}", "1}")],
)
def test_gemmas_notation_is_held_to_its_schema(load, arguments, unwanted):
    text = f"<|tool_call>call:edit{arguments}<tool_call|>"
    assert refused(load("gemma"), ask(tools=[EDIT]), text).startswith(unwanted)


EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
IN_CODE = f"Gemma writes `<channel|>`:\n```\n{EMPTY_THOUGHT}\n```"


@pytest.mark.parametrize("tools", [[], [EDIT]])
@pytest.mark.parametrize(
    ("answer", "meant"),
    [
        (EMPTY_THOUGHT + "So.", ("", "So.")),
        ("So." + EMPTY_THOUGHT, ("", "So.")),
        ("```\nx\n```<channel|>", ("", "```\nx\n```")),
        ("A.<|channel><|channel>thought\nHm.<channel|>B.", ("Hm.", "A.\n\nB.")),
        (IN_CODE, ("", IN_CODE)),
    ],
)
def test_gemma_may_open_or_close_a_thought_anywhere_in_its_text(load, tools, answer, meant):
    runtime = load("gemma")
    assert received(say(runtime, ask(tools=tools), runtime.tokenizer.encode(answer))) == (*meant, [])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("quote", ["", '<|"|>', '"', "'"])
def test_gemma_may_quote_a_key(load, quote, choice):
    runtime = load("gemma")
    send = tool("send", **{"x-id": {"type": "integer"}, "headers": {"type": "object"}})
    text = f"<|tool_call>call:send{{{quote}x-id{quote}:1,headers:{{{quote}a b{quote}:2}}}}<tool_call|>"
    answer = say(runtime, ask(tools=[send], tool_choice=choice), runtime.tokenizer.encode(text))
    assert answer.calls == [("send", '{"x-id": 1, "headers": {"a b": 2}}', True)]
