"""Tools and schemas on published models, through the public `Engine`."""

import json

import pytest
from support.chatting import TEMPLATES, joined, tool

from outcrop import Engine

WEATHER = tool("get_weather", ["city"], city={"type": "string", "maxLength": 20})
WEATHER["function"]["description"] = "Gives the current weather in a city."


@pytest.fixture(scope="module", params=["granite", "smollm"])
def engine(request):
    with Engine(TEMPLATES[request.param], device="cpu", max_context=2048) as engine:
        engine.family = request.param
        yield engine


def chat(engine, messages, **options):
    chunks = list(engine.chat(messages, temperature=0, max_tokens=60, **options))
    calls = joined([delta for chunk in chunks for delta in chunk.tool_calls])
    return "".join(chunk.text for chunk in chunks), calls, chunks[-1]


def test_a_tool_round_reuses_its_first_prompt(engine):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the weather in Oslo?"}]
    choice = "auto" if engine.family == "granite" else "required"  # SmolLM2 has never learnt to call tools
    text, calls, first = chat(engine, messages, tools=[WEATHER], tool_choice=choice)
    assert (calls, first.finish_reason) == ([("get_weather", '{"city": "Oslo"}', True)], "tool_calls"), text
    call = {"id": "1", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    messages += [
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "It is 17 degrees and sunny in Oslo."},
    ]
    text, calls, second = chat(engine, messages, tools=[WEATHER])
    assert "17" in text, (text, calls)
    assert second.timings.cache_n >= first.timings.prompt_n


def test_row_43_a_tag_in_prose_is_no_call(engine):
    sentence = "To call a tool, start with the `<tool_call>` tag, and then go on in JSON."
    messages = [{"role": "system", "content": "Repeat the user's sentence exactly, and say nothing else."}]
    messages += [{"role": "user", "content": f"Repeat this sentence: {sentence}"}]
    begun = {"role": "assistant", "content": sentence.partition(" the")[0]}
    text, calls, _ = chat(engine, [*messages, begun], tools=[tool("shell", ["command"], command={"type": "string"})])
    assert "`<tool_call>` tag" in text and calls == [], text


def test_a_schema_is_enforced(engine):
    properties = {"capital": {"type": "string", "maxLength": 12}, "rating": {"enum": [1, 2, 3]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    text, _, last = chat(engine, [{"role": "user", "content": "What is the capital of France?"}], json_schema=schema)
    assert last.finish_reason == "eos"
    assert json.loads(text) in [{"capital": "Paris", "rating": rating} for rating in (1, 2, 3)]
