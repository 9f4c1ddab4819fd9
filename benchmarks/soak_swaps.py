"""Soaks a server that swaps between models, with images, and checks each reply against a cold twin's.

    python benchmarks/soak_swaps.py MODEL MODEL... [--minutes 30] [--requests 1500] [--clients 6] [serve's flags]

Each model is a GGUF file with a vision tower beside it. They are laid out as downloads in a temporary folder. Clients
hold conversations with any of them, through OpenAI's API and Ollama's, send new and old images, and hang up.

It fails on a hang, an error, a reply that differs, a conversation that a swap loses, or growth in RAM, VRAM, threads or
file handles.
"""

import argparse
import base64
import io
import json
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import PIL.Image
from soak import DIGITS_ONLY, MARKER_TOKENS, MAX_GROWTH, floors, serving, words

from outcrop.files.locate import towers_beside

SHARED = ["--max-context=2048", "--image-max-tokens=70", "--deterministic"]
WARM = [*SHARED, "--parallel=3", "--cache-ram=8", "--cache-spill-mib=512"]
COLD = [*SHARED, "--parallel=1", "--prompt-cache=0", "--spec=0"]
IMAGES = 40
MAX_MESSAGES = 8


def lay_out(models, hub):
    """Returns the names that the server gives them."""
    names = []
    for number, model in enumerate(models):
        snapshot = hub / f"models--soak--m{number}" / "snapshots" / "0"
        snapshot.mkdir(parents=True)
        (snapshot / "model.gguf").symlink_to(model.resolve())
        (snapshot / "mmproj.gguf").symlink_to(towers_beside(model)[0].resolve())
        names.append(f"soak/m{number}")
    return names


def image(seed):
    rng = random.Random(seed)
    size = rng.randint(32, 160), rng.randint(32, 160)
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize(size).save(file, rng.choice(["PNG", "JPEG"]))
    return base64.b64encode(file.getvalue()).decode()


def in_openai_shape(message):
    images = [{"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}} for data in message["images"]]
    return {"role": message["role"], "content": [*images, {"type": "text", "text": message["content"]}]}


def ask(server, model, messages, seed, through_ollama=False, **fields):
    """Returns the log-probabilities, the text, and the whole reply."""
    body = {"model": model, "seed": seed, "max_tokens": 8, "logit_bias": DIGITS_ONLY, "logprobs": True, "stream": False}
    if through_ollama:
        (reply,) = server.ask("/api/chat", body | {"messages": messages})
        return [each["logprob"] for each in reply["logprobs"]], reply["message"]["content"], reply
    reply, *_ = server.ask("/v1/chat/completions", body | {"messages": list(map(in_openai_shape, messages))} | fields)
    (choice,) = reply["choices"]
    return [each["logprob"] for each in choice["logprobs"]["content"]], choice["message"]["content"], reply


class Client:
    """Owns a conversation with each model. One thread at a time may call it."""

    def __init__(self, seed, warm, twins):
        self.seen = Counter()
        self._rng = random.Random(seed)
        self._warm = warm
        self._twins = twins
        self._chats = {name: [] for name in twins}
        self._last_prompt_tokens = Counter()

    def take_turn(self):
        rng = self._rng
        model = rng.choice(list(self._chats))
        chat = self._chats[model]
        if len(chat) >= MAX_MESSAGES:
            chat.clear()
            self._last_prompt_tokens[model] = 0
        images = [image(rng.randrange(IMAGES))] if rng.random() < 0.4 else []
        chat.append({"role": "user", "content": f"{rng.getrandbits(20)} {words(rng, 20)}", "images": images})
        if rng.random() < 0.15:
            body = {"model": model, "messages": chat, "max_tokens": 300, "stream": True}
            self._warm.ask("/api/chat", body, lines=rng.randrange(4))
            self.seen["disconnects"] += 1
        seed = rng.randrange(1000)
        logprobs, text, reply = ask(self._warm, model, chat, seed, through_ollama=rng.random() < 0.4)
        expected, expected_text, cold_reply = ask(self._twins[model], model, chat, seed)
        assert (logprobs, text) == (expected, expected_text), (model, chat, reply, cold_reply)
        if "timings" in reply:
            reused = reply["timings"]["cache_n"]
            assert reused >= self._last_prompt_tokens[model] - MARKER_TOKENS, f"A swap lost a conversation: {reply}"
            self.seen["reused_tokens"] += reused
        self._last_prompt_tokens[model] = cold_reply["usage"]["prompt_tokens"]
        chat.append({"role": "assistant", "content": text, "images": []})
        self.seen.update(answers=1, images=len(images))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--requests", type=int, default=1500, help="at most so many turns, spread over that time")
    parser.add_argument("--clients", type=int, default=6)
    args, flags = parser.parse_known_args()
    with ExitStack() as opened:
        scratch = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(HF_HUB_CACHE=str(scratch / "hub"), OUTCROP_HOME=str(scratch / "home"))
        names = lay_out(args.models, scratch / "hub")
        twins = {name: opened.enter_context(serving(name, COLD + flags, scratch / Path(name).name)) for name in names}
        warm = opened.enter_context(serving(None, WARM + flags, scratch / "warm"))
        clients = [Client(seed, warm, twins) for seed in range(args.clients)]
        pool = opened.enter_context(ThreadPoolExecutor(args.clients))
        samples = []
        end = time.monotonic() + 60 * args.minutes
        while time.monotonic() < end:
            due = time.monotonic() + 60 * args.minutes * args.clients / args.requests
            list(pool.map(Client.take_turn, clients))
            warm.ask("/api/generate", {"model": names[0]})  # Every sample is taken with the same model loaded.
            time.sleep(max(due - time.monotonic(), 0.1))
            samples.append(warm.usage())
        loads = (scratch / "warm/log").read_text().count("Loading soak/")
    usage = {name: floors(samples, name) for name in MAX_GROWTH}
    seen = sum((client.seen for client in clients), Counter())
    print(json.dumps({"minutes": args.minutes, "loads": loads, **seen, **usage}))
    growing = [name for name, most in MAX_GROWTH.items() if usage[name][3] - usage[name][1] > most]
    assert not growing, f"It grows: {', '.join(growing)}."


if __name__ == "__main__":
    main()
