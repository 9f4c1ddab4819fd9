"""With default options, the prompt cache changes no prompt, loses no conversation, and leaks none."""

import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from filelock import FileLock
from support.apis import qwen_template
from support.converted import tiny_file
from support.native import Client, ids, serving, turn
from support.prepare import SMOLLM
from support.waiting import eventually

from outcrop.cache.disk import Folder, record

HYBRID, ATTENTION = "qwen4exp", "qwen3moe"
both = pytest.mark.parametrize("model", [HYBRID, ATTENTION])
SYSTEM = {"role": "system", "content": "Name the experts of the world. " * 25}
REMINDER = "<reminder>Every chat of an agent starts with these same words.</reminder>\n"
MARKER_TOKENS = 24  # A template opens a turn in fewer than this many.


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def serve(tmp_path, folder):
    """Stops the last server, and starts another on the same folders."""
    template = tmp_path / "qwen.jinja"
    template.write_text(qwen_template())
    options = {"device": "cpu", "threads": 1, "max_context": 4096, "parallel": 1, "cache_ram": 64}
    options |= {"cache_dir": folder, "slot_save_path": tmp_path / "slots", "chat_template_file": template}

    def start(model=HYBRID, **changes):
        running.close()
        path = tiny_file(model) if model in (HYBRID, ATTENTION) else model
        return running.enter_context(serving(path, **options | changes))

    with ExitStack() as running:
        yield start


def chat(client, messages):
    """Returns the number of tokens in the prompt, and how many of them were reused."""
    usage = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4}).json()["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def next_turn(messages, question):
    """The answer comes back changed, as it does from a client that drops the reasoning."""
    return [*messages, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": question * 9}]


def opening(topic):
    return [SYSTEM, {"role": "user", "content": REMINDER + f"{topic} and that " * 12}]


def wait_until_unloaded(client):
    eventually(lambda: not client.runtime.status().loaded)


def stored(folder):
    return [entry.snapshot for entry in Folder(folder).scan()]


def test_typing_a_text_key_by_key_does_not_change_its_tokens(serve):
    text = "The largest city of Australia is"
    client = serve(SMOLLM, max_context=256)
    cold = client.ask(text, cache_prompt=False)
    for end in range(1, len(text)):
        client.ask(text[:end], n_predict=2)
    for warm in (client.ask(text), serve(SMOLLM, max_context=256).ask(text)):
        assert (warm["tokens_evaluated"], warm["content"]) == (6, cold["content"])


def test_a_deterministic_answer_ignores_how_the_model_spelled_the_last_one(serve):
    client = serve(deterministic=True)
    asked = turn("user", "Hello") + turn("assistant")
    said = client.ask(asked, n_predict=24, logit_bias=[["t", 99], ["o", 99], [" ", 99]], frequency_penalty=9)["content"]
    assert client.count(said) < 24
    assert client.reused(asked + said + "<|im_end|>\n" + turn("user", "And?") + turn("assistant")) > 0


@pytest.mark.parametrize("pause", ["restart", "unload"])
def test_a_hybrid_models_chat_resumes_at_its_last_turn_after_a_pause(serve, pause):
    client = serve(idle_unload=0.2 if pause == "unload" else None)
    messages = opening("Rocks")
    length, _ = chat(client, messages)
    for number in range(3):
        if pause == "restart":
            client = serve()
        else:
            wait_until_unloaded(client)
        messages = next_turn(messages, f"And {number}? ")
        longer, reused = chat(client, messages)
        assert reused >= length - MARKER_TOKENS
        length = longer


def test_a_long_chat_leaves_few_of_its_turns_on_the_disk(serve, folder):
    client = serve()
    messages = opening("Rocks")
    for number in range(16):
        messages = next_turn(messages, f"{number}? ")
        chat(client, messages)
        client.runtime.loop.call(client.runtime.loop.cache.flush)
    assert len(stored(folder)) <= 2
    assert max(len(snapshot.checkpoints) for snapshot in stored(folder)) <= 11


@both
def test_a_fork_does_not_consume_its_parent_on_the_disk(serve, model):
    parent = next_turn(opening("Rocks"), "Why? ")
    parent_length, _ = chat(serve(model), parent)
    fork = parent
    for number in range(4):
        fork = next_turn(fork, f"Fork {number}. ")
        chat(serve(model), fork)
    _, reused = chat(serve(model), next_turn(parent, "Go on. "))
    assert reused >= parent_length - MARKER_TOKENS


@both
@pytest.mark.parametrize("unloaded", [False, True])
def test_erasing_takes_every_turn_and_branch_and_nothing_else(serve, folder, model, unloaded):
    client = serve(model, idle_unload=1 if unloaded else None)
    other_length, _ = chat(client, opening("Other"))
    turns = [opening("Secret")]
    for number in range(6):
        turns.append(next_turn(turns[-1], f"{number}? "))
    branch = next_turn(turns[2], "Branch. ")
    for messages in (*turns[:4], branch, *turns[4:]):
        chat(client, messages)
        with client.runtime.supervisor.loaded() as loop:
            loop.call(loop.cache.flush)
    if unloaded:
        wait_until_unloaded(client)
    assert client.act("erase").json()["n_erased"] > 0

    root = client.count(turn("system", SYSTEM["content"].strip()))
    assert not [each for each in stored(folder) if "Secret" in client.runtime.detokenize(each.tokens.tolist())]
    assert root <= chat(client, branch)[1] <= root + MARKER_TOKENS + len(REMINDER)
    assert chat(serve(model), next_turn(opening("Other"), "So? "))[1] >= other_length - MARKER_TOKENS


@both
def test_stored_pages_hold_nothing_of_an_earlier_request(serve, folder, tmp_path, model):
    def stored_after(secret):
        shutil.rmtree(folder, ignore_errors=True)
        client = serve(model)
        client.ask(secret, cache_prompt=False)
        client.ask(ids(0, 70))
        client.act("save", "slot")
        serve(model, cache_spill_mib=0)
        blobs = {path.name: path.read_bytes() for path in folder.glob("v1/*.blob")}
        return blobs | {"slot": (tmp_path / "slots/slot").read_bytes()}

    first = stored_after(ids(1, 300))
    assert len(first) > 2
    assert first == stored_after(ids(2, 300))


@both
def test_each_key_has_a_cache_of_its_own_and_a_lone_key_has_them_all(serve, model):
    ann = serve(model, keys=["ann", "bob"])
    prompt, read = ann.extend(ids(0, 200), seed=12345)
    assert ann.act("save", "mine").status_code == 200
    with Client(ann.base_url, "bob") as bob:
        assert [slot["n_tokens"] for slot in bob.get("/slots").json()] == [0]
        assert "12345" not in bob.get("/slots").text
        assert bob.get("/monitor").json()["requests"] == []
        assert bob.act("erase").json()["n_erased"] == 0
        assert bob.act("restore", "mine").status_code == 400
        assert bob.ask(prompt[:150])["tokens_cached"] == 0
    assert serve(model, keys=["bob", "ann"]).ask(prompt[:-1])["tokens_cached"] <= 150
    assert serve(model, keys=["ann", "bob"]).ask(prompt)["tokens_cached"] == read
    assert serve(model, keys=["new"]).ask(prompt)["tokens_cached"] == len(prompt) - 1


def test_running_out_of_file_handles_deletes_nothing(serve, folder, monkeypatch):
    prompt, read = serve().extend(ids(0, 200))
    client = serve()
    before = set(folder.glob("v1/*"))

    def refuse(path):
        raise OSError(24, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(record, "open_plain", refuse)
        assert client.ask(prompt, n_predict=0)["tokens_cached"] == 0
        assert before <= set(folder.glob("v1/*"))
    assert serve().ask([*prompt[: read + 1], 9])["tokens_cached"] >= read


def test_a_lock_that_another_process_holds_stops_neither_answers_nor_the_exit(serve, folder, caplog):
    serve().ask(ids(0, 200))
    client = serve(cache_ram=1)
    with FileLock(folder / "v1/lock"):
        for seed in range(1, 9):
            assert len(client.ask(ids(seed, 400))["tokens"]) == 6
        serve(cache_spill_mib=0)
    assert "another process holds its lock" in caplog.text
    assert serve().ask(ids(0, 200))["tokens_cached"] == 199


def test_a_server_with_a_small_budget_spares_a_larger_ones_conversations(serve, caplog):
    client = serve()
    chats = [client.extend(ids(seed, 600)) for seed in range(8)]
    client = serve(cache_spill_mib=1)
    for seed in range(10, 16):
        client.ask(ids(seed, 100))
    client = serve()
    assert "stored under a larger --cache-spill-mib" in caplog.text
    assert [client.ask(prompt)["tokens_cached"] for prompt, _ in chats] == [read for _, read in chats]


@both
def test_a_slot_file_restores_into_a_touched_copy_and_names_what_else_differs(serve, tmp_path, model):
    client = serve(model, cache_spill_mib=0)
    prompt, read = client.extend(ids(0, 200))
    client.act("save", "slot")
    copy = shutil.copy(tiny_file(model), tmp_path / "copy.gguf")
    os.utime(copy, (1, 1))
    client = serve(copy, cache_spill_mib=0)
    assert client.act("restore", "slot").json()["n_restored"] == read
    assert client.ask(prompt)["tokens_cached"] == read

    def refusal(**changes):
        return serve(copy, **changes).act("restore", "slot").json()["error"]["message"]

    assert "--kv was 'fp16' and is now 'int8'" in refusal(kv="int8")
    assert "--deterministic was 'off'" in refusal(deterministic=True)
    serve(model)
    np.memmap(copy, np.uint8, "r+")[-100_000:] = 0
    assert "its weights differ" in refusal()
