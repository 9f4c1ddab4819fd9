"""The routes with which the web page erases a deleted chat, on the real engine."""

import threading

import pytest
from support.cached import ATTENTION, HYBRID, OPTIONS
from support.converted import tiny_file
from support.native import Client, serving
from support.scripted import PATIENCE
from support.steps import open_rigged
from support.waiting import eventually

from outcrop import system
from outcrop.cache.disk import Folder
from outcrop.cache.handle import Handle
from outcrop.chat.conversation import Conversation

SYSTEM = {"role": "system", "content": "Mind the rules. " * 8}
SETTINGS = OPTIONS | {"max_context": 1024, "parallel": 2, "cache_ram": 64, "prompt_cache_root": 32}


def chat(*texts):
    return [SYSTEM, *({"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts))]


SECRET = "A secret, which goes on for long enough to fill a page of the cache with nothing else."
TURNS = [chat(SECRET), chat(SECRET, "Oh.", "And more."), chat(SECRET, "Ah.", "A branch.")]
OTHER = chat(SECRET + " But this is another chat.")


def reused(client, messages, **fields):
    body = {"messages": messages, "max_tokens": 3, "temperature": 0} | fields
    return client.post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]["cache_n"]


def handle_of(client, messages):
    return client.post("/cache/handle", json={"messages": messages}).raise_for_status().json()["handle"]


def erase(client, handle):
    return client.post("/cache/erase", json={"handles": [handle]}).raise_for_status().json()["complete"]


def root_of(handle):
    return int(handle.partition("-")[0])


def stored_lengths():
    return sorted(len(entry.snapshot.tokens) for entry in Folder(system.home() / "conversations").read().values())


@pytest.mark.parametrize("model", [HYBRID, ATTENTION])
def test_every_turn_and_branch_goes_from_every_tier_and_the_root_stays(model):
    with serving(tiny_file(model), **SETTINGS) as client:
        for messages in TURNS[:2]:
            reused(client, messages)
    with serving(tiny_file(model), **SETTINGS) as client:
        assert reused(client, TURNS[2])
        (handle,) = {handle_of(client, messages) for messages in TURNS}
        assert erase(client, handle)
        assert [slot["n_tokens"] for slot in client.get("/slots").json()] == [0, 0]
        client.runtime.loop.call(client.runtime.loop.cache.check)
        client.runtime.loop.call(client.runtime.loop.cache.flush)
        assert stored_lengths() == [root_of(handle)]
        assert reused(client, TURNS[1]) == root_of(handle)
        assert client.get("/monitor").json()["requests"][0]["why"]["kind"] == "hit"  # Not even the loss is remembered.


def test_other_chats_and_other_keys_keep_theirs():
    with serving(tiny_file(ATTENTION), ("a", "b"), **SETTINGS) as client, Client(client.base_url, "b") as neighbour:
        for each, messages in ((client, OTHER), (client, TURNS[0]), (neighbour, TURNS[0])):
            reused(each, messages)
        whole = reused(neighbour, TURNS[0])
        assert erase(client, handle_of(client, TURNS[0]))
        assert reused(neighbour, TURNS[0]) == whole
        assert reused(client, TURNS[0]) < whole < reused(client, OTHER)
        assert client.post("/cache/erase", json={"handles": ["none"]}).status_code == 400
        assert client.post("/cache/erase", json={"handles": []}, headers={"x-api-key": "c"}).status_code == 401


def test_what_another_model_stored_goes_too():
    with serving(tiny_file(ATTENTION), **SETTINGS) as client:
        reused(client, TURNS[0])
        handle = handle_of(client, TURNS[0])
    assert max(stored_lengths()) > root_of(handle)
    with serving(tiny_file(HYBRID), **SETTINGS) as client:
        assert erase(client, handle)
    assert max(stored_lengths(), default=0) <= root_of(handle)


def test_a_running_request_puts_it_off_and_a_stopped_prompt_goes_too(monkeypatch):
    monkeypatch.setattr("outcrop.api.supervisor.open_engine_loop", open_rigged)
    with serving(tiny_file(ATTENTION), **SETTINGS) as client:
        messages = chat(SECRET * 5)
        handle = handle_of(client, messages)
        loop = client.runtime.loop
        outcomes = []
        read_a_part = threading.Event()

        def erase_and_stop(work):
            if loop.slots()[0].tokens > root_of(handle) + 64 and not read_a_part.is_set():
                outcomes.append(loop.cache.erase_conversations([Handle.parse(handle)]))
                generation.cancel()
                read_a_part.set()

        generation = client.runtime.prepare_chat(Conversation(messages=messages), max_tokens=1)
        loop.runner.before = erase_and_stop
        generation.start(lambda event: None)
        assert read_a_part.wait(PATIENCE) and outcomes == [False]
        eventually(lambda: not loop.slots()[0].busy)
        assert root_of(handle) < loop.slots()[0].tokens < len(generation.request.prompt) - 64
        assert erase(client, handle)
        assert reused(client, messages) == root_of(handle)
