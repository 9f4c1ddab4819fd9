"""Outcrop's Windows wheel under Wine, which says nothing of the GPU's driver, NTFS or Windows' scheduler."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
from support.converted import tiny_file
from support.native import Client, ids, serving
from support.waiting import eventually
from support.wine import MISSING, Wine

from outcrop.cache.disk import Folder
from outcrop.kernels.cpu.pool import best_instructions

pytestmark = pytest.mark.skipif(MISSING, reason=f"These programs are not installed: {', '.join(MISSING)}")
PATIENCE = 300  # Wine is slow to start programs on a busy machine.
# With f32, the two compilers' rounding is far too small to change a token.
OPTIONS = {"device": "cpu", "threads": 1, "max_context": 1024, "parallel": 1, "kv": "f32", "quiet": True}
FLAGS = ["--device=cpu", "--threads=1", "--max-context=1024", "--parallel=1", "--kv=f32", "--quiet"]
KERNEL_TESTS = ("matmul", "attention", "shared_attention", "mixers", "range", "kv_range", "sampling_kernel")
DISK_TESTS = ("windows/test_calls", "cache/test_disk_store", "engine/test_tiers")
# What is left out is slow, or needs the GPU's emulator.
SUITES = {
    "kernels": ([f"kernels/test_{name}" for name in KERNEL_TESTS], "(portable or AVX) and not (GPU or distribution)"),
    "disks": (DISK_TESTS, "(cpu or not test_tiers) and not damaged"),
}


@pytest.fixture(scope="module")
def wine():
    with Wine().running() as wine:
        yield wine


@pytest.fixture
def folder(tmp_path):
    """It holds a model and Outcrop's home. Its name is not within Windows' code page."""
    folder = tmp_path / "mes modèles 模型"
    folder.mkdir()
    shutil.copy(tiny_file("qwen4exp"), folder / "model.gguf")
    os.utime(folder / "model.gguf", (1_700_000_000, 1_700_000_000))  # Windows keeps times only to 100 ns.
    return folder


def finish(child, data=b""):
    """Its status, output and errors."""
    with child:
        try:
            output, errors = child.communicate(data, PATIENCE)
        finally:
            child.kill()
    return child.returncode, output, errors.decode(errors="replace")


def outcrop(wine, folder, *arguments):
    return wine.start("-m", "outcrop", *arguments, OUTCROP_HOME=folder / "home", HF_HOME=folder / "hub")


@contextmanager
def served(wine, folder):
    """Gives the process and a client."""
    arguments = ["serve", "-m", folder / "model.gguf", "--port=0", "--slot-save-path", folder / "slots", *FLAGS]
    with outcrop(wine, folder, *arguments) as child:
        deadline = threading.Timer(PATIENCE, child.kill)
        deadline.start()
        try:
            said = []
            while not said or not said[-1].startswith("Listening"):
                said.append(child.stderr.readline().decode())
                assert said[-1], "".join(said)
            with Client(said[-1].split()[-1]) as client:
                yield child, client
        finally:
            deadline.cancel()
            child.kill()


def on_linux(folder):
    cache = folder / "home/conversations"
    return serving(folder / "model.gguf", **OPTIONS, cache_dir=cache, slot_save_path=folder / "slots")


def save_slot(client, seed, name):
    """Returns what `extend` does. The conversation is then in that file alone."""
    turn = client.extend(ids(seed, 200))
    assert client.act("save", name).status_code == 200
    assert client.act("erase").status_code == 200
    return turn


def goes_on(client, turn):
    """All that was read before is reused, and the answer is that of a request which reuses nothing."""
    prompt, length = turn
    warm = client.ask(prompt)
    cold = client.ask(prompt, cache_prompt=False)
    assert (warm["tokens_cached"], warm["tokens"]) == (length, cold["tokens"])


@pytest.mark.parametrize("suite", SUITES)
def test_the_tests_pass(wine, suite):
    tiny_file("qwen4exp-small")  # Only Linux can make it.
    names, keywords = SUITES[suite]
    files = [f"tests/{name}.py" for name in names]
    status, output, errors = finish(wine.start("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", keywords, *files))
    report = output.decode(errors="replace") + errors
    assert status == 0, report
    counts = Counter({outcome: int(count) for count, outcome in re.findall(r"(\d+) (passed|skipped)", report)})
    # A CPU with only AVX2 skips half of the kernels' tests.
    assert 2 * counts["passed"] > counts["skipped"], report


def test_doctor_finds_the_instructions_that_linux_does_and_compiles_a_gpu_kernel(wine, folder):
    status, output, errors = finish(outcrop(wine, folder, "doctor"))
    assert status == 0, output.decode() + errors
    assert f"{best_instructions('auto')} kernels" in output.decode()
    assert "it compiles for sm_75" in output.decode()


def test_run_writes_the_bytes_that_it_does_on_linux(wine, folder):
    piped = "Où est 北京?\r\n".encode()
    arguments = ["run", folder / "model.gguf", "déjà vu", "--temperature=0", "-n", "40", *FLAGS]
    status, output, errors = finish(outcrop(wine, folder, *arguments), piped)
    assert status == 0, errors
    linux = subprocess.run([sys.executable, "-m", "outcrop", *arguments], input=piped, capture_output=True, check=True)
    assert output == linux.stdout and not output.isascii()


def test_a_server_chats_and_trades_its_files_with_linux(wine, folder):
    chat = {"messages": [{"role": "user", "content": "Où est 北京?"}], "temperature": 0, "max_tokens": 12}
    chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["é", "北"]}}}
    with on_linux(folder) as client:
        saved_by_linux = save_slot(client, 1, "Linux é")
        stored_by_linux = client.extend(ids(2, 200))
        choices = client.post("/v1/chat/completions", json=chat).json()["choices"]

    with served(wine, folder) as (server, client):
        assert client.post("/v1/chat/completions", json=chat).json()["choices"] == choices
        goes_on(client, stored_by_linux)
        assert client.act("restore", "Linux é").status_code == 200
        goes_on(client, saved_by_linux)
        saved_by_windows = save_slot(client, 3, "Windows é")
        stored_by_windows = client.extend(ids(4, 200))
        server.send_signal(signal.SIGINT)  # Wine turns it into Ctrl-C.
        status, _, errors = finish(server)
        assert (status, errors) == (0, "")
    assert not list((folder / "home/servers").iterdir())

    with on_linux(folder) as client:
        goes_on(client, stored_by_windows)
        assert client.act("restore", "Windows é").status_code == 200
        goes_on(client, saved_by_windows)


def test_what_a_killed_server_stored_serves_the_next(wine, folder):
    cache = Folder(folder / "home/conversations")
    with served(wine, folder) as (_, client):
        turn = client.extend(ids(1, 200))
        eventually(cache.scan)
    with served(wine, folder) as (_, client):
        goes_on(client, turn)
        status, _, errors = finish(outcrop(wine, folder, "run", folder / "model.gguf", "why", "-n", "2"))
        assert status == 0 and "Using the server" in errors, errors
