"""The commands as processes, over the real engine and a tiny model."""

import json
import subprocess
import sys

import httpx
import numpy as np
import pytest
from support import llamacpp
from support.converted import TOKENS, tiny_file
from support.scripted import PATIENCE


def command(name, *args):
    model = tiny_file("qwen4exp")
    return [sys.executable, "-m", "outcrop", name, "-m", model, "--device", "cpu", "-t", "1", "-c", "256", *args]


@pytest.fixture
def client():
    serve = command("serve", "--port", "0", "--kv", "f32", "--quiet")
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as child:
        try:
            url = next(line for line in child.stderr if line.startswith("Listening")).split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as client:
                yield client
            child.terminate()
            assert (child.wait(PATIENCE), child.stderr.read()) == (0, "")
        finally:
            child.kill()


def test_serve_gives_the_probabilities_that_llamacpp_does(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.post("/completion", json={"prompt": TOKENS * 3}).status_code == 400
    body = {"prompt": TOKENS, "n_predict": 8, "temperature": 0, "n_probs": 4, "return_tokens": True}
    reply = client.post("/completion", json=body).json()
    assert (reply["timings"]["prompt_n"], reply["timings"]["predicted_n"], reply["stop_type"]) == (100, 8, "limit")

    rows = llamacpp.logits(tiny_file("qwen4exp"), TOKENS + reply["tokens"], f32_cache=True)[99:-1]
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    assert reply["tokens"] == rows.argmax(1).tolist()
    for step, row in zip(reply["completion_probabilities"], rows, strict=True):
        found = [(each["id"], each["logprob"]) for each in step["top_logprobs"]]
        np.testing.assert_allclose(found, [(i, row[i]) for i in np.argsort(-row)[:4]], atol=1e-3)

    lines = client.post("/completion", json=body | {"stream": True}).text.split("\n\n")[:-1]
    parts = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [part["completion_probabilities"][0] for part in parts[:-1]] == reply["completion_probabilities"]


def test_bench_reports_json():
    done = subprocess.run(command("bench", "--json"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (ram,) = report["bandwidth"]
    assert (report["prompt_tokens"], report["answer_tokens"], report["hit_rate"], ram["name"]) == (
        128,
        128,
        None,
        "RAM",
    )
    assert min(report["prefill_tps"], report["decode_tps"], ram["ceiling_gbps"]) > 0
    # A token reads every dense weight and a quarter of the experts.
    share = 1e9 * ram["achieved_gbps"] / report["decode_tps"] / tiny_file("qwen4exp").stat().st_size
    assert 0.4 < share < 0.7
