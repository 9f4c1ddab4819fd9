"""No request may get a 5xx: not those that schemathesis derives from the schema, nor good ones with a part spoilt."""

import copy
import json
import logging
import math
import random
import subprocess
import sys

import pytest
from support import apis, scripted
from support.apis import APIS, HELLO, body, result, xml_call

SCHEMA = {"type": "object", "properties": {"a": {"type": ["string", "null"], "default": ""}}, "required": ["a"]}
ODD = [None, True, -1, 0, 1.5, 10**30, math.nan, "", "text", "\ud800", "\0", [], {}, [None], [[]], [{}], {"type": []}]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with apis.serving() as client:
        stand_in = scripted.stand_in(script=f"Hm</think>Yes{xml_call('f', a=1)}".encode())
        path = tmp_path_factory.mktemp("fuzz") / "m.gguf"
        with client.load(
            scripted.write_model(path, {"tokenizer.chat_template": apis.qwen_template()}), stand_in, max_context=4096
        ):
            yield client


def test_schemathesis_finds_no_5xx(client, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.server.url}/openapi.json", "--seed=0"]
    command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=12", "--suppress-health-check=all"]
    command += ["--exclude-path=/slots", "--generation-database=none", "--no-shrink"]  # it gives 503 when asked to
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert client.runtime.loop.runs


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(inner)


@apis.every_api
def test_no_spoilt_part_of_a_tool_round_gives_a_5xx(client, api, caplog):
    reply, wanted = client.ask(api, False, HELLO, {"f": SCHEMA}), {"type": "json_schema", "schema": SCHEMA}
    history = [*HELLO, *reply.history, result(api, reply.calls[0][0], [{"type": "text", "text": "ok"}])]
    own = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": wanted}, "reasoning_effort": "low"},
        "messages": {
            "system": "s",
            "thinking": {"type": "enabled", "budget_tokens": 9},
            "output_config": {"format": wanted},
        },
        "responses": {"instructions": "s", "reasoning": {"effort": "low"}, "text": {"format": wanted}},
    }[api]
    choice = {"type": "tool" if api == "messages" else "function", "name": "f", "function": {"name": "f"}}
    good = json.loads(json.dumps(body(api, history, {"f": SCHEMA}, tool_choice=choice, stop=["x"], **own)))
    good |= {"chat_template_kwargs": {"enable_thinking": True}}
    assert client.post(APIS[api], json=good).status_code == 200
    rng = random.Random(0)
    for number, _ in enumerate(places(good)):
        for odd in rng.sample(ODD, 3):
            parent, key = [*places(spoilt := copy.deepcopy(good))][number]
            parent[key] = odd
            response = client.post(APIS[api], content=json.dumps(spoilt | {"stream": rng.random() < 0.5}))
            assert response.status_code in (200, 400), (key, odd, response.text)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
