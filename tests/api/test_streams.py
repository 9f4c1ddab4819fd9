"""Reading an answer from Python: whole, in a coroutine, and while another thread cancels it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
from support import apis, scripted
from support.apis import HELLO, says, xml_call
from support.scripted import PATIENCE, WAIT
from support.waiting import eventually

import outcrop

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]


class Point(pydantic.BaseModel):
    x: int


class Shape(pydantic.BaseModel):
    name: str
    points: list[Point]


@pytest.fixture
def stand_in(monkeypatch):
    return scripted.install(monkeypatch)


@pytest.fixture
def engine(stand_in, tmp_path):
    model = scripted.write_model(tmp_path / "m.gguf", {"tokenizer.chat_template": apis.qwen_template()})
    with outcrop.Engine(model, max_context="4k") as engine:
        yield engine


def test_a_whole_answer_goes_back_into_the_history(engine, stand_in):
    says(stand_in, "So.\n\n" + xml_call("add", a=1) + "\n" + xml_call("add", a=2))
    stream = engine.chat(HELLO, tools=TOOLS)
    next(stream)
    reply = stream.reply()
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "So.", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    history = [
        *HELLO,
        reply.message,
        *({"role": "tool", "tool_call_id": c.id, "content": ""} for c in reply.tool_calls),
    ]
    cut = engine.chat(history, tools=TOOLS, max_tokens=len(stand_in.script) - 30).reply()
    assert (len(cut.tool_calls), cut.finish_reason) == (1, "limit")
    prompt = stand_in.latest.runs[1].request.prompt
    assert engine.count_tokens(history, tools=TOOLS) == len(prompt) and b"<parameter=a>\n2\n" in bytes(
        t % 256 for t in prompt
    )
    assert (engine.count_tokens("hi there"), engine.context) == (7, 4096)


def test_a_pydantic_class_is_a_schema(engine, stand_in):
    says(stand_in, '{"name": "dot", "points": [{"x": 1}]}')
    assert engine.chat(HELLO, json_schema=Shape).reply().parsed == Shape(name="dot", points=[Point(x=1)])
    with pytest.raises(outcrop.OutcropError, match="ended with 'limit'"):
        _ = engine.chat(HELLO, json_schema=Shape, max_tokens=20).reply().parsed
    engine.chat(HELLO, json_schema=Point, max_tokens=20).reply()
    assert stand_in.latest.runs[-1].overruled
    with pytest.raises(outcrop.RequestError, match="BaseModel"):
        engine.chat(HELLO, json_schema=dict)


def test_another_thread_cancels(engine, stand_in):
    stand_in.script = [*b"ab", WAIT]
    stream = engine.generate("x")
    assert next(stream).text + next(stream).text == "ab"
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(stream.reply)
        eventually(reading.running)
        stream.close()
        reply = reading.result(PATIENCE)
    assert (reply.text, reply.finish_reason) == ("ab", "cancelled") and stand_in.latest.runs[0].cancelled.is_set()


def test_coroutines(engine, stand_in):
    async def main():
        stand_in.script = [*b"abc", WAIT]
        stalled = asyncio.ensure_future(engine.generate("x"))
        await asyncio.sleep(0)
        assert [chunk.text async for chunk in engine.generate("x", max_tokens=3)] == ["a", "b", "c", ""]
        assert (await engine.generate("x", max_tokens=2)).text == "ab"
        stalled.cancel()
        await asyncio.wait([stalled])

    asyncio.run(main())
    assert stand_in.latest.runs[0].cancelled.is_set()
