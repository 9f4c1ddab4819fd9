"""The command line's short forms and suggestions, chat's commands, and answers from a server that already runs."""

import io
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest
from support import apis, scripted, seeing
from support.waiting import eventually

from outcrop import system
from outcrop.cli import arguments, main
from outcrop.cli.announcement import announcing


@pytest.fixture
def stand_in(monkeypatch):
    installed = scripted.install(monkeypatch)
    installed.script = b"Yes"
    return installed


@pytest.fixture
def model(tmp_path):
    return str(scripted.write_model(tmp_path / "m.gguf"))


@pytest.fixture(autouse=True)
def type_in(monkeypatch):
    def type_in(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    type_in("")
    return type_in


def prompts(loop):
    return ["".join(chr(t) if t < 256 else "|" for t in run.request.prompt) for run in loop.runs]


@pytest.mark.parametrize(
    ("line", "variable", "expected"),
    [
        ("run m why", "", ("m", "why")),
        ("run m -n 5 why", "", ("m", "why")),
        ("run why -m m", "", ("m", "why")),
        ("run m -- -x", "", ("m", "-x")),
        ("run m -", "", ("m", "-")),
        ("run m", "", ("m", "")),
        ("run why", "v", ("v", "why")),
        ("run m why", "v", ("m", "why")),
        ("run m -n 3 -- -x", "", ("m", "-x")),
        ("run -n 3 -- m --", "", ("m", "--")),
        ("chat m", "v", ("m", "")),
        ("plan", "v", ("v", "")),
    ],
)
def test_the_model_needs_no_flag(monkeypatch, line, variable, expected):
    monkeypatch.setenv("OUTCROP_MODEL", variable)
    args = arguments.parse(line.split())
    assert (args.model, args.prompt) == expected


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--version", f"outcrop {metadata.version('outcrop')}"),
        ("serv", "Did you mean serve?"),
        ("serve --max-contxt 5", "Did you mean --max-context?"),
        ("run m --temprature=1", "Did you mean --temperature?"),
        ("run -m m why so", "Put the prompt in quotes."),
    ],
)
def test_what_ends_at_once(capsys, line, said):
    with pytest.raises(SystemExit):
        main(line.split())
    assert said in "".join(capsys.readouterr())


def test_a_mistyped_variable_and_a_context_in_k(stand_in, model, monkeypatch, capsys):
    monkeypatch.setenv("OUTCROP_THREAD", "2")
    monkeypatch.setenv("OUTCROP_NOTES_OF_MINE", "x")
    assert main(["run", model, "why", "-c", "64k"]) == 0
    (warning,) = re.findall("warning.*", capsys.readouterr().err)
    assert warning.endswith("Did you mean OUTCROP_THREADS?")
    assert stand_in.latest.config.max_context == 65536 and stand_in.latest.config.quiet


def test_system_and_retry(stand_in, model, type_in):
    type_in("/retry\none\n/system Be brief.\n/retry\n/system\ntwo\n")
    assert main(["chat", model]) == 0
    assert prompts(stand_in.latest) == [
        "|user\none|\n|assistant\n",
        "|system\nBe brief.|\n|user\none|\n|assistant\n",
        "|user\none|\n|assistant\nYes|\n|user\ntwo|\n|assistant\n",
    ]


@contextmanager
def announced(model, open_loop=None, **options):
    with apis.serving(api_key=("a", "b"), max_tokens=1) as client, client.load(model, open_loop, **options):
        client.runtime.sampling = client.runtime.sampling.updated({"top_k": 1, "seed": 4})
        with announcing(client.server.url, client.server.owner_key, Path(model), client.runtime.config):
            yield client.runtime.loop


def test_run_and_chat_use_a_server_that_has_the_model(stand_in, model, type_in, capsys):
    with announced(model, scripted.stand_in(script=b"Far"), max_context=64) as loop:
        assert main(["run", model, "why", "--temperature=0.5", "--logit-bias=7=-inf"]) == 0
        type_in(f"one\n{'x' * 99}\ntwo\n")
        assert main(["chat", model, "-c", "64"]) == 0
        printed = capsys.readouterr()
        assert printed.out == "Far\n" * 3 and "/clear starts a new" in printed.err and stand_in.latest is None
        assert prompts(loop)[2] == "|user\none|\n|assistant\nFar|\n|user\ntwo|\n|assistant\n"
        request = loop.runs[0].request
        assert (request.sampling.temperature, request.sampling.top_k, request.cache_prompt) == (0.5, 40, False)
        assert request.sampling.seed != 4 and request.sampling.logit_bias == {7: -float("inf")}
    assert not list((system.home() / "servers").iterdir())


def test_a_server_with_another_model_or_other_options_is_left_alone(stand_in, model, tmp_path, capsys):
    with announced(model, scripted.stand_in(), reasoning="off") as loop:
        assert main(["run", model, "why"]) == 0
        assert main(["run", model, "why", "--reasoning=off", "--kv=f32"]) == 0
        assert main(["run", str(scripted.write_model(tmp_path / "other.gguf")), "why", "--reasoning=off"]) == 0
    assert not loop.runs and capsys.readouterr().err.count("so it is not used") == 2


def test_a_real_model_says_the_same_through_a_server(tmp_path, capsys):
    model = str(seeing.folder_of("llama") / "model.gguf")
    seeing.picture(0, (64, 32)).save(tmp_path / "a.png")
    line = ["run", model, "why", f"--image={tmp_path}/a.png", "--seed=3", "-n", "20", "--deterministic", "-t", "1"]
    assert main(line) == 0
    alone = capsys.readouterr()
    with announced(model, deterministic=True, threads=1):
        assert main(line) == 0
    served = capsys.readouterr()
    assert served.out == alone.out and "Using the server" in served.err and "Planned" not in alone.err


def test_a_killed_server_is_forgotten_and_its_log_is_whole(stand_in, model, tmp_path, capsys):
    log = tmp_path / "a log"
    command = [sys.executable, "-m", "support.scripted", "serve", "-m", model, "--port=0", "--log-file", log]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: log.exists() and "Listening" in log.read_text())
            (announcement,) = (system.home() / "servers").glob("*.json")
            assert announcement.stat().st_mode & 0o77 == 0
            assert main(["run", model, "why", "-n", "2"]) == 0 and stand_in.latest is None
            eventually(lambda: "POST /v1/chat/completions 200" in log.read_text())
        finally:
            server.kill()
    key = json.loads(announcement.read_text())["key"]
    assert "`outcrop cache clear` deletes them" in log.read_text() and key not in log.read_text()
    assert main(["run", model, "why"]) == 0 and stand_in.latest and not announcement.exists()


def test_options_of_one_model_need_its_name(capsys):
    assert main(["serve", "--port=0", "--alias=local"]) == 1
    assert "--alias belongs to one model" in capsys.readouterr().err


def test_an_error_does_not_end_a_typed_conversation(stand_in, model, monkeypatch):
    def typed():
        for text, script in (("one", b"Yes"), ("two", [scripted.OutcropError("It is busy.")]), ("three", b"")):
            stand_in.script = script
            yield text

    monkeypatch.setattr("outcrop.cli.stdin.is_terminal", lambda: True)
    monkeypatch.setattr("outcrop.cli.editor.read_messages", typed)
    assert main(["chat", model]) == 0
    assert prompts(stand_in.latest)[-1] == "|user\none|\n|assistant\nYes|\n|user\nthree|\n|assistant\n"
