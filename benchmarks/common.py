"""What the benchmarks that drive the engine directly have in common."""

import json
import shutil
import subprocess
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import race

from outcrop.config import Config
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Failed, Finished, Request, Timings, Token
from outcrop.files.gguf import ModelFile
from outcrop.memory.pools import PagePool, SequenceMemory
from outcrop.models.companions import attach_companions
from outcrop.runner.runner import Runner
from outcrop.sampling import Sampling

GREEDY = Sampling(temperature=0)


@dataclass
class Answer:
    tokens: list[Token]
    timings: Timings
    ms: float  # from submission to the end

    @property
    def tps(self):
        return 1e3 * (self.timings.predicted_n - 1) / self.timings.predicted_ms


def memories(runner, capacity, lengths):
    """Memory for sequences of these lengths, for a runner that has no prompt cache."""
    pages = PagePool(capacity.pages, runner)
    opened = []
    for number, length in enumerate(lengths):
        memory = SequenceMemory([2 * number, 2 * number + 1], in_place_tokens=capacity.in_place_tokens)
        if not pages.grow(memory, length):
            raise SystemExit("The context is too short. Raise max_context.")
        opened.append(memory)
    return opened


def parse(options):
    return dict(option.split("=", 1) for option in options)


def engine(model, make_runner=Runner, **options):
    file = ModelFile(Path(model))
    config = Config(**options)
    attach_companions(file, config)
    return closing(EngineLoop.open(file, config, make_runner=make_runner))


def ids(loop, first, length):
    return [(first + i) % loop.vocab_size for i in range(length)]


def start(loop, prompt, count, sampling=GREEDY, **fields):
    """Returns a function that waits for the answer."""
    events = SimpleQueue()
    tokens = []
    began = time.perf_counter()
    loop.submit(Request(prompt, count, sampling, **fields), events.put)

    def wait():
        while True:
            event = events.get()
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Token):
                tokens.append(event)
            if isinstance(event, Finished):
                return Answer(tokens, event.timings, 1e3 * (time.perf_counter() - began))

    return wait


def answer(loop, prompt, count, **fields):
    return start(loop, prompt, count, **fields)()


def drift(loop, neighbours=0):
    """As race.py measures it, while that many others are answered. None for a model that has no reference."""
    layout = loop.loaded.layout
    reference = Path(__file__).with_name(f"reference-{layout.layers}.json")
    metadata = layout.file.metadata
    varied = "general.description" in metadata  # by an option of make_model.py other than --layers
    if metadata.get("general.name") != "yardstick" or varied or not reference.exists():
        return None
    steps = []
    for first, length in ((240000, 40), (244000, 600)):
        others = [start(loop, ids(loop, 9000 * (n + 1), 8), 80) for n in range(neighbours)]
        found = answer(loop, ids(loop, first, length), 24, n_probs=20, cache_prompt=False)
        steps += [{str(token): logprob for token, logprob in step.top[1:]} for step in found.tokens]
        for wait in others:
            wait()
    return race.drift(steps, json.loads(reference.read_text()))


def _ask_driver(query):
    """Returns the rows of numbers that nvidia-smi gives for the first card."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "-i", "0", query, "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    rows = [line.split(", ") for line in lines]
    return [list(map(int, row)) for row in rows if all(cell.isdigit() for cell in row)]


def vram_mib(pid=None):
    """What that process uses. Without one, or in a container that hides who uses what, it is the whole card's use."""
    by_process = dict(_ask_driver("--query-compute-apps=pid,used_memory")) if pid else {}
    if pid in by_process:
        return by_process[pid]
    return sum(used for (used,) in _ask_driver("--query-gpu=memory.used"))


def show(result):
    print(json.dumps({key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}))
