"""Every template that llama.cpp ships: its dialect is found or reported, and any client's history renders."""

import json
import re

import pytest
from support import llamacpp
from support.chatting import ask, joined, source, tool
from support.scripted import METADATA

from outcrop.chat.answer.constraint import constrain
from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.grammar import Grammars
from outcrop.chat.answer.parser import AnswerParser
from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.prompt.detection import detect
from outcrop.chat.prompt.prompter import Prompter
from outcrop.chat.prompt.template import Template
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.json_arguments import JsonArguments
from outcrop.chat.syntax.markup import NAME
from outcrop.chat.syntax.raw_strings import Tags
from outcrop.chat.syntax.reasoning import THINK_TAGS, ReasoningSyntax
from outcrop.chat.syntax.tagged_arguments import TaggedArguments
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.tools import read_tools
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
}
NOT_FOR_CHAT = "tts|ASR|translategemma"
# These fail with any tools or any past answer, in `transformers` too, unless they are given variables of their own.
NEEDS_MORE = "firefunction|llama-cpp-deepseek-r1|IFM-K2"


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


@pytest.mark.parametrize(("name", "reasons"), [("GLM-4.6", True), ("google-gemma-4-31B-it", False)])
def test_an_unknown_template_gets_no_grammar(load, caplog, name, reasons):
    runtime = load(name)
    assert (
        ("tool calls and reasoning" not in caplog.text) == (runtime.prompter.dialect.reasoning is not None) == reasons
    )
    assert runtime.encode_chat(ask(tools=[EDIT])).answer_format.tools == ()
    with pytest.raises(RequestError, match="does not know how"):
        runtime.prepare_chat(ask(tools=[EDIT], tool_choice="required"))


GLM = Dialect(
    "GLM",
    THINK_TAGS,
    CallSyntax(
        TaggedArguments(Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", end="</tool_call>")),
        openers=("<tool_call>",),
        heads=(NAME + "\n",),
        between="\n<tool_call>",
    ),
)
CHANNELS = Dialect(
    "gpt-oss",
    ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant<|channel|>final<|message|>"),
    CallSyntax(
        JsonArguments(),
        openers=("<|start|>assistant<|channel|>commentary",),
        heads=(f" to=functions.{NAME} <|constrain|>json<|message|>",),
    ),
)
GLM_CALL = "<tool_call>edit\n<arg_key>path</arg_key>\n<arg_value>a</arg_value>b</arg_value>\n"
GLM_CALL += "<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
CALLED = [("edit", '{"path": "a</arg_value>b", "n": 2}', True)]


@pytest.mark.parametrize(
    ("dialect", "answer", "text", "calls"),
    [
        (GLM, f"<think>Hm.</think>\nSo.\n{GLM_CALL}", "So.", CALLED),
        (CHANNELS, f"{ANALYSIS}final<|message|>So.", "So.", []),
        (CHANNELS, f"{ANALYSIS}commentary to=functions.edit <|constrain|>json<|message|>{CALLED[0][1]}", "", CALLED),
    ],
)
def test_a_new_family_needs_only_its_dialect(dialect, answer, text, calls):
    expected = AnswerFormat(dialect=dialect, reasoning="possible", tools=tuple(read_tools([EDIT]).values()))
    parser, guide = AnswerParser(expected), constrain(expected, lambda: Grammars(TOKENIZER), TOKENIZER)
    steps, masked = [], 0
    for token in answer.encode():
        mask = guide.allowed()
        assert mask is None or mask[token // 32] >> token % 32 & 1
        masked += mask is not None
        steps.append(parser.feed(bytes([guide.accept(token)])))
    steps.append(parser.end(finished=True))
    assert ("".join(step.reasoning for step in steps), "".join(step.text for step in steps)) == ("Hm.", text)
    assert (joined([delta for step in steps for delta in step.calls]), masked > 0) == (calls, bool(calls))


def test_a_new_dialect_is_found_by_its_template():
    assert detect(Template(source("GLM-4.6"), TOKENIZER), TOKENIZER, [GLM]).dialect == GLM
