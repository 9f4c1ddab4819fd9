"""Measures what stored conversations cost a request: its CPU time, with the writing of its own, for each count of them.

python benchmarks/many_conversations.py MODEL [COUNT ...]

Use a tiny model, whose steps hide nothing. All conversations share a system prompt, as an agent's do. Each store is
timed by a new engine, in turns with the others.
"""

import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from common import show

import outcrop

SYSTEM = {"role": "system", "content": "You are a careful agent, and you use your tools. " * 20}
OPTIONS = {"device": "cpu", "threads": 1, "max_context": 2048, "cache_ram": 64, "spec": 0, "quiet": True}
TURNS = 9
REQUESTS_PER_TURN = 10


def ask(engine, rng):
    question = {"role": "user", "content": f"Look at file {rng.getrandbits(60)}."}
    list(engine.chat([SYSTEM, question], max_tokens=1))


def fill(model, folder, count, rng):
    with outcrop.Engine(model, cache_dir=folder, **OPTIONS) as engine:
        for _ in range(count):
            ask(engine, rng)


def cpu_ms(engine, rng):
    """For each request. The wait lets the store write them."""
    began = time.process_time()
    for _ in range(REQUESTS_PER_TURN):
        ask(engine, rng)
    time.sleep(2)
    return 1e3 * (time.process_time() - began) / REQUESTS_PER_TURN


def main(model, *counts):
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        folders = {int(count): Path(scratch, str(count)) for count in counts or (10, 10000)}
        for count, folder in folders.items():
            fill(model, folder, count, rng)
        stored = {count: len(list(folder.glob("*/*.manifest"))) for count, folder in folders.items()}
        engines = {
            count: running.enter_context(outcrop.Engine(model, cache_dir=folder, **OPTIONS))
            for count, folder in folders.items()
        }
        turns = [{count: cpu_ms(engine, rng) for count, engine in engines.items()} for _ in range(TURNS)]
        for count in engines:
            show({"stored": stored[count], "cpu_ms": median(turn[count] for turn in turns)})


if __name__ == "__main__":
    main(*sys.argv[1:])
