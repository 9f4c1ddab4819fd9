"""The prompt cache as a client sees it: the real server and engine, on tiny models."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support.converted import tiny_file
from support.native import GREEDY, Client, ids, serving, turn
from support.scripted import PATIENCE
from support.waiting import eventually

from outcrop.cache.disk import Folder

HYBRID, ATTENTION = "qwen4exp", "qwen3moe"
both = pytest.mark.parametrize("model", [HYBRID, ATTENTION])


@pytest.fixture
def options(tmp_path):
    paths = {"cache_dir": tmp_path / "my caché", "slot_save_path": tmp_path / "my slots"}
    return {"device": "cpu", "threads": 1, "max_context": 2048, "parallel": 1, "cache_ram": 64} | paths


@pytest.fixture
def serve(options):
    """Stops the last server, and starts another."""

    def start(model=HYBRID, **changes):
        running.close()
        return running.enter_context(serving(tiny_file(model), **{"deterministic": True} | options | changes))

    with ExitStack() as running:
        yield start


@contextmanager
def killed_afterwards(model, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "outcrop", "serve", "-m", model, "--port=0", "--deterministic", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            with Client(next(line for line in child.stderr if line.startswith("Listening")).split()[-1]) as client:
                client.process = child
                yield client
        finally:
            child.kill()


@both
@pytest.mark.parametrize("changes", [{}, {"parallel": 2}], ids=["automatic", "pinned"])
def test_branches_of_one_prefix_survive_each_other_and_a_title(serve, model, changes):
    client, pin = serve(model, cache_spill_mib=0, **changes), {"id_slot": 1} if changes else {}
    chats = [client.extend(ids(0, 240) + ids(seed, 60), **pin) for seed in (1, 2)]
    client.ask(ids(3, 20), **pin)
    assert [client.reused(prompt, **pin) for prompt, _ in chats] == [read for _, read in chats]
    assert [slot["n_tokens"] for slot in client.get("/slots").json()][:-1] in ([], [0])


@both
def test_a_borrowed_snapshot_is_used_again_and_a_repeat_reads_one_token(serve, model):
    client = serve(model, cache_spill_mib=0)
    prompt, read = client.extend(ids(1, 200))
    for seed in (2, 3, 4):
        client.ask(ids(seed, 50))
        assert client.reused(prompt[:read] + [256 + seed] * 30) == read
    assert client.reused(ids(1, 200)) == 199


def test_one_shots_keep_nothing_and_lose_nothing(serve, options):
    client = serve()
    prompt, read = client.extend(ids(0, 200))
    assert {client.ask(ids(n, 90), n_predict=1, cache_prompt=False)["tokens_cached"] for n in range(20)} == {0}
    assert client.reused(prompt) == read
    serve(cache_spill_mib=0)
    assert len(Folder(options["cache_dir"]).scan()) == 1


@both
def test_a_conversation_outlives_kill_9_and_then_its_folder(serve, options, model):
    with killed_afterwards(tiny_file(model), options) as client:
        prompt, read = client.extend(ids(0, 200))
        eventually(Folder(options["cache_dir"]).scan)
    assert serve(model).reused(prompt) == read
    client = serve(model)
    shutil.rmtree(options["cache_dir"])
    assert client.reused(prompt) == 0


def test_sigterm_lets_an_answer_end_and_saves_its_conversation(serve, options):
    model, sent = tiny_file(HYBRID), GREEDY | {"prompt": ids(0, 200), "n_predict": 600, "stream": True}
    with killed_afterwards(model, options) as client, client.stream("POST", "/completion", json=sent) as reply:
        client.process.terminate()
        events = [json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if line]
        assert client.process.wait(PATIENCE) == 0
    answer = [token for event in events for token in event["tokens"]]
    assert (len(answer), serve().ask(sent["prompt"] + answer)["tokens_cached"]) == (600, 799)


def test_damaged_or_foreign_state_is_read_afresh(serve, options, caplog):
    prompt, _ = serve().extend(ids(0, 200))
    assert serve(kv="f32", cache_ram=0).reused(prompt) == 0
    client = serve()
    for path in options["cache_dir"].glob("v1/*.blob"):
        path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\1"))
    assert client.reused(prompt) == 0
    assert "damaged" in caplog.text


@pytest.mark.parametrize("opening", ["<think>\n", "<think>\n\n</think>\n\n"])
def test_history_without_its_thinking_resumes_at_the_turn(serve, opening):
    client, asked = serve(), turn("user", "Hello world " * 100)
    client.ask(asked + turn("assistant") + opening)
    again = asked + turn("assistant", "Yes") + turn("user", "And?") + turn("assistant") + opening
    assert client.reused(again) >= client.count(asked)


def test_checkpoints_cover_the_whole_history_and_the_root(serve):
    client, history = serve(max_context=4096), [turn("system", "the experts " * 150)]
    for number in range(50):
        history.append(turn("user", f"{number}?"))
        client.ask("".join(history) + turn("assistant"), n_predict=1)
        history.append(turn("assistant", "Hello"))
    for changed, at_least in ((61, 31), (9, 1), (1, 1)):
        prompt = "".join(history[:changed]) + turn("user", "No") + turn("assistant")
        assert client.reused(prompt) >= client.count("".join(history[:at_least]))


@both
def test_an_answer_is_reused_whole_though_its_text_has_other_tokens(serve, model):
    client, asked = serve(model, deterministic=False), turn("user", "Hello") + turn("assistant")
    first = client.ask(asked, n_predict=24, logit_bias=[["t", 99], ["o", 99], [" ", 99]], frequency_penalty=9)
    assert client.count(first["content"]) < 24
    again = client.ask(asked + first["content"] + "<|im_end|>\n" + turn("user", "And?") + turn("assistant"))
    assert again["tokens_cached"] >= client.count(asked) + 23


@both
def test_clients_that_outnumber_the_slots_never_mix(serve, model):
    client = serve(model, parallel=2, cache_ram=2)

    def converse(seed):
        prompt, reused = ids(0, 70) + ids(seed, 30), 0
        for number in range(4):
            reused += client.reused(prompt := prompt + ids(10 * seed + number, 40))
        return reused

    with ThreadPoolExecutor(4) as clients:
        assert sum(clients.map(converse, range(1, 5))) > 0


def test_a_conversation_larger_than_the_cache_continues_in_its_slot_and_from_the_disk(serve):
    small = {"cache_ram": 1, "max_context": 4096, "kv": "f32"}
    client = serve(**small)
    prompt, read = client.extend(ids(0, 3000))
    assert client.ask(prompt)["tokens_cached"] == read
    assert serve(**small).ask(prompt)["tokens_cached"] == len(prompt) - 1


def test_fault_32_the_cache_never_takes_more_ram_than_it_was_given(options):
    """A token is 45 KiB here, so the long prompt is 20 MiB, and the short ones fill the cache and go to the disk."""
    options |= {"cache_ram": 8, "kv": "f32", "max_context": 512}
    with killed_afterwards("HuggingFaceTB/SmolLM2-135M-Instruct", options) as client:
        process = Path(f"/proc/{client.process.pid}")

        def mib(field):
            return int(re.search(rf"{field}:\s*(\d+)", (process / "status").read_text())[1]) / 1024

        client.timeout = 4 * PATIENCE
        client.ask(ids(0, 455), n_predict=1, cache_prompt=False)  # touches all but the cache
        (process / "clear_refs").write_text("5")  # forgets the peak so far
        before = mib("VmRSS")
        for seed, length in enumerate((455, 100, 100, 100, 1), 1):
            client.ask(ids(seed, length), n_predict=1)
        eventually(lambda: len(Folder(options["cache_dir"]).scan()) >= 3)
        assert 4 < mib("VmHWM") - before < 8 + 4


@both
def test_fault_21_echo_scores_what_was_generated_alike_cold_and_warm(serve, model):
    client, asked = serve(model, prefill=16), {"echo": True, "logprobs": 1, "max_tokens": 1}
    said = client.ask(ids(0, 40), cache_prompt=False)
    for _ in ("cold", "warm"):
        reply = client.post("/v1/completions", json=asked | {"prompt": (prompt := ids(0, 40) + said["tokens"])}).json()
        scores = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert (len(scores), scores[0], scores.count(None)) == (47, None, 1)
        assert scores[40:46] == pytest.approx([each["logprob"] for each in said["completion_probabilities"]], abs=1e-4)
        client.ask(prompt)
    refused = client.post("/v1/completions", json=asked | {"prompt": ids(0, 300), "logprobs": 1000})
    assert "Lower logprobs" in refused.json()["error"]["message"]


@both
def test_a_retry_resumes_a_prompt_whose_client_left(serve, model):
    client, prompt = serve(model, prefill=32, prefill_window=64), ids(0, 2000)
    with client.stream("POST", "/completion", json={"prompt": prompt, "stream": True, "return_progress": True}) as sent:
        events = (json.loads(line.removeprefix("data: ")) for line in sent.iter_lines() if line)
        next(event for event in events if event["prompt_progress"]["processed"] >= 1200)
    assert client.reused(prompt) >= 1200 - 64


@both
def test_a_slot_file_brings_back_its_checkpoints_after_a_restart(serve, options, model):
    client = serve(model, cache_spill_mib=0)
    _, read = client.extend(ids(0, 200))
    saved = client.act("save", "é 1.bin").json()
    assert (saved["n_saved"], saved["n_written"]) == (read, (options["slot_save_path"] / "é 1.bin").stat().st_size)
    client = serve(model, cache_spill_mib=0, parallel=2)
    restored = client.act("restore", "é 1.bin", slot=1).json()
    assert (restored["id_slot"], restored["n_restored"], restored["n_read"]) == (1, read, saved["n_written"])
    assert min(saved["timings"]["save_ms"], restored["timings"]["restore_ms"]) > 0
    assert client.reused(ids(0, 200)) == 199
    assert "another model" in serve(model, kv="f32").act("restore", "é 1.bin").json()["error"]["message"]


def test_an_erased_conversation_does_not_come_back(serve):
    client = serve(cache_spill_mib=0)
    prompt, read = client.extend(ids(0, 200))
    assert client.act("erase").json() == {"id_slot": 0, "n_erased": read}
    assert client.reused(prompt) == 0


def test_bad_slot_requests_touch_nothing(serve, options, tmp_path):
    client, folder = serve(), options["slot_save_path"]
    prompt, read = client.extend(ids(0, 100))
    assert client.act("save", "good").status_code == 200
    good = (folder / "good").read_bytes()
    (sibling := tmp_path / "sibling").write_bytes(good)
    (folder / "link").symlink_to(sibling)
    (folder / "folder").mkdir()
    (folder / "torn").write_bytes(good[:-5000])
    names = ["../sibling", "..", "a\\b", str(sibling), "link", "folder", "a\0", "\ud800", "é" * 200, "", None, 7]
    refused = [client.act(action, name) for action in ("save", "restore") for name in names]
    refused += [client.act("restore", name) for name in ("torn", "absent")] + [client.act("burn", "good")]
    refused += [client.act(action, "good", slot) for action in ("save", "erase") for slot in (-1, 1, "x", 2**70)]
    refused += [client.post("/completion", json={"prompt": "hi", "id_slot": slot}) for slot in (-2, 1)]
    assert [response.status_code for response in refused] == [400] * len(refused)
    assert (sibling.read_bytes(), len(list(folder.iterdir()))) == (good, 4)
    assert client.reused(prompt) == read
