"""Real processes that are killed, interrupted or run out of disk, and files that go bad under a real engine."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
from support.cached import HYBRID, OPTIONS, Reply, Talker, text
from support.converted import tiny_file
from support.hub import REPO, Hub
from support.scripted import PATIENCE

from outcrop.cache.disk import record
from outcrop.cache.snapshot import CacheError
from outcrop.config import Config
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Request
from outcrop.files.gguf import ModelFile

# The command, with a fault: a limit on the size of files, or a signal at the nth call of a function.
FAULTY = """
import itertools, os, pkgutil, resource, signal, sys, time
from outcrop.cli import main
fault, number = sys.argv[1], int(sys.argv[2])
signal.signal(signal.SIGINT, signal.default_int_handler)
if fault == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))
elif fault:
    ending, place, name = fault.split()
    owner, calls = pkgutil.resolve_name(f"outcrop.{place}"), itertools.count(1)
    real = getattr(owner, name)
    def call(*args, **options):
        if next(calls) == number:
            os.kill(os.getpid(), signal.Signals[ending])
            time.sleep(0.3)
        return real(*args, **options)
    setattr(owner, name, call)
sys.exit(main(sys.argv[3:]))
"""


def outcrop(*args, fault="", at=1, typed=""):
    command = [sys.executable, "-Bc", FAULTY, fault, str(at), *map(str, args), "--device=cpu", "--threads=1"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr, done.stderr
    return done


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".partial", ".incomplete")]


@pytest.mark.parametrize(
    "stage",
    [
        "files.gguf:ModelFile read_into",
        "experts.disk:Disk read",
        "runner.recorder:Recorder record_step",
        "runner.window:Window advance",
        "engine.drafts.drafter:Drafter begin",
        "cache.ram:RamStore close",
    ],
)
def test_ctrl_c_at_each_stage_of_a_run(stage):
    args = "run", "-m", tiny_file(HYBRID), "--prefill=8", "--prefill-window=64", "-n", 4, "--temperature=0", "rock " * 9
    assert outcrop(*args, fault=f"SIGINT {stage}").returncode == 130


@pytest.mark.parametrize(
    ("fault", "at", "status"),
    [
        ("SIGKILL cache.disk.record write", 2, -signal.SIGKILL),
        ("SIGKILL cache.disk.folder:Folder add", 3, -signal.SIGKILL),
        ("SIGINT cache.disk.record write", 2, 130),
        ("full", 6000, 0),
    ],
)
def test_a_spill_that_is_cut_off_loses_nothing_stored(tmp_path, fault, at, status):
    with Talker(HYBRID, cache_spill_mib=64, cache_dir=tmp_path) as talker:
        stored = talker.ask(text(0, 100)).history
        talker.restart()
        args = "chat", "-m", tiny_file(HYBRID), "-n", 2, "--deterministic", "--cache-dir", tmp_path
        done = outcrop(*args, fault=fault, at=at, typed="rock " * 30)
        assert done.returncode == status and ("cannot save" in done.stderr) == (fault == "full")
        talker.restart()
        assert talker.ask([*stored, 1]).cached == len(stored) - 1
    assert not leftovers(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        server.files = {"m.gguf": tiny_file(HYBRID).read_bytes()}
        server.handle_error = lambda *_: None  # its client dies
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "status"),
    [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130), ("full", 1)],
)
def test_a_download_that_is_cut_off_resumes(hub, tmp_path, fault, status):
    args = ("run", "-m", REPO, "-n", 1, "rock")
    half = len(hub.files["m.gguf"]) // 2
    if fault == "full":
        done = outcrop(*args, fault=fault, at=half)
        assert "what has arrived is kept" in done.stderr
    else:
        hub.cuts = [half]
        done = outcrop(*args, fault=f"{fault} files.hub.download:_Transfer request", at=2)
    assert done.returncode == status and leftovers(tmp_path)
    assert outcrop(*args).returncode == 0 and hub.served[-1][1] > 0 and not leftovers(tmp_path)


def test_a_conversion_that_is_cut_off_leaves_nothing(tmp_path, monkeypatch):
    from support import tiny

    folder = tmp_path / "model"
    home = tmp_path / "home"
    tiny.save("llama", folder)
    monkeypatch.setenv("OUTCROP_HOME", str(home))
    args = "run", "-m", folder, "-n", 1, "rock"
    full = outcrop(*args, fault="full", at=100_000)
    assert (full.returncode, "free space" in full.stderr, list(home.rglob("*.gguf*"))) == (1, True, [])
    stopped = outcrop(*args, fault="SIGINT convert.converter padded", at=2)
    assert (stopped.returncode, list(home.rglob("*.gguf*"))) == (130, [])
    assert outcrop(*args).returncode == 0


def test_a_model_that_is_emptied_while_in_use_fails_clearly_and_its_conversations_are_saved(tmp_path):
    path = shutil.copy(tiny_file(HYBRID), tmp_path / "m.gguf")
    config = Config(**OPTIONS | {"parallel": 1, "cache_dir": tmp_path / "cache"})
    with ModelFile(path) as file, closing(EngineLoop.open(file, config)) as scheduler:

        def send_both():
            """The second follows the first at once."""
            Reply(scheduler, Request(text(0, 70), 1), lambda event: hasattr(event, "timings") and os.truncate(path, 0))
            return Reply(scheduler, Request(text(1, 20), 1))

        second = scheduler.call(send_both)
        with pytest.raises(AssertionError, match=r"Failed.*m\.gguf was overwritten or cut short"):
            second.wait()
    assert len(list(tmp_path.rglob("*.manifest"))) == 1


def test_a_slot_file_with_sound_checksums_and_any_fields_is_refused_or_gives_cold_answers(tmp_path):
    rng = random.Random(0)
    refused = 0
    path = tmp_path / "slot"
    odd = [None, True, -1, 0, 1, 64, 99, 1 << 31, 1 << 70, 0.5, 1e999, "", "00", "é", [], ["00"] * 2, {}, {"1": "00"}]
    with Talker(HYBRID, parallel=1) as talker:
        prompt = [*talker.ask(text(0, 100), root=70).history, 1]
        talker.scheduler.save_slot(0, path)
        with record.open_plain(path) as saved:
            size = record.read_header(saved, 0)[0]
            whole = path.read_bytes()
        line, _, tokens = whole[record.BLOCK :][:size].partition(b"\n")
        for _ in range(300):
            fields = json.loads(line)
            within = rng.choice([fields, fields, fields["checkpoints"]])
            key = rng.choice(list(within))
            within |= rng.choice([{key: rng.choice(odd)}, {str(rng.choice(odd)): within.pop(key)}])
            changed = json.dumps(fields).encode() + b"\n" + tokens[: rng.choice([None, None, None, -1, -4])]
            with path.open("wb") as file:
                record.write(file, b"", np.frombuffer(changed, np.uint8))
                file.write(whole[record.stored_size(size) :])
            talker.scheduler.erase_slot(0)
            try:
                talker.scheduler.restore_slot(0, path)
            except CacheError:
                refused += 1
            else:
                talker.ask(prompt, 1)
    assert 200 < refused < 300
