import io
import itertools
import json
import logging
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import make_dataclass
from pathlib import Path

import httpx
import pytest
from support import llamacpp, scripted
from support.scripted import PATIENCE

from outcrop.cli import arguments, flags, main
from outcrop.cli.terminal import Log
from outcrop.config import Config, Serving
from outcrop.errors import OutcropError

TESTS = Path(__file__).parents[1]


@pytest.fixture
def stand_in(monkeypatch):
    return scripted.install(monkeypatch)


@pytest.fixture
def model(tmp_path):
    return str(scripted.write_model(tmp_path / "m.gguf"))


def prompts(stand_in):
    """The prompts that the engine was given, with each special token as a bar."""
    return ["".join(chr(t) if t < 256 else "|" for t in run.request.prompt) for run in stand_in.latest.runs]


def piped(data):
    return io.TextIOWrapper(io.BytesIO(data))


@contextmanager
def process(*args, stdin=subprocess.DEVNULL):
    """The command as its own process, over the scripted engine."""
    command, pipe = [sys.executable, "-m", "support.scripted", *args], subprocess.PIPE
    with subprocess.Popen(
        command,
        cwd=TESTS,
        stdin=stdin,
        stdout=pipe,
        stderr=pipe,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs inherit it as ignored
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def test_flags_become_options(monkeypatch):
    monkeypatch.setenv("OUTCROP_KV", "f32")
    monkeypatch.setenv("OUTCROP_MODEL", "m.gguf")
    line = "serve -c 36864 -np 4 -t 8 --vram-budget-gib 16 --spec 0 --port 9 --deterministic --expert-cache auto"
    args = arguments.parse([*line.split(), "--allow-host", "a,b", "--allow-host", "c"])
    expected = Config(
        max_context=36864, parallel=4, threads=8, vram_budget_gib=16, spec=0, kv="f32", deterministic=True
    )
    assert (args.model, flags.options(Config, args)) == ("m.gguf", expected)
    assert flags.options(Serving, args) == Serving(port=9, allow_host=("a", "b", "c"))


def test_a_script_for_llama_server_is_understood(monkeypatch):
    for name, value in {
        "LLAMA_ARG_PORT": "7",
        "LLAMA_API_KEY": "k",
        "LLAMA_ARG_ALIAS": "b",
        "LLAMA_ARG_HOST": "h",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OUTCROP_HOST", "::1")
    script = "-hf a/b:Q4_K_M --jinja -ngl -1 -fa --ctx-size=8192 -np -1 -t 6 -ub 512 -ctk q8_0 --n-cpu-moe 30 -fa on"
    script += " -ot .ffn_.*_exps.=CPU -a local --ctx-checkpoints 4 --cache-ram -1 --temp 0.6 --top_k -1 -n 99 --metrics"
    script += ' --sleep-idle-seconds 60 --no-slots --reasoning off --chat-template-kwargs {"a":1} --no-mmap'
    args = arguments.parse(["serve", *script.split()])
    assert " ".join(args.unneeded) == "--jinja -ngl -fa -ub --n-cpu-moe -ot --metrics --no-mmap"
    assert (args.model, args.temperature, args.top_k) == ("a/b:Q4_K_M", 0.6, 0)
    chat = {"reasoning": "off", "reasoning_budget": 0, "chat_template_kwargs": {"a": 1}}
    assert flags.options(Config, args) == Config(max_context=8192, threads=6, kv="int8", prompt_cache=4, **chat)
    expected = Serving(host="::1", port=7, api_key="k", alias="local", max_tokens=99, idle_unload=60, no_slots=True)
    assert flags.options(Serving, args) == expected


@pytest.mark.parametrize(
    ("script", "kv"), [("-ctk f16 -ctv bf16", "fp16"), ("--cache-type-k q4_0 -ctv f16", "int8"), ("-ctv f32", "f32")]
)
def test_llama_servers_cache_types_choose_the_nearest_format(script, kv):
    assert flags.options(Config, arguments.parse(["serve", "-m", "m", *script.split()])).kv == kv


def test_no_draft_flag_of_llama_server_stops_a_script():
    declared = re.findall(r'common_arg\(\s*\{(".*?")\}(, ")?', (llamacpp.source() / "common/arg.cpp").read_text())
    drafts = [each for each in declared if re.search('draft|"--spec-', each[0])]
    words = [[flag, "1"][: 1 + bool(value)] for names, value in drafts for flag in re.findall('"(-.*?)"', names)]
    args = arguments.parse(["serve", "-m", "m", *itertools.chain(*words), "--spec-min-p", "0.5"])
    assert (len(args.unneeded) > 60, args.spec_min_p) == (True, 0.5)


@pytest.mark.parametrize("flag", ["--control-vector", "--ssl-key-file", "--rope-scaling"])
def test_llama_server_flags_that_would_matter_are_refused(flag, capsys):
    with pytest.raises(SystemExit):
        arguments.parse(["serve", "-m", "m.gguf", flag, "x"])
    assert flag in capsys.readouterr().err


def test_llama_servers_switches_that_change_what_clients_get_are_honoured():
    def parsed(script):
        return arguments.parse(["serve", "-m", "m", *script.split()])

    args = parsed('--no-ui -rea on --chat-template-kwargs {"a":1} --reasoning-format deepseek')
    assert flags.options(Serving, args).no_webui
    assert flags.options(Config, args).chat_template_kwargs == {"enable_thinking": True, "a": 1}
    assert args.unneeded == ["--reasoning-format"]
    with pytest.raises(OutcropError, match="--reasoning-format none is not available"):
        parsed("--reasoning-format none")


@pytest.mark.parametrize(
    "source",
    ["--api-key", "--api-key-file", "--host", "OUTCROP_API_KEY", "OUTCROP_API_KEY_FILE", "LLAMA_API_KEY"],
)
def test_an_unset_shell_variable_does_not_open_the_server(source, monkeypatch, capsys):
    words = [source, ""] if source.startswith("-") else []
    if not words:
        monkeypatch.setenv(source, "")
    assert main(["serve", "-m", "./absent.gguf", "--port", "0", *words]) == 1
    assert capsys.readouterr().err.startswith(f"error: {source} is empty.")


def test_serve_applies_its_defaults_and_unloads_without_the_hub_or_grammars(model, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    words = ["--port", "0", "-ngl", "99", "--jinja", "--temp", "0.25", "-n", "3", "--idle-unload", "0.01", "--no-slots"]
    with process("serve", "-m", model, *words) as child:
        said = [*itertools.takewhile(lambda line: "is unloaded" not in line, child.stderr)]
        assert not re.findall("huggingface_hub|llguidance", "".join(said))
        assert [line.split(": ")[-1] for line in said if "llama-server" in line] == ["-ngl --jinja\n"]
        url = next(line for line in said if line.startswith("Listening")).split()[-1]
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as client:
            reply = client.post("/completion", json={"prompt": "a"}).json()
            assert (reply["content"], reply["generation_settings"]["temperature"]) == ("bcd", 0.25)
            assert client.get("/slots").status_code == 404


def test_every_option_is_in_the_manual():
    manual = (TESTS.parent / "docs/options.md").read_text()
    names = [*Config.declared(), *Serving.declared(), *flags.SAMPLING]
    assert [name for name in names if not re.search(f"`--{name.replace('_', '-')}[ `]", manual)] == []


def test_the_list_of_commands_needs_no_library():
    command = [sys.executable, "-X", "importtime", "-m", "outcrop", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "doctor" in result.stdout
    assert not re.findall(r"\b(pydantic|numpy|rich)\b", result.stderr)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "outcrop", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--vram-budget-gib" in result.stdout
    assert not re.findall(r"\b(numpy|rich|fastapi|tokenizers|jinja2|huggingface_hub)\b", result.stderr)


def test_run_prints_the_answer_alone_on_stdout(stand_in, model, capsys):
    stand_in.script = b"[red]Paris\x1b[0m. More"
    words = ["-n", "50", "--temperature", "0", "--stop", " More", "--logit-bias", "5=-1.5", "--system", "S"]
    assert main(["run", "-m", model, *words, "Where?"]) == 0
    out, err = capsys.readouterr()
    assert out == "[red]Paris\x1b[0m.\n"
    assert "Loading [bold]weights" in err
    assert "answer 20 at 50.0/s" in err
    assert prompts(stand_in) == ["|system\nS|\n|user\nWhere?|\n|assistant\n"]
    request = stand_in.latest.runs[0].request
    assert (request.max_tokens, request.sampling.temperature, request.sampling.logit_bias) == (50, 0, {5: -1.5})
    assert stand_in.latest.config.prompt_cache == 0


def test_a_full_disk_is_an_error_for_the_answer_but_not_for_the_log(stand_in, model, capsys, monkeypatch):
    with monkeypatch.context() as patch, Path("/dev/full").open("wb", buffering=0) as full:
        patch.setattr(sys, "stderr", io.TextIOWrapper(full))
        Log().emit(logging.makeLogRecord({"msg": "lost", "levelno": logging.INFO, "levelname": "INFO"}))
    with monkeypatch.context() as patch, Path("/dev/full").open("w") as full:
        patch.setattr(sys, "stdout", full)
        assert main(["run", "-m", model, "-n", "2", "x"]) == 1
    assert "Cannot write the output: No space left" in capsys.readouterr().err


def test_a_terminal_is_not_driven_by_the_model_or_by_labels(stand_in, model, capsys, monkeypatch):
    stand_in.script = b"a\x1b]0;title\x07\tb"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(["run", "-m", model, "x"]) == 0
    out, err = capsys.readouterr()
    assert out == "a\ufffd]0;title\ufffd\tb\n"
    assert "Loading [bold]weights" in err


def test_run_continues_standard_input_where_there_is_no_template(stand_in, tmp_path, capsys, monkeypatch):
    model = scripted.write_model(tmp_path / "m.gguf", {"tokenizer.chat_template": None})
    monkeypatch.setattr(sys, "stdin", piped(b"a"))
    assert main(["run", "-m", str(model), "-c", "4", "-"]) == 0
    out, err = capsys.readouterr()
    assert (out, "no chat template" in err, "context is full" in err) == ("bcd\n", True, True)


def test_run_keeps_reasoning_off_stdout_and_within_its_budget(stand_in, model, capsys):
    stand_in.script = b"<think>hm</think> A"
    assert main(["run", "-m", model, "--reasoning-budget", "50", "1"]) == 0
    out, err = capsys.readouterr()
    assert (out, "hm\n\n" in err, stand_in.latest.runs[0].request.guide is None) == ("A\n", True, False)


def test_chat_keeps_a_history_without_reasoning_or_refused_turns(stand_in, model, capsys, monkeypatch):
    stand_in.script = b"<think>hm</think> A"
    monkeypatch.setattr(sys, "stdin", piped(f"1\n\n{'x' * 600}\n2\n/clear\n3\n/exit\n4\n".encode()))
    assert main(["chat", "-m", model]) == 0
    turn = "|user\n{}|\n|assistant\n".format
    assert prompts(stand_in) == [turn(1), turn(1) + "A|\n" + turn(2), turn(3)]
    assert "/clear" in capsys.readouterr().err


def test_bench(stand_in, model, capsys, monkeypatch):
    def record(**values):
        return make_dataclass("Record", values)(**values)

    def measure(scheduler, prompt, answer):
        lanes = (record(name="PCIe", achieved_gbps=12.5, ceiling_gbps=50.0),)
        speeds = {"prefill_tps": 900.0, "decode_tps": 80.25, "hit_rate": 0.75, "bandwidth": lanes}
        return record(device="GPU", threads=8, prompt_tokens=prompt, answer_tokens=answer, **speeds)

    monkeypatch.setattr("outcrop.cli.bench.measure", measure)
    assert main(["bench", "-m", model]) == 0
    assert re.search(r"900.0 .* 384 tokens.*80.2 .* 75.0%.*PCIe +12.5 +50.0 +25%", capsys.readouterr().out, re.DOTALL)
    assert main(["bench", "-m", model, "--json", "-c", "4096"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["prompt_tokens"], report["bandwidth"][0]["ceiling_gbps"]) == (2048, 50)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "--spec", "many", "x"], "--spec must be auto or "),
        (["run", "--top-p", "2", "x"], "--top-p must be a number from 0 to 1"),
        (["run", ""], "The prompt is empty"),
        (["run", "-c", "8", "x"], "raise --max-context"),
        (["chat", "-m", "./[b]\x1b.gguf"], ".gguf"),
    ],
)
def test_errors_are_one_plain_line(stand_in, model, capsys, args, message):
    assert main([args[0], "-m", model, *args[1:]]) == 1
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    assert re.match(f"error: .*{re.escape(message)}", err.splitlines()[-1])


def test_a_busy_port_is_reported_before_loading(model):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with process("serve", "-m", model, "--port", str(port)) as child:
            _, err = child.communicate(timeout=PATIENCE)
    assert child.returncode == 1
    assert re.fullmatch(f"error: Cannot listen on 127.0.0.1, port {port}: .*--port.\n", err)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_serve_stops_cleanly_in_the_middle_of_an_answer(model, ending):
    with process("--stall", "serve", "-m", model, "--port", "0", "--drain-seconds", "0.1") as child:
        url = next(line for line in child.stderr if line.startswith("Listening")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with httpx.stream("POST", f"{url}/completion", json={"prompt": "a", "stream": True}, trust_env=False) as reply:
            child.send_signal(ending)
            assert '"code":503,"message":"The server is shutting down' in reply.read().decode()
        waiting = "Waiting up to 0.1 s for 1 answer to end.\n" * (ending == signal.SIGTERM)
        assert child.wait(PATIENCE) == 0
        assert re.fullmatch(f"{waiting}.* POST /completion 200 .*; failed with 503\n", child.stderr.read())


@pytest.mark.parametrize(
    ("args", "stdin", "status"), [(["run", "x"], subprocess.DEVNULL, 130), (["chat"], subprocess.PIPE, 0)]
)
def test_ctrl_c_ends_a_run_but_only_an_answer_in_chat(model, args, stdin, status):
    with process("--stall", *args, "-m", model, stdin=stdin) as child:
        if child.stdin:
            print("Hello", file=child.stdin, flush=True)
        assert child.stdout.readline() == "so far\n"
        child.send_signal(signal.SIGINT)
        _, err = child.communicate(timeout=PATIENCE)
    assert (child.returncode, "Traceback" in err) == (status, False)


def test_a_closed_pipe_is_no_error_message(model):
    with process("run", "-m", model, "x") as child:
        child.stdout.close()
        assert child.wait(PATIENCE) == 141
        assert "Error" not in child.stderr.read()
