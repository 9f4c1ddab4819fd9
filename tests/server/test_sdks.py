"""The makers' SDKs, unchanged, on the real Granite model."""

import json

import anthropic
import pydantic
import pytest
from support import apis

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for /v1/completions
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CAPITAL = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
WEATHER = [{"role": "user", "content": "What is the temperature in Paris?"}]
PERSON = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_temperature", "description": "Get the current temperature in a city", "strict": True}


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def client():
    with apis.serving(max_tokens=60) as client, client.load(GRANITE, device="cpu", max_context=2048, cache_spill_mib=0):
        client.runtime.sampling = client.runtime.sampling.updated({"temperature": 0})
        yield client


def test_chat_completions(client):
    chat = client.openai.chat.completions
    whole = chat.create(model="any", messages=CAPITAL, n=2, logprobs=True)
    assert all("Paris" in choice.message.content and choice.logprobs.content[0].logprob < 0 for choice in whole.choices)
    assert chat.parse(model="any", messages=PERSON, response_format=Person).choices[0].message.parsed.age == 36

    tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
    with chat.stream(model="any", messages=WEATHER, tools=tools, tool_choice="required") as events:
        (choice,) = events.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", {"city": "Paris"})
    history = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
    answer = chat.create(model="any", messages=history, tools=tools)
    assert "17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > answer.usage.prompt_tokens / 2


def test_responses(client):
    responses = client.openai.responses
    with responses.stream(model="any", input=CAPITAL) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert "Paris" in text == events.get_final_response().output_text
    assert responses.parse(model="any", input=PERSON, text_format=Person).output_parsed.name == "Ada"

    tools = [{"type": "function", "parameters": CITY, **TOOL}]
    (call,) = responses.create(model="any", input=WEATHER, tools=tools, tool_choice="required").output
    assert (call.name, json.loads(call.arguments)) == (TOOL["name"], {"city": "Paris"})
    history = [*WEATHER, call, {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}]
    assert "17" in responses.create(model="any", input=history, tools=tools).output_text


def test_messages(client):
    messages, asked = client.anthropic.messages, {"model": "any", "max_tokens": 60}
    with messages.stream(**asked, messages=CAPITAL) as events:
        assert "Paris" in "".join(events.text_stream)
        usage = events.get_final_message().usage
    counted = messages.count_tokens(model="any", messages=CAPITAL).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert messages.parse(**asked, messages=PERSON, output_format=Person).parsed_output == Person(name="Ada", age=36)

    asked["tools"] = [TOOL | {"input_schema": CITY}]
    with messages.stream(**asked, messages=WEATHER, tool_choice={"type": "tool", "name": TOOL["name"]}) as events:
        (call,) = (first := events.get_final_message()).content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
    history = [
        *WEATHER,
        {"role": "assistant", "content": first.content},
        apis.result("messages", call.id, "17 degrees"),
    ]
    assert "17" in messages.create(**asked, messages=history).content[0].text
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(**asked, messages=[{"role": "user", "content": "word " * 3000}])


def test_fault_21_echo_scores_a_prompt_cold_and_warm(client):
    def score(prompt):
        asked = {"model": "any", "prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
        return client.openai.completions.create(**asked).choices[0].logprobs.token_logprobs

    cold, warm, wrong = map(score, ["one two three four five"] * 2 + ["one two three four table"])
    assert (len(cold), cold[0], warm[1:]) == (6, None, pytest.approx(cold[1:], abs=0.05))
    assert cold[4] > wrong[4] + 3
