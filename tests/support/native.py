"""The real server and engine, and a client of llama.cpp's own routes, which tell how much of a prompt was reused."""

import json
from contextlib import closing, contextmanager

import httpx
import numpy as np

from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.server.app import Server
from support.scripted import PATIENCE

GREEDY = {"n_predict": 6, "temperature": 0, "ignore_eos": True, "return_tokens": True, "n_probs": 2}


def ids(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def turn(role, text=None):
    return f"<|im_start|>{role}\n" + ("" if text is None else f"{text}<|im_end|>\n")


class Client(httpx.Client):
    def __init__(self, url, key="none"):
        super().__init__(base_url=url, headers={"x-api-key": key}, trust_env=False, timeout=PATIENCE)

    def ask(self, prompt, **fields):
        response = self.post("/completion", json=GREEDY | {"prompt": prompt} | fields)
        assert response.status_code == 200, response.text
        reply = response.json()
        assert reply["tokens_cached"] == reply["tokens_evaluated"] - reply["timings"]["prompt_n"]
        return reply

    def extend(self, prompt, **fields):
        """The next turn's prompt, and how much of it has been read by now."""
        answer = self.ask(prompt, **fields)["tokens"]
        return [*prompt, *answer, 1, 2, 3], len(prompt) + len(answer) - 1

    def reused(self, prompt, **fields):
        """Having checked that a one-shot, which reuses nothing, gives the very same probabilities."""
        warm, cold = self.ask(prompt, **fields), self.ask(prompt, **fields, cache_prompt=False)
        assert (warm["completion_probabilities"], 0) == (cold["completion_probabilities"], cold["tokens_cached"])
        return warm["tokens_cached"]

    def count(self, text):
        return len(self.post("/tokenize", json={"content": text}).json()["tokens"])

    def act(self, action, filename=None, slot=0):
        return self.post(f"/slots/{slot}?action={action}", content=filename and json.dumps({"filename": filename}))


@contextmanager
def serving(model, keys=(), idle_unload=None, **options):
    """Gives a client with the first key, whose `runtime` is the server's."""
    with (
        Server(Serving(port=0, api_key=keys)) as server,
        closing(Runtime(model, Config(**options), idle_unload=idle_unload)) as runtime,
        Client(server.url, *keys[:1]) as client,
    ):
        server.serve(runtime)
        client.runtime = runtime
        yield client
