"""What the user pipes, types and pastes reaches the model whole."""

import codecs
import io
import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pexpect
import pytest
from support import scripted
from support.scripted import PATIENCE

from outcrop import text
from outcrop.cli import main, stdin

TESTS = Path(__file__).parents[1]
CLEAN = "  café 😀\n\nsecond\n"
SAVED = {
    "plain": CLEAN.encode(),
    "bom-crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
}
# The command, on a model that answers with its last user message in brackets, and the number of user messages.
ECHOING = """
import sys
from support import scripted
from outcrop.cli import main
from outcrop.api.runtime import Runtime

stand_in = scripted.install()
prepare_chat = Runtime.prepare_chat

def echo(runtime, conversation, **options):
    asked = [message["content"] for message in conversation.messages if message["role"] == "user"]
    stand_in.script = f"turn {len(asked)}: {asked[-1]!r}".encode()
    return prepare_chat(runtime, conversation, **options)

Runtime.prepare_chat = echo
sys.exit(main())
"""


@pytest.fixture
def model(tmp_path):
    return str(scripted.write_model(tmp_path / "m.gguf", {"tokenizer.chat_template": "{{ messages[-1].content }}"}))


@pytest.fixture
def feed(model, monkeypatch):
    """Runs a command with these bytes on standard input. Returns its status and the prompts that the engine got."""
    stand_in = scripted.install(monkeypatch)
    stand_in.script = b"A"

    def run(data, command, *args):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        status = main([command, "-m", model, *args])
        runs = stand_in.latest.runs if stand_in.latest else []
        return status, [bytes(each.request.prompt).decode() for each in runs]

    return run


@pytest.mark.parametrize("form", SAVED)
def test_a_pipe_reads_like_a_clean_one_and_joins_the_question(feed, form):
    assert feed(SAVED[form], "run", "Why?") == (0, ["  café 😀\n\nsecond\n\nWhy?"])
    assert feed(SAVED[form], "run", "-") == feed(SAVED[form], "run") == (0, [CLEAN])
    assert feed(SAVED[form], "chat") == (0, ["café 😀", "second"])


@pytest.mark.parametrize(("choice", "prompt"), [("on", "[True]"), ("off", "[False]"), ("auto", "[]")])
def test_reasoning_reaches_the_template(feed, tmp_path, choice, prompt):
    (tmp_path / "t.jinja").write_text("[{{ enable_thinking }}]")
    assert feed(b"x", "run", "--reasoning", choice, "--chat-template-file", str(tmp_path / "t.jinja")) == (0, [prompt])


def test_an_empty_pipe_adds_nothing(feed):
    assert feed(b"", "run", "Why?") == feed(b"\n", "run", "Why?") == (0, ["Why?"])


@pytest.mark.parametrize("args", [("run", "Why?"), ("chat",)])
@pytest.mark.parametrize("data", ["café".encode("cp1252"), "cafe".encode("utf-16-le"), SAVED["utf-16-be"][:5]])
def test_what_cannot_be_decoded_gets_a_message(feed, capsys, args, data):
    assert feed(data, *args) == (1, [])
    assert "error: Cannot use standard input: it is not UTF-8 text" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["run", "chat"])
def test_too_much_input_is_refused(feed, capsys, monkeypatch, command):
    monkeypatch.setattr(stdin, "MAX_BYTES", 10)
    assert feed(b"x" * 11, command) == (1, [])
    assert "has over 10 " in capsys.readouterr().err


def test_an_argument_that_is_not_text_is_refused(feed, capsys):
    with pytest.raises(SystemExit):
        feed(b"", "run", os.fsdecode(b"caf\xe9"))
    assert "not UTF-8" in capsys.readouterr().err


def test_decoding_does_not_depend_on_how_the_bytes_arrive():
    rng = random.Random(0)
    for data in [*SAVED.values()] * 25:
        cuts = sorted(rng.sample(range(1, len(data)), 8))
        chunks = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(text.decode(chunks)) == CLEAN


def test_a_slow_pipe_is_waited_for_aloud_and_an_ascii_locale_changes_nothing(model):
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", ECHOING, "run", "-m", model, "Où?"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=TESTS, env=ascii_locale, encoding="utf-8", **pipes) as child:
        assert "add </dev/null" in child.stderr.readline()
        answer, _ = child.communicate("café", timeout=PATIENCE)
    assert answer == "turn 1: 'café\\n\\nOù?'\n"


def test_input_that_is_closed_or_only_for_writing_is_no_input(model, monkeypatch):
    scripted.install(monkeypatch).script = b"A"
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as as_nohup_leaves_it:
        for stream in (None, as_nohup_leaves_it):
            monkeypatch.setattr(sys, "stdin", stream)
            assert main(["run", "-m", model, "Why?"]) == 0


@pytest.fixture
def terminal(model, tmp_path):
    """Starts a command in a pseudo-terminal."""
    environment = os.environ | {"OUTCROP_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def start(command, *args):
        words = ["-c", ECHOING, command, "-m", model, *args]
        child = pexpect.spawn(sys.executable, words, cwd=TESTS, env=environment, encoding="utf-8", timeout=PATIENCE)
        child.delaybeforesend = None
        return closing(child)

    return start


def enter(child, keys, expected):
    child.expect_exact("\x1b[?2004h")  # The editor turns bracketed paste on when it opens.
    child.send(keys)
    child.expect_exact(expected)


def test_run_does_not_wait_for_a_terminal(terminal):
    with terminal("run", "Why?") as child:
        child.expect_exact("turn 1: 'Why?'")


def test_chat_takes_pastes_and_several_lines_and_remembers_them_privately(terminal, tmp_path):
    with terminal("chat") as child:
        enter(child, "\x1b[200~  if é:\r\r/exit\r\x1b[201~done\r", r"turn 1: '  if é:\n\n/exit\ndone'")
        enter(child, "a paste\rthat is not marked\r", r"turn 2: 'a paste\nthat is not marked'")
        enter(child, "/help\r", "Alt-Enter")
        enter(child, "dropped\x03", "\x1b[?2004l")
        enter(child, "/clear\r", "\x1b[?2004l")
        enter(child, "one\x1b\r", "one")
        child.send("two\r")
        child.expect_exact(r"turn 1: 'one\ntwo'")
        enter(child, "\x04", pexpect.EOF)
    assert child.exitstatus == 0
    assert (tmp_path / "chat").stat().st_mode & 0o777 == 0o700

    with terminal("chat") as child:
        enter(child, "x", "x")  # By the time that this shows, the history has loaded.
        child.send("\x7f\x1b[A\r")
        child.expect_exact(r"turn 1: 'one\ntwo'")
        enter(child, "/exit\r", pexpect.EOF)
    assert child.exitstatus == 0
