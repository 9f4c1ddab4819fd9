"""Claude Code, Codex and OpenCode, set up as docs/clients.md says, each write a file through the real server.

The engine is real, so what they reuse is real. Its model is tiny and random, with part of Qwen's vocabulary and
Qwen's template, and a guide dictates what it says. `scripts/install-clients` installs them.
"""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import apis, llamacpp
from support.apis import xml_call
from support.converted import tiny_file
from support.edited import Copy

from outcrop.engine.request import Finished, Token
from outcrop.files.gguf import ModelFile

MANUAL = Path(__file__).parents[2] / "docs/clients.md"
PATH = os.pathsep.join([str(llamacpp.CACHE / "clients/node_modules/.bin"), os.environ["PATH"]])
MERGES = 20_000
CONTROLS, TAGS = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# For each case: the command and the call that writes a file. Codex gives a model that it knows other tools.
CASES = {
    "claude": ("claude -p --model local --allowedTools=Write", ("Write", {"file_path": "FILE", "content": "é\n"})),
    "codex": ("codex exec -s workspace-write", ("exec_command", {"cmd": "echo é > b.txt"})),
    "codex-patch": (
        "codex exec -s workspace-write -m gpt-5.5",
        ("apply_patch", {"input": "*** Begin Patch\n*** Add File: b.txt\n+é\n*** End Patch\n"}),
    ),
    "opencode": ("opencode run", ("write", {"content": "é\n", "filePath": "FILE"})),
}
SETTINGS = {"codex": ".codex/config.toml", "opencode": ".config/opencode/opencode.json"}
OFFLINE = {
    f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
} | {"npm_config_offline": "true", "NO_PROXY": "127.0.0.1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with ModelFile(llamacpp.source() / "models/ggml-vocab-qwen35.gguf") as qwen:
        tokens = [*qwen.metadata["tokenizer.ggml.tokens"]][: 256 + MERGES] + CONTROLS + TAGS
        merges = [*qwen.metadata["tokenizer.ggml.merges"]][:MERGES]
    kinds = np.array([1] * (256 + MERGES) + [3] * len(CONTROLS) + [4] * len(TAGS), np.int32)
    ends = dict.fromkeys(("eos_token_id", "bos_token_id", "padding_token_id"), tokens.index("<|im_end|>"))
    copy = Copy(tiny_file("qwen35moe"))
    for key, value in ({"tokens": tokens, "merges": merges, "token_type": kinds} | ends).items():
        copy.metadata[f"tokenizer.ggml.{key}"] = value
    copy.metadata["qwen35moe.context_length"] = 65536
    copy.metadata["tokenizer.chat_template"] = apis.qwen_template()
    for name in ("token_embd.weight", "output.weight"):
        copy.tensors[name] = np.resize(copy.tensors[name], (len(tokens), copy.tensors[name].shape[1]))
    return copy.write(tmp_path_factory.mktemp("model") / "m.gguf")


class Dictation:
    """Allows one token at a time, and checks that the server's own guide would have allowed it too."""

    def __init__(self, tokens, guide):
        self.left, self.guide, self.refused = tokens, guide, []

    def allowed(self, ahead=()):
        token = self.left[min(len(ahead), len(self.left) - 1)]
        mask = np.zeros(token // 32 + 1, np.uint32)
        mask[-1] = 1 << token % 32
        return mask

    def accept(self, token):
        self.left = self.left[1:] or self.left
        if self.guide:
            if (mask := self.guide.allowed()) is not None and not mask[token // 32] >> token % 32 & 1:
                self.refused.append(token)
            return self.guide.accept(token)
        return token


def dictate(runtime, call):
    """Has the model make this call, and then answer its result. Gives each turn's guide, tokens and timings."""
    submit, turns = runtime.loop.submit, []

    def dictated(request, emit):
        prompt = runtime.tokenizer.decode(request.prompt)
        working = "# Tools" in prompt  # or else it is a side request, as for a title
        answer = f"Writing it.\n\n{call}" if working and "<tool_response>" not in prompt else "ALL DONE"
        thought = "It is easy.\n</think>\n\n" * prompt.endswith("<think>\n")
        guide = Dictation(runtime.tokenize(f"{thought}{answer}<|im_end|>"), request.guide)
        turn = {"guide": guide, "tokens": [*request.prompt]}
        turns.extend([turn] * working)

        def watched(event):
            turn["tokens"] += [event.id] if isinstance(event, Token) else []
            turn["timings"] = event.timings if isinstance(event, Finished) else None
            emit(event)

        return submit(replace(request, guide=guide), watched)

    runtime.loop.submit = dictated
    return turns


def set_up(name, url, home):
    """Follows the client's section of the manual. Gives its environment."""
    section = next(part for part in MANUAL.read_text().split("\n## ") if f"\n{name}" in part)
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section.replace("http://127.0.0.1:8080", url), re.DOTALL))
    variables = dict(re.findall(r"\b([A-Z_]+)=(\S+)", blocks.pop("sh")))
    for text in blocks.values():
        (settings := home / SETTINGS[name]).parent.mkdir(parents=True)
        settings.write_text(text)
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), url)  # whatever is meant for another host is refused there
    return {"PATH": PATH, "HOME": str(home)} | OFFLINE | proxies | variables


@pytest.mark.parametrize("case", CASES)
def test_a_client_finishes_a_tool_round_and_reuses_its_prompt(case, model, tmp_path):
    command, (tool, written) = CASES[case]
    name, *arguments = command.split()
    if not (program := shutil.which(name, path=PATH)):
        pytest.skip(f"{name} is not installed. Run scripts/install-clients.")
    (work := tmp_path / "work").mkdir()
    subprocess.run(["git", "init", "-q", work], check=True)
    options = {"device": "cpu", "max_context": 65536, "parallel": 2, "cache_spill_mib": 0, "quiet": True}
    with apis.serving(api_key="KEY") as client, client.load(model, **options):
        turns = dictate(client.runtime, xml_call(tool, **written).replace("FILE", str(work / "b.txt")))
        done = subprocess.run(
            [program, *arguments, "Write b.txt"],
            env=set_up(name, client.server.url, tmp_path / "home"),
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert (done.returncode, "ALL DONE" in done.stdout) == (0, True), done.stdout + done.stderr
    assert (work / "b.txt").read_text() == "é\n"
    first, second = turns
    print(f"{case} read {first['timings'].prompt_n} tokens, and then {second['timings'].prompt_n}")
    assert (first["guide"].refused, second["timings"].cache_n) == ([], len(first["tokens"]) - 1)
