"""Records a model's routing token by token, and replays it through cache policies, beside the offline optimum.

python benchmarks/replay.py MODEL [TEXT_FILE ...]      without files, runs of ids as in race.py
"""

import sys
from contextlib import closing
from pathlib import Path

import common
import numpy as np

from outcrop.chat.tokenizer import Tokenizer
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.runner.load import load
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, Step

LENGTH = 512
SHARES = (0.25, 0.375, 0.5)
HALF_LIVES = (4, 16, 64, 256)


def routes(file, texts):
    """[token, layer, expert]: whether it was chosen, which shows as a jump in its fading heat."""
    config = Config(device="cpu", max_context=LENGTH, quiet=True, spec=0)
    found = []
    with closing(load(file, config)) as loaded, closing(Runner(loaded)) as runner:
        for tokens in texts:
            (memory,) = common.memories(runner, loaded.layout.capacity, [len(tokens)])
            for _ in tokens:
                before = runner.expert_places().heat
                runner.run(Step([BatchItem(tokens, memory, 1)]))
                memory.commit(1)
                found.append(runner.expert_places().heat > before * 0.99 + 0.5)
    return np.array(found)


def hit_rate(used, frames, worths):
    """After each token, the worthiest of the cached experts and those just used stay. The first text only warms up."""
    cached = np.zeros_like(used[0])
    hits = []
    for now, worth in zip(used, worths, strict=True):
        hits.append((now & cached).sum() / now.sum())
        rank = np.argsort(np.where(cached | now, -worth, np.inf), stable=True).argsort()
        cached = (cached | now) & (rank < frames)
    return np.mean(hits[LENGTH:])


def decayed(used, half_life):
    heat = np.zeros(used.shape[1:])
    for now in used:
        heat = heat * 0.5 ** (1 / half_life) + now
        yield heat


def main(model, *paths):
    with ModelFile(Path(model)) as file:
        texts = [list(range(first, first + LENGTH)) for first in range(1000, 11000, 2560)]
        if paths:
            texts = [Tokenizer(file.metadata).encode(Path(path).read_text())[:LENGTH] for path in paths]
        used = routes(file, texts)
    times = np.arange(len(used))[:, None, None]
    policies = {"LRU": lambda: np.maximum.accumulate(np.where(used, times, -1))}
    policies |= {f"half-life {n}": lambda n=n: decayed(used, n) for n in HALF_LIVES}
    upcoming = np.minimum.accumulate(np.where(used, times, len(used))[::-1])[::-1]
    policies["optimum"] = lambda: -np.concatenate([upcoming[1:], upcoming[-1:]])
    print(f"{'Share cached':<16}", *(f"{share:6.1%}" for share in SHARES))
    for name, worths in policies.items():
        print(f"{name:<16}", *(f"{hit_rate(used, int(share * used.shape[2]), worths()):6.1%}" for share in SHARES))


if __name__ == "__main__":
    main(*sys.argv[1:])
