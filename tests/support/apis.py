"""The real server on a loopback port, and one way to put a question to any of its three chat APIs.

Questions go through the makers' SDKs, whose streaming helpers put the events together and reject a wrong order.
"""

import json
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import anthropic
import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.server.app import Server
from support import llamacpp
from support.scripted import PATIENCE

APIS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
HELLO = [{"role": "user", "content": "hi"}]
LIMITS = {"chat": "max_completion_tokens", "messages": "max_tokens", "responses": "max_output_tokens"}
every_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def qwen_template():
    return (llamacpp.source() / "models/templates/Qwen3.5-4B.jinja").read_text()


def xml_call(name, **arguments):
    """As Qwen writes it."""
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def says(engine, answer, thought="Hm."):
    """Sets the scripted engine's answer, for Qwen's template."""
    engine.script = f"{thought}\n</think>\n\n{answer}".encode()


def prompts(client):
    """The texts of all that the scripted engine has been given."""
    return [client.runtime.tokenizer.decode(run.request.prompt) for run in client.runtime.loop.runs]


def declare(api, name, schema):
    if api == "messages":
        return {"name": name, "input_schema": schema}
    function = {"name": name, "parameters": schema}
    return {"type": "function"} | (function if api == "responses" else {"function": function})


def body(api, messages=HELLO, tools=None, limit=4096, **fields):
    """`tools` maps names to schemas."""
    sent = {"model": "any", "input" if api == "responses" else "messages": messages, LIMITS[api]: limit}
    if isinstance(tools, dict):
        sent["tools"] = [declare(api, name, schema) for name, schema in tools.items()]
    elif tools is not None:
        sent["tools"] = tools
    return sent | fields


def result(api, call_id, content):
    """What a client adds to the history when it has run a tool."""
    if api == "chat":
        return {"role": "tool", "tool_call_id": call_id, "content": content}
    if api == "messages":
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": content}]}
    return {"type": "function_call_output", "call_id": call_id, "output": content}


@dataclass
class Reply:
    raw: dict
    history: list  # the answer, as a client would send it back
    finish: str  # in the words of Chat Completions
    prompt: int
    cached: int
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of id, name and arguments as JSON text

    @property
    def arguments(self):
        return [json.loads(arguments) for _, _, arguments in self.calls]


def _chat(raw):
    choice = raw["choices"][0]
    message = choice["message"]
    usage = raw["usage"]
    counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    calls = [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    said = message.get("reasoning_content", ""), message.get("content") or ""
    return Reply(raw, [message], choice["finish_reason"], *counts, *said, calls)


def _messages(raw):
    blocks = raw["content"]
    usage = raw["usage"]
    finish = {"tool_use": "tool_calls", "max_tokens": "length"}.get(raw["stop_reason"], "stop")
    prompt = sum(usage[f"{kind}input_tokens"] for kind in ("", "cache_read_", "cache_creation_"))
    said = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
    calls = [(block["id"], block["name"], json.dumps(block["input"])) for block in blocks if "input" in block]
    history = [{"role": "assistant", "content": blocks}]
    return Reply(raw, history, finish, prompt, usage["cache_read_input_tokens"], *said, calls)


def _responses(raw):
    items = raw["output"]
    usage = raw["usage"]
    calls = [(item["call_id"], item["name"], item["arguments"]) for item in items if item["type"] == "function_call"]
    finish = "length" if raw["status"] == "incomplete" else "tool_calls" if calls else "stop"
    said = ("".join(i["content"][0]["text"] for i in items if i["type"] == kind) for kind in ("reasoning", "message"))
    return Reply(
        raw, items, finish, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], *said, calls
    )


class Client(httpx.Client):
    def __init__(self, server, key="none"):
        super().__init__(base_url=server.url, trust_env=False, timeout=4 * PATIENCE)
        self.server = server
        how = {"api_key": key, "max_retries": 0, "timeout": 4 * PATIENCE}
        self.openai = openai.OpenAI(
            base_url=f"{server.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **how
        )
        self.anthropic = anthropic.Anthropic(
            base_url=server.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **how
        )

    @property
    def runtime(self):
        return self.server.service.runtime

    def ask(self, api, stream, *args, **fields):
        sent = body(api, *args, **fields)
        read = {"chat": _chat, "messages": _messages, "responses": _responses}[api]
        if not stream:
            response = self.post(APIS[api], json=sent)
            assert response.status_code == 200, response.text
            return read(response.json())
        return read(self._streamed(api, sent).model_dump(exclude_none=True, warnings=False))

    def _streamed(self, api, sent):
        if api == "chat":  # its helper proper raises at a length stop
            state = ChatCompletionStreamState()
            how = {"stream": True, "stream_options": {"include_usage": True}}
            for chunk in self.openai.chat.completions.create(model="", messages=[], extra_body=sent, **how):
                state.handle_chunk(chunk)
            return state.current_completion_snapshot
        if api == "messages":
            with self.anthropic.messages.stream(model="", messages=[], max_tokens=1, extra_body=sent) as events:
                return events.get_final_message()
        with self.openai.responses.stream(model="", input="", extra_body=sent) as events:
            *earlier, last = events
        done = [
            event.item.model_dump(exclude_none=True) for event in earlier if event.type.endswith("output_item.done")
        ]
        assert [item["id"] for item in done] == [item.id for item in last.response.output]
        deltas = "".join(event.delta for event in earlier if event.type == "response.output_text.delta")
        assert deltas == last.response.output_text
        return last.response

    def events(self, path, sent):
        """A stream's events, read as they come. A comment or [DONE] stays text."""
        with self.stream("POST", path, json=sent | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            name = None
            for line in filter(None, response.iter_lines()):
                if line.startswith("event: "):
                    name = line.removeprefix("event: ")
                    continue
                event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else line
                assert name is None or name == event["type"]
                yield event

    def gauges(self):
        lines = (line.removeprefix("llamacpp:").split() for line in self.get("/metrics").text.splitlines())
        return {words[0]: float(words[1]) for words in lines if words[0] != "#"}

    def load(self, model, open_loop=None, **options):
        """A context in which the server has this model."""
        runtime = Runtime(model, Config(**options), open_loop=open_loop)
        self.server.serve(runtime)
        return closing(runtime)


@contextmanager
def serving(**options):
    with ExitStack() as stack:
        client = stack.enter_context(Client(stack.enter_context(Server(Serving(port=0, **options)))))
        stack.callback(client.openai.close)
        stack.callback(client.anthropic.close)
        yield client
