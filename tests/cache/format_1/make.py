"""Writes the archives beside it with the release da9a208, whose files every later version must open whole.

    git worktree add ../released da9a208 && pip install -e ../released      in an environment of its own
    PYTHONPATH=tests python tests/cache/format_1/make.py THAT_ENVIRONMENT/bin/python

Each archive has a random model, what the release stored for it, and in `next.json` how the release went on from there.
The model is kept too, since stored state is tied to its bytes and its time of change.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
from support import mtp, tiny

MODEL_TIME = 1_700_000_000  # An archive keeps whole seconds exactly.
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SMALL |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SMALL_HYBRID = SMALL | {"shared_expert_intermediate_size": 8, "hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 8}
SMALL_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 4}
SMALL_HYBRID |= {"rope_parameters": tiny.ODD["rope_parameters"] | {"mrope_section": [2, 1, 1]}, "indexer_head_dim": 16}
KV_FORMATS = "fp16", "int8", "f32"
ASKED = {"n_predict": 8, "temperature": 0, "ignore_eos": True, "return_tokens": True, "n_probs": 1}


def save_attention(folder):
    tiny.save("qwen3moe", folder, **SMALL, num_hidden_layers=2)


def save_hybrid(folder):
    """With an MTP head, whose KV is stored too."""
    tiny.CONFIGS["qwen4exp"] |= SMALL_HYBRID
    mtp.save("qwen4exp", folder)


@contextmanager
def serving(python, model, home, *flags):
    command = [python, "-m", "outcrop", "serve", "-m", model, "--port=0", "--device=cpu", "--threads=1", "--quiet"]
    command += ["--max-context=1024", "--parallel=1", "--prompt-cache-root=32", *flags]
    environment = os.environ | {"OUTCROP_HOME": str(home)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Listening")).split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.terminate()


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def converse(post, topic):
    """Holds two turns, and returns the tokens of a third."""
    tokens = []
    for text in (turn("system", "Hello world " * 20) + turn("user", topic * 12), turn("user", "And?"), "So?"):
        tokens += post("/tokenize", content=text + "<|im_start|>assistant\n")["tokens"]
        if text != "So?":
            tokens += post("/completion", **ASKED, prompt=tokens)["tokens"]
    return tokens


def outcome(post, prompt):
    reply = post("/completion", **ASKED, prompt=prompt)
    logprobs = [each["logprob"] for each in reply["completion_probabilities"]]
    return {"prompt": prompt, "cached": reply["tokens_cached"], "tokens": reply["tokens"], "logprobs": logprobs}


def make(python, save, scratch, kept):
    save(scratch / "tiny")
    with serving(python, scratch / "tiny", scratch / "converted"):
        (converted,) = (scratch / "converted").rglob("*.gguf")
    model = shutil.copy(converted, kept / "model.gguf")
    os.utime(model, (MODEL_TIME, MODEL_TIME))

    with serving(python, model, kept / "home") as post:
        prompts = [converse(post, topic) for topic in ("the rock ", "of experts ")]
    prompts.append(prompts[0][:70] + prompts[1][-20:])  # It leaves the first conversation soon after its root.
    going_on = {"store": [], "slots": {}}
    for number, prompt in enumerate(prompts):
        with serving(python, model, shutil.copytree(kept / "home", scratch / f"home-{number}")) as post:
            going_on["store"].append(outcome(post, prompt))

    for kv in KV_FORMATS:
        flags = f"--kv={kv}", "--cache-spill-mib=0", f"--slot-save-path={kept / 'slots'}"
        with serving(python, model, scratch / "other", *flags) as post:
            prompt = converse(post, "with that ")
            post("/slots/0?action=save", filename=kv)
            going_on["slots"][kv] = [outcome(post, each) for each in (prompt, prompt[:70] + prompt[-20:])]
    (kept / "next.json").write_text(json.dumps(going_on))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(python):
    for name, save in (("attention", save_attention), ("hybrid", save_hybrid)):
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as kept:
            make(python, save, Path(scratch), Path(kept))
            with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
                archive.add(kept, ".", filter=without_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
