"""Published models, which are downloaded on first use."""

import subprocess
import sys

import pytest
import tokenizers
import torch
from support import llamacpp, tiny
from support.prepare import GRANITE, SMOLLM, download
from support.steps import logits, running

from outcrop import Engine

LENGTH = 512


def distance(original, found):
    """Mean KL divergence, in nats."""
    p, q = (torch.from_numpy(rows).log_softmax(1) for rows in (original, found))
    return float((p.exp() * (p - q)).sum(1).mean())


@pytest.fixture(scope="module")
def granite():
    """llama.cpp's Q4_K_M file, a text, the original's logits for it, and llama.cpp's distance from those."""
    folder = download(GRANITE)
    text = (llamacpp.source() / "CONTRIBUTING.md").read_text()
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:LENGTH]
    assert len(tokens) == LENGTH

    def quantised(scratch):
        llamacpp.convert(folder, scratch / "bf16.gguf", "bf16")
        llamacpp.quantize(scratch / "bf16.gguf", scratch / "q4.gguf")
        return scratch / "q4.gguf"

    path = llamacpp.once("granite-q4_k_m.gguf", quantised)
    original = tiny.logits(folder, tokens)
    return path, tokens, original, distance(original, llamacpp.logits(path, tokens))


@pytest.mark.parametrize("step", [512, 1], ids=["prefill", "decode"])
def test_quantised_granite_is_as_near_its_original_as_in_llamacpp(granite, step):
    path, tokens, original, theirs = granite
    with running(path, prefill=step, kv="fp16", max_context=LENGTH) as runner:
        ours = distance(original, logits(runner, [tokens], [step])[0])
    print(f"Mean KL: Outcrop {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}")
    assert ours <= 1.1 * theirs < 0.2


def test_int8_kv_is_far_nearer_fp16_than_the_weights_are_to_their_original(granite):
    path, tokens, original, theirs = granite
    found = {}
    for kv in ("fp16", "int8"):
        with running(path, prefill=512, kv=kv, max_context=LENGTH) as runner:
            found[kv] = logits(runner, [tokens], [512])[0]
    apart = distance(found["fp16"], found["int8"])
    ours = distance(original, found["int8"])
    print(f"Mean KL of int8 KV: {apart:.5f} from fp16, {ours:.5f} from the original")
    assert 0 < apart < theirs / 4 and ours <= 1.1 * theirs


def test_smollm_holds_a_conversation():
    messages = []
    with Engine(SMOLLM, device="cpu") as engine:
        for question, word in (("What is the capital of France?", "Paris"), ("And of Italy?", "Rome")):
            messages.append({"role": "user", "content": question})
            chunks = list(engine.chat(messages, temperature=0, max_tokens=200))
            messages.append({"role": "assistant", "content": "".join(chunk.text for chunk in chunks)})
            assert word in messages[-1]["content"] and chunks[-1].finish_reason == "eos", messages


def test_run_answers_a_question():
    command = [sys.executable, "-m", "outcrop", "run", "-m", GRANITE, "--device", "cpu", "--temperature", "0"]
    done = subprocess.run([*command, "-n", "40", "What is the capital of France?"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
